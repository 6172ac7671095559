"""A source's documents as token ids, tokenized once and cached."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from tqdm.auto import tqdm

from lightning_lm.data import tokenizers
from lightning_lm.data.cache import cached_folder, digest
from lightning_lm.data.conversations.documents import (
    conversation_tokens,
    document_template,
    holds_conversations,
    marked_texts,
)
from lightning_lm.data.reader import Documents, DocumentUnit, read_documents
from lightning_lm.data.sources import Source
from lightning_lm.data.store import TokenStore, write_store
from lightning_lm.errors import UserError, require_choice

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DocumentEnd = Literal["eos", "newline", "nothing"]

# A BPE is learned from documents spread evenly over the source, about this many bytes of them.
BPE_SAMPLE_BYTES = 50_000_000
CHARACTERS_PER_CALL = 1_000_000


@dataclass(frozen=True)
class Corpus:
    """Tokenized documents. `start` goes before each sequence cut from them; `notes` count what was dropped."""

    store: TokenStore
    start: list[int]
    notes: list[str]
    template_hash: str | None = None  # Of the chat template, if the documents are conversations.


class _HoldsConversationsError(Exception):
    """The source has no column of text, but one of conversations."""


@dataclass(frozen=True)
class TextReader:
    """How a data module reads its sources: as text, as token ids, or with one conversation as each document."""

    column: str | None = None
    documents: DocumentUnit = "lines"
    document_end: DocumentEnd = "eos"
    num_workers: int = 1

    def __post_init__(self) -> None:
        require_choice("documents", self.documents, get_args(DocumentUnit))
        require_choice("document_end", self.document_end, get_args(DocumentEnd))

    def learn_tokenizer(self, source: Source, kind: str, vocab_size: int) -> PreTrainedTokenizerBase:
        """Return a "bpe" or "characters" tokenizer that is learned from a source."""
        if kind == "bpe":
            require_bpe_size(vocab_size)

        def build(folder: Path) -> None:
            texts = self._texts_to_learn_from(source, kind)
            if kind == "bpe":
                learned = tokenizers.learn_bpe((p for text in texts for p in tokenizers.text_pieces(text)), vocab_size)
            else:
                learned = tokenizers.learn_characters(itertools.chain(texts, "\n" * (self.document_end == "newline")))
            learned.save_pretrained(folder)

        return tokenizers.load_tokenizer(cached_folder("tokenizers", [self.key(source), kind, vocab_size], build))

    def tokenize(self, source: Source, tokenizer: PreTrainedTokenizerBase) -> Corpus:
        def build(folder: Path) -> None:
            notes, was_tokenized = self._write_tokens(source, tokenizer, folder)
            notes = [*notes, *unknown_token_notes(TokenStore(folder), tokenizer, source)]
            start = [] if was_tokenized else tokenizers.start_tokens(tokenizer)
            (folder / "corpus.json").write_text(json.dumps({"start": start, "notes": notes}))

        # The notes name the source, so its name is part of the key.
        key = [self.key(source), str(source), tokenizers.tokenizer_fingerprint(tokenizer)]
        try:
            folder = cached_folder("tokens", key, build)
        except _HoldsConversationsError:
            folder = self._tokenize_conversations(source, tokenizer, key)
        return Corpus(TokenStore(folder), **json.loads((folder / "corpus.json").read_bytes()))

    def tokens_of(
        self, documents: Iterable[Any], tokenizer: PreTrainedTokenizerBase, source: Source
    ) -> Iterator[list[int]]:
        """Yield the tokens of each of some documents from anywhere in a source, all texts or all token ids."""
        rest = iter(documents)
        for first in itertools.islice(rest, 1):
            every = itertools.chain([first], rest)
            if isinstance(first, str):
                yield from self._encoded(every, tokenizer)
            else:
                yield from _checked(every, len(tokenizer), source, numbered=False)

    def _tokenize_conversations(self, source: Source, tokenizer: PreTrainedTokenizerBase, key: list[Any]) -> Path:
        # A tokenizer's fingerprint covers neither its template, nor the special tokens that this names.
        template_hash = digest(document_template(tokenizer), tokenizer.special_tokens_map)

        def build(folder: Path) -> None:
            end = self._end_tokens(tokenizer)
            if self.document_end == "newline":
                end = tokenizers.encode_continuation(tokenizer, "\n")
            notes: list[str] = []
            documents = conversation_tokens(source, tokenizer, notes)
            rows = tqdm(documents, f"Tokenizing {source}", leave=False, delay=2)
            write_store(folder, (tokens if tokens[-len(end) :] == end else tokens + end for tokens in rows))
            notes += unknown_token_notes(TokenStore(folder), tokenizer, source)
            described = {"start": tokenizers.start_tokens(tokenizer), "notes": notes, "template_hash": template_hash}
            (folder / "corpus.json").write_text(json.dumps(described))

        return cached_folder("tokens", [*key, template_hash], build)

    def key(self, source: Source) -> list[Any]:
        """Return what decides a source's documents, for the cache."""
        return [source.fingerprint, self.column, self.documents, self.document_end]

    def _texts_to_learn_from(self, source: Source, kind: str) -> Iterator[str]:
        try:
            documents = self._read(source)
        except _HoldsConversationsError:
            size = sum(map(len, marked_texts(source))) if kind == "bpe" else 0
            return itertools.islice(marked_texts(source), 0, None, math.ceil(size / BPE_SAMPLE_BYTES) or 1)
        if documents.tokenized:
            raise UserError(
                f"{source} holds token ids, so no {kind} tokenizer can be learned from it. "
                "Set tokenizer to the name or folder of the one that made them."
            )
        stride = math.ceil(documents.dataset.data.nbytes / BPE_SAMPLE_BYTES) if kind == "bpe" else 1
        return itertools.islice(_column(documents), 0, None, stride)

    def _write_tokens(self, source: Source, tokenizer: PreTrainedTokenizerBase, folder: Path) -> tuple[list[str], bool]:
        """Return the notes, and whether the source already held token ids."""
        documents = self._read(source)
        rows = iter(tqdm(_column(documents), f"Tokenizing {source}", len(documents.dataset), leave=False, delay=2))
        tokenized = documents.tokenized
        write_store(folder, _checked(rows, len(tokenizer), source) if tokenized else self._encoded(rows, tokenizer))
        return documents.notes, tokenized

    def _read(self, source: Source) -> Documents:
        try:
            return read_documents(source, column=self.column, documents=self.documents, num_workers=self.num_workers)
        except UserError as error:
            # Text comes first, so that a table with both is read by its text.
            if holds_conversations(source, self.column):
                raise _HoldsConversationsError from error
            raise

    def _end_tokens(self, tokenizer: PreTrainedTokenizerBase) -> list[int]:
        if self.document_end != "eos":
            return []
        if (token := tokenizers.end_token(tokenizer)) is None:
            raise UserError("document_end='eos', but the tokenizer has no end token. Use 'newline' or 'nothing'.")
        return [token]

    def _encoded(self, texts: Iterator[str], tokenizer: PreTrainedTokenizerBase) -> Iterator[list[int]]:
        end = self._end_tokens(tokenizer)
        newline = "\n" if self.document_end == "newline" else ""
        for batch in _batches_by_size(texts):
            if len(batch) == 1:
                pieces = tokenizers.text_pieces(batch[0] + newline)
                yield [token for piece in pieces for token in tokenizers.encode(tokenizer, [piece])[0]] + end
            else:
                yield from (ids + end for ids in tokenizers.encode(tokenizer, [text + newline for text in batch]))


