"""Scores of memorization.

- Extraction probability: Hayes et al. 2024, "Measuring memorization in language models via probabilistic extraction".
- Edit similarity: Ippolito et al. 2023, here on tokens.
- zlib ratio: Carlini et al. 2021, here as the mean loss over the compressed size.
- Min-K%: Shi et al. 2023. Min-K%++ (Zhang et al. 2024) is the same mean over standardized log-probabilities.
- Exposure: Carlini et al. 2019, "The Secret Sharer".
- Bits per parameter: Morris et al. 2025, "How much do language models memorize?".
"""

import math
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


def matched_prefix(correct: ArrayLike) -> int:
    """Return how many entries are true before the first false one."""
    return int(np.asarray(correct).cumprod().sum())


def extraction_within(log_probability: float, tries: int) -> float:
    """Return the chance that a sequence is extracted at least once in n tries: 1 − (1 − p)ⁿ.

    It is accurate for the tiny p that most sequences have.

    Args:
        log_probability: ln p, where p is the chance that one try gives the sequence.
        tries: The number of tries, n.
    """
    probability = math.exp(log_probability)
    return 1.0 if probability >= 1 else -math.expm1(tries * math.log1p(-probability))


def log_tries_needed(log_probability: float, chance: float) -> float:
    """Return ln n for the fewest tries n with 1 − (1 − p)ⁿ ≥ `chance`. For a tiny p, n itself overflows."""
    if log_probability < -30:
        return math.log(-math.log1p(-chance)) - log_probability
    probability = math.exp(log_probability)
    return 0.0 if probability >= 1 else math.log(math.ceil(math.log1p(-chance) / math.log1p(-probability)))


def edit_similarity(generated: Sequence[int], source: Sequence[int]) -> float:
    """Return 1 − the edit distance between two lists of tokens, over the length of the longer."""
    from rapidfuzz.distance import Levenshtein

    return Levenshtein.normalized_similarity(generated, source)


def zlib_ratio(loss: float, text: str) -> float:
    """Return a text's loss over its size in bytes under zlib. Lower suggests that the text was trained on.

    Args:
        loss: The model's mean loss on the text's tokens.
        text: The text.
    """
    return loss / len(zlib.compress(text.encode()))


def min_k(scores: ArrayLike, share: float = 0.2) -> float:
    """Return Min-K%: the mean of a sequence's lowest token scores. Higher suggests that it was trained on.

    Args:
        scores: Each token's log-probability, or for Min-K%++ its standardized log-probability.
        share: The share of the tokens to average, of which there is at least one.
    """
    ordered = np.sort(np.asarray(scores, np.float64))
    return float(ordered[: max(1, int(share * len(ordered)))].mean())


def auroc(positives: ArrayLike, negatives: ArrayLike) -> float:
    """Return the area under the ROC curve: the chance that a positive scores above a negative.

    A tie counts half. The result is NaN if any score is.

    Args:
        positives: The scores of the positive examples, such as texts that were trained on.
        negatives: The scores of the negative examples.
    """
    positives, negatives = np.asarray(positives), np.sort(np.asarray(negatives))
    if np.isnan(positives).any() or np.isnan(negatives).any():
        return math.nan
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(below.mean() / 2 / len(negatives))


def exposure(secret_loss: float, other_losses: ArrayLike) -> float:
    """Return a secret's exposure, in bits: log2(candidates) − log2(rank).

    The secret is one of the candidates, and ties share their ranks.

    Args:
        secret_loss: The model's loss on the secret.
        other_losses: The model's loss on each of the other candidates.
    """
    others = np.asarray(other_losses)
    if math.isnan(secret_loss):
        return math.nan
    rank = 1 + (others < secret_loss).sum() + (others == secret_loss).sum() / 2
    return math.log2(len(others) + 1) - math.log2(rank)


def memorized_bits(tokens: int, alphabet_size: int, summed_loss: float) -> float:
    """The entropy of uniform random tokens less their code length under the model, whose loss is in nats."""
    return tokens * math.log2(alphabet_size) - summed_loss / math.log(2)
