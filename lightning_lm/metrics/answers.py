"""How well a written answer agrees with its references: exact match and F1 (as in SQuAD), and ROUGE (Lin 2004).

All compare words, whatever their case and the punctuation between them. SQuAD's and ROUGE's own scripts would make
"-3.5" equal to "35" or "3 5", and ROUGE's drops all but ASCII. Here a number keeps its sign and point, every script
counts, and a Chinese or Japanese character is a word.
"""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
_NUMBER = r"(?:(?<![\w)])-)?(?:\d+(?:[.,/:]\d+)*|(?<![\w.])\.\d+)(?:e[-+]?\d+)?"
_WORD = regex.compile(rf"(?V1)[{_UNSPACED}]|{_NUMBER}|[\w--[{_UNSPACED}]]+[+#]*|[\p{{S}}--[`$]]")
_THOUSANDS = regex.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_RESPELLINGS = [
    (regex.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<![\w)])[-\N{MINUS SIGN}\N{EN DASH}](\p{Sc}?)(?=\.?\d)", r"\1-"),  # A sign, also before a currency's.
        (r"(?<=\p{L})['’](?=\p{L})(?!s\b)", ""),  # As in "don't". A possessive leaves its noun a word.
        (r"(?<=\b\p{L})\.(?=\p{L}\b)", ""),  # As in "U.S."
        (r"\ba\b(?!\s+(?!(?:and|or|\w)\b)\S)", "A"),  # The letter, as in "vitamin A", and no article.
    )
]
_ARTICLES = ("a", "an", "the")

ANSWER_METRICS = ("exact_match", "f1", "rouge_1", "rouge_2", "rouge_l")


def answer_scores(answer: str, references: Sequence[str]) -> dict[str, float]:
    """Return each of `ANSWER_METRICS` for the reference that suits it best. ROUGE is its F-measure, unstemmed."""
    each = [_scores(_words(answer), _words(reference)) for reference in references]
    return {name: max(scores[name] for scores in each) for name in ANSWER_METRICS}


def opens_with(answer: str, reference: str) -> bool:
    """Return whether an answer's first words are the reference's, as exact match compares them."""
    given, wanted = _words(answer), _words(reference)
    if set(wanted) - set(_ARTICLES):
        given, wanted = _without_articles(given), _without_articles(wanted)
    return given[: len(wanted)] == wanted


def _without_articles(words: list[str]) -> list[str]:
    """SQuAD leaves them out. One that is the whole text, such as the choice "A", is kept."""
    return [word for word in words if word not in _ARTICLES] or words


def _scores(answer: list[str], reference: list[str]) -> dict[str, float]:
    given, wanted = _without_articles(answer), _without_articles(reference)
    return {
        "exact_match": float(given == wanted),
        "f1": _overlap(given, wanted),
        "rouge_1": _overlap(answer, reference),
        "rouge_2": _overlap(list(pairwise(answer)), list(pairwise(reference))),
        "rouge_l": 2 * _longest_common_subsequence(answer, reference) / max(1, len(answer) + len(reference)),
    }


def _words(text: str) -> list[str]:
    text = regex.sub("[⁰¹²³⁴-⁹⁻]+", r"^\g<0>", text)  # Or 10² would become 102.
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-")
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    words = [word.replace(",", "") if _THOUSANDS.fullmatch(word) else word for word in _WORD.findall(text)]
    return words or text.split()  # An answer may be all punctuation.


def _overlap(first: Sequence[object], second: Sequence[object]) -> float:
    """The harmonic mean of precision and recall."""
    return 2 * (Counter(first) & Counter(second)).total() / max(1, len(first) + len(second))


def _longest_common_subsequence(first: Sequence[str], second: Sequence[str]) -> int:
    lengths = [0] * (len(second) + 1)
    for word in first:
        before = lengths.copy()
        for at, other in enumerate(second):
            lengths[at + 1] = before[at] + 1 if word == other else max(lengths[at], before[at + 1])
    return lengths[-1]