def require_bpe_size(vocab_size: int) -> None:
    if vocab_size < tokenizers.SMALLEST_BPE:
        raise UserError(
            f"vocab_size={vocab_size}: a BPE needs at least {tokenizers.SMALLEST_BPE}, one for each byte and the "
            "end token. For fewer, set tokenizer='characters'."
        )


def _column(documents: Documents) -> Iterator[Any]:
    name = documents.dataset.column_names[0]
    for batch in documents.dataset.iter(batch_size=64):
        yield from batch[name]


def _batches_by_size(texts: Iterator[str]) -> Iterator[list[str]]:
    """Yield lists of texts of bounded total size. A text beyond the bound comes alone."""
    batch: list[str] = []
    size = 0
    for text in texts:
        if batch and size + len(text) > CHARACTERS_PER_CALL:
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += len(text)
    yield batch


def _checked(rows: Iterator[list[int]], vocab_size: int, source: Source, numbered: bool = True) -> Iterator[list[int]]:
    for number, tokens in enumerate(rows, start=1):
        outside = [token for token in tokens if not 0 <= token < vocab_size]
        if outside:
            which = f"Document {number}" if numbered else "A document"
            raise UserError(
                f"{which} of {source} has the token id {outside[0]}: expected 0 to {vocab_size - 1}. "
                "Set tokenizer to the one that made these ids, and leave padding out."
            )
        yield tokens


def unknown_token_notes(store: TokenStore, tokenizer: PreTrainedTokenizerBase, source: Source) -> list[str]:
    unknown, step = tokenizer.unk_token_id, 1 << 22
    if unknown is None or unknown == tokenizer.eos_token_id:
        return []
    count = sum(int((store.tokens[at : at + step] == unknown).sum()) for at in range(0, len(store.tokens), step))
    if not count:
        return []
    return [f"{count:,} tokens of {source} are outside the vocabulary, and read as {tokenizer.unk_token}."]
