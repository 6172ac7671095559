"""Ordinary text as passages of tokens: some to measure the damage on, and others for the key statistics."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

from lightning_lm.data import tokenizers
from lightning_lm.data.reader import read_documents
from lightning_lm.data.sources import resolve_source
from lightning_lm.errors import UserError
from lightning_lm.randomness import numpy_rng
from lightning_lm.workflows.editing.cases import Encoder, Item
from lightning_lm.workflows.editing.mass.model_cache import ModelCache
from lightning_lm.workflows.editing.mass.own_text import written_passages

_PASSAGE_TOKENS = 64
_LEAST_HELD_OUT, _MOST_HELD_OUT, _ONE_HELD_OUT_OF = 8, 64, 8
# C has a row for each of a key's numbers, so its estimate needs several tokens for each.
_TOKENS_WANTED, _TOKENS_NEEDED = 10, 3
_FOR_ENCODER_DECODERS = "builtin:python-docs"  # They write no text from nothing.


class Corpus:
    """A fixed random sample of a source's documents or, with no source, text that the unedited model writes.

    `unedited` is as for `ModelCache`. `own_text` are the held-out passages that the model wrote before earlier edits.
    """

    def __init__(
        self,
        model: Any,
        encoder: Encoder,
        source: str | Path | None = None,
        column: str | None = None,
        unedited: str | None = None,
        own_text: Sequence[list[int]] = (),
    ) -> None:
        self.model, self.encoder, self.cache = model, encoder, ModelCache(model, unedited)
        source = _FOR_ENCODER_DECODERS if source is None and encoder.encoder_decoder else source
        self.name = "text that the model writes" if source is None else str(source)
        self._length = min(_PASSAGE_TOKENS, encoder.context or _PASSAGE_TOKENS)
        self._dataset: Any = None
        self._held_out = _MOST_HELD_OUT
        self.own_text = list(own_text)
        if source is None:
            if column is not None:
                raise UserError(f"column={column!r} is the corpus's. Name a corpus, or leave it out.")
            return
        documents = read_documents(resolve_source(source, "corpus"), column=column)
        if documents.tokenized:
            raise UserError(f"corpus={self.name!r} has token ids: expected text. Name a source of text.")
        self._dataset = documents.dataset
        if (available := self._count_up_to(_MOST_HELD_OUT * _ONE_HELD_OUT_OF)) < _LEAST_HELD_OUT:
            raise self._too_short(_LEAST_HELD_OUT, "to measure the damage on")
        self._held_out = max(_LEAST_HELD_OUT, available // _ONE_HELD_OUT_OF)

    @cached_property
    def held_out(self) -> list[Item]:
        """Passages that no method sees. An encoder-decoder is scored on the second half of each."""
        read = self._length // 2 if self.encoder.encoder_decoder else 1
        if self._dataset is None:
            passages = self.own_text = self.own_text or self._passages(0, self._held_out)
        else:
            passages = self._passages(0, self._held_out)
        return [Item(passage[:read], passage[read:]) for passage in passages]

    def require_enough(self, key_width: int) -> None:
        needed = math.ceil(_TOKENS_NEEDED * key_width / self._length)
        if self._dataset is not None and self._count_up_to(self._held_out + needed) < self._held_out + needed:
            in_all = needed + min(_MOST_HELD_OUT, max(_LEAST_HELD_OUT, math.ceil(needed / (_ONE_HELD_OUT_OF - 1))))
            raise self._too_short(in_all, f"for the statistics of keys of {key_width:,} numbers")

    def for_statistics(self, key_width: int) -> list[list[int]]:
        return self._passages(self._held_out, math.ceil(_TOKENS_WANTED * key_width / self._length))

    def _passages(self, start: int, count: int) -> list[list[int]]:
        if self._dataset is not None:
            return list(islice(self._read(), start, start + count))
        write = partial(written_passages, self.model, self.encoder, count, self._length, f"passages from {start}")
        key = tokenizers.tokenizer_fingerprint(self.encoder.tokenizer), start, count, self._length
        return self.cache.tensor("own_text", key, write).tolist()

    def _count_up_to(self, most: int) -> int:
        return sum(1 for _ in islice(self._read(), most))

    def _read(self) -> Iterator[list[int]]:
        """Only as many documents are encoded as are used."""
        start = self.encoder.start
        size, tokens = self._length - len(start), []
        for index in numpy_rng("corpus").permutation(len(self._dataset)):
            for piece in tokenizers.text_pieces(self._dataset[int(index)]["text"].strip() + "\n", 100_000):
                tokens += tokenizers.encode(self.encoder.tokenizer, [piece])[0]
                whole = len(tokens) - len(tokens) % size
                yield from (start + tokens[at : at + size] for at in range(0, whole, size))
                tokens = tokens[whole:]

    def _too_short(self, passages: int, purpose: str) -> UserError:
        return UserError(
            f"corpus={self.name!r} is too little text {purpose}: expected at least {passages * self._length:,} tokens. "
            "Name a longer text, or leave out corpus."
        )
