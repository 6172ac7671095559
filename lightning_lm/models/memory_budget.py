"""Dividing an evaluation into batches that fit the memory that is free."""

import gc
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from lightning_lm.errors import UserError
from lightning_lm.models.footprint import Footprint
from lightning_lm.models.free_memory import free_bytes
from lightning_lm.models.loss import chunk_positions
from lightning_lm.models.sharding import is_sharded
from lightning_lm.models.split_model import SplitModel
from lightning_lm.ranks import gathered

Item = TypeVar("Item")
Result = TypeVar("Result")

# The rest is for fragmentation, other processes and the estimate's error.
_SHARE_OF_FREE = 0.5
# FSDP2 holds a block's weights, the next one's, and the buffer that they arrive in.
_GATHERED_BLOCKS = 3
# Only a GPU's allocator raises torch's own error. These are the words of the CPU's, MPS's, CUDA's and cuBLAS's.
_OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


class MemoryBudget:
    """Half of the memory that is free when it is made, so make one for each evaluation.

    A row is described by `tokens`, the most that it reads in one pass, and `cached`, the most whose keys and values
    it holds: none without a cache, and otherwise those of its prefix, its own and any that it generates.
    """

    def __init__(self, model: SplitModel | nn.Module, most_rows: int = sys.maxsize) -> None:
        self._most_rows = most_rows
        self._model = model.model if isinstance(model, SplitModel) else model
        self._chunks_logits = not isinstance(model, SplitModel) or model.separable
        self.footprint = _footprint_of(self._model)
        # Inside `call_gathered` it is the type that FSDP2 gathers in. Autocast is counted as no saving, since rotary
        # embeddings turn keys back into the weights' type.
        self.dtype: torch.dtype = next(
            (weight.dtype for weight in self._model.parameters() if weight.is_floating_point()), torch.float32
        )
        self.sharded = is_sharded(self._model)
        # A model may be spread over several cards. Weights that are offloaded from them are on "meta".
        devices = {weight.device for weight in self._model.parameters() if not weight.is_meta} or {torch.device("cpu")}
        free = {device: free_bytes(device) for device in devices}
        self.device = min(free, key=free.__getitem__)
        self.bytes = max(0, int(_SHARE_OF_FREE * (free[self.device] - self._gathered_bytes())))
        self._ran_out: list[tuple[int, int]] = []  # The rows of each batch that did not fit, and a row's bytes.

    def rows(self, tokens: int, cached: int = 0) -> int:
        """Return how many rows fit one batch, and at least one."""
        row = self._row_bytes(tokens, cached)
        rows = self.bytes // (row + self.footprint.logit_bytes(tokens))
        if self._chunks_logits and self.footprint.vocabulary:
            chunk = self.footprint.logit_bytes(chunk_positions(self.footprint.vocabulary, self.device))
            rows = max(rows, (self.bytes - chunk) // row)
        # A power of two, so that a small change in what is free seldom changes the batches, and so the rounding.
        rows = 1 << (max(1, rows).bit_length() - 1)
        halves = [math.ceil(failed / 2) * failed_row // row for failed, failed_row in self._ran_out]
        return max(1, min([rows, self._most_rows, *halves]))

    def passes(self, count: int, tokens: int, cached: int = 0) -> int:
        """Return how many batches `count` rows make."""
        return math.ceil(count / self.rows(tokens, cached))

    def map(
        self,
        function: Callable[[Sequence[Item]], Iterable[Result]],
        items: Sequence[Item],
        tokens: int,
        cached: int = 0,
    ) -> list[Result]:
        """Return one result for each item, from calls of `function` on slices of the items that fit.

        A batch that runs out of memory is halved, so `function` must bear being called again with the same items.
        With a sharded model all ranks call together, each with one or more items of its own. Each then calls
        `function` equally often: a rank that is done repeats its first item, and that result is dropped.
        """
        passes = self.passes(len(items), tokens, cached)
        idle = max(self.from_each_rank(passes)) - passes
        results = self.map_alone(function, items, tokens, cached)
        for _ in range(idle):
            self.map_alone(function, items[:1], tokens, cached)
        return results

    def map_alone(
        self,
        function: Callable[[Sequence[Item]], Iterable[Result]],
        items: Sequence[Item],
        tokens: int,
        cached: int = 0,
    ) -> list[Result]:
        """As `map`, with no word to other ranks. For a sharded model, the caller evens out the ranks' `passes`."""
        results: list[Result] = []
        done = 0
        while done < len(items):
            batch = items[done : done + self.rows(tokens, cached)]
            try:
                results += list(function(batch))
                done += len(batch)
                continue
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
                # The other ranks of a sharded model are in the middle of this pass, which one cannot begin again.
                if len(batch) == 1 or self.sharded:
                    raise UserError(self._way_out(len(batch), max(tokens, cached))) from error
            # Only here, since the error's traceback holds the tensors of the pass.
            gc.collect()
            self._ran_out.append((len(batch), self._row_bytes(tokens, cached)))
        return results

    def from_each_rank(self, value: Item) -> list[Item]:
        """Return the value of each rank that must keep in step with this one: all if the model is sharded."""
        return gathered(value) if self.sharded else [value]

    def _row_bytes(self, tokens: int, cached: int) -> int:
        return max(1, self.footprint.row_bytes(tokens, cached, self.dtype))

    def _gathered_bytes(self) -> int:
        """Return about how much of its weights a sharded model holds whole during a pass."""
        if not self.sharded:
            return 0
        weights = sum(weight.numel() * weight.element_size() for weight in self._model.parameters())
        embeddings_and_head = 2 * self.footprint.vocabulary * self.footprint.width * torch.float32.itemsize
        return embeddings_and_head + _GATHERED_BLOCKS * weights // max(_GATHERED_BLOCKS, self.footprint.layers)

    def _way_out(self, rows: int, tokens: int) -> str:
        if rows > 1:
            return (
                f"Evaluation ran out of memory on {self.device} with {rows:,} rows of {tokens:,} tokens, and a sharded "
                "model cannot try a smaller batch in the middle of a pass. Give the callback a batch_size below "
                f"{rows:,} if it takes one, use more devices, or measure the checkpoint afterwards in one process."
            )
        return (
            f"Evaluation ran out of memory on {self.device} with a single row of {tokens:,} tokens. Use fewer tokens "
            "(MMLU's shots or max_length, or the length of prompts and samples), measure in 16 bits (a callback's "
            "float32=False, or --dtype bfloat16), or use a device with more free memory."
        )


def _footprint_of(model: nn.Module) -> Footprint:
    """A module with no Hugging Face config anywhere in it has no estimate, and relies on halving."""
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        if hasattr(config, "get_text_config"):
            return Footprint.of(config)
    return Footprint()


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return any(words in str(error) for words in _OUT_OF_MEMORY)
