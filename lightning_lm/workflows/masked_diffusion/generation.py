"""What a trained diffusion model can make: texts and continuations.

With several ranks, all must call these with the same arguments.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_lm.errors import UserError, require_at_least, require_known_settings
from lightning_lm.models.decoding import Sampling, as_prompts
from lightning_lm.models.modes import device_of, evaluating
from lightning_lm.models.sharding import call_gathered
from lightning_lm.randomness import derive_seed
from lightning_lm.ranks import stopping_point
from lightning_lm.workflows.masked_diffusion import prompts, samplers
from lightning_lm.workflows.masked_diffusion.denoiser import Denoiser
from lightning_lm.workflows.masked_diffusion.framing import RowStyle
from lightning_lm.workflows.masked_diffusion.images.modalities import Modalities
from lightning_lm.workflows.masked_diffusion.images.pictures import ImageSetup
from lightning_lm.workflows.masked_diffusion.objective import Objective
from lightning_lm.workflows.masked_diffusion.samplers import Sampler, Samples

_SHOWN_STEPS = 64
TOKENS_AT_ONCE = 2**14
_GREEDY = Sampling(temperature=0)


class Generation:
    """A part of `MaskedDiffusionModule`, which has these attributes."""

    denoiser: Denoiser
    objective: Objective
    sampler: Sampler
    tokenizer: Any
    window: int | None  # The most tokens in a training row. An export may not record it.
    was_prompted: bool  # What an export records of `prompt_column`.
    images: ImageSetup | None
    modalities: Modalities
    trained_on: dict[str, Any]

    @property
    def row_style(self) -> RowStyle:
        raise NotImplementedError

    @property
    def start_tokens(self) -> list[int]:
        return self.row_style.start(self.tokenizer)

    def sample(self, template: Tensor, sampler: Sampler | None = None, seed: int = 0, **options: Any) -> Samples:
        """Fill the `denoiser.mask_id`s of [rows, positions] tokens. `options` are those of `samplers.sample`."""
        model, generator = self.denoiser.model, torch.Generator().manual_seed(seed)
        if self.images and "places" not in options:
            raise UserError("This model is of text and images. Use fill, draw, caption or inpaint.")
        template, sampler = template.to(device_of(model)), self._suitable(sampler or self.sampler)
        if sampler.guidance:
            self._require_trained_for(sampler.guidance)
        options = {"window": self.window, "start": self.start_tokens, **options}
        arguments = self.denoiser, self.objective.schedule, template, sampler, generator
        with evaluating(model):
            return call_gathered(model, lambda: samplers.sample(*arguments, **options))

    def sampler_with(self, sampling: Sampling | None = None, sampler: str | None = None, **settings: Any) -> Sampler:
        """Return the default sampler, or the one named, with `settings` as fields of `Sampler` or `Sampling`."""
        of_sampling = [field.name for field in fields(Sampling)]
        of_sampler = [field.name for field in fields(Sampler) if field.name not in ("name", "sampling")]
        require_known_settings(settings, of_sampling + of_sampler)
        sampling = Sampling.changed(sampling, {key: settings.pop(key) for key in of_sampling if key in settings})
        name: Any = sampler or self.sampler.name
        return replace(self.sampler, name=name, sampling=sampling, **settings)

    def _suitable(self, sampler: Sampler) -> Sampler:
        if (sampler.name == "analytic") != (self.objective.parameterization == "sedd"):
            raise UserError(
                f"sampler={sampler.name!r} does not fit parameterization={self.objective.parameterization!r}: SEDD "
                "gives scores, which only 'analytic' reads, and the others give probabilities. Leave the sampler unset."
            )
        return sampler

    @property
    def never_masked_prompts(self) -> bool:
        """Whether the model was trained with `prompt_column`."""
        return self.was_prompted or bool(self.trained_on.get("prompt_column"))

    def _require_trained_for(self, guidance: float) -> None:
        """Guidance asks what the model would write without its given tokens, so training must have hidden those."""
        if self.images and not self.modalities.modality_dropout:
            raise UserError(
                f"guidance={guidance} needs a model that was trained with modality_dropout above 0, such as 0.1. "
                "Set guidance to 0, or train with it."
            )
        if self.never_masked_prompts:
            raise UserError(
                f"guidance={guidance} masks the prompt, which a model trained with prompt_column has never seen "
                "masked. Set guidance to 0."
            )

    def _greedily(self, template: Tensor, passes: int, **options: Any) -> Tensor:
        """The most confident argmax first. An argmax of normalized scores is well defined, so this serves SEDD too."""
        model, greedy = self.denoiser.model, Sampler("confidence", passes, sampling=_GREEDY)
        arguments = self.denoiser, self.objective.schedule, template.to(device_of(model)), greedy, torch.Generator()
        with evaluating(model):
            return call_gathered(model, lambda: samplers.sample(*arguments, **options)).tokens

    def generate(
        self,
        prompt: str | Sequence[str] = "",
        count: int = 1,
        length: int | None = None,
        sampling: Sampling | None = None,
        seed: int = 0,
        watch: Callable[[list[str]], None] | None = None,
        **settings: Any,
    ) -> list[str]:
        """Return `count` texts for each prompt. Each [MASK] in it is a token to fill in, and `length` more follow it.

        `settings` are those of `sampler_with`. `watch` gets the texts after each network call.
        """
        require_at_least(1, count=count, length=length)
        sampler, mask_id = self.sampler_with(sampling, **settings), self.denoiser.mask_id
        rows = [
            prompts.template_of(self.tokenizer, self.start_tokens, one, length, self.window, mask_id)
            for one in as_prompts(prompt)
        ]
        return [text for row in rows for text in self._filled(torch.tensor([row] * count), sampler, seed, watch)]

    def _filled(
        self, template: Tensor, sampler: Sampler, seed: int, watch: Callable[[list[str]], None] | None
    ) -> list[str]:
        mask_id = self.denoiser.mask_id

        def texts(tokens: Tensor) -> list[str]:
            return [
                prompts.text_of(self.tokenizer, self.start_tokens, row, template[0].tolist(), mask_id)
                for row in tokens.tolist()
            ]

        shown = None if watch is None else lambda tokens: watch(texts(tokens))
        return texts(self.sample(template, sampler, seed, watch=shown).tokens)

    def sample_tokens(
        self, count: int, length: int | None, sampling: Sampling, seed: int
    ) -> tuple[list[list[int]], dict[str, Any]]:
        """Unprompted samples with the sampler's settings, for `SampleQuality`."""
        row = prompts.template_of(self.tokenizer, self.start_tokens, "", length, self.window, self.denoiser.mask_id)[
            :length
        ]
        sampler, length = self.sampler_with(sampling), len(row)
        blank = torch.tensor([row] * count)
        parts = []
        for index, rows in enumerate(blank.split(max(1, TOKENS_AT_ONCE // length))):
            stopping_point()
            parts.append(self.sample(rows, sampler, derive_seed(seed, index)))
        steps = None if sampler.name == "first_hitting" else sampler.steps or min(length, self.window or length)
        settings = {"sampler": sampler.name, "steps": steps, **asdict(sampling)}
        settings |= {
            "changes_law": sampler.changes_distribution,
            "network_calls": sum(part.network_calls for part in parts),
        }
        return [row for part in parts for row in part.tokens.tolist()], settings

    def fill_continuations(self, starts: Sequence[list[int]], lengths: Sequence[int], passes: int) -> list[list[int]]:
        """Return each prompt's greedy continuation, filled in one token a pass, for `GenerationMetrics`."""
        if self.images:
            raise UserError(
                "GenerationMetrics measures the extraction of text, and this model also has images. Remove it."
            )
        masks = [[self.denoiser.mask_id] * length for length in lengths]
        rows = [torch.tensor(start + blank) for start, blank in zip(starts, masks, strict=True)]
        real = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        filled = self._greedily(pad_sequence(rows, batch_first=True), passes, segments=None if real.all() else real)
        return [tokens[len(start) : len(row)] for tokens, start, row in zip(filled.tolist(), starts, rows, strict=True)]

    def _one_unmasking(self) -> list[dict[str, Any]]:
        mask_id = self.denoiser.mask_id
        blank = torch.tensor([prompts.template_of(self.tokenizer, self.start_tokens, "", None, self.window, mask_id)])
        sampler = replace(self.sampler, steps=min(self.sampler.steps or blank.shape[1], _SHOWN_STEPS))
        samples = self.sample(blank, sampler, trajectory=True)
        return prompts.unmasking_rows(self.tokenizer, torch.cat(samples.trajectory or []).cpu(), mask_id)
