"""From masks to text. Positions are chosen first, and only then are their tokens drawn, in float64.

- "ancestral" (Sahoo et al. 2024) and "first_hitting" (Zheng et al. 2024) draw from the model's own distribution.
- "analytic" (Lou et al. 2024) does so for SEDD's scores.
- "confidence" (Chang et al. 2022) and "remasking" (Wang et al. 2025, with its capped rate) change the sampling
  distribution, as do a temperature, top-k and top-p.

Whatever is not the mask token is fixed, which serves prompts and infilling alike. Guidance (Ho and Salimans
2022) changes the sampling distribution too.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, get_args

import torch
from torch import Tensor

from lightning_lm.errors import UserError, require_at_least, require_choice, require_share
from lightning_lm.models.decoding import Sampling
from lightning_lm.workflows.masked_diffusion.noise_schedules import NoiseSchedule

SamplerName = Literal["ancestral", "analytic", "first_hitting", "confidence", "remasking"]
GuidanceSchedule = Literal["constant", "linear"]


class Network(Protocol):
    """With images it also has `choices`, and its methods are told each position's modality.

    One with a true `reads_all_rows` is given every row in each call, as a cache needs.
    """

    mask_id: int
    real_tokens: int

    def states(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return the states for tokens, each row's m(t), and segments."""
        ...

    def logit_chunks(self, *args: Any, **kwargs: Any) -> Iterable[Tensor]:
        """Yield the logits of states, in which they are linear."""
        ...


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
        guidance: g. The logits are (1 + g) × the network's, less g × its logits with the given tokens masked.
        guidance_schedule: g throughout, or g(1 − t).
    """

    name: SamplerName = "ancestral"
    steps: int | None = None
    threshold: float | None = None
    remask: float = 0.02
    stride: int | None = None
    sampling: Sampling = field(default_factory=Sampling)
    guidance: float = 0.0
    guidance_schedule: GuidanceSchedule = "constant"

    def __post_init__(self) -> None:
        require_choice("sampler", self.name, get_args(SamplerName))
        require_at_least(1, steps=self.steps, stride=self.stride)
        require_at_least(0, guidance=self.guidance)
        require_choice("guidance_schedule", self.guidance_schedule, get_args(GuidanceSchedule))
        require_share(threshold=self.threshold, remask=self.remask)
        if self.threshold is not None and self.name != "confidence":
            raise UserError(
                f"threshold={self.threshold} is for sampler='confidence', and the sampler is {self.name!r}."
            )

    @property
    def changes_distribution(self) -> bool:
        return self.name in ("confidence", "remasking") or self.sampling.changes_logits or self.guidance > 0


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
    places: Tensor | None = None,
    start: Sequence[int] = (),
    trajectory: bool = False,
    watch: Callable[[Tensor], None] | None = None,
) -> Samples:
    """Fill the masks of [rows, positions] tokens. A template longer than `window` is filled a stride at a time.

    `start` is the start token, which guidance leaves in place.
    """
    given = template != network.mask_id
    given[:, : len(start)] &= template[:, : len(start)] != template.new_tensor(start)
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
        layout = [None if whole is None else whole[:, view].to(template.device) for whole in (segments, places)]
        _Filling(
            network,
            schedule,
            samples.tokens[:, view],
            given[:, view],
            layout[0],
            layout[1],
            sampler,
            generator,
            after_call,
        ).run()
    return samples


@dataclass
class _Filling:
    """Fills one window in place. Random numbers and times are float64 on the CPU, whatever the device."""

    network: Network
    schedule: NoiseSchedule
    tokens: Tensor
    given: Tensor
    segments: Tensor | None
    places: Tensor | None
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
        log_totals = torch.cat([logits.logsumexp(-1) for logits in self._logits(states, masked)]).cpu().double()
        network: Any = self.network
        choices = network.real_tokens if self.places is None else network.choices(self.places.cpu()[masked] > 0)
        revealed = self._uniform()[masked] < share * log_totals.exp() / choices
        chosen = masked.masked_scatter(masked, revealed)
        self.tokens[chosen.to(self.tokens.device)] = self._draw(states[revealed.to(states.device)], chosen)[0]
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
            tokens, probabilities = self._draw(self._states(masked, level, all_rows=True), masked)
            confidence = torch.full(masked.shape, -1.0, dtype=torch.float32)
            confidence[masked] = probabilities.cpu().float()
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
            self.tokens[chosen.to(self.tokens.device)] = self._draw(self._states(chosen, level), chosen)[0]
        if remasked is not None:
            self.tokens[remasked.to(self.tokens.device)] = self.network.mask_id
        if calls:
            self.after_call()

    def _states(self, wanted: Tensor, level: Tensor, all_rows: bool = False) -> Tensor:
        """The states at the wanted positions, from a pass over only the rows that have one."""
        rows = wanted.any(1) | (all_rows or getattr(self.network, "reads_all_rows", False))
        index, level, wanted = (
            rows.nonzero()[:, 0].to(self.tokens.device),
            level[rows],
            wanted[rows].to(self.tokens.device),
        )
        if not (self.sampler.guidance and self.given.any()):
            return self._pass(self.tokens[index], level, index)[wanted]
        unprompted = self.tokens.masked_fill(self.given, self.network.mask_id)
        both = self._pass(torch.cat([self.tokens[index], unprompted[index]]), level.repeat(2), index.repeat(2))
        share = 1 - self.schedule.time(level) if self.sampler.guidance_schedule == "linear" else torch.ones_like(level)
        g = (self.sampler.guidance * share).to(both)[:, None, None]
        # Guided as states, the logits are never −inf − (−inf).
        return ((1 + g) * both[: len(index)] - g * both[len(index) :])[wanted]

    def _pass(self, tokens: Tensor, level: Tensor, rows: Tensor) -> Tensor:
        places = {} if self.places is None else {"places": self.places[rows]}
        return self.network.states(tokens, level, None if self.segments is None else self.segments[rows], **places)

    def _logits(self, states: Tensor, at: Tensor) -> Iterable[Tensor]:
        if self.places is None:
            return self.network.logit_chunks(states)
        return self.network.logit_chunks(states, self.places[at.to(self.places.device)] > 0)

    def _draw(self, states: Tensor, at: Tensor) -> tuple[Tensor, Tensor]:
        """A token for each state, and the model's own probability of it."""
        tokens, probabilities = [], []
        for logits in self._logits(states, at):
            tokens.append(self.sampler.sampling.draw(logits, self.generator))
            probabilities.append(logits.softmax(-1).gather(1, tokens[-1][:, None])[:, 0])
        return torch.cat(tokens), torch.cat(probabilities)

    def _masked(self) -> Tensor:
        return (self.tokens == self.network.mask_id).cpu()

    def _uniform(self) -> Tensor:
        return torch.rand(self.tokens.shape, generator=self.generator, dtype=torch.float64)
