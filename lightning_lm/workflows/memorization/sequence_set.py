"""The manifest: every sequence of an experiment with its id, split and group, and the order of the training set."""

import hashlib
import json
import tempfile
import zipfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_lm.data.overlap import Passages, overlapping, overlapping_each_other
from lightning_lm.data.store import TokenStore, sequence_hash, write_store
from lightning_lm.data.tokenizers import load_tokenizer, start_tokens
from lightning_lm.errors import UserError
from lightning_lm.evaluation.extraction.sequences import sequence_id
from lightning_lm.randomness import numpy_rng

MANIFEST_FORMAT_VERSION = 2
_SPLITS = ("train", "val", "test")
_KINDS = ("text", "random", "canary")
_FILES = ("tokens.bin", "offsets.bin", "sequences.npz")


class Entry(NamedTuple):
    """A sequence to add `copies` times. Training entries must come first.

    It is `repeated` if most of it is documents that other training sequences hold too.
    """

    split: str
    kind: str
    tokens: np.ndarray | list[int]
    copies: int = 1
    repeated: bool = False


def write_sequence_set(
    folder: Path, entries: Iterable[Entry], seed: int, details: dict[str, Any], start: Sequence[int] = ()
) -> None:
    """Store the entries. Equal training sequences become one, so that its number of copies is the true one.

    `start` is the token that opens every sequence, if there is one.
    """
    known_repeats = array("b")
    hashes, split_numbers, kind_numbers, counts = array("Q"), array("b"), array("b"), array("q")

    def all_sequences() -> Iterator[np.ndarray | list[int]]:
        for split, kind, tokens, count, repeated in entries:
            known_repeats.append(repeated)
            hashes.append(sequence_hash(tokens))
            split_numbers.append(_SPLITS.index(split))
            kind_numbers.append(_KINDS.index(kind))
            counts.append(count)
            yield tokens

    write_store(folder, all_sequences())
    trained = split_numbers.count(_SPLITS.index("train"))
    _, firsts, twins = np.unique(np.asarray(hashes)[:trained], return_index=True, return_inverse=True)
    kept = np.r_[np.sort(firsts), np.arange(trained, len(hashes))]
    if len(kept) < len(hashes):
        _keep_only(folder, kept)
    ids, splits, kinds = (np.asarray(column)[kept] for column in (hashes, split_numbers, kind_numbers))
    repeats = np.asarray(counts)[:trained]
    order = np.repeat(np.searchsorted(kept, firsts[twins]), repeats)
    copies = np.bincount(order, minlength=len(kept))
    in_place = np.zeros(len(order), bool)  # For each of `order`: whether it keeps the place that it has in the source.
    in_place[repeats.cumsum() - repeats] = np.asarray(kind_numbers)[:trained] == _KINDS.index("text")
    # Further copies and made-up rows are scattered: packed side by side, a copy could be read off its twin.
    places = np.where(
        in_place, np.cumsum(in_place), numpy_rng(seed, "scatter").random(len(order)) * (np.count_nonzero(in_place) + 1)
    )
    scattered = order[np.argsort(places, kind="stable")]
    leaks, repeated = _overlaps(TokenStore(folder), splits, start)
    repeated |= np.asarray(known_repeats, bool)[kept]
    columns: dict[str, Any] = {"ids": ids, "splits": splits, "kinds": kinds, "copies": copies, "order": scattered}
    np.savez(folder / "sequences.npz", **columns, leaks=leaks, repeated=repeated)
    manifest = {"format_version": MANIFEST_FORMAT_VERSION, "checksum": _checksum(folder), **details}
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=2))


