"""Log-probabilities of the next token after many prompts, with what they begin with in common computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_lm.models.batching import length_batches, right_padded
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


class NextToken:
    """Use it inside `call_gathered`, with no gradients. A sharded model needs as many `passes` on every rank."""

    def __init__(self, model: SplitModel) -> None:
        self.model, self.device = model, device_of(model.model)
        self.is_encoder_decoder = bool(model.model.config.is_encoder_decoder)
        # An encoder looks both ways, so its states of a prefix depend on what follows.
        self.shares_prefix = not self.is_encoder_decoder and self._cache_changes_nothing()

    def passes(self, group: PromptGroup) -> int:
        shared, batches = self._plan(group)
        return bool(shared) + len(batches)

    def idle(self, passes: int) -> None:
        for _ in range(passes):
            self._last_states([[0]], (), {})

    def log_probabilities(self, group: PromptGroup, candidates: Sequence[int] | slice) -> Tensor:
        """[prompts, candidates] on the CPU, normalized over the whole vocabulary."""
        found: dict[int, Tensor] = {}
        for members, states in self._batches(group):
            for part, logits in self.model.logit_chunks(states):
                found.update(zip(members[part], logits.log_softmax(-1)[:, candidates].cpu(), strict=True))
        return torch.stack([found[index] for index in range(len(found))])

    def _plan(self, group: PromptGroup) -> tuple[int, list[list[int]]]:
        prompts, shared = group.prompts, 0
        if self.shares_prefix and len(prompts) > 1:
            # By token ids, since a prefix that is tokenized alone may end differently.
            shortest = min(map(len, prompts))
            differs = (torch.tensor([list(prompt[:shortest]) for prompt in prompts]).diff(dim=0) != 0).any(0)
            shared = int(torch.cat([differs[:-1], torch.tensor([True])]).nonzero()[0])
            shared = shared if shared >= _LEAST_SHARED else 0
        lengths = [len(prompt) - shared for prompt in prompts]
        # Each row gets a copy of the prefix's keys and values, which take a fraction of a token's activations.
        return shared, length_batches(lengths, rows_per_pass(self.model.model, 1), row_cost=shared // 8)

    def _batches(self, group: PromptGroup) -> Iterator[tuple[list[int], Tensor]]:
        from lightning_lm.models.key_value_cache import copied_for

        shared, batches = self._plan(group)
        cache = self._cache_of(group.prompts[0][:shared]) if shared else {}
        gathered: list[tuple[list[int], Tensor]] = []
        for members in batches:
            rows = [group.prompts[index][shared:] for index in members]
            gathered.append((members, self._last_states(rows, group.stem, copied_for(cache, len(rows)))))
        # Together, since reading the head's weights takes longer than multiplying a few rows by them.
        yield [index for members, _ in gathered for index in members], torch.cat([states for _, states in gathered])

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
