"""A block diffusion model's answers to tasks. A continuation starts a block, and its bound sums its blocks'."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lightning_lm.models.batching import right_padded
from lightning_lm.models.completion import Prompt
from lightning_lm.randomness import derive_seed
from lightning_lm.workflows.masked_diffusion.blocks.layout import Blocks
from lightning_lm.workflows.masked_diffusion.blocks.sampling import write_blocks
from lightning_lm.workflows.masked_diffusion.conditional_bound import lower_bound, maskings
from lightning_lm.workflows.masked_diffusion.framing import Row
from lightning_lm.workflows.masked_diffusion.passes import Passes
from lightning_lm.workflows.masked_diffusion.scorer import DiffusionScorer

Result = TypeVar("Result")

_FEWEST_SLOTS_IN_PASS = 256


class _Asked(NamedTuple):
    """One block of the row at a place in a list, under one mask. What follows the row's end in it stays masked."""

    row: int
    start: int
    masked: Tensor


class BlockScorer(DiffusionScorer):
    """A row is read once for many of its blocks and their masks."""

    denoiser: Any

    def _bounds(self, draws: int, passes: Passes, rows: Sequence[Row]) -> list[float]:
        blocks = list(self._blocks(rows))
        ways = [
            maskings(
                self.objective,
                len(block.masked),
                derive_seed("masks", *rows[block.row].tokens[: block.start].tolist()),
                draws,
            )
            for block in blocks
        ]
        asked = [
            block._replace(masked=masked) for block, own in zip(blocks, ways, strict=True) for masked in own.masked
        ]
        summaries = iter(self._read(passes, passes.summaries_of, rows, asked))
        bounds = [0.0] * len(rows)
        for block, own in zip(blocks, ways, strict=True):
            of_block = torch.cat(list(islice(summaries, len(own.masked))), dim=1)
            bounds[block.row] += lower_bound(self.objective, own, of_block, self.denoiser.real_tokens)
        return bounds

    def _are_greedy(self, passes: Passes, rows: Sequence[Row]) -> list[bool]:
        """Each block follows the right tokens if all before it are greedy, so all blocks are filled at once."""
        going, failed = list(self._blocks(rows)), set()
        while going:
            for block, place in zip(going, self._read(passes, passes.surest_of, rows, going), strict=True):
                if place is None:
                    failed.add(block.row)
                else:
                    block.masked[place] = False
            going = [block for block in going if block.row not in failed and block.masked.any()]
        return [index not in failed for index in range(len(rows))]

    def _write(self, passes: Passes, may_stop: bool, batch: Sequence[tuple[Prompt, Row]]) -> list[list[int]]:
        prompt = batch[0][0]
        sampler = self._sampler_for(prompt)
        contexts = [row.tokens[: row.span.start].tolist() for _, row in batch]
        generator, lengths = torch.Generator().manual_seed(prompt.seed), [prompt.length] * len(batch)
        stops = set.intersection(*(set(self._ends(own)) for own, _ in batch)) if may_stop else ()
        return write_blocks(
            passes, self.objective.schedule, contexts, lengths, sampler, generator, room=self.framer.width, stops=stops
        ).tokens.tolist()

    def _blocks(self, rows: Sequence[Row]) -> Iterator[_Asked]:
        for index, (_, span) in enumerate(rows):
            for start in range(span.start, span.stop, self.denoiser.size):
                yield _Asked(index, start, torch.ones(min(self.denoiser.size, span.stop - start), dtype=torch.bool))

    def _read(
        self,
        passes: Passes,
        function: Callable[[Tensor, Tensor, list[Tensor]], Iterable[Result]],
        rows: Sequence[Row],
        asked: Sequence[_Asked],
    ) -> list[Result]:
        """Return a result for each block, from `function(states, targets, masks)` of the masked tokens."""
        length, slots = max(len(row.tokens) for row in rows), self.denoiser.size + 1
        most = max(1, max(_FEWEST_SLOTS_IN_PASS, 2 * length) // slots)
        by_row = [list(own) for _, own in groupby(asked, lambda block: block.row)]
        lines = [own[at : at + most] for own in by_row for at in range(0, len(own), most)]
        width = length + slots * max(map(len, lines))
        of_lines = passes.map(partial(self._read_lines, passes, function, rows), lines, width)
        return [result for own in of_lines for result in own]

    def _read_lines(
        self, passes: Passes, function: Any, rows: Sequence[Row], lines: Sequence[list[_Asked]]
    ) -> list[Any]:
        size = self.denoiser.size
        # No block reads the clean tokens from the last one's start on.
        tokens, real = right_padded([rows[line[0].row].tokens[: line[-1].start + 1].tolist() for line in lines])
        listed = [[(block.start, self._slots(rows[block.row], block.start)) for block in line] for line in lines]
        blocks = Blocks.of(listed, size)
        scored = torch.zeros_like(blocks.used)
        for own, line in zip(scored, lines, strict=True):
            for slots, block in zip(own, line, strict=False):
                slots[: len(block.masked)] = block.masked
        positions = torch.arange(tokens.shape[1]).expand_as(tokens)
        states = passes.block_states(tokens, real.long(), positions, blocks, scored)
        masks = [block.masked for line in lines for block in line]
        found = iter(function(states[scored.flatten(0, 1)], blocks.tokens[scored].to(passes.device), masks))
        return [list(islice(found, len(line))) for line in lines]

    def _slots(self, row: Row, start: int) -> list[int]:
        count = min(self.denoiser.size, self.framer.width - start)
        known = row.tokens[start : start + count].tolist()
        return known + [self.denoiser.mask_id] * (count - len(known))
