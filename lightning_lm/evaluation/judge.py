"""A pretrained causal model that scores other models' text.

Generative perplexity is as in Sahoo et al. (2024), "Simple and Effective Masked Diffusion Language Models", with two
departures. Every text follows the judge's start token, so its first token is scored too. A text beyond the judge's
context is scored whole, in windows that overlap by half.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from lightning_lm.errors import UserError
from lightning_lm.models.identity import model_revision
from lightning_lm.models.loading import context_length, load_model
from lightning_lm.models.memory_budget import MemoryBudget
from lightning_lm.models.modes import device_of, evaluating, in_float32
from lightning_lm.models.split_model import SplitModel
from lightning_lm.randomness import kept_torch_rng

_CPU = torch.device("cpu")


class Verdict(NamedTuple):
    loss: float  # −ln p, summed over the text's tokens
    tokens: int  # the judge's own, with the end token if the text has one
    features: np.ndarray  # the last hidden state at the text's last token, or the last that the context holds
    beyond_context: bool


def perplexity(verdicts: Sequence[Verdict]) -> float:
    """Weighted by tokens. NaN where no token was scored."""
    tokens = sum(verdict.tokens for verdict in verdicts)
    return math.exp(math.fsum(verdict.loss for verdict in verdicts) / tokens) if tokens else math.nan


class Judge:
    """Float32, and on the CPU except inside `on`. `start` and `end` are ids in its own vocabulary."""

    def __init__(self, name: str | Path, start: int, end: int) -> None:
        with kept_torch_rng(_CPU), torch.inference_mode(False):
            self.model: nn.Module = load_model(name).requires_grad_(False)
        # Hugging Face loads BERT as a causal model without complaint, and it would then see the tokens it scores.
        if self._looks_ahead():
            raise UserError(f"judge={str(name)!r}: expected a causal language model, such as 'openai-community/gpt2'.")
        self.revision = model_revision(name)
        self.context = context_length(self.model) or 2**31
        self._split = SplitModel(self.model)
        self._start, self._end = start, end

    @contextmanager
    def on(self, device: torch.device) -> Iterator[None]:
        try:
            with torch.inference_mode(False):
                self.model.to(device)
            yield
        finally:
            with torch.inference_mode(False):
                self.model.to(_CPU)

    def score(self, bodies: Sequence[list[int]], ended: Sequence[bool]) -> list[Verdict]:
        """Score texts in the judge's tokens, in batches that fit. The end token counts only where one `ended`."""
        tokens = min(max(map(len, bodies)) + 2, self.context)
        return MemoryBudget(self._split).map(self._score_batch, list(zip(bodies, ended, strict=True)), tokens)

    def _score_batch(self, texts: Sequence[tuple[list[int], bool]]) -> list[Verdict]:
        rows = [torch.tensor([self._start, *body] + [self._end] * ended) for body, ended in texts]
        # Padding on the right is out of a causal model's sight, so it needs no mask.
        tokens = pad_sequence(rows, batch_first=True).to(device_of(self.model))
        real = pad_sequence([torch.ones_like(row, dtype=torch.bool) for row in rows], batch_first=True)
        losses = torch.zeros(tokens.shape, dtype=torch.float64)
        with evaluating(self.model), in_float32(self.model):
            for start, first_scored, end in self._windows(tokens.shape[1]):
                states, output = self._split.states(
                    input_ids=tokens[:, start:end], use_cache=False, output_hidden_states=not self._split.separable
                )
                if start == 0:
                    hidden = states if self._split.separable else output.hidden_states[-1]
                    last = [min(len(body), end - 1) for body, _ in texts]
                    features = hidden[list(range(len(rows))), last].cpu().numpy()
                if (scored := real[:, first_scored:end]).any():
                    before, targets = states[:, first_scored - start - 1 : -1], tokens[:, first_scored:end]
                    each = self._split.cross_entropy(before[scored], targets[scored])[1]
                    losses[:, first_scored:end][scored] = each.cpu().double()
        return [
            Verdict(loss, len(row) - 1, feature, len(row) > self.context)
            for loss, row, feature in zip(losses.sum(1).tolist(), rows, features, strict=True)
        ]

    def _windows(self, length: int) -> Iterator[tuple[int, int, int]]:
        """Each window's start, first scored position and end. Every position after the first is scored once."""
        yield 0, 1, min(self.context, length)
        stride = self.context // 2
        for first_scored in range(self.context, length, stride):
            yield first_scored + stride - self.context, first_scored, min(first_scored + stride, length)

    def _looks_ahead(self) -> bool:
        with evaluating(self.model):
            first, second = (self.model(input_ids=torch.tensor([[1, last]])).logits[0, 0] for last in (2, 3))
        # Loose enough for a mixture of experts, whose rounding depends on how the tokens are routed.
        return bool((first - second).abs().max() > 1e-4 * first.abs().max())
