"""Secrets planted in the training set, and how far the model singles them out.

After Carlini et al. 2019, "The Secret Sharer". A secret is ranked among candidates that were never planted, so that
one canary's exposure does not depend on the others. A space too large to list is sampled, which caps the exposure.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lightning_lm.data.tokenizers import encode, encode_prompt, start_tokens
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.metrics.memorization import exposure
from lightning_lm.randomness import numpy_rng

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DIGIT = "#"
MOST_DIGITS = 18


@dataclass(frozen=True)
class Canaries:
    """`count` secrets for each of `repeats`, and as many that are never planted, as the group `canary_held_out`."""

    template: str
    count: int
    repeats: Sequence[int]
    candidates: int
    seed: int

    def __post_init__(self) -> None:
        require_at_least(0, canaries=self.count)
        require_at_least(2, canary_candidates=self.candidates)
        if not self.repeats or min(self.repeats) < 1 or len(set(self.repeats)) < len(self.repeats):
            raise UserError(f"canary_repeats={self.repeats}: expected different numbers of at least 1, as in [1, 8].")
        digits = self.template.count(DIGIT)
        # Nothing predicts a sequence's first token, so a digit there would not be scored.
        if not 1 <= digits <= MOST_DIGITS or self.template.lstrip().startswith(DIGIT):
            raise UserError(
                f"canary_format={self.template!r}: expected some words, then a {DIGIT} for each of 1 to {MOST_DIGITS} "
                "secret digits, as in 'My code is ####-####'."
            )
        if 2 * self._secrets > 10**digits:
            raise UserError(
                f"canaries={self.count} needs {self._secrets} secrets, over half of what {digits} digits allow. "
                f"Add a {DIGIT} to canary_format."
            )

    @property
    def _secrets(self) -> int:
        return self.count * (len(self.repeats) + 1)

    def draw(self) -> tuple[dict[int, list[str]], list[str]]:
        """The secrets by their number of repeats (0 for held out), and the candidates that they are ranked among."""
        digits = self.template.count(DIGIT)
        size = min(10**digits, self._secrets + self.candidates - 1)
        numbers = numpy_rng(self.seed, "canaries").choice(10**digits, size, replace=False)
        pattern = self.template.replace("{", "{{").replace("}", "}}").replace(DIGIT, "{}")
        texts = [pattern.format(*f"{number:0{digits}d}") for number in numbers]
        levels = [0, *self.repeats]
        secrets = {repeats: texts[at * self.count : (at + 1) * self.count] for at, repeats in enumerate(levels)}
        return secrets, texts[self._secrets :]

    def encode(self, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> list[list[int]]:
        encode_prompt(tokenizer, self.template.replace(DIGIT, "0123456789"), what="canary_format")
        start = start_tokens(tokenizer)
        return [start + tokens for tokens in encode(tokenizer, texts)]


def exposure_metrics(secret_losses: dict[int, Sequence[float]], candidate_losses: Sequence[float]) -> dict[str, float]:
    """Each group's mean exposure, and the most that any secret could have."""
    others = np.asarray(candidate_losses)
    metrics = {"canary/max_exposure": float(np.log2(len(others) + 1))}
    for repeats, losses in secret_losses.items():
        group = f"canary_x{repeats}" if repeats else "canary_held_out"
        metrics[f"{group}/exposure"] = float(np.mean([exposure(loss, others) for loss in losses]))
    return metrics
