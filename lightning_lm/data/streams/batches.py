"""A stream's rows as batches, and the place that a checkpoint keeps.

Row p of the run is the next of lane p mod lanes, and goes to rank p mod ranks. As the ranks divide the lanes, a lane is
read by one rank alone, and an optimizer step covers the same rows however it is divided into ranks and accumulation.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Self

import lightning as L
import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_lm.data.packing import with_rounded_width
from lightning_lm.data.sampler import outlast_signals, with_workers_stopped
from lightning_lm.data.streams.lanes import STREAM_VERSION, WINDOW_LENGTH, Lanes, Place, Row
from lightning_lm.errors import UserError
from lightning_lm.ranks import gathered

# A run has at least so many lanes, so that it is the same on 1, 2, 4 and 8 ranks.
FEWEST_LANES = 8
_ENDLESS = 2**62
_CHUNKS_AHEAD = 16
_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class StreamPosition:
    """How many rows all ranks have taken, and the places of the lanes. A lane that is not listed has not begun."""

    lanes: int
    rows: int = 0
    places: Mapping[int, Place] = field(default_factory=dict)

    def of_all_ranks(self) -> Self:
        """Return the position with each lane's place from the rank that reads it. All ranks call this."""
        by_rank = gathered(self.places)
        places = {
            lane: place
            for rank, own in enumerate(by_rank)
            for lane, place in own.items()
            if lane % len(by_rank) == rank
        }
        return type(self)(self.lanes, self.rows, dict(sorted(places.items())))

    def as_plain(self) -> dict[str, Any]:
        places = {str(lane): place._asdict() for lane, place in self.places.items()}
        return {"format_version": STREAM_VERSION, "lanes": self.lanes, "rows": self.rows, "places": places}

    @classmethod
    def from_plain(cls, saved: Mapping[str, Any]) -> Self:
        if saved["format_version"] != STREAM_VERSION:
            raise UserError(
                f"The checkpoint's stream has format {saved['format_version']}: expected {STREAM_VERSION}. Resume with "
                "the release that began the run, or start from its weights with init_from."
            )
        return cls(saved["lanes"], saved["rows"], {int(lane): Place(**own) for lane, own in saved["places"].items()})

    def require_divisible(self, ranks: int) -> None:
        if self.lanes % ranks:
            possible = ", ".join(str(count) for count in range(1, self.lanes + 1) if self.lanes % count == 0)
            raise UserError(
                f"The run streams its text in {self.lanes} lanes, which {ranks} ranks cannot share without losing or "
                f"repeating rows. Resume on one of these numbers of ranks: {possible}."
            )

    def notes(self) -> list[str]:
        """Return what has been read and dropped, for a position of all ranks."""
        if not self.places:
            return []
        counts = sum((Counter(place.counts) for place in self.places.values()), Counter())
        passes = sorted({place.passes + 1 for place in self.places.values()})
        reached = f"pass {passes[0]:,}" if len(passes) == 1 else f"passes {passes[0]:,} to {passes[-1]:,}"
        dropped = [f"In the text that was read, {count:,} {what}." for what, count in counts.items()]
        return [f"Streamed {self.rows:,} rows, and reached {reached} over train.", *dropped]


class StreamProgress:
    """The position after the last optimizer step. Batches that were read ahead or accumulated since are not in it."""

    def __init__(self) -> None:
        self._stepped: StreamPosition | None = None
        self._latest: StreamPosition | None = None
        self._step = 0

    def restore(self, position: StreamPosition) -> None:
        self._stepped = self._latest = position

    def at(self, step: int) -> StreamPosition | None:
        """Return the position at the Trainer's step, or None before the stream has begun."""
        if step != self._step:
            self._stepped, self._step = self._latest, step
        return self._stepped

    def hand_out(self, step: int, position: StreamPosition) -> None:
        """Note the position after a batch that is about to be trained on."""
        self.at(step)
        self._latest = position


@dataclass(frozen=True)
class StreamedRows:
    """The training rows of a stream. It cycles, so they have no end."""

    lanes: Lanes
    collate: Callable[[Sequence[Row]], dict[str, Any]]
    needs_isolation: bool  # Whether rows may be padded on the left, or hold sequences that must not see each other.

    def __len__(self) -> int:
        return _ENDLESS

    def batch(self, rows: np.ndarray) -> dict[str, Any]:
        """Return the batch of these rows of a run in the fewest lanes. All rows before them are read."""
        count = int(rows.max(initial=-1)) + 1
        lanes = [self.lanes.rows(lane, FEWEST_LANES, Place()) for lane in range(FEWEST_LANES)]
        opening = [next(lanes[position % FEWEST_LANES])[0] for position in range(count)]
        return self.collate([opening[row] for row in rows] or [[]])

    def with_rounded_widths(self) -> Self:
        """Return these rows with batches of a few widths, up to `block_size`."""
        return replace(self, collate=lambda rows: with_rounded_width(self.collate(rows), self.lanes.block_size))


