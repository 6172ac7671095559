"""The NELBO of absorbing diffusion: SUBS (Sahoo et al. 2024), D3PM (Austin et al. 2021), SEDD (Lou et al. 2024).

Every loss here is (a row's weight) × (a masked position's cost). Unlike MDLM's code, the bound has its end terms, so
it holds for schedules that start above m = 0 or stop short of m = 1:

- what is still masked at t = 0 is reconstructed in one pass. A share m(0) of the rows estimates that cost;
- what is never masked is drawn uniformly, at a cost of (1 − m(1)) ln K a token.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from lightning_lm.errors import UserError, require_at_least, require_choice
from lightning_lm.workflows.masked_diffusion.noise_schedules import NoiseSchedule

Parameterization = Literal["subs", "d3pm", "sedd"]
TimeSampling = Literal["stratified", "importance", "count"]

# ln m has no lower end, so importance sampling stops here and the reconstruction term covers the rest.
_LEAST_SAMPLED = 1e-3


class Levels(NamedTuple):
    """For each row, in float64."""

    time: Tensor
    masked: Tensor  # m(t)
    masked_next: Tensor  # m(s) after one reverse step; m(t) in continuous time.
    weight: Tensor
    reconstructs: Tensor


@dataclass(frozen=True)
class Objective:
    """See `MaskedDiffusionModule` for the settings."""

    schedule: NoiseSchedule
    parameterization: Parameterization = "subs"
    steps: int | None = None
    time_sampling: TimeSampling = "stratified"
    min_snr_gamma: float | None = None
    time_conditioning: bool = False

    def __post_init__(self) -> None:
        require_choice("parameterization", self.parameterization, get_args(Parameterization))
        require_choice("time_sampling", self.time_sampling, get_args(TimeSampling))
        require_at_least(1, diffusion_steps=self.steps)
        require_at_least(1e-6, min_snr_gamma=self.min_snr_gamma)
        sedd = self.parameterization == "sedd"
        conflicts = {
            "parameterization='sedd' needs time_conditioning=True, since its scores depend on the time": (
                sedd and not self.time_conditioning
            ),
            "parameterization='sedd' has a bound in continuous time only: unset diffusion_steps": sedd and self.steps,
            "time_sampling='importance' is for continuous time: unset diffusion_steps": (
                self.time_sampling == "importance" and self.steps
            ),
            "time_sampling='count' needs parameterization='subs', no diffusion_steps and no time_conditioning": (
                self.time_sampling == "count" and not self.ignores_time
            ),
            "min_snr_gamma needs parameterization='subs', no diffusion_steps, and a time_sampling other than 'count'": (
                self.min_snr_gamma and (self.parameterization != "subs" or self.steps or self.time_sampling == "count")
            ),
        }
        for message, applies in conflicts.items():
            if applies:
                raise UserError(f"{message}.")

    @property
    def ignores_time(self) -> bool:
        """Whether the bound depends on how many tokens are masked, and on nothing else."""
        return self.parameterization == "subs" and not self.steps and not self.time_conditioning

    def for_evaluation(self) -> "Objective":
        """The bound itself, by its estimator with the least variance."""
        sampling: TimeSampling = "count" if self.ignores_time else "stratified"
        return Objective(self.schedule, self.parameterization, self.steps, sampling, None, self.time_conditioning)

    def for_blocks(self) -> "Objective":
        """Return the objective of each block. Drawing a time would leave many small blocks with no mask at all."""
        if not self.ignores_time or self.time_sampling == "importance" or self.min_snr_gamma:
            raise UserError(
                "diffusion_block masks exactly k of each block's tokens, so it needs parameterization='subs', and no "
                "diffusion_steps, time_conditioning, min_snr_gamma or time_sampling='importance'. Unset those."
            )
        return self.for_evaluation()

    def levels(self, uniform: Tensor, maskable: Tensor) -> Levels:
        """Each row's level of noise, from a number in [0, 1) and its count of tokens that may be masked."""
        if self.time_sampling == "count":  # Exactly k of n, with k uniform on 1..n.
            tokens = maskable.clamp(min=1)
            masked = ((uniform * tokens).floor() + 1) / tokens
            return Levels(self.schedule.time(masked), masked, masked, 1 / masked, torch.zeros_like(uniform).bool())

        first, last = self.schedule.ends
        first = max(first, _LEAST_SAMPLED) if self.time_sampling == "importance" else first
        reconstructs = uniform < first
        time = 1 - ((1 - uniform) / (1 - first)).clamp(max=1 - 1e-12)
        if self.steps:
            time = ((time * self.steps).floor() + 1) / self.steps
            masked, masked_next = self.schedule.masked(time), self.schedule.masked((time - 1 / self.steps).clamp(min=0))
            weight = self.steps * (masked - masked_next) / masked
        elif self.time_sampling == "importance":
            masked = masked_next = first * (last / first) ** time
            weight = torch.full_like(masked, math.log(last / first))
        else:
            masked = masked_next = self.schedule.masked(time)
            weight = self.schedule.rate(time) / masked
        if self.min_snr_gamma:
            weight = weight * masked / (masked + (1 - masked) / self.min_snr_gamma)

        masked = masked.masked_fill(reconstructs, first)
        weight = (weight / (1 - first)).masked_fill(reconstructs, 1 / max(first, 1e-300))
        time = self.schedule.time(masked) if self.time_sampling == "importance" else time.masked_fill(reconstructs, 0)
        return Levels(time, masked, masked_next, weight, reconstructs)

    def mask(self, levels: Levels, uniform: Tensor, maskable: Tensor) -> Tensor:
        """Which positions are masked, from a number in [0, 1) for each."""
        if self.time_sampling != "count":
            return maskable & (uniform < levels.masked[:, None])
        ranks = uniform.masked_fill(~maskable, 2).argsort(1).argsort(1)
        return maskable & (ranks < (levels.masked * maskable.sum(1)).round()[:, None])

    def prior_cost(self, real_tokens: int) -> float:
        """Return the prior term of the bound for each token, masked or not."""
        return 0.0 if self.time_sampling == "count" else (1 - self.schedule.ends[1]) * math.log(real_tokens)

    def costs(
        self, levels: Levels, target: Tensor, log_total: Tensor, mask_logit: Tensor, real_tokens: int | Tensor
    ) -> Tensor:
        """Each masked position's cost, with `levels` given for each position.

        Args:
            levels: Of the position's row.
            target: The true token's logit.
            log_total: ln Σ exp(logit) over the real tokens.
            mask_logit: The mask token's logit, which only D3PM reads.
            real_tokens: K, or each position's own.
        """
        cross_entropy = log_total - target
        if self.parameterization == "subs":
            return cross_entropy
        if self.parameterization == "sedd":  # The score entropy over ρ. The weight has σ′ρ = m′/m.
            log_k = torch.as_tensor(real_tokens).to(log_total).log()
            costs = torch.exp(log_total - log_k) - (target - log_k) - 1
        else:
            costs = self._d3pm_costs(levels, cross_entropy, mask_logit - log_total)
        return torch.where(levels.reconstructs, cross_entropy, costs)

    def _d3pm_costs(self, levels: Levels, cross_entropy: Tensor, mask_odds: Tensor) -> Tensor:
        now, then = levels.masked.clamp(min=1e-12), levels.masked_next
        on_mask = torch.sigmoid(mask_odds)
        spread = torch.log1p(on_mask * (1 - now) / now)
        revealed = spread + cross_entropy + torch.nn.functional.softplus(mask_odds)
        if not self.steps:  # The limit of many steps.
            return revealed - on_mask / (now + on_mask * (1 - now))
        # A − C as one logarithm: their difference is tiny when the steps are many. At s = 0 its factor is 0.
        gap, floor = (now - then).clamp(min=1e-12), then.clamp(min=1e-12)
        stays = -torch.log1p(on_mask * gap / (floor * (now + on_mask * (1 - now))))
        return revealed + then / gap * stays
