"""METEOR (Banerjee and Lavie 2005; parameters from Lavie and Agarwal 2007), equal to NLTK's `meteor_score`.

NLTK departs from the papers in two ways, both kept so that numbers are comparable with published ones: words are
aligned greedily from the end, with no search for the fewest crossings; and synonyms are looked up for Porter stems,
not for words, so that "large" (stem "larg") does not match "big".
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

from lightning_lm.metrics.wordnet import WordNet, find_wordnet
from lightning_lm.metrics.words import require_words

_PRECISION_WEIGHT = 0.9  # alpha
_PENALTY_EXPONENT = 3.0  # beta
_MAX_PENALTY = 0.5  # gamma
_CACHED_WORDS = 2**16

_Unaligned = dict[int, str]  # position -> word, in rising order of position


def meteor_name() -> str:
    """What to call the score on this machine: without WordNet it is another metric, and is named apart."""
    return "meteor_no_synonyms" if find_wordnet() is None else "meteor"


def meteor(candidate: Sequence[str], reference: Sequence[str]) -> float:
    """METEOR of one list of words against another, ignoring case. Report it under `meteor_name()`."""
    require_words(candidate=candidate, reference=reference)
    if candidate == reference:
        matches, chunks = len(candidate), 1
    else:
        alignment = _align(candidate, reference)
        matches = len(alignment)
        chunks = sum(alignment.get(position - 1) != partner - 1 for position, partner in alignment.items())
    if not matches:
        return 0.0
    precision, recall = matches / len(candidate), matches / len(reference)
    harmonic_mean = precision * recall / (_PRECISION_WEIGHT * precision + (1 - _PRECISION_WEIGHT) * recall)
    return (1 - _MAX_PENALTY * (chunks / matches) ** _PENALTY_EXPONENT) * harmonic_mean


def _align(candidate_words: Sequence[str], reference_words: Sequence[str]) -> dict[int, int]:
    """Candidate position -> reference position: equal words first, then equal stems, then synonyms."""
    candidate = dict(enumerate(map(str.lower, candidate_words)))
    reference = dict(enumerate(map(str.lower, reference_words)))
    alignment = _take_equal(candidate, reference)
    if candidate and reference:
        candidate = {position: _stem(word) for position, word in candidate.items()}
        reference = {position: _stem(word) for position, word in reference.items()}
        alignment |= _take_equal(candidate, reference)
    if candidate and reference and (wordnet := find_wordnet()):
        alignment |= _pair_synonyms(candidate, reference, wordnet)
    return alignment


def _take_equal(candidate: _Unaligned, reference: _Unaligned) -> dict[int, int]:
    """Pair each word, from the last, with the last free equal one, and remove both from the arguments."""
    free = _positions_by_word(reference)
    pairs = {position: free[word].pop() for position, word in reversed(candidate.items()) if free.get(word)}
    for position, partner in pairs.items():
        del candidate[position], reference[partner]
    return pairs


def _pair_synonyms(candidate: _Unaligned, reference: _Unaligned, wordnet: WordNet) -> dict[int, int]:
    """Pair each word, from the last, with the last free one among its synonyms."""
    free = _positions_by_word(reference)
    pairs = {}
    for position, word in reversed(candidate.items()):
        if options := [free[synonym] for synonym in _synonyms(wordnet, word) if free.get(synonym)]:
            pairs[position] = max(options, key=lambda positions: positions[-1]).pop()
    return pairs


def _positions_by_word(words: _Unaligned) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for position, word in words.items():
        positions.setdefault(word, []).append(position)
    return positions


@lru_cache(maxsize=_CACHED_WORDS)
def _synonyms(wordnet: WordNet, word: str) -> tuple[str, ...]:
    return tuple(name for name in wordnet.synonyms(word) if "_" not in name)


@lru_cache(maxsize=_CACHED_WORDS)
def _stem(word: str) -> str:
    return _stemmer().stem(word)


@cache
def _stemmer() -> Any:
    from nltk.stem.porter import PorterStemmer

    return PorterStemmer()
