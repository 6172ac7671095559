"""Log-probabilities of the next token after many prompts, with what they begin with in common computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_lm.models.batching import length_batches, right_padded
from lightning_lm.models.memory_budget import MemoryBudget
from lightning_lm.models.modes import device_of
from lightning_lm.models.scoring import rows_per_pass
from lightning_lm.models.split_model import SplitModel

# A shorter prefix saves less than its own pass costs.
_LEAST_SHARED = 8


@dataclass(frozen=True)
class PromptGroup:
    """Prompts that may begin alike. Each is followed by `stem`, which an encoder-decoder's decoder reads."""

    prompts: Sequence[Sequence[int]]
    stem: Sequence[int] = ()


class _Batch(NamedTuple):
    """Prompts of about equal length, as many as are fastest together. The budget may divide them further."""

    members: list[int]
    tokens: int
    cached: int


class NextToken:
    """Use it inside `call_gathered`, with no gradients. A sharded model needs as many `passes` on every rank."""

    def __init__(self, model: SplitModel) -> None:
        self.model, self.device = model, device_of(model.model)
        self.budget = MemoryBudget(model)
        self.is_encoder_decoder = bool(model.model.config.is_encoder_decoder)
        # An encoder looks both ways, so its states of a prefix depend on what follows.
        self.shares_prefix = not self.is_encoder_decoder and self._cache_changes_nothing()

    def passes(self, group: PromptGroup) -> int:
        shared, batches = self._plan(group)
        return bool(shared) + sum(self.budget.passes(len(one.members), one.tokens, one.cached) for one in batches)

    def idle(self, passes: int) -> None:
        for _ in range(passes):
            self._last_states([[0]], (), {})

    def log_probabilities(self, group: PromptGroup, candidates: Sequence[int] | slice) -> Tensor:
        """[prompts, candidates] on the CPU, normalized over the whole vocabulary."""
        states = self._states(group)

        def wanted(rows: Sequence[Tensor]) -> Tensor:
            chunks = self.model.logit_chunks(torch.stack(list(rows)))
            return torch.cat([logits.log_softmax(-1)[:, candidates].cpu() for _, logits in chunks])

        # After all batches, since reading the head's weights takes longer than multiplying a few rows by them.
        return torch.stack(self.budget.map_alone(wanted, states, tokens=1))

    def _plan(self, group: PromptGroup) -> tuple[int, list[_Batch]]:
        prompts, shared = group.prompts, 0
        if self.shares_prefix and len(prompts) > 1:
            # By token ids, since a prefix that is tokenized alone may end differently.
            shortest = min(map(len, prompts))
            differs = (torch.tensor([list(prompt[:shortest]) for prompt in prompts]).diff(dim=0) != 0).any(0)
            shared = int(torch.cat([differs[:-1], torch.tensor([True])]).nonzero()[0])
            shared = shared if shared >= _LEAST_SHARED else 0
        lengths = [len(prompt) - shared for prompt in prompts]
        batches = []
        # Each row gets a copy of the prefix's keys and values, which costs a fraction of the time of reading it.
        for members in length_batches(lengths, rows_per_pass(self.model.model, 1), row_cost=shared // 8):
            tokens = lengths[members[0]] + len(group.stem)
            batches.append(_Batch(members, tokens, cached=shared + tokens if shared else 0))
        return shared, batches

    def _states(self, group: PromptGroup) -> list[Tensor]:
        """Return the state that the head reads after each prompt."""
        from lightning_lm.models.key_value_cache import copied_for

        shared, batches = self._plan(group)
        cache: dict[str, Any] = {}
        if shared:
            prefix = group.prompts[0][:shared]
            [cache] = self.budget.map_alone(lambda one: [self._cache_of(one[0])], [prefix], shared, cached=shared)

        def last_states(members: Sequence[int]) -> Tensor:
            rows = [group.prompts[index][shared:] for index in members]
            return self._last_states(rows, group.stem, copied_for(cache, len(rows)))

        found: dict[int, Tensor] = {}
        for members, tokens, cached in batches:
            found.update(zip(members, self.budget.map_alone(last_states, members, tokens, cached), strict=True))
        return [found[index] for index in range(len(found))]

    def _cache_of(self, prefix: Sequence[int]) -> dict[str, Any]:
        from lightning_lm.models.key_value_cache import cache_argument

        return cache_argument(self.model.states(input_ids=right_padded([prefix])[0].to(self.device), use_cache=True)[1])

    def _last_states(self, rows: Sequence[Sequence[int]], stem: Sequence[int], cache: dict[str, Any]) -> Tensor:
        if self.is_encoder_decoder:
            tokens, real = right_padded(rows)
            decoded = torch.tensor([[self.model.model.config.decoder_start_token_id, *stem]] * len(rows))
            inputs = {"input_ids": tokens, "attention_mask": real.long(), "decoder_input_ids": decoded}
            return self.model.states(**{k: v.to(self.device) for k, v in inputs.items()}, use_cache=False)[0][:, -1]
        # Padding on the right is out of a causal model's sight, but the last column is not each row's end.
        tokens, real = right_padded([[*row, *stem] for row in rows])
        states, _ = self.model.states(input_ids=tokens.to(self.device), use_cache=bool(cache), **cache)
        return states[torch.arange(len(rows)), real.sum(1) - 1]

    def _cache_changes_nothing(self) -> bool:
        """Tried once, because a wrapper may put its own tokens before each input, or take no cache."""
        from lightning_lm.models.key_value_cache import copied_for

        prefix, rests = [3, 1, 4, 1], [[5, 9, 2], [6, 5]]
        if not (cache := self._cache_of(prefix)):
            return False
        whole = self._last_states([prefix + rest for rest in rests], (), {}).float()
        parts = self._last_states(rests, (), copied_for(cache, len(rests))).float()
        exact = self.model.model.dtype == torch.float32 and not torch.is_autocast_enabled(self.device.type)
        return bool((whole - parts).norm() <= (1e-4 if exact else 3e-2) * whole.norm())