class StreamBatches:
    """The loader of a stream. To Lightning, the whole run is one epoch.

    With a length, Lightning takes no batch before it trains on it, which is how `progress` knows the ones consumed.
    """

    def __init__(
        self, rows: StreamedRows, batch_size: int, num_workers: int, trainer: L.Trainer | None, progress: StreamProgress
    ) -> None:
        self.rows = rows
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.trainer = trainer
        self.progress = progress

    def __len__(self) -> int:
        if self.trainer is None or self.trainer.max_steps == -1:
            return _ENDLESS
        return self.trainer.max_steps * self.trainer.accumulate_grad_batches

    def __iter__(self) -> Iterator[dict[str, Any]]:
        # A generator reads the position at the first batch. Lightning calls `iter` before it has restored it.
        trainer = self.trainer
        rank, ranks = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        position = StreamPosition(math.lcm(FEWEST_LANES, ranks))
        training = trainer if trainer is not None and trainer.training else None
        if training is not None and training.global_step:
            position = self._position_at(training.global_step)
        position.require_divisible(ranks)
        on_gpu = trainer is not None and trainer.strategy.root_device.type == "cuda"

        # After a resume on other ranks, the next row need not be rank 0's.
        first = position.rows + (rank - position.rows) % ranks
        own = [(first + turn * ranks) % position.lanes for turn in range(position.lanes // ranks)]
        places = {lane: position.places.get(lane, Place()) for lane in own}
        with closing(_rows_in_turn(self.rows.lanes, position.lanes, places.copy(), self.num_workers)) as rows:
            for batches in itertools.count(1):
                taken = list(itertools.islice(rows, self.batch_size))
                places.update((lane, place) for lane, _, place in taken)
                positions = first + ranks * torch.arange((batches - 1) * self.batch_size, batches * self.batch_size)
                batch = {**self.rows.collate([row for _, row, _ in taken]), "run_positions": positions}
                if training is not None:
                    rows_taken = position.rows + batches * self.batch_size * ranks
                    begun = {lane: place for lane, place in places.items() if place.rows_taken}
                    self.progress.hand_out(training.global_step, StreamPosition(position.lanes, rows_taken, begun))
                yield apply_to_collection(batch, torch.Tensor, torch.Tensor.pin_memory) if on_gpu else batch

    def _position_at(self, step: int) -> StreamPosition:
        if (position := self.progress.at(step)) is None:
            raise UserError(
                f"streaming=True, but the checkpoint at step {step} has no place in a stream, so the rows that it has "
                "seen are unknown. Resume with the run's own data module, or start a new run with init_from."
            )
        return position

    # With these two, Lightning knows that the loader resumes. The data module saves the position.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        del state


def _rows_in_turn(lanes: Lanes, count: int, places: dict[int, Place], num_workers: int) -> Any:
    """Yield a row of each lane of `places` in turn, with its lane and the place that follows it."""
    if not num_workers:
        readers = {lane: lanes.rows(lane, count, place) for lane, place in places.items()}
        for lane in itertools.cycle(places):
            yield lane, *next(readers[lane])
    workers = min(num_workers, len(places))
    # The chunks that are read ahead make about a window, so the next is tokenized while they are trained on.
    chunk_rows = max(1, WINDOW_LENGTH // _CHARACTERS_PER_TOKEN // _CHUNKS_AHEAD // lanes.block_size)
    loader = DataLoader(
        _Chunks(lanes, count, places, chunk_rows),
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        prefetch_factor=_CHUNKS_AHEAD,
        worker_init_fn=outlast_signals,
        generator=torch.Generator(),  # Without one, the loader draws from torch's global generator.
    )
    with closing(with_workers_stopped(loader)) as chunks:
        while True:
            by_lane: dict[int, list[tuple[Row, Place]]] = {}
            for chunk in itertools.islice(chunks, workers):
                if isinstance(chunk, str):
                    raise UserError(chunk)
                by_lane |= chunk
            for at, lane in itertools.product(range(chunk_rows), places):
                yield lane, *by_lane[lane][at]


class _Chunks(IterableDataset):
    """In each worker: the next rows of each of its lanes, over and over, or the message of a fault in the text."""

    def __init__(self, lanes: Lanes, count: int, places: dict[int, Place], chunk_rows: int) -> None:
        self.lanes, self.count, self.places, self.chunk_rows = lanes, count, places, chunk_rows

    def __iter__(self) -> Iterator[Any]:
        worker: Any = get_worker_info()
        own = list(self.places)[worker.id :: worker.num_workers]
        readers = {lane: self.lanes.rows(lane, self.count, self.places[lane]) for lane in own}
        try:
            while True:
                yield {lane: list(itertools.islice(rows, self.chunk_rows)) for lane, rows in readers.items()}
        except UserError as error:  # torch would put the worker's traceback into the message.
            yield str(error)


def _unchanged(chunk: Any) -> Any:
    return chunk


def require_training_by_steps(trainer: L.Trainer) -> None:
    """Refuse the Trainer's settings that count in epochs. The length of a pass is not known."""
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        return
    if trainer.max_steps == -1:
        raise UserError("streaming=True trains by steps, since the length of a pass is not known. Set max_steps.")
    saves_every = [getattr(saver, "every_n_epochs", None) for saver in trainer.checkpoint_callbacks]
    limit = trainer.limit_train_batches
    by_epochs = [
        ("max_epochs", trainer.max_epochs, (None, -1), "Set it to null."),
        ("min_epochs", trainer.min_epochs, (None, 0), "Use min_steps."),
        ("check_val_every_n_epoch", trainer.check_val_every_n_epoch, (None, 1), "Use val_check_interval."),
        *(("every_n_epochs", every, (None, 0, 1), "Save every so many steps.") for every in saves_every),
        # The whole number 1 is one batch, and 1.0 is all of them.
        ("limit_train_batches", limit, (1.0,) if isinstance(limit, float) else (), "Lower max_steps."),
    ]
    for name, value, allowed, way_out in by_epochs:
        if value not in allowed:
            raise UserError(f"{name}={value} needs epochs, and with streaming=True a run has only steps. {way_out}")
