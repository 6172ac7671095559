"""Text that a model writes after prompts of any lengths, each until a stop of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_lm.models.anatomy import virtual_tokens
from lightning_lm.models.batching import length_batches, right_padded
from lightning_lm.models.decoding import Sampling, continue_batch, greedy
from lightning_lm.models.memory_budget import MemoryBudget
from lightning_lm.models.modes import device_of
from lightning_lm.models.scoring import rows_per_pass
from lightning_lm.models.split_model import SplitModel, maskable_width, same_up_to_rounding

# Decoding reads all weights for one token a row, so it gains from more rows than a pass over whole rows does.
_TOKENS_OVER_A_PASS = 4
_MOST_ROWS = 64


@dataclass(frozen=True)
class Prompt:
    """What to continue, for up to `length` tokens. The text ends before any of `until`, or at an end token.

    With `skips_space`, whitespace at the start of the text is dropped, and so stops nothing.
    """

    tokens: tuple[int, ...]
    length: int
    until: tuple[str, ...] = ()
    skips_space: bool = False
    sampling: Sampling = Sampling(temperature=0)  # noqa: RUF009
    seed: int = 0


class Completion(NamedTuple):
    text: str
    stopped: bool  # By itself, and not at the limit of tokens.


def completion(prompt: Prompt, written: Sequence[int], tokenizer: Any, ends: Sequence[int]) -> Completion:
    """Return the text of these tokens up to its first stop, without special tokens."""
    length = next((at for at, token in enumerate(written) if token in ends), len(written))
    text = tokenizer.decode(list(written[:length]), skip_special_tokens=True)
    text = text.lstrip() if prompt.skips_space else text
    stops = [text.index(stop) for stop in prompt.until if stop and stop in text]
    return Completion(text[: min(stops, default=None)], bool(stops) or length < len(written))


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """Return the tokenizer's end token, and those at which the model's own `generate` stops."""
    own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    ends = [tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
    return [token for token in ends if token is not None]


class Completer:
    """Use it inside `call_gathered`, with no gradients. With a sharded model, all ranks call `complete` together."""

    def __init__(self, model: SplitModel, tokenizer: Any, ends: Sequence[int]) -> None:
        self.model, self.device = model, device_of(model.model)
        self.tokenizer, self.ends = tokenizer, ends
        self.budget = MemoryBudget(model)
        self.is_encoder_decoder = bool(model.model.config.is_encoder_decoder)
        self.pads = not virtual_tokens(model.model) if self.is_encoder_decoder else self._padding_changes_nothing()

    def batches(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """Return the indices of prompts that are decoded together. They must be alike in `length`."""
        tokens = _TOKENS_OVER_A_PASS * rows_per_pass(self.model.model, 1)
        lengths = [len(prompt.tokens) for prompt in prompts]
        return length_batches(lengths, tokens, row_cost=tokens // _MOST_ROWS // 2, least_fill=0.5 if self.pads else 1)

    def complete(self, prompts: Sequence[Prompt]) -> list[Completion]:
        return [found for found, _ in self.complete_with_tokens(prompts)]

    def complete_with_tokens(self, prompts: Sequence[Prompt]) -> list[tuple[Completion, list[int]]]:
        """Return each text with the tokens that were written for it, up to the one that stopped it."""
        longest = max(len(prompt.tokens) for prompt in prompts)
        whole = longest + prompts[0].length
        return self.budget.map(self._complete_batch, prompts, longest if self.model.separable else whole, cached=whole)

    def greedy_tokens(self, prompts: Sequence[Sequence[int]], length: int) -> list[list[int]]:
        """Return `length` tokens after each prompt. An end token stops nothing."""

        def continued(batch: Sequence[Sequence[int]]) -> list[list[int]]:
            tokens, real = self._padded(batch)
            return continue_batch(self.model, tokens, length, greedy, real=real).tolist()

        longest = max(map(len, prompts))
        whole = longest + length
        return self.budget.map(continued, prompts, longest if self.model.separable else whole, cached=whole)

    def _complete_batch(self, prompts: Sequence[Prompt]) -> list[tuple[Completion, list[int]]]:
        # Each prompt has its own generator, so that no text depends on the batches or the ranks.
        generators = [torch.Generator().manual_seed(prompt.seed) for prompt in prompts]
        # A stop that is a special token is in no text.
        special = dict(zip(self.tokenizer.all_special_tokens, self.tokenizer.all_special_ids, strict=True))
        special |= self.tokenizer.get_added_vocab()
        ends = [[*self.ends, *(special[stop] for stop in prompt.until if stop in special)] for prompt in prompts]
        found: list[tuple[Completion, list[int]]] = [(Completion("", False), [])] * len(prompts)

        def choose(logits: Tensor) -> Tensor:
            if all(prompt.sampling.temperature == 0 for prompt in prompts):
                return greedy(logits)
            rows = zip(prompts, logits[:, None, : len(self.tokenizer)], generators, strict=True)
            return torch.cat([prompt.sampling.draw(row, generator) for prompt, row, generator in rows])

        def is_done(written: Tensor) -> bool:
            for index, row in enumerate(written.tolist()):
                if not found[index][0].stopped:
                    found[index] = completion(prompts[index], row, self.tokenizer, ends[index]), row
            return all(self.budget.from_each_rank(all(one.stopped for one, _ in found)))

        tokens, real = self._padded([prompt.tokens for prompt in prompts])
        continue_batch(self.model, tokens, prompts[0].length, choose, is_done, real)
        return found

    def _padded(self, rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor | None]:
        if self.is_encoder_decoder:
            tokens, real = right_padded(rows)
        else:
            tokens, real = (tensor.flip(1) for tensor in right_padded([row[::-1] for row in rows]))
        return tokens.to(self.device), None if real.all() else real.long().to(self.device)

    def _padding_changes_nothing(self) -> bool:
        """Tried once, because a model may ignore a mask or position ids without a word."""
        if not maskable_width(self.model.model):
            return False
        logits: list[Tensor] = []

        def keep(found: Tensor) -> Tensor:
            logits.append(found[-1])
            return torch.full((len(found),), 2, device=found.device)

        longer = [7, 8] * min(16, maskable_width(self.model.model) // 2 - 1)
        for rows in ([[3, 1, 4]], [longer, [3, 1, 4]]):
            tokens, real = self._padded(rows)
            try:
                continue_batch(self.model, tokens, 2, keep, real=real)
            except (TypeError, ValueError, RuntimeError, IndexError):  # It takes neither.
                return False
        return same_up_to_rounding(torch.stack(logits[2:]), torch.stack(logits[:2]), self.model)
