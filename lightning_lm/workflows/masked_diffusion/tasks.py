"""What lets `evaluate`, `Evaluate` and `audit` ask a diffusion module."""

from typing import Any

from lightning_lm.errors import UserError, require_at_least
from lightning_lm.evaluation.audit.reader import Reader
from lightning_lm.lightning_internals import attached_trainer
from lightning_lm.workflows.masked_diffusion.blocks.generation import BlockGeneration
from lightning_lm.workflows.masked_diffusion.blocks.scorer import BlockScorer
from lightning_lm.workflows.masked_diffusion.framing import BlockFramer, Framer, RowStyle
from lightning_lm.workflows.masked_diffusion.reader import DiffusionReader
from lightning_lm.workflows.masked_diffusion.scorer import DiffusionScorer


class Tasks(BlockGeneration):
    """A part of `MaskedDiffusionModule`."""

    exported_rows: RowStyle | None = None

    @property
    def row_style(self) -> RowStyle:
        """What the rows were like on which these weights were trained, or are being trained."""
        module: Any = self
        trainer = attached_trainer(module)
        is_fitting = trainer is not None and trainer.state.fn == "fit"
        if not is_fitting and self.trained_on:
            return RowStyle.of(self.trained_on, self.tokenizer)
        if not is_fitting and self.exported_rows:
            return self.exported_rows
        return RowStyle.of({} if module.data is None else module.data.hparams, self.tokenizer)

    def audit_reader(self) -> Reader:
        """Return what recites windows of text by infilling, and bounds their likelihood."""
        return DiffusionReader(self.task_scorer(), self.tokenizer)

    def task_scorer(self, max_length: int | None = None) -> DiffusionScorer:
        """Return what bounds its log-likelihoods and writes its answers, in rows of up to `max_length` tokens."""
        if self.diffusion_block:
            return self._block_scorer(max_length or self.block_room)
        if self.images:
            raise UserError(
                "Tasks and audits are of text alone, and this model was trained on text with images. Name another."
            )
        width = max_length or self.window
        if width is None:
            raise UserError(
                "This export does not record how long its training rows were. Give a max_length of its run's "
                "block_size, or export the run again."
            )
        if width > (most := self.window or self.denoiser.room):
            raise UserError(f"max_length={width} is beyond the model's window: expected at most {most}.")
        if self.sampler.guidance:
            self._require_trained_for(self.sampler.guidance)
        framer = Framer(self.row_style, self.tokenizer, self.denoiser.mask_id, width)
        # A context and a continuation need a token each, and a written answer half of the rest.
        require_at_least(width - framer.room + 3, max_length=width)
        return DiffusionScorer(self.denoiser, self.objective, self.sampler, self.tokenizer, framer)

    def _block_scorer(self, width: int) -> BlockScorer:
        if not 4 <= width <= self.block_room:
            raise UserError(f"max_length={width} does not fit the model: expected from 4 to {self.block_room}.")
        framer = BlockFramer(self.row_style, self.tokenizer, self.denoiser.mask_id, width, self.opening)
        turn_ends = self.chat_format().stop_tokens if self.row_style.chat else []
        return BlockScorer(self.denoiser, self.objective, self.block_sampler, self.tokenizer, framer, turn_ends)
