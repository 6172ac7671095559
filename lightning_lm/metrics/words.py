"""Text to words, as NLTK's `word_tokenize` does it but with an untrained Punkt splitter, which needs no download.

It departs from NLTK for scripts that put no spaces between words, where each character is a word, as in sacreBLEU's
tokenizer for Chinese.
"""

import unicodedata
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import regex

from lightning_lm.errors import UserError

# A character with its marks. Unicode's "complex context" is Thai, Lao, Khmer, Burmese and their kin.
_UNSPACED_CHARACTER = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Tibetan}\p{Line_Break=Complex_Context}\u30fc]\p{M}*"
)
# An opening quotation mark, or a French or Italian elision.
_OPEN_ENDING = regex.compile(r"""\s["']$|\b(l|d|qu|dell|all|nell)['’]$""", regex.IGNORECASE)
_CACHED_TEXTS = 2**12


def split_words(text: str) -> list[str]:
    """Return the words and punctuation marks of a text.

    Args:
        text: The text. In a script that puts no spaces between words, each character is a word.
    """
    return _spaced_text(text).split()


def is_unspaced(text: str) -> bool:
    """Return whether a text has a character of a script that puts no spaces between words."""
    return bool(_UNSPACED_CHARACTER.search(text))


def space_between(prompt: str, answer: str) -> str:
    """Return what a writer would put between the two: a space, but not in Chinese or Thai, or after a bracket or $."""
    last = prompt[-1:] or " "
    is_wide_mark = unicodedata.east_asian_width(last) in "FW" and unicodedata.category(last).startswith("P")
    if is_wide_mark or unicodedata.category(last) in ("Ps", "Pi") or _OPEN_ENDING.search(prompt[-8:]):
        return ""
    if unicodedata.category(last) == "Sc" and answer[:1].isdigit():
        return ""
    if is_unspaced(answer[:1]):
        return "" if is_unspaced(prompt) else " "
    return "" if is_unspaced(last) and " " not in prompt else " "


def with_spaced_characters(text: str) -> str:
    """Return `text` with spaces round each character of Chinese, Japanese, Thai and the like."""
    return text if text.isascii() else _UNSPACED_CHARACTER.sub(r" \g<0> ", text)


def require_words(**arguments: Sequence[str]) -> None:
    """Refuse a text in place of a list of words, which would be scored letter by letter."""
    for name, words in arguments.items():
        if isinstance(words, str | bytes):
            raise UserError(
                f"{name}={words[:40]!r}: expected a list of words, not a text. "
                "Split it first, with lightning_lm.metrics.split_words or str.split."
            )
        if len(words) and not isinstance(words[0], str):
            raise UserError(
                f"{name} starts with {words[0]!r:.40}: expected one flat list of words, each a str. "
                "To use token ids as words, pass [str(token) for token in ids]."
            )


@lru_cache(maxsize=_CACHED_TEXTS)  # References come again at each evaluation, and a recited text is its reference.
def _spaced_text(text: str) -> str:
    sentence_splitter, word_splitter = _splitters()
    words = [word for sentence in sentence_splitter.tokenize(text) for word in word_splitter.tokenize(sentence)]
    return with_spaced_characters(" ".join(words))


@cache
def _splitters() -> tuple[Any, Any]:
    from nltk.tokenize import NLTKWordTokenizer, PunktSentenceTokenizer

    return PunktSentenceTokenizer(), NLTKWordTokenizer()
