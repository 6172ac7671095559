"""Rounded batches have few shapes, little padding, and the same tokens as the plain ones."""

from pathlib import Path

import numpy as np
import pytest

from lightning_lm.data.conversations.batches import ExampleRows
from lightning_lm.data.packing import IGNORED, PackedRows
from lightning_lm.data.store import TokenStore, write_store
from lightning_lm.data.widths import rounded_width


def store_of(lengths):
    """The second half of each sequence is learned, and its tokens tell it from all others."""
    write_store(Path(), ([n + 1] * (length // 2) + [~n] * (length - length // 2) for n, length in enumerate(lengths)))
    return TokenStore(Path())


def test_sizes_are_few_and_near_and_never_pass_a_limit():
    sizes = {width: rounded_width(width) for width in range(1, 4097)}
    assert len(set(sizes.values())) == 32
    assert all(width <= size < max(width + 8, width * 1.25) for width, size in sizes.items())
    assert all(sizes[2**power] == 2**power for power in range(3, 13))
    assert [rounded_width(width, 1004) for width in (800, 897, 1004)] == [896, 1004, 1004]


@pytest.mark.parametrize(
    ("encoder_decoder", "packed", "most_shapes"), [(False, True, 14), (False, False, 12), (True, False, 16)]
)
def test_an_epoch_of_conversations_has_few_shapes(encoder_decoder, packed, most_shapes):
    room = 1004  # A context of 1,024 with 20 virtual tokens.
    lengths = np.random.default_rng(0).lognormal(5, 0.8, 2400).astype(int).clip(4, room)
    examples = ExampleRows(store_of(lengths), np.arange(2400), encoder_decoder, packed, room)
    draws = np.arange(2400).reshape(-1, 8)
    plain, rounded = ([make(rows) for rows in draws] for make in (examples.batch, examples.rounded_batch))

    def shapes(batches, name):
        return {tuple(batch[name].shape) for batch in batches}

    for name in ("input_ids", "labels"):
        assert len(shapes(plain, name)) > 150
        assert len(shapes(rounded, name)) <= most_shapes
        assert max(width for _, width in shapes(rounded, name)) <= room
        assert sum(batch[name].numel() for batch in rounded) < 1.15 * sum(batch[name].numel() for batch in plain)
    for before, after in zip(plain, rounded, strict=True):
        for name, padding in (("labels", IGNORED), ("attention_mask", 0)):
            assert before[name][before[name] != padding].sort()[0].equal(after[name][after[name] != padding].sort()[0])
    assert (examples.rounded_batch(np.array([], int))["labels"] == IGNORED).all()


def test_rows_of_one_length_get_no_padding():
    batch = PackedRows(store_of([25] * 8), np.arange(8), np.arange(0, 9, 2)).rounded_batch(np.arange(3))
    assert (batch["input_ids"].shape, batch["padded"]) == ((3, 50), False)
