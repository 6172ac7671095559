"""Text to words, as NLTK's `word_tokenize` does it but with an untrained Punkt splitter, which needs no download."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from lightning_lm.errors import UserError


def split_words(text: str) -> list[str]:
    """The words and punctuation marks of `text`."""
    splitter, tokenizer = _tokenizers()
    return [word for sentence in splitter.tokenize(text) for word in tokenizer.tokenize(sentence)]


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


@cache
def _tokenizers() -> tuple[Any, Any]:
    from nltk.tokenize import NLTKWordTokenizer, PunktSentenceTokenizer

    return PunktSentenceTokenizer(), NLTKWordTokenizer()
