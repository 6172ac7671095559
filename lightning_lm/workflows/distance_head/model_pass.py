"""The one pass that fills the stores. One model is in memory at a time, and of the small one its head stays."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import Timeout
from tqdm.auto import tqdm

from lightning_lm.console import say
from lightning_lm.data.corpus import Corpus
from lightning_lm.models.loss import Head
from lightning_lm.models.split_model import SplitModel
from lightning_lm.randomness import kept_torch_rng, numpy_rng
from lightning_lm.ranks import rank_and_size
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.workflows.distance_head.lm_head import CachedHead, compare_rows, load_split, require_separable
from lightning_lm.workflows.distance_head.store import Store, require_room, written_records
from lightning_lm.workflows.distance_head.windows import FINAL, Window, Windowing, window_states

# A kill loses one shard at most. A shuffled batch opens every shard that it has a row in.
LEAST_SHARD_ROWS = 4096
_MOST_SHARDS = 256


class PassPlan:
    """Says which windows of a corpus go into which shard. No seed or device changes it, so all runs share the store."""

    def __init__(self, corpus: Corpus, block_size: int, max_tokens: int | None, per_document: int | None) -> None:
        self.corpus, self.windowing = corpus, Windowing(corpus.start, block_size)
        lengths = np.minimum(corpus.store.lengths, per_document or np.inf).astype(int)
        if max_tokens is not None:  # Documents from all over the source, the last of them cut short.
            order = numpy_rng("documents").permutation(len(lengths))
            lengths[order] = np.clip(max_tokens - (lengths[order].cumsum() - lengths[order]), 0, lengths[order])
        self.windows = self.windowing.plan(lengths)
        self.single_tokens = int(((lengths == 1) & (corpus.store.lengths == 1)).sum()) * (not corpus.start)
        rows = self.windows[:, 2]
        shard = (rows.cumsum() - rows) // max(LEAST_SHARD_ROWS, -(-rows.sum() // _MOST_SHARDS))
        self.shards = np.split(self.windows, np.flatnonzero(np.diff(shard)) + 1)

    @property
    def documents(self) -> np.ndarray:
        return np.unique(self.windows[:, 0])

    @property
    def shard_rows(self) -> list[int]:
        return [int(shard[:, 2].sum()) for shard in self.shards]

    def shard_windows(self, shard: int) -> list[Window]:
        return [self.windowing.cut(self.corpus.store[w[0]], *w) for w in self.shards[shard].tolist()]


@dataclass(frozen=True)
class ModelPass:
    """Processes share the shards through lock files, be they ranks of one run or separate runs."""

    models: Mapping[str, Pretrained]
    vocabulary: int
    device: torch.device
    device_map: Any = None  # Of the large model.

    def fill(self, jobs: Sequence[tuple[Store, PassPlan]], root: Path) -> None:
        if not (needed := sum(store.bytes_to_write() for store, _ in jobs)):
            return
        require_room(root, needed)
        tokens = sum(len(store) for store, _ in jobs if store.bytes_to_write())
        say(f"Running the models over {tokens:,} tokens, for {needed / 1e6:,.1f} MB more in {root}")
        with kept_torch_rng(self.device):
            self._store_states("small", "states", jobs)
            if "third" in self.models:
                self._store_states("third", "third", jobs)
            self._store_scores(jobs)

    def _store_states(self, role: str, part: str, jobs: Sequence[tuple[Store, PassPlan]]) -> None:
        model = cache(lambda: require_separable(load_split(self.models[role], self.device)))
        if role == "small":
            CachedHead(self.models[role], self.vocabulary, model)
        for store, windows, shard, advance in self._work(role, [part], jobs):
            names = store.parts[part].names or ()
            columns = [FINAL] if role == "third" else names
            with written_records(store.file(part, shard), store.parts[part], store.shard_rows[shard]) as records:
                for rows, states in window_states(model(), windows, columns):
                    for name, column in zip(names, columns, strict=True):
                        records[name][rows] = states[column].float().cpu().numpy()
                    advance(len(rows))
        self._free(model)

    def _store_scores(self, jobs: Sequence[tuple[Store, PassPlan]]) -> None:
        @cache
        def models() -> tuple[Head, SplitModel]:
            large = load_split(self.models["large"], self.device, self.device_map)
            return CachedHead(self.models["small"], self.vocabulary).head(self.device), large

        for store, windows, shard, advance in self._work("large", ["top", "scores"], jobs):
            columns = _places(windows)
            small_states = store.read("states", shard)[FINAL]
            for rows, states in window_states(models()[1], windows, [FINAL]):
                small = torch.from_numpy(small_states[rows]).to(self.device), models()[0]
                large = states[FINAL], models()[1].logits
                found = compare_rows(
                    small, large, columns["next_token"][rows], self.vocabulary, store.manifest["top_k"]
                )
                for name, values in found.items():
                    columns.setdefault(name, np.empty((len(small_states), *values.shape[1:]), values.dtype))[rows] = (
                        values
                    )
                advance(len(rows))
            for part in ("top", "scores") if "top" in store.parts else ("scores",):
                with written_records(store.file(part, shard), store.parts[part], len(small_states)) as records:
                    for name in store.parts[part].names or ():
                        records[name] = columns[name]
        self._free(models)

    def _work(
        self, role: str, parts: Sequence[str], jobs: Sequence[tuple[Store, PassPlan]]
    ) -> Iterator[tuple[Store, list[Window], int, Callable[[int], Any]]]:
        """Yield the shards that this process is to write. When it ends, no process is writing one."""

        def is_done(store: Store, shard: int) -> bool:
            return all(store.file(part, shard).exists() for part in parts if part in store.parts)

        todo = [(s, plan, at) for s, plan in jobs for at in range(len(s.shard_rows)) if not is_done(s, at)]
        rank, ranks = rank_and_size()
        total = sum(store.shard_rows[shard] for store, _, shard in todo) // ranks
        with tqdm(None, self.models[role].label, total, unit=" tokens", disable=bool(rank) or not todo) as bar:
            for timeout in (0, -1):  # First what is free, then what others have taken and may have dropped.
                for store, plan, shard in todo:
                    with suppress(Timeout), store.shard_lock(shard, timeout):
                        if not is_done(store, shard):
                            yield store, plan.shard_windows(shard), shard, bar.update

    def _free(self, cached: Any) -> None:
        if cached.cache_info().currsize:
            cached.cache_clear()
            gc.collect()


def _places(windows: Sequence[Window]) -> dict[str, np.ndarray]:
    columns = {
        "token": [window.tokens[:-1] for window in windows],
        "next_token": [window.tokens[1:] for window in windows],
        "document": [np.full(len(window), window.document) for window in windows],
        "position": [window.position + np.arange(len(window)) for window in windows],
        "context": [1 + np.arange(len(window)) for window in windows],
    }
    return {name: np.concatenate(pieces) for name, pieces in columns.items()}
