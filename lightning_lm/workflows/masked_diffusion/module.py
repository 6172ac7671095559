"""A masked diffusion model of text, or of text and images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from lightning_lm.capabilities import MarksAnswers
from lightning_lm.data import tokenizers
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.evaluation.extraction.sequences import unpadded_rows
from lightning_lm.lightning_internals import attached_trainer
from lightning_lm.models.sharding import call_gathered
from lightning_lm.models.tuning.lora import (
    FullOrLora,
    chosen_lora,
    lora_run_name,
    merged_copy,
)
from lightning_lm.ranks import gathered
from lightning_lm.runs.checkpoints.files import with_migrated_arguments
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.training.metrics_log import log_at_once, log_table
from lightning_lm.training.module import BaseModule
from lightning_lm.training.progress import ends_step, total_steps
from lightning_lm.workflows.masked_diffusion import costs, exports, report
from lightning_lm.workflows.masked_diffusion import noise as keyed
from lightning_lm.workflows.masked_diffusion.added_weights import save_with_added_weights
from lightning_lm.workflows.masked_diffusion.backbone import Backbone
from lightning_lm.workflows.masked_diffusion.batches import DiffusionBatch, NoisyBatch
from lightning_lm.workflows.masked_diffusion.blocks.batches import first_prompt, in_blocks
from lightning_lm.workflows.masked_diffusion.blocks.trade_off import trade_off
from lightning_lm.workflows.masked_diffusion.bound import BoundMetrics
from lightning_lm.workflows.masked_diffusion.building import Building
from lightning_lm.workflows.masked_diffusion.coordinate_check import WIDTHS, CoordinateCheck, check_coordinates
from lightning_lm.workflows.masked_diffusion.images import image_report
from lightning_lm.workflows.masked_diffusion.images.modalities import Modalities, ModalityLosses
from lightning_lm.workflows.masked_diffusion.noise_schedules import NoiseName, NoiseSchedule
from lightning_lm.workflows.masked_diffusion.noising import drawn_noise, maskable_tokens
from lightning_lm.workflows.masked_diffusion.objective import Objective, Parameterization, TimeSampling
from lightning_lm.workflows.masked_diffusion.samplers import GuidanceSchedule, Sampler, SamplerName

if TYPE_CHECKING:
    pass

_EVALUATION_SEED = 0  # The same noise for every run, so that runs differ by their models alone.
_FEWEST_DRAWS_FOR_ONE_ROW = 16


class MaskedDiffusionModule(Building):
    """A masked diffusion model of text, or of text and images.

    By default it is SUBS in continuous time, on a DiT of 4 blocks and width 128. `val/perplexity` is an upper bound.

    Args:
        layers: The DiT's number of blocks.
        width: The DiT's width.
        head_size: The size of each attention head. By default 32.
        condition_width: The width of the DiT's time embedding.
        dropout: The dropout rate. By default 0, or as the pretrained model's config says.
        time_conditioning: Tell the network the time.
        mup_base_width: Use muP, so that the learning rate that is best at this width stays so at any other.
        mdlm_checkpoint: A `.ckpt` or safetensors in MDLM's layout, to take the DiT's weights from.
        pretrained: A Hugging Face masked LM, or with `diffusion_block` a causal model, in place of the DiT. With
            images it takes their codes as further tokens.
        revision: The branch, tag or commit of `pretrained`.
        diffusion_block: Denoise so many tokens at a time, from left to right. By default a whole row is one block.
        parameterization: What the network's outputs mean, and so the loss.
        diffusion_steps: T, for discrete time. By default time is continuous.
        noise: The noise schedule.
        sigma_min: The least σ of the "linear" and "geometric" schedules.
        sigma_max: The greatest σ of those schedules.
        noise_power: The power of the "polynomial" schedule.
        time_sampling: Times evenly spaced over each step's rows, ln m uniform, or exactly k of n tokens masked.
        min_snr_gamma: Train with soft-min-SNR weights (usually 5). The training loss is then no bound.
        eval_draws: Draws of noise for each row of an evaluation.
        sampler: The default sampler: "analytic" for SEDD, "first_hitting" for blocks, and otherwise "ancestral".
        sampling_steps: The sampler's steps, in each block. By default `diffusion_steps`, or one for each position.
        guidance: The default sampler's g: (1 + g) × the logits, less g × those with the given tokens masked.
        guidance_schedule: g throughout, or g(1 − t), which is 0 at the start of sampling.
        text_weight: With images: the factor on the text's part of the training loss.
        image_weight: The factor on the images' part of the training loss.
        modality_dropout: The share of training rows with their text or their images masked whole, for guidance.
        modality_isolation: The chance that a training row's text sees only text, and likewise for its images.
        text_given: The share of training rows whose text is never masked, as when drawing.
        image_given: The share of training rows whose images are never masked, as when captioning.
        method: What is trained: every weight, or LoRA on a frozen `pretrained`.
        target_modules: The ends of the names of LoRA's layers, where * stands for anything. By default the query and
            value matrices.
        rank: LoRA's rank.
        alpha: LoRA's term is scaled by alpha / rank.
        lora_dropout: The dropout rate on LoRA's input.
    """

    RESUMABLE = BaseModule.RESUMABLE | {"eval_draws", "sampler", "sampling_steps", "revision", "mdlm_checkpoint"}
    RESUMABLE |= {"guidance", "guidance_schedule"}
    report_sections = (
        image_report.images_section,
        report.bound_section,
        report.trade_off_section,
        report.unmasking_section,
    )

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
        guidance: float = 0.0,
        guidance_schedule: GuidanceSchedule = "constant",
        text_weight: float = 1.0,
        image_weight: float = 1.0,
        modality_dropout: float = 0.0,
        modality_isolation: float = 0.0,
        text_given: float = 0.0,
        image_given: float = 0.0,
        method: FullOrLora = "full",
        target_modules: list[str] | None = None,
        rank: int = 8,
        alpha: float = 16,
        lora_dropout: float = 0.0,
        diffusion_block: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_at_least(1, eval_draws=eval_draws, sampling_steps=sampling_steps, diffusion_block=diffusion_block)
        self.diffusion_block = diffusion_block
        schedule = NoiseSchedule(noise, sigma_min, sigma_max, noise_power)
        self.objective = Objective(
            schedule, parameterization, diffusion_steps, time_sampling, min_snr_gamma, time_conditioning
        )
        if diffusion_block:
            self.objective = self.objective.for_blocks()
        self.backbone = Backbone(**{field.name: self.hparams[field.name] for field in fields(Backbone)})
        self.base = (
            Pretrained(str(pretrained), revision, trust_remote_code=self.trust_remote_code) if pretrained else None
        )
        self.lora = chosen_lora(self.hparams)
        default = sampler or ("analytic" if parameterization == "sedd" else "ancestral")
        if diffusion_block and not sampler and not sampling_steps:
            default = "first_hitting"
        self.sampler = self._suitable(
            Sampler(default, sampling_steps or diffusion_steps, guidance=guidance, guidance_schedule=guidance_schedule)
        )
        self.modalities = Modalities(
            text_weight, image_weight, modality_dropout, modality_isolation, text_given, image_given
        )
        self.window = None
        self.images = None
        self.was_prompted = False
        self.shown_for: object = None  # The Trainer whose page has the pictures of the data.
        self.training_losses, self.evaluation_losses = ModalityLosses(), ModalityLosses()
        self.bound = BoundMetrics()
        self._first_batch: NoisyBatch | None = None  # Of the evaluation that is under way, with blocks.
        self._mup_shapes = {}

    @classmethod
    def run_name(cls, arguments: Mapping[str, Any], rows_per_step: int) -> str:
        """Return what the command line adds to a run's default name."""
        return lora_run_name(arguments)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *options: Any, **changes: Any) -> Self:
        """Load as Lightning does. It passes the stored arguments on as they are, so they are migrated first."""
        migrated = with_migrated_arguments(checkpoint_path, "hyper_parameters", changes.get("weights_only"))
        return super().load_from_checkpoint(migrated, *options, **changes)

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

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.sampler.guidance and self.global_step == 0:
            self._require_trained_for(self.sampler.guidance)

    def on_before_batch_transfer(self, batch: DiffusionBatch, dataloader_idx: int) -> NoisyBatch:
        if "input_ids" not in batch:
            raise UserError("predict gives the bounds of texts. To answer conversations, use generate.")
        return self.with_noise(batch, self.trainer.training)

    def with_noise(self, batch: DiffusionBatch, training: bool) -> NoisyBatch:
        """Return a batch that is on the CPU with its noise."""
        start, is_anchored = ((), False) if self.images else (self._start_tokens, self.denoiser.is_anchored)
        maskable = maskable_tokens(batch, start, is_anchored, isinstance(self.data, MarksAnswers))
        positions = batch["run_positions"] if len(batch["run_positions"]) else torch.zeros(1, dtype=torch.long)
        noisy: Any = {**batch, "noise": []}
        if self.images and training:
            dropped = self.modalities.drop(batch["places"] > 0, maskable, positions, self.seed)
            maskable = maskable & ~(dropped.withheld | dropped.given)
            noisy |= {"dropped": dropped, "isolates": bool(dropped.isolated.any())}
        # Filler's cost is part of the bound, but as tokens it would dilute it.
        noisy |= {"maskable": maskable, "counted": maskable & ~batch.get("filler", torch.tensor(False))}
        if self.diffusion_block and not self.images:
            window = getattr(self.data, "block_size", None) or self.block_room
            noisy = in_blocks(noisy, self.denoiser, window, tokenizers.end_token(self.tokenizer), training)
        if training:
            rows_per_step = self.data.rows_per_batch * self.trainer.accumulate_grad_batches
            uniform = keyed.stratified_over_steps(positions, len(self.data.rows["train"]), rows_per_step, self.seed)
            return noisy | {"noise": [drawn_noise(noisy, self.objective, uniform, positions, (self.seed, "masks"))]}
        draws = self.hparams["eval_draws"]
        if attached_trainer(self) is not None and self.trainer.predicting:
            draws = max(draws, _FEWEST_DRAWS_FOR_ONE_ROW)
        for draw in range(draws):
            uniform = keyed.evenly_spread(positions, draw, draws, _EVALUATION_SEED)
            key = _EVALUATION_SEED, "evaluation masks", draw
            noisy["noise"].append(drawn_noise(noisy, self.objective.for_evaluation(), uniform, positions, key))
        return noisy

    def summed_loss(self, batch: NoisyBatch) -> tuple[Tensor, Tensor]:
        emphasis = self.modalities.weights(costs.image_positions(batch))
        loss, each = call_gathered(
            self.model, partial(costs.training_costs, self.denoiser, self.objective, batch, emphasis)
        )
        if "dropped" in batch:
            rows, is_image = batch["dropped"].untouched[:, None], costs.image_positions(batch)
            self.training_losses.add(each * rows, batch["counted"] & rows, is_image)
        return loss, batch["counted"].sum()

    def training_flops(self, batch: NoisyBatch, tokens: Tensor | int) -> Tensor | int:
        shape = batch["attention_mask"].shape  # With blocks, it covers their slots too.
        return self.denoiser.training_flops(batch["noise"][0].masked, costs.image_positions(batch), *shape)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_end(outputs, batch, batch_idx)
        if self.images and ends_step(self.trainer, batch_idx):
            if self._logs_step(self.global_step):
                # `log` would repeat an earlier step's loss for a modality that this one lacks.
                log_at_once(self.trainer, self.training_losses.take_named("train"))
            self.training_losses.reset()

    def _position_bounds(self, batch: NoisyBatch, record: bool) -> Tensor:
        """Each position's part of its row's NELBO, averaged over the draws."""
        bounds = costs.prior_costs(self.denoiser, self.objective.for_evaluation(), batch)
        for noise in batch["noise"]:
            found = call_gathered(self.model, partial(costs.masked_costs, self.denoiser, self.objective, batch, noise))
            bounds = bounds + noise.spread(found.bound) / len(batch["noise"])
            if record:
                self.bound.add_masked_tokens(found.cross_entropy, found.hits, found.time)
        return bounds.view(len(batch["counted"]), -1)

    def validation_step(self, batch: NoisyBatch, batch_idx: int) -> None:
        if "blocks" in batch and batch_idx == 0:
            self._first_batch = batch
        bounds = self._position_bounds(batch, record=True)
        self.bound.add_rows(bounds.sum(1), batch["counted"].sum(1))
        if self.images:
            self.evaluation_losses.add(bounds, batch["counted"], costs.image_positions(batch))

    def evaluation_metrics(self, split: str) -> dict[str, Any]:
        if not self.trainer.sanity_checking and self.trainer.loggers:
            if self.images:
                image_report.log_inputs(self)
            elif self.diffusion_block:
                self._log_block_tables()
            else:
                log_table(self.trainer, "unmasking", self._one_unmasking(), large=True)
        apart = self.evaluation_losses.take_named(split) if self.images else {}
        hidden = getattr(self.data, "hides_lengths", self.data.hparams.get("join"))
        if self.diffusion_block and tokenizers.end_token(self.tokenizer) is not None:
            hidden = hidden or self.data.hparams.get("document_end", "eos") == "eos"  # No block sees a text's shape.
        return {**self.bound.take(split), **apart, f"{split}/lengths_given": float(not hidden)}

    def _log_block_tables(self) -> None:
        """Sample after the first held-out row's opening. The trade-off takes many passes, so it waits for the end."""
        batch, self._first_batch = self._first_batch, None
        assert batch is not None
        log_table(self.trainer, "unmasking", self.unmasking_after(gathered(first_prompt(batch))[0]), large=True)
        is_last = self.trainer.state.fn != "fit" or self.global_step >= total_steps(self.trainer)
        if is_last and self.diffusion_block != 1:
            with torch.inference_mode(False), torch.no_grad():
                log_table(self.trainer, "trade_off", trade_off(self.denoiser, batch))

    def predict_step(self, batch: NoisyBatch, batch_idx: int) -> list[dict[str, Any]]:
        """Return each image's caption, or each text with its bound for a token, from at least 16 draws."""
        if self.images:
            layout = self.images.layout
            codes = batch["input_ids"] if batch["names"] else torch.full((1, layout.cells), layout.text_ids)
            captions = self._captions_of_codes(codes[:, : layout.cells])
            return [{"image": name, "caption": text} for name, text in zip(batch["names"], captions, strict=False)]
        counts = batch["counted"].sum(1)
        bounds = (self._position_bounds(batch, record=False).sum(1) / counts).tolist()
        texts = [tokenizers.decode(self.tokenizer, tokens) for tokens in unpadded_rows(batch)]
        columns = batch["run_positions"].tolist(), texts, counts.tolist(), bounds
        return [dict(zip(("row", "text", "tokens", "nelbo"), row, strict=True)) for row in zip(*columns, strict=False)]

    # Exports.

    def export(self, folder: str | Path, merge: bool = False) -> None:
        """Write a DiT in MDLM's layout, or a whole pretrained model. LoRA is merged in, with or without `merge`."""
        with self.exporting(folder) as target:
            save_with_added_weights(merged_copy(self.model, target) if self.lora else self.model, target)
            self.tokenizer.save_pretrained(target)
            exports.describe(target, self.hparams, self.window, self.never_masked_prompts, self.row_style, self.images)

    @staticmethod
    def is_export(folder: str | Path) -> bool:
        """Return whether the folder holds a DiT, a whole masked LM, or a causal model that denoises blocks."""
        return exports.is_export(Path(folder))

    @classmethod
    def from_export(
        cls, folder: str | Path, trust_remote_code: bool = False, window: int | None = None, **changes: Any
    ) -> Self:
        """Return the module of an export: on the CPU, ready to evaluate.

        `changes` replace the run's arguments. `window` is the run's `block_size`, for an export that lacks it.
        """
        require_at_least(2, window=window)
        if "pretrained" in changes:
            raise UserError(f"{folder} is a whole model, which needs no base. Leave pretrained out.")
        export = exports.read_export(Path(folder))
        module = cls.from_arguments({**export.arguments, **changes, "trust_remote_code": trust_remote_code})
        module.window, module.was_prompted = window or export.window, export.was_prompted
        module.exported_rows = export.rows
        module.tokenizer = tokenizers.load_tokenizer(folder, trust_remote_code=trust_remote_code)
        module._build()
        return module.eval()
