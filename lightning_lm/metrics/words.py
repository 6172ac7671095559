"""Text to words, as NLTK's `word_tokenize` does it but with an untrained Punkt splitter, which needs no download.

`NLTKWordTokenizer` runs some thirty regular expressions over each sentence. None of them changes a run of plain words,
or sees more of it than its outermost characters. So only the gaps between such runs (", " or " don't ") go through
NLTK, and those repeat so much that nearly all come from a cache.

It departs from NLTK for scripts that put no spaces between words, where each character is a word, as in sacreBLEU's
tokenizer for Chinese.
"""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import regex

from lightning_lm.errors import UserError

_PLAIN_WORD = r"""
    (?<![\w'])
    (?!(?<=[:,])\d)                                # NLTK keeps "1,000" and "9:30" whole,
    (?!(?i:cannot|gimme|gonna|gotta|lemme|wanna))  # and cuts these in two
    [A-Za-z0-9]++
    (?![\w'])
"""
_PLAIN_RUN = re.compile(rf"({_PLAIN_WORD}(?:\ {_PLAIN_WORD})*)", re.VERBOSE)
# A character with its marks. Unicode's "complex context" is Thai, Lao, Khmer, Burmese and their kin.
_UNSPACED_CHARACTER = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Tibetan}\p{Line_Break=Complex_Context}\u30fc]\p{M}*"
)
_STAND_IN = "x"  # Takes the place of the plain run beside a gap.
_CACHED_TEXTS = 2**12
_CACHED_GAPS = 2**14


def split_words(text: str) -> list[str]:
    """The words and punctuation marks of `text`."""
    return _spaced_text(text).split()


def is_unspaced(text: str) -> bool:
    """Return whether a text has a character of a script that puts no spaces between words."""
    return bool(_UNSPACED_CHARACTER.search(text))


def with_spaced_characters(text: str) -> str:
    """`text` with spaces round each character of Chinese, Japanese, Thai and the like."""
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
    return with_spaced_characters(" ".join(map(_spaced_sentence, _sentence_splitter().tokenize(text))))


def _spaced_sentence(sentence: str) -> str:
    pieces = _PLAIN_RUN.split(sentence)  # gap, run, gap, ..., run, gap
    last = len(pieces) - 1
    for index in range(0, len(pieces), 2):
        pieces[index] = _spaced_gap(_STAND_IN if index > 0 else "", pieces[index], _STAND_IN if index < last else "")
    return "".join(pieces)


@lru_cache(maxsize=_CACHED_GAPS)
def _spaced_gap(before: str, gap: str, after: str) -> str:
    return " ".join(_word_tokenizer().tokenize(before + gap + after)).removeprefix(before).removesuffix(after)


@cache
def _sentence_splitter() -> Any:
    from nltk.tokenize import PunktSentenceTokenizer

    return PunktSentenceTokenizer()


@cache
def _word_tokenizer() -> Any:
    from nltk.tokenize import NLTKWordTokenizer

    return NLTKWordTokenizer()
