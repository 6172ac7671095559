"""The small model writes, and the large one supplies the tokens at which the probe expects it to help most.

Each has a key-value cache. Before the large model can supply a token it reads all that it has missed, in one pass. It
reads nearly the whole text however seldom it is asked: deferral saves its calls, and hardly any of its arithmetic.
"""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_lm.models.key_value_cache import cache_argument
from lightning_lm.models.modes import device_of
from lightning_lm.models.split_model import SplitModel
from lightning_lm.workflows.distance_head.scoring import probe_batch, state_columns
from lightning_lm.workflows.distance_head.windows import FINAL, catching_layers

_PROMPT_TOKENS_RANKED = 32
_PATIENCE = 16  # Over about so many tokens, a surplus or a shortfall of deferred ones is made up.


@dataclass(frozen=True)
class Written:
    """What follows a prompt, without its end token. `pieces` has each token's text."""

    tokens: list[int]
    pieces: list[str]
    by_large: list[bool]


class Share:
    """Defers about `share` of the tokens: those that rank highest among all so far.

    A threshold from the probe's own data would not hold, since a model's text is not like people's.
    """

    def __init__(self, share: float) -> None:
        self.share, self._owed = share, 0.0
        self._seen: list[float] = []

    def learn(self, priorities: Iterable[float]) -> None:
        for priority in priorities:
            insort(self._seen, priority)

    def defers(self, priority: float) -> bool:
        rank = (bisect_left(self._seen, priority) + bisect_right(self._seen, priority) + 1) / (2 * len(self._seen) + 2)
        is_deferred = rank > 1 - self.share - self._owed / _PATIENCE
        self._owed += self.share - is_deferred
        self.learn([priority])
        return is_deferred


class _Reader:
    """A model that reads one text as far as it is asked to."""

    def __init__(self, model: SplitModel) -> None:
        self.model, self._read = model, 0
        self._cache: dict[str, Any] = {}

    def catch_up(self, tokens: Sequence[int]) -> Tensor:
        """Return the final states at the tokens that it had not read."""
        unread = torch.tensor([tokens[self._read if self._cache else 0 :]], device=device_of(self.model.model))
        states, output = self.model.states(input_ids=unread, use_cache=True, **self._cache)
        self._cache, self._read = cache_argument(output), len(tokens)
        return states[0]

    def logits(self, states: Tensor) -> Tensor:
        """Call the head's own layer, so that its cost is counted."""
        model = self.model
        return model.head.finish(model.linear(states).float()) if model.separable else states.float()


def write_deferring(
    module: Any,
    model_of: Callable[[str], SplitModel],
    prompt: list[int],
    length: int,
    ends: Sequence[int],
    choose: Callable[[Tensor], Tensor],
    share: Share,
) -> tuple[list[int], list[bool]]:
    """Return the tokens after the prompt, and whether the large model wrote each. `choose` is called once a token."""
    roles = ["small"] * (share.share < 1) + ["large"] * (share.share > 0)
    readers = {role: _Reader(model_of(role)) for role in roles}
    tokens, by_large = list(prompt), []
    for step in range(length):
        if len(readers) == 2:
            priorities, logits = _priorities(module, readers["small"], tokens, 1 if step else _PROMPT_TOKENS_RANKED)
            share.learn(priorities[:-1])
            role = "large" if share.defers(priorities[-1]) else "small"
        else:
            role = roles[0]
        if role == "large" or len(readers) == 1:
            logits = readers[role].logits(readers[role].catch_up(tokens)[-1:])
        if (token := int(choose(logits))) in ends:
            break
        tokens.append(token)
        by_large.append(role == "large")
    return tokens[len(prompt) :], by_large


def _priorities(module: Any, small: _Reader, tokens: list[int], count: int) -> tuple[list[float], Tensor]:
    """Return the priorities at up to `count` last positions, and the small model's logits at the very last."""
    with catching_layers(small.model.model, state_columns(module.model.columns)) as caught:
        final = small.catch_up(tokens)[-count:]
    states = {name: own[0, -len(final) :] for name, own in caught.items()} | {FINAL: final}
    logits = small.logits(final)[:, : len(module.tokenizer)]
    batch = probe_batch(states, logits, torch.tensor(tokens[-len(final) :]))
    scores = module({name: own.to(module.device) for name, own in batch.items()})
    priorities = module.target.worth_deferring(scores.cpu().numpy(), batch["small_entropy"].cpu().numpy())
    return priorities.tolist(), logits[-1:]
