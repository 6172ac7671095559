"""From masks to text. Positions are chosen first, and only then are their tokens drawn, in float64.

- "ancestral" (Sahoo et al. 2024) and "first_hitting" (Zheng et al. 2024) draw from the model's own law.
- "analytic" (Lou et al. 2024) does so for SEDD's scores.
- "confidence" (Chang et al. 2022) and "remasking" (Wang et al. 2025, with its capped rate) change the law, as do a
  temperature, top-k and top-p.

Whatever is not the mask token is fixed, which serves prompts and infilling alike.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, Protocol, get_args

import torch
from torch import Tensor

from lightning_lm.errors import UserError, require_at_least, require_choice, require_share
from lightning_lm.models.decoding import Sampling
from lightning_lm.workflows.masked_diffusion.noise_schedules import NoiseSchedule

SamplerName = Literal["ancestral", "analytic", "first_hitting", "confidence", "remasking"]


class Network(Protocol):
    mask_id: int
    real_tokens: int

    def states(self, tokens: Tensor, masked: Tensor, segments: Tensor | None = None) -> Tensor: ...

    def logit_chunks(self, states: Tensor) -> Iterable[Tensor]: ...


@dataclass(frozen=True)
class Sampler:
    """How to sample.

    Args:
        name: Which sampler.
        steps: Steps in time, or passes of "confidence". By default one for each position.
        threshold: For "confidence": in each pass reveal every token at least this likely, and not a fixed count.
        remask: For "remasking": the most that the chance may be of a revealed token's being masked again in a step.
        stride: For a text longer than the window: how many tokens each further window adds.
        sampling: Temperature, top-k and top-p.
    """

    name: SamplerName = "ancestral"
    steps: int | None = None
    threshold: float | None = None
    remask: float = 0.02
    stride: int | None = None
    sampling: Sampling = field(default_factory=Sampling)

    def __post_init__(self) -> None:
        require_choice("sampler", self.name, get_args(SamplerName))
        require_at_least(1, steps=self.steps, stride=self.stride)
        require_share(threshold=self.threshold, remask=self.remask)
        if self.threshold is not None and self.name != "confidence":
            raise UserError(
                f"threshold={self.threshold} is for sampler='confidence', and the sampler is {self.name!r}."
            )

    @property
    def changes_law(self) -> bool:
        return self.name in ("confidence", "remasking") or self.sampling.changes_logits


@dataclass
class Samples:
    tokens: Tensor
    network_calls: int = 0
    trajectory: list[Tensor] | None = None  # The tokens at the start and after each call, if asked for.


def sample(
    network: Network,
    schedule: NoiseSchedule,
    template: Tensor,
    sampler: Sampler,
    generator: torch.Generator,
    *,
    window: int | None = None,
    segments: Tensor | None = None,
    trajectory: bool = False,
    watch: Callable[[Tensor], None] | None = None,
) -> Samples:
    """Fill the masks of [rows, positions] tokens. A template longer than `window` is filled a stride at a time."""
    samples = Samples(template.clone(), trajectory=[template.clone()] if trajectory else None)

    def after_call() -> None:
        samples.network_calls += 1
        if samples.trajectory is not None:
            samples.trajectory.append(samples.tokens.clone())
        if watch is not None:
            watch(samples.tokens)

    length = template.shape[1]
    window = min(window or length, length)
    stride = sampler.stride or max(1, window // 4)
    if stride > window < length:
        raise UserError(f"stride={stride} is beyond the window: expected at most {window}.")
    for end in [*range(window, length, stride), length]:
        view = slice(end - window, end)
        part = None if segments is None else segments[:, view]
        _Filling(network, schedule, samples.tokens[:, view], part, sampler, generator, after_call).run()
    return samples


@dataclass
class _Filling:
    """Fills one window in place. Random numbers and times are float64 on the CPU, whatever the device."""

    network: Network
    schedule: NoiseSchedule
    tokens: Tensor
    segments: Tensor | None
    sampler: Sampler
    generator: torch.Generator
    after_call: Callable[[], None]

    def run(self) -> None:
        steps = self.sampler.steps or self.tokens.shape[1]
        levels = self.schedule.masked(torch.linspace(1, 0, steps + 1, dtype=torch.float64))
        if self.sampler.name in ("ancestral", "first_hitting"):
            self._by_reveal_times(levels)
        elif self.sampler.name == "confidence":
            self._by_confidence()
        else:
            self._step_by_step(levels.tolist())

    def _by_reveal_times(self, levels: Tensor) -> None:
        # A position stays masked while m(t) is above a uniform draw, so every reveal is known up front.
        reveal_at = self._uniform() * levels[0]
        if self.sampler.name == "ancestral":  # The level that the revealing step starts from.
            ascending = levels.flip(0)
            reveal_at = ascending[torch.searchsorted(ascending, reveal_at, right=True).clamp(max=len(levels) - 1)]
        reveal_at[~self._masked()] = -1
        # Each row goes to its own next reveal, so no pass is spent on a row that would not change.
        while (next_level := reveal_at.amax(1)).max() >= 0:
            chosen = (reveal_at == next_level[:, None]) & (reveal_at >= 0)
            self._reveal(chosen, next_level)
            reveal_at[chosen] = -1

    def _step_by_step(self, levels: list[float]) -> None:
        free = self._masked()
        for now, then in itertools.pairwise(levels):
            masked, level = self._masked(), torch.full((len(self.tokens),), now, dtype=torch.float64)
            if self.sampler.name == "analytic":
                self._analytic_step(masked, level, (now - then) / now)
                continue
            again = min(self.sampler.remask, then / max(1 - now, 1e-300))
            draws = self._uniform()
            remasked = free & ~masked & (draws < again)
            self._reveal(masked & (draws < (now - then + again * (1 - now)) / now), level, remasked)
        self._reveal(self._masked(), torch.full((len(self.tokens),), levels[-1], dtype=torch.float64))

    def _analytic_step(self, masked: Tensor, level: Tensor, share: float) -> None:
        if not masked.any():
            return
        # (e^D − 1) S_v = share × exp(logit_v) / K. Their sum is the chance of a reveal.
        states = self._states(masked, level)
        log_totals = torch.cat([logits.logsumexp(-1) for logits in self.network.logit_chunks(states)]).cpu().double()
        revealed = self._uniform()[masked] < share * (log_totals - math.log(self.network.real_tokens)).exp()
        chosen = masked.masked_scatter(masked, revealed)
        self.tokens[chosen.to(self.tokens.device)] = self._draw(states[revealed.to(states.device)])[0]
        self.after_call()

    def _by_confidence(self) -> None:
        total = self._masked().sum(1)
        passes = self.sampler.steps or int(total.max())
        for done in itertools.count(1):
            masked = self._masked()
            # By count, the passes are the same whatever the rows hold, which a sharded model needs.
            if done > passes if self.sampler.threshold is None else not masked.any():
                return
            level = (masked.sum(1).double() / total.clamp(min=1)).clamp(*self.schedule.ends)
            tokens, probabilities = self._draw(self._states(masked, level, all_rows=True))
            confidence = torch.full(masked.shape, -1.0).masked_scatter(masked, probabilities.cpu().float())
            ranks = confidence.argsort(dim=1, descending=True, stable=True).argsort(1)
            if self.sampler.threshold is None:
                chosen = ranks < (masked.sum(1) - total * (passes - done) // passes)[:, None]
            else:
                chosen = masked & ((confidence >= self.sampler.threshold) | (ranks == 0))
            self.tokens[chosen.to(tokens.device)] = tokens[chosen[masked].to(tokens.device)]
            self.after_call()

    def _reveal(self, chosen: Tensor, level: Tensor, remasked: Tensor | None = None) -> None:
        calls = bool(chosen.any())
        if calls:
            self.tokens[chosen.to(self.tokens.device)] = self._draw(self._states(chosen, level))[0]
        if remasked is not None:
            self.tokens[remasked.to(self.tokens.device)] = self.network.mask_id
        if calls:
            self.after_call()

    def _states(self, wanted: Tensor, level: Tensor, all_rows: bool = False) -> Tensor:
        """The states at the wanted positions, from a pass over only the rows that have one."""
        rows, device = wanted.any(1) | all_rows, self.tokens.device
        segments = None if self.segments is None else self.segments[rows.to(device)]
        return self.network.states(self.tokens[rows.to(device)], level[rows], segments)[wanted[rows].to(device)]

    def _draw(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """A token for each state, and the model's own probability of it."""
        tokens, probabilities = [], []
        for logits in self.network.logit_chunks(states):
            tokens.append(self.sampler.sampling.draw(logits, self.generator))
            probabilities.append(logits.softmax(-1).gather(1, tokens[-1][:, None])[:, 0])
        return torch.cat(tokens), torch.cat(probabilities)

    def _masked(self) -> Tensor:
        return (self.tokens == self.network.mask_id).cpu()

    def _uniform(self) -> Tensor:
        return torch.rand(self.tokens.shape, generator=self.generator, dtype=torch.float64)