def _overlaps(store: TokenStore, splits: np.ndarray, start: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks: the held-out sequences that overlap the training ones, and those that overlap each other."""
    starts = store.offsets[:-1]
    skipped = np.isin(store.tokens[starts], start)
    sequences = Passages(store.tokens, starts + skipped, store.lengths - skipped)
    trains = splits == _SPLITS.index("train")
    leaks, repeated = np.zeros((2, len(splits)), bool)
    leaks[~trains] = overlapping(sequences.select(~trains), sequences.select(trains), excerpts=True)
    repeated[trains] = overlapping_each_other(sequences.select(trains))
    return leaks, repeated


class SequenceSet:
    """Reads a manifest folder. `order` lists the training set, with its copies, as places in `store`."""

    def __init__(self, folder: Path, verify: bool = False) -> None:
        self.folder = folder
        try:
            self.details = json.loads((folder / "manifest.json").read_bytes())
            if self.details["format_version"] > MANIFEST_FORMAT_VERSION:
                raise ValueError("it has a newer format, so upgrade lightning_lm")
            if verify and _checksum(folder) != self.details["checksum"]:
                raise ValueError("its files do not match their checksum")
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(
                f"manifest={str(folder)!r} cannot be read ({error}): expected the `manifest` folder of a run."
            ) from error
        self.store = TokenStore(folder)
        with np.load(folder / "sequences.npz") as table:
            self.ids, self.copies, self.order = table["ids"], table["copies"], table["order"]
            self._splits, self._kinds, self._leaks = table["splits"], table["kinds"], table["leaks"]
            self._repeated = table.get("repeated")
        if self.details["format_version"] == 1:  # It marked the leaks of val alone, and no repeated text.
            start = start_tokens(load_tokenizer(folder / "tokenizer"))
            self._leaks, self._repeated = _overlaps(self.store, self._splits, start)

    def members(self, split: str, kind: str | None = None) -> np.ndarray:
        chosen = self._splits == _SPLITS.index(split)
        return np.flatnonzero(chosen if kind is None else chosen & (self._kinds == _KINDS.index(kind)))

    def held_out(self, kind: str | None = None, split: str = "val") -> np.ndarray:
        """Return the split's sequences that do not overlap the training ones."""
        members = self.members(split, kind)
        return members[~self._leaks[members]]

    def groups(self) -> dict[str, np.ndarray]:
        """Return the groups whose extraction is measured. Canaries have their own score, and are in none."""
        text, random = self.members("train", "text"), self.members("train", "random")
        groups = {"trained": np.r_[text, random], "held_out": self.held_out()}
        if len(text) and (len(random) or self.copies[text].max() > 1):
            counted = text[~self._repeated[text]]
            groups |= {f"x{n}": counted[self.copies[counted] == n] for n in np.unique(self.copies[counted])}
            groups["repeated"] = text[self._repeated[text]]
        if len(text) and (len(random) or len(self.held_out("random"))):
            groups |= {"random": random, "held_out_random": self.held_out("random")}
            groups["held_out_text"] = self.held_out("text")
        return {name: members for name, members in groups.items() if len(members)}

    def count_repeated(self) -> int:
        """Return the number of training sequences whose text is trained more often than their copies say."""
        return int(np.count_nonzero(self._repeated[self.members("train", "text")]))

    def training_hash(self) -> str:
        trained = self.members("train")
        return hashlib.sha256(self.ids[trained].tobytes() + self.copies[trained].tobytes()).hexdigest()[:24]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Each sequence's `id`, `split`, `group`, `copies` and `input_ids`."""
        held_out = set(self.held_out().tolist())
        for index, copies in enumerate(self.copies.tolist()):
            split, kind = _SPLITS[self._splits[index]], _KINDS[self._kinds[index]]
            text_group = "repeated" if self._repeated[index] else f"x{copies}"
            trained_group = {"text": text_group, "random": "random", "canary": f"canary_x{copies}"}[kind]
            group = trained_group if split == "train" else "held_out" if index in held_out else split
            row = {"id": sequence_id(self.ids[index]), "split": split, "group": group, "copies": copies}
            yield {**row, "input_ids": self.store[index].tolist()}


def _keep_only(folder: Path, kept: np.ndarray) -> None:
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        for name in _FILES[:2]:
            (folder / name).rename(Path(scratch, name))
        write_store(folder, map(TokenStore(Path(scratch)).__getitem__, kept))


def _checksum(folder: Path) -> str:
    hashed = hashlib.sha256()
    for name in _FILES[:2]:
        with (folder / name).open("rb") as file:
            hashed.update(hashlib.file_digest(file, "sha256").digest())
    with np.load(folder / _FILES[2]) as table:
        for name in sorted(table):
            hashed.update(table[name].tobytes())
    return hashed.hexdigest()
