"""METEOR (Banerjee and Lavie 2005; parameters from Lavie and Agarwal 2007), computed by NLTK.

NLTK departs from the papers in two ways, both kept so that numbers are comparable with published ones: words are
aligned greedily from the end, with no search for the fewest crossings; and synonyms are looked up for Porter stems,
not for words, so that "large" (stem "larg") does not match "big".
"""

from collections.abc import Sequence
from functools import cache, lru_cache, partial
from types import SimpleNamespace

from lightning_lm.metrics.wordnet import WordNet, find_wordnet
from lightning_lm.metrics.words import require_words

_CACHED_WORDS = 2**16


def meteor_name() -> str:
    """Return the score's name on this machine: without WordNet it is another metric, and is named apart."""
    return "meteor_no_synonyms" if find_wordnet() is None else "meteor"


def meteor(candidate: Sequence[str], reference: Sequence[str]) -> float:
    """Return METEOR of one list of words against another, ignoring case. Report it under `meteor_name()`."""
    from nltk.translate.meteor_score import single_meteor_score

    require_words(candidate=candidate, reference=reference)
    return single_meteor_score(reference, candidate, stemmer=_stemmer(), wordnet=_as_nltk_reader(find_wordnet()))


@cache
def _stemmer() -> SimpleNamespace:
    """Return Porter's stemmer with a cache, since stemming is most of METEOR's work."""
    from nltk.stem.porter import PorterStemmer

    return SimpleNamespace(stem=lru_cache(_CACHED_WORDS)(PorterStemmer().stem))


@cache
def _as_nltk_reader(wordnet: WordNet | None) -> SimpleNamespace:
    """Return as much of a WordNet reader as NLTK's METEOR uses: `synsets(word)`, their `lemmas()`, and `name()`."""

    @lru_cache(_CACHED_WORDS)
    def synsets(word: str) -> list[SimpleNamespace]:
        if wordnet is None:
            return []
        lemmas = [SimpleNamespace(name=partial(str, name)) for name in wordnet.synonyms(word)]
        return [SimpleNamespace(lemmas=lambda: lemmas)]

    return SimpleNamespace(synsets=synsets)
