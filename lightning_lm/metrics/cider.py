"""CIDEr-D (Vedantam et al. 2015), as pycocoevalcap computes it, but with no need for its Java word splitter."""

import math
from collections import Counter
from collections.abc import Sequence

import regex

from lightning_lm.metrics.words import with_spaced_characters

_ORDERS, _LENGTH_DEVIATION = 4, 6.0
# With combining marks, which are the vowels and tones of Thai and Hindi, and which the `\w` of `re` leaves out.
_LETTERS = r"[\p{L}\p{N}_][\p{L}\p{N}\p{M}_]*"
_WORD = regex.compile(rf"{_LETTERS}(?:[-']{_LETTERS})*")


def caption_words(text: str) -> list[str]:
    """Return the words in lower case, without punctuation."""
    return _WORD.findall(with_spaced_characters(text.lower()))


def cider_d(captions: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    """Return each caption's CIDEr-D score (Vedantam et al. 2015), from 0 to 10.

    An n-gram is weighted by how few of these images' references have it.

    Args:
        captions: A caption for each image.
        references: One or more reference captions for each image.
    """
    if len(captions) != len(references) or not all(references):
        raise ValueError("Expected one or more references for each caption.")
    counted = [[_ngrams(text) for text in own] for own in references]
    images_with = Counter(
        gram for own in counted for gram in {gram for text in own for order in text for gram in order}
    )

    def weighted(counts: Counter[tuple[str, ...]]) -> dict[tuple[str, ...], float]:
        return {gram: count * math.log(len(references) / max(1, images_with[gram])) for gram, count in counts.items()}

    def similarity(caption: list[Counter], reference: list[Counter]) -> float:
        total = 0.0
        for ours, theirs in zip(map(weighted, caption), map(weighted, reference), strict=True):
            norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
            overlap = sum(min(weight, theirs[gram]) * theirs[gram] for gram, weight in ours.items() if gram in theirs)
            total += overlap / norms if norms else 0
        longer_by = caption[1].total() - reference[1].total()  # In bigrams, as there.
        return 10 * total / _ORDERS * math.exp(-(longer_by**2) / (2 * _LENGTH_DEVIATION**2))

    pairs = zip(map(_ngrams, captions), counted, strict=True)
    return [math.fsum(similarity(caption, reference) for reference in own) / len(own) for caption, own in pairs]


def _ngrams(text: str) -> list[Counter[tuple[str, ...]]]:
    words = caption_words(text)
    return [Counter(tuple(words[at : at + n]) for at in range(len(words) - n + 1)) for n in range(1, _ORDERS + 1)]
