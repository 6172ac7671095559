"""Writing block after block, with the keys and values of finished blocks kept in a cache."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_lm.errors import UserError
from lightning_lm.models.batching import right_padded
from lightning_lm.workflows.masked_diffusion import samplers
from lightning_lm.workflows.masked_diffusion.noise_schedules import NoiseSchedule
from lightning_lm.workflows.masked_diffusion.passes import Passes
from lightning_lm.workflows.masked_diffusion.samplers import Sampler, Samples


class _AllEnded(Exception):
    """Every row has a stop token with no mask before it."""


def require_block_sampler(sampler: Sampler) -> None:
    if sampler.name == "analytic" or sampler.guidance or sampler.stride:
        what = "sampler='analytic'" if sampler.name == "analytic" else "guidance" if sampler.guidance else "stride"
        raise UserError(
            f"{what} cannot work with diffusion_block, whose earlier blocks are fixed and never masked. Leave it out."
        )


def write_blocks(
    passes: Passes,
    schedule: NoiseSchedule,
    prompts: Sequence[Sequence[int]],
    lengths: Sequence[int],
    sampler: Sampler,
    generator: torch.Generator,
    *,
    room: int,
    kept_first: int = 0,
    stops: Collection[int] = (),
    cache: bool = True,
    trajectory: bool = False,
    watch: Callable[[Tensor], None] | None = None,
) -> Samples:
    """Return the [rows, longest length] tokens after the prompts. What follows a row's stop or length may be masks.

    A row that outgrows `room` keeps about its later half as context, after its `kept_first` tokens.
    """
    network = _History(passes, prompts, room, kept_first, max(lengths) if cache else None)
    size, device, mask_id = network.size, passes.device, network.mask_id
    written = torch.full((len(prompts), max(lengths) + size), mask_id, device=device)
    samples = Samples(written[:, :-size], trajectory=[written[:, :-size].clone()] if trajectory else None)
    left, stop_ids = torch.tensor(lengths, device=device), torch.tensor(list(stops), dtype=torch.long, device=device)

    def have_ended(block: Tensor) -> Tensor:
        return (torch.isin(block, stop_ids) & ((block == mask_id).cumsum(1) == 0)).any(1)

    def after_call(block: Tensor) -> None:
        written[:, at : at + size] = block.masked_fill(~network.wanted, mask_id)
        samples.network_calls += 1
        if samples.trajectory is not None:
            samples.trajectory.append(samples.tokens.clone())
        if watch is not None:
            watch(samples.tokens)
        if stops and (have_ended(written[:, at : at + size]) | (left == 0)).all():
            raise _AllEnded

    for at in range(0, max(lengths), size):
        network.begin_block(left)
        # A slot beyond a row's length is read as a mask, and is not filled.
        with suppress(_AllEnded):
            samplers.sample(network, schedule, network.wanted * mask_id, sampler, generator, watch=after_call)
        block = written[:, at : at + size]
        left = (left - size).clamp(min=0).masked_fill(have_ended(block), 0)
        if not left.any():
            break
        network.extend(block)
    return samples


class _History:
    """The samplers' `Network` for the next block of each row. Rows are padded on the left."""

    reads_all_rows = True
    _reserved: int  # The positions for which the cache has room.

    def __init__(
        self, passes: Passes, prompts: Sequence[Sequence[int]], room: int, kept_first: int, to_cache: int | None
    ) -> None:
        self._kept_first = kept_first
        self.passes, self.room, self._to_cache = passes, room, to_cache
        self.denoiser: Any = passes.denoiser
        self.size, self.mask_id, self.real_tokens = self.denoiser.size, self.denoiser.mask_id, self.denoiser.real_tokens
        self.tokens, self.real = (
            part.flip(1).to(passes.device) for part in right_padded([own[::-1] for own in prompts])
        )
        self._forget()

    def begin_block(self, left: Tensor) -> None:
        """Make room for a block in each row that has tokens `left` to write."""
        offsets = torch.arange(self.size, device=left.device)
        self.wanted = offsets < left[:, None]
        is_full = (self.real.sum(1) + self.wanted.sum(1) > self.room) & (left > 0)
        if is_full.any():
            kept = min(self.room // 2, self.room - self.size - self._kept_first)
            counts = self.real.cumsum(1)
            self.real &= ~is_full[:, None] | (counts <= self._kept_first) | (counts > counts[:, -1:] - kept)
            self.real[left == 0, :-1] = False
            is_needed = self.real.any(0)
            self.tokens, self.real = self.tokens[:, is_needed], self.real[:, is_needed]
            self._forget()
        self._used = self.real.sum(1, keepdim=True) + offsets < self.room

    def extend(self, block: Tensor) -> None:
        self.tokens = torch.cat([self.tokens, block], 1)
        self.real = torch.cat([self.real, torch.ones_like(block, dtype=torch.bool)], 1)

    def states(self, block: Tensor, levels: Tensor, segments: None) -> Tensor:
        """Read what the cache lacks of the history, in the same call as the anchor and the block."""
        tokens = torch.cat([self.tokens, block.masked_fill(~self.wanted, self.mask_id)], 1)
        is_seen = torch.cat([self.real, self._used], 1)
        clean = self.tokens.shape[1] - self.denoiser.is_anchored
        keys = torch.arange(tokens.shape[1], device=tokens.device)
        queries = keys[self._cached :, None]
        allowed = is_seen[:, None] & ((keys <= queries) | (queries >= clean))
        if self.denoiser.is_anchored:
            allowed[:, clean - self._cached] &= tokens != self.mask_id
        allowed |= keys == queries
        positions = (is_seen.cumsum(1) - 1).clamp(0, self.room - 1)
        new = slice(self._cached, None)
        states = self.passes.read(tokens[:, new], positions[:, new], allowed[:, None], self._cache)
        states = states[:, clean - self._cached :][:, : self.size]
        self._remember(clean, tokens.shape[1])
        return states

    def logit_chunks(self, states: Tensor) -> Iterable[Tensor]:
        return self.denoiser.logit_chunks(states)

    def _remember(self, clean: int, read: int) -> None:
        from lightning_lm.models.key_value_cache import reserve

        if self._cache is None or self._to_cache is None:
            return
        if read + self.size > self._reserved:
            more = min(self._to_cache, 256) + 2 * self.size
            reserve(self._cache, more)
            self._reserved = read + more
        self._cache.crop(clean - read)
        self._cached = clean

    def _forget(self) -> None:
        from transformers import DynamicCache

        self._cache = None if self._to_cache is None else DynamicCache()
        self._cached = self._reserved = 0
