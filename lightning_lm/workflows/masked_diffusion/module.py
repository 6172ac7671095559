"""A masked diffusion language model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lightning_lm.data import tokenizers
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.models.decoding import Sampling
from lightning_lm.models.loading import load_config, model_revision
from lightning_lm.models.loss import chunked_cross_entropy
from lightning_lm.models.modes import evaluating
from lightning_lm.models.sharding import call_gathered
from lightning_lm.randomness import derive_seed
from lightning_lm.settings import differences
from lightning_lm.training.checkpoint_files import read_outline
from lightning_lm.training.checkpoint_format import CheckpointRecord
from lightning_lm.training.metrics_log import log_table
from lightning_lm.training.module import BaseModule
from lightning_lm.training.run_lookup import find_checkpoint
from lightning_lm.workflows.masked_diffusion import noise as keyed
from lightning_lm.workflows.masked_diffusion import page, prompts, samplers
from lightning_lm.workflows.masked_diffusion.backbone import Backbone
from lightning_lm.workflows.masked_diffusion.bound import BoundMetrics
from lightning_lm.workflows.masked_diffusion.coordinate_check import WIDTHS, CoordinateCheck, check_coordinates
from lightning_lm.workflows.masked_diffusion.denoiser import Denoiser
from lightning_lm.workflows.masked_diffusion.mup_scaling import scaled_groups
from lightning_lm.workflows.masked_diffusion.noise_schedules import NoiseName, NoiseSchedule
from lightning_lm.workflows.masked_diffusion.objective import Levels, Objective, Parameterization, TimeSampling
from lightning_lm.workflows.masked_diffusion.samplers import Sampler, SamplerName, Samples

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_EVALUATION_SEED = 0  # The same noise for every run, so that runs differ by their models alone.
_FEWEST_DRAWS_FOR_ONE_ROW = 16
_SHOWN_STEPS = 64
# A network trained with one value of these means something else under another.
_MEANING = ("parameterization", "time_conditioning", "mup_base_width", "head_size")


class Noise(NamedTuple):
    levels: Levels
    masked: Tensor


class MaskedDiffusionModule(BaseModule):
    """By default SUBS in continuous time, on a DiT of 4 blocks and width 128. `val/perplexity` is an upper bound.

    Args:
        layers: Blocks of the DiT.
        width: Its width.
        head_size: The size of each attention head. By default 32.
        condition_width: The width of its time embedding.
        dropout: By default 0, or as the pretrained model's config says.
        time_conditioning: Tell the network the time.
        mup_base_width: Use muP, so that the learning rate that is best at this width stays so at any other.
        mdlm_checkpoint: A `.ckpt` or safetensors in MDLM's layout, to take the DiT's weights from.
        pretrained: A Hugging Face masked LM, in place of the DiT.
        revision: Its branch, tag or commit.
        parameterization: What the network's outputs mean, and so the loss.
        diffusion_steps: T, for discrete time. By default time is continuous.
        noise: The noise schedule.
        sigma_min: Of the "linear" and "geometric" schedules.
        sigma_max: Of those schedules.
        noise_power: Of the "polynomial" schedule.
        time_sampling: Times evenly spaced over each step's rows, ln m uniform, or exactly k of n tokens masked.
        min_snr_gamma: Train with soft-min-SNR weights (usually 5). The training loss is then no bound.
        eval_draws: Draws of noise for each row of an evaluation.
        sampler: The default sampler: "analytic" for SEDD, and otherwise "ancestral".
        sampling_steps: Its steps. By default `diffusion_steps`, or one for each position.
    """

    RESUMABLE = BaseModule.RESUMABLE | {"eval_draws", "sampler", "sampling_steps", "revision", "mdlm_checkpoint"}
    report_sections = (page.bound_section, page.unmasking_section)

    def __init__(
        self,
        layers: int | None = None,
        width: int | None = None,
        head_size: int | None = None,
        condition_width: int = 128,
        dropout: float | None = None,
        time_conditioning: bool = False,
        mup_base_width: int | None = None,
        mdlm_checkpoint: str | Path | None = None,
        pretrained: str | Path | None = None,
        revision: str | None = None,
        parameterization: Parameterization = "subs",
        diffusion_steps: int | None = None,
        noise: NoiseName = "loglinear",
        sigma_min: float = 1e-4,
        sigma_max: float = 20.0,
        noise_power: float = 1.0,
        time_sampling: TimeSampling = "stratified",
        min_snr_gamma: float | None = None,
        eval_draws: int = 1,
        sampler: SamplerName | None = None,
        sampling_steps: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_at_least(1, eval_draws=eval_draws, sampling_steps=sampling_steps)
        schedule = NoiseSchedule(noise, sigma_min, sigma_max, noise_power)
        self.objective = Objective(
            schedule, parameterization, diffusion_steps, time_sampling, min_snr_gamma, time_conditioning
        )
        self.backbone = Backbone(**{field.name: self.hparams[field.name] for field in fields(Backbone)})
        default = sampler or ("analytic" if parameterization == "sedd" else "ancestral")
        self.sampler = self._suitable(Sampler(default, sampling_steps or diffusion_steps))
        self.bound = BoundMetrics()
        self.denoiser: Denoiser
        self.window: int
        self._mup_shapes: dict[str, Any] = {}

    # Building.

    def pretrained_tokenizer(self) -> PreTrainedTokenizerBase | None:
        if self.backbone.pretrained is None:
            return None
        source = self.backbone.pretrained, self.backbone.revision, self.trust_remote_code
        load_config(*source)  # An unknown name is reported as a model's.
        return tokenizers.load_tokenizer(*source)

    def build_model(self, saved: CheckpointRecord | None) -> nn.Module:
        self._start_tokens = tokenizers.start_tokens(self.tokenizer)
        if saved is None and (run := self.hparams["init_from"]) is not None:
            theirs = read_outline(find_checkpoint(run))["hyper_parameters"]
            if changed := differences("", {name: theirs.get(name) for name in _MEANING[2:]}, self.hparams):
                raise UserError(f"init_from={run!r} has another model: {changed[0]}. Give this run the same.")
        self.window = saved.architecture["window"] if saved else self.data.block_size
        if (name := self.backbone.pretrained) is None:
            self.denoiser, self._mup_shapes = self.backbone.dit(self.tokenizer, imports=saved is None)
            return self.denoiser.model
        config = saved.architecture["config"] if saved else None
        self.denoiser = self.backbone.masked_lm(self.tokenizer, config, self.trust_remote_code)
        if saved is None:
            self.revisions[name] = model_revision(name, self.backbone.revision)
        self.denoiser.check_rows(max(self.window, getattr(self.data, "block_size", 0)))
        return self.denoiser.model

    def architecture(self) -> dict[str, Any]:
        config = self.denoiser.model.config.to_json_string(use_diff=False) if self.backbone.pretrained else None
        return {"window": self.window, "config": config}

    def changes_since(self, checkpoint: dict[str, Any], resuming: bool) -> list[str]:
        meaning = {name: checkpoint["hyper_parameters"][name] for name in _MEANING}
        return super().changes_since(checkpoint, resuming) or differences("model.", meaning, self.hparams)

    def parameter_groups(self) -> list[dict[str, Any]]:
        groups, sgd = super().parameter_groups(), self.optimizer_settings.name == "sgd"
        return scaled_groups(self.denoiser.model, self._mup_shapes, groups, sgd) if self._mup_shapes else groups

    def check_coordinates(self, data: Any, widths: Sequence[int] = WIDTHS) -> CoordinateCheck:
        """muP's coordinate check of this module's DiT and loss, on the first rows of `data`."""
        if self.backbone.pretrained:
            raise UserError("muP is for the DiT, and pretrained names a masked LM. Check a recipe without it.")
        data.setup("fit")

        def build(**changes: Any) -> MaskedDiffusionModule:
            module = type(self)(
                **{**self.hparams, "mdlm_checkpoint": None, "init_from": None, "compile": False, **changes}
            )
            module.build_for(data)
            return module

        return check_coordinates(build, data, widths)

    # Losses.

    def on_before_batch_transfer(self, batch: dict[str, Any], dataloader_idx: int) -> dict[str, Any]:
        return self.with_noise(batch, self.trainer.training)

    def with_noise(self, batch: dict[str, Any], training: bool) -> dict[str, Any]:
        """A CPU batch with `maskable`, each row's `counts` of scored tokens, and `noise` for each draw."""
        maskable = batch["attention_mask"].bool() & ~batch.get("fixed", torch.tensor(False))
        for start in self._start_tokens:  # It is given, as it is to a causal model.
            maskable &= (batch["position_ids"] > 0) | (batch["input_ids"] != start)
        # Filler's cost is part of the bound, but as tokens it would dilute it.
        counts = (maskable & ~batch.get("filler", torch.tensor(False))).sum(1)
        positions = batch["run_positions"] if len(batch["run_positions"]) else torch.zeros(1, dtype=torch.long)
        objective = self.objective if training else self.objective.for_evaluation()
        draws, noise = 1 if training else self.hparams["eval_draws"], []
        if self._trainer is not None and self.trainer.predicting:
            draws = max(draws, _FEWEST_DRAWS_FOR_ONE_ROW)
        for draw in range(draws):
            if training:
                rows_per_step = self.data.rows_per_batch * self.trainer.accumulate_grad_batches
                uniform = keyed.stratified_over_steps(positions, len(self.data.rows["train"]), rows_per_step, self.seed)
            else:
                uniform = keyed.evenly_spread(positions, draw, draws, _EVALUATION_SEED)
            levels = objective.levels(uniform, maskable.sum(1))
            key = (self.seed, "masks") if training else (_EVALUATION_SEED, "evaluation masks", draw)
            masked = objective.mask(levels, keyed.token_uniforms(positions, maskable, *key), maskable)
            # Not every device has float64.
            noise.append(Noise(Levels._make(x.float() if x.is_floating_point() else x for x in levels), masked))
        return {**batch, "maskable": maskable, "counts": counts, "noise": noise}

    def masked_states(self, batch: dict[str, Any], noise: Noise) -> Tensor:
        """The states of the masked positions."""
        tokens = batch["input_ids"].masked_fill(noise.masked, self.denoiser.mask_id)
        segments = batch["segments"] if batch["needs_mask"] or batch["padded"] else None
        positions = batch["position_ids"] if batch["needs_mask"] else None
        return self.denoiser.states(tokens, noise.levels.masked, segments, positions)[noise.masked]

    def summed_loss(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        noise = batch["noise"][0]

        def loss() -> Tensor:
            if self.objective.parameterization != "subs":
                return self._weighted_costs(batch, noise)[0].sum()
            weights = noise.levels.weight[:, None].expand_as(noise.masked)[noise.masked]
            states, targets = self.masked_states(batch, noise), batch["input_ids"][noise.masked]
            return chunked_cross_entropy(states, self.denoiser.head, targets, weights)[0]

        prior = batch["maskable"].sum() * self.objective.prior_cost(self.denoiser.real_tokens)
        return call_gathered(self.model, loss) + prior, batch["counts"].sum()

    def _weighted_costs(self, batch: dict[str, Any], noise: Noise) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each masked position: its part of the bound, its cross-entropy, whether it was guessed, and its time."""
        rows = noise.masked.nonzero()[:, 0]
        levels = Levels._make(values[rows] for values in noise.levels)
        summaries = self.denoiser.logit_summaries(self.masked_states(batch, noise), batch["input_ids"][noise.masked])
        target, log_total, mask_logit, hits = summaries
        costs = self.objective.costs(levels, target, log_total, mask_logit, self.denoiser.real_tokens)
        return levels.weight * costs, log_total - target, hits, levels.time

    def _row_bounds(self, batch: dict[str, Any], record: bool) -> Tensor:
        """Each row's NELBO, summed over its tokens and averaged over the draws."""
        prior = self.objective.for_evaluation().prior_cost(self.denoiser.real_tokens)
        bounds = batch["maskable"].sum(1) * prior
        for noise in batch["noise"]:
            costs, *by_token = call_gathered(self.model, partial(self._weighted_costs, batch, noise))
            spread = torch.zeros_like(noise.masked, dtype=costs.dtype).masked_scatter(noise.masked, costs)
            bounds = bounds + spread.sum(1) / len(batch["noise"])
            if record:
                self.bound.add_masked_tokens(*by_token)
        return bounds

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        self.bound.add_rows(self._row_bounds(batch, record=True), batch["counts"])

    def evaluation_metrics(self, split: str) -> dict[str, Any]:
        if not self.trainer.sanity_checking and self.trainer.loggers:
            log_table(self.trainer, "unmasking", self._one_unmasking(), large=True)
        hidden = getattr(self.data, "hides_lengths", self.data.hparams.get("join"))
        return {**self.bound.take(split), f"{split}/lengths_given": float(not hidden)}

    def predict_step(self, batch: dict[str, Any], batch_idx: int) -> list[dict[str, Any]]:
        """Each row's text with its bound for each token: an estimate from `eval_draws` draws, and 16 at least."""
        counts = batch["counts"]
        bounds = (self._row_bounds(batch, record=False) / counts).tolist()
        texts = [
            tokenizers.decode(self.tokenizer, ids[real > 0].tolist())
            for ids, real in zip(batch["input_ids"], batch["attention_mask"], strict=True)
        ]
        columns = batch["run_positions"].tolist(), texts, counts.tolist(), bounds
        return [dict(zip(("row", "text", "tokens", "nelbo"), row, strict=True)) for row in zip(*columns, strict=False)]

    # Sampling. With several ranks, all must call these with the same arguments.

    def sample(self, template: Tensor, sampler: Sampler | None = None, seed: int = 0, **options: Any) -> Samples:
        """Fill the `denoiser.mask_id`s of [rows, positions] tokens. `options` are those of `samplers.sample`."""
        arguments = (
            self.denoiser,
            self.objective.schedule,
            template.to(self.device),
            self._suitable(sampler or self.sampler),
        )
        generator = torch.Generator().manual_seed(seed)
        with evaluating(self.model):
            return call_gathered(
                self.model, lambda: samplers.sample(*arguments, generator, **{"window": self.window, **options})
            )

    def generate(
        self,
        prompt: str = "",
        count: int = 1,
        length: int | None = None,
        sampling: Sampling | None = None,
        seed: int = 0,
        watch: Callable[[list[str]], None] | None = None,
        **sampler_settings: Any,
    ) -> list[str]:
        """`count` texts. Each [MASK] in the prompt is one token to fill in, and `length` more tokens follow it.

        `sampler_settings` change fields of the default `Sampler`. `watch` gets the texts after each network call.
        """
        require_at_least(1, count=count, length=length)
        mask_id = self.denoiser.mask_id
        template = torch.tensor([prompts.template_of(self.tokenizer, prompt, length, self.window, mask_id)] * count)
        sampler = replace(self.sampler, sampling=sampling or Sampling(), **sampler_settings)

        def texts(tokens: Tensor) -> list[str]:
            return [prompts.text_of(self.tokenizer, row, template[0].tolist(), mask_id) for row in tokens.tolist()]

        shown = None if watch is None else lambda tokens: watch(texts(tokens))
        return texts(self.sample(template, sampler, seed, watch=shown).tokens)

    def sample_tokens(
        self, count: int, length: int | None, sampling: Sampling, seed: int
    ) -> tuple[list[list[int]], dict[str, Any]]:
        """Unprompted samples with the sampler's settings, for `SampleQuality`."""
        sampler, length = replace(self.sampler, sampling=sampling), length or self.window
        blank = torch.tensor(
            [prompts.template_of(self.tokenizer, "", length, self.window, self.denoiser.mask_id)[:length]] * count
        )
        parts = [
            self.sample(rows, sampler, derive_seed(seed, part))
            for part, rows in enumerate(blank.split(max(1, 2**14 // length)))
        ]
        steps = None if sampler.name == "first_hitting" else sampler.steps or min(length, self.window)
        settings = {"sampler": sampler.name, "steps": steps, **asdict(sampling)}
        settings |= {"changes_law": sampler.changes_law, "network_calls": sum(part.network_calls for part in parts)}
        return [row for part in parts for row in part.tokens.tolist()], settings

    def fill_continuations(self, starts: Sequence[list[int]], lengths: Sequence[int], passes: int) -> list[list[int]]:
        """For `GenerationMetrics`: each prompt's continuation, one token a pass, the most confident argmax first."""
        rows = [
            torch.tensor(start + [self.denoiser.mask_id] * length)
            for start, length in zip(starts, lengths, strict=True)
        ]
        real = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        segments = None if real.all() else real.to(self.device)
        # An argmax of normalized scores is well defined, so this serves SEDD too.
        arguments = self.denoiser, self.objective.schedule, pad_sequence(rows, batch_first=True).to(self.device)
        greedy = Sampler("confidence", passes, sampling=Sampling(temperature=0))
        filled = call_gathered(
            self.model, lambda: samplers.sample(*arguments, greedy, torch.Generator(), segments=segments)
        )
        return [
            tokens[len(start) : len(row)]
            for tokens, start, row in zip(filled.tokens.tolist(), starts, rows, strict=True)
        ]

    def _suitable(self, sampler: Sampler) -> Sampler:
        if (sampler.name == "analytic") != (self.objective.parameterization == "sedd"):
            raise UserError(
                f"sampler={sampler.name!r} does not fit parameterization={self.objective.parameterization!r}: SEDD "
                "gives scores, which only 'analytic' reads, and the others give probabilities. Leave the sampler unset."
            )
        return sampler

    def _one_unmasking(self) -> list[dict[str, Any]]:
        mask_id = self.denoiser.mask_id
        blank = torch.tensor([prompts.template_of(self.tokenizer, "", None, self.window, mask_id)])
        sampler = replace(self.sampler, steps=min(self.sampler.steps or self.window, _SHOWN_STEPS))
        samples = self.sample(blank, sampler, trajectory=True)
        return prompts.unmasking_rows(self.tokenizer, torch.cat(samples.trajectory or []).cpu(), mask_id)
