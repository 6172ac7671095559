"""Captions against all their references, by the words that CIDEr counts."""

from collections.abc import Sequence
from statistics import fmean

from lightning_lm.metrics.cider import caption_words, cider_d
from lightning_lm.metrics.meteor import meteor, meteor_name
from lightning_lm.metrics.overlap import CUMULATIVE_ORDERS


def is_right(text: str, references: Sequence[str]) -> bool:
    """Return whether a text equals a reference, apart from case and punctuation."""
    return caption_words(text) in map(caption_words, references)


def caption_scores(captions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    """Return the exact matches, CIDEr-D, corpus BLEU, and METEOR against each caption's best reference.

    BLEU is left out at an order that no reference is long enough for, where it would be 0 for any caption.
    """
    from torchmetrics.functional.text import bleu_score

    words, wanted = list(map(caption_words, captions)), [list(map(caption_words, own)) for own in references]
    scores = {
        "caption_exact_match": fmean(map(is_right, captions, references)),
        "cider": fmean(cider_d(captions, references)),
        meteor_name(): fmean(max(meteor(one, other) for other in own) for one, own in zip(words, wanted, strict=True)),
    }
    longest = max(len(one) for own in wanted for one in own)
    spaced = list(map(" ".join, words)), [list(map(" ".join, own)) for own in wanted]
    for order in CUMULATIVE_ORDERS[:longest]:
        scores[f"bleu_cumulative_{order}"] = float(bleu_score(*spaced, n_gram=order))
    return scores
