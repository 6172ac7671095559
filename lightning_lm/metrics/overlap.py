"""How much of a reference text a candidate repeats: BLEU (Papineni et al. 2002), n-gram Jaccard and METEOR.

BLEU is that of one sentence, and equals NLTK's unsmoothed `sentence_bleu`, brevity penalty included. It departs from
NLTK in one place: with no match at some order it is 0, where NLTK gives a tiny number such as 1e-77.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from lightning_lm.metrics.meteor import meteor, meteor_name
from lightning_lm.metrics.words import require_words

INDIVIDUAL_ORDERS = (1, 2, 3, 4, 5, 10, 15, 20)
CUMULATIVE_ORDERS = (1, 2, 3, 4)
JACCARD_ORDER = 13
_COUNTED_ORDERS = sorted({*INDIVIDUAL_ORDERS, *range(1, max(CUMULATIVE_ORDERS) + 1), JACCARD_ORDER})


def text_overlap(candidate: Sequence[str], reference: Sequence[str]) -> dict[str, float]:
    """Return how much of a reference a candidate repeats: `bleu_<n>`, `bleu_cumulative_<n>`, `jaccard_13`, `meteor`.

    `jaccard_13` is NaN when neither list has 13 words: leave such a row out of a mean. Without WordNet the last key is
    `meteor_no_synonyms`. BLEU and Jaccard heed case, and METEOR does not.

    Args:
        candidate: The words to score, as `split_words` gives them.
        reference: The words to compare them with.
    """
    require_words(candidate=candidate, reference=reference)
    candidate, reference = list(candidate), list(reference)
    precisions, jaccard = _compare_ngrams(candidate, reference)
    brevity_penalty = math.exp(min(0, 1 - len(reference) / len(candidate))) if candidate else 0.0

    def bleu(orders: Sequence[int]) -> float:
        if orders[-1] not in precisions:
            return 0.0
        weight = 1 / len(orders)
        return brevity_penalty * math.exp(math.fsum([weight * math.log(precisions[n]) for n in orders]))

    return {
        **{f"bleu_{n}": bleu([n]) for n in INDIVIDUAL_ORDERS},
        **{f"bleu_cumulative_{n}": bleu(range(1, n + 1)) for n in CUMULATIVE_ORDERS},
        f"jaccard_{JACCARD_ORDER}": jaccard,
        meteor_name(): meteor(candidate, reference),
    }


def _compare_ngrams(candidate: list[str], reference: list[str]) -> tuple[dict[int, float], float]:
    """The clipped precision of each order that has a match, and the Jaccard index."""
    jaccard_is_defined = max(len(candidate), len(reference)) >= JACCARD_ORDER
    if candidate == reference:
        return {n: 1.0 for n in _COUNTED_ORDERS if n <= len(candidate)}, 1.0 if jaccard_is_defined else math.nan
    precisions = {}
    jaccard = 0.0 if jaccard_is_defined else math.nan
    for n in _COUNTED_ORDERS:
        in_candidate, in_reference = Counter(_ngrams(candidate, n)), Counter(_ngrams(reference, n))
        shared = in_candidate.keys() & in_reference.keys()
        if not shared:
            break  # A longer match would hold one of this length.
        matches = sum(map(min, map(in_candidate.__getitem__, shared), map(in_reference.__getitem__, shared)))
        precisions[n] = matches / (len(candidate) - n + 1)
        if n == JACCARD_ORDER:
            jaccard = len(shared) / (len(in_candidate) + len(in_reference) - len(shared))
    return precisions, jaccard


def _ngrams(words: list[str], n: int) -> Iterator[tuple[str, ...]]:
    return zip(*[words[start:] for start in range(n)], strict=False)
