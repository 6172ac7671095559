"""A stream's lanes. Each reads its share of the pieces, a window at a time, and is a pure function of its place.

A window is tokenized, cut and shuffled as a whole. So a place needs no buffer of rows: it is where its window begins,
the tokens that the window before left over, and how many of its rows have been taken.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lightning_lm.data.corpus import Corpus, TextReader
from lightning_lm.data.overlap import HeldOutRows
from lightning_lm.data.packing import Grouping, row_bounds
from lightning_lm.data.reader import Document, streamed_documents
from lightning_lm.data.sources import Source
from lightning_lm.data.spans import Cutter, Spans
from lightning_lm.data.store import StoreInMemory
from lightning_lm.data.streams.pieces import Piece
from lightning_lm.errors import UserError
from lightning_lm.randomness import numpy_rng

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Raise it when the same source and settings would give other rows, or a place is stored in another way.
STREAM_VERSION = 1
WINDOW_LENGTH = 2_000_000  # In characters, or in token ids.
_WINDOW_DOCUMENTS = 50_000
_LONGEST_STRIPE = 2**16
_EVEN_ENOUGH = 0.9
_MOST_BARREN_WINDOWS = 32

Row = list[np.ndarray]  # Its sequences.


class Place(NamedTuple):
    """Where a lane stands. All but the last two say where its current window begins."""

    passes: int = 0
    slot: int = 0  # In the lane's order of pieces for this pass.
    document: int = 0  # In that piece.
    window: int = 0
    remainder: Sequence[int] = ()
    rows_taken: int = 0
    counts: Mapping[str, int] = {}  # What has been dropped or cut, up to the end of the window.


def deal(sizes: Sequence[int], lanes: int) -> tuple[np.ndarray, list[int]]:
    """Return rounds of about equal pieces, with one for each lane, and the other pieces, which all lanes share.

    So the lanes end a pass at about the same time, however uneven the files are.
    """
    order = np.argsort(-np.asarray(sizes), kind="stable").tolist()
    rounds, shared, at = [], [], 0
    while at < len(order):
        group = order[at : at + lanes]
        if len(group) == lanes and sizes[group[-1]] >= _EVEN_ENOUGH * sizes[group[0]]:
            rounds.append(group)
            at += lanes
        else:
            shared.append(order[at])
            at += 1
    return np.array(rounds, np.int64).reshape(-1, lanes), shared


@dataclass(frozen=True)
class Lanes:
    """Everything that decides a stream's rows, but for the number of lanes."""

    source: Source
    pieces: Sequence[Piece]
    reader: TextReader
    tokenizer: PreTrainedTokenizerBase
    tokenized: bool  # Whether the source holds token ids.
    start: list[int]
    cutter: Cutter
    grouping: Grouping
    block_size: int
    seed: int
    held_out_documents: Mapping[int, frozenset[int]] = field(default_factory=dict)  # By piece.
    held_out_rows: Sequence[HeldOutRows] = ()

    def rows(self, lane: int, lanes: int, place: Place) -> Iterator[tuple[Row, Place]]:
        """Yield a lane's rows from a place on, without end, each with the place that follows it."""
        documents = self._documents(lane, lanes, place)
        has_rows = place.rows_taken > 0
        while True:
            counts: Counter[str] = Counter()
            window, following = _next_window(documents, counts)
            rows, remainder = self._window_rows(window, place.remainder, (lanes, lane, place.window), counts)
            if not place.rows_taken:  # Otherwise the window was counted before the run resumed.
                place = place._replace(counts=dict(counts + Counter(place.counts)))
            for taken in range(place.rows_taken, len(rows)):
                yield rows[taken], place._replace(rows_taken=taken + 1)
            place = Place(*following, place.window + 1, remainder, 0, place.counts)
            has_rows = has_rows or bool(rows)
            if not has_rows and (place.passes or place.window >= _MOST_BARREN_WINDOWS):
                raise self._nothing_to_train_on(lanes, place)

    def _documents(self, lane: int, lanes: int, place: Place) -> _Documents:
        rounds, shared = deal([piece.size for piece in self.pieces], lanes)
        for passes in itertools.count(place.passes):
            dealt = numpy_rng(self.seed, "deal", passes).permuted(rounds, axis=1)[:, lane].tolist()
            own = [(number, False) for number in dealt] + [(number, True) for number in shared]
            order = numpy_rng(self.seed, "pieces", passes, lane).permutation(len(own))
            for slot in range(place.slot if passes == place.passes else 0, len(own)):
                number, is_shared = own[order[slot]]
                first = place.document if (passes, slot) == (place.passes, place.slot) else 0
                held_out = self.held_out_documents.get(number, frozenset())
                for at, (owner, document, empty_rows) in enumerate(self._striped(number, lanes, passes)):
                    if at >= first and at not in held_out and (owner == lane or not is_shared):
                        yield (passes, slot, at + 1), document, empty_rows
            yield (passes + 1, 0, 0), None, 0

    def _striped(self, number: int, lanes: int, passes: int) -> Iterator[tuple[int, Document | None, int]]:
        """Yield a piece's documents, each with the lane that gets it if the piece is shared.

        Neighbours stay together, so that joined lines still read as prose.
        """
        piece = self.pieces[number]
        stripe = min(piece.size // (16 * lanes), _LONGEST_STRIPE)
        owner, filled = (number + passes) % lanes, 0
        for document, empty_rows in streamed_documents(piece.cells(self.reader), self.tokenized):
            yield owner, document, empty_rows
            filled += len(document or ())
            if filled > stripe:
                owner, filled = (owner + 1) % lanes, 0

    def _window_rows(
        self, window: list[Document], remainder: Sequence[int], key: tuple[int, ...], counts: Counter[str]
    ) -> tuple[list[Row], list[int]]:
        """Return a window's shuffled rows, and the tokens that it leaves over for the next."""
        if not window:
            return [], list(remainder)
        encoded = self.reader.tokens_of(window, self.tokenizer, self.source)
        store = StoreInMemory(itertools.chain([remainder] if remainder else [], encoded))
        if self.tokenizer.unk_token_id not in (None, self.tokenizer.eos_token_id):
            unknown = store.tokens[len(remainder) :] == self.tokenizer.unk_token_id
            counts["tokens of train are outside the vocabulary"] += int(unknown.sum())
        documents = Spans.documents(Corpus(store, self.start, []))
        room = self.cutter.length - len(self.start)
        if self.cutter.join:
            sequences = documents.joined().split(room)
        else:
            sequences = replace(self.cutter, notes=[], counts=counts).cut_to_any(documents, "train")

        overlaps = np.zeros(len(sequences), bool)
        for held_out in self.held_out_rows:
            overlaps |= held_out.overlapped_by(sequences)
        counts["sequences of train overlap held-out rows and were left out"] += int(overlaps.sum())
        sequences = sequences.select(~overlaps)
        left_over: list[int] = []
        if self.cutter.join and len(sequences) and sequences.lengths[-1] < room:
            left_over = store.tokens[sequences.starts[-1] :].tolist()
            sequences = sequences.select(np.arange(len(sequences) - 1))

        bounds = row_bounds(sequences.lengths + len(self.start), self.grouping, self.block_size)
        order = numpy_rng(self.seed, "window", *key).permutation(len(bounds) - 1)
        return [[sequences[at] for at in range(bounds[row], bounds[row + 1])] for row in order], left_over

    def _nothing_to_train_on(self, lanes: int, place: Place) -> UserError:
        dropped = "".join(f" {count:,} {what}." for what, count in place.counts.items())
        return UserError(
            f"{self.source} is streamed in {lanes} lanes, and one of them finds no row to train on.{dropped} Give it "
            "more documents that are not held out, or set streaming=False."
        )


# The pass, slot and document that follow; a document, or None; and the empty rows before it.
_Documents = Iterator[tuple[tuple[int, int, int], Document | None, int]]


def _next_window(documents: _Documents, counts: Counter[str]) -> tuple[list[Document], tuple[int, int, int]]:
    """Return the next window's documents, and where the one after it begins. A window ends with its pass."""
    window: list[Document] = []
    length = 0
    while True:
        following, document, empty_rows = next(documents)
        counts["empty rows of train were skipped"] += empty_rows
        if document is not None:
            window.append(document)
            length += len(document)
        ends_pass = following[1:] == (0, 0)
        if ends_pass or length >= WINDOW_LENGTH or len(window) >= _WINDOW_DOCUMENTS:
            return window, following
