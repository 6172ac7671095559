"""How a diffusion module builds its network, and what it asks of the weights that it starts or resumes from."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from torch import nn

from lightning_lm.data import tokenizers
from lightning_lm.data.conversations.examples import ModelNeeds
from lightning_lm.errors import UserError
from lightning_lm.evaluation.scorer import CHAT_DATE
from lightning_lm.models.tuning.lora import (
    lora_changes,
    require_same_lora,
)
from lightning_lm.models.tuning.methods import Method
from lightning_lm.runs.checkpoints.files import read_outline
from lightning_lm.runs.checkpoints.record import CheckpointRecord
from lightning_lm.runs.lookup import find_checkpoint
from lightning_lm.runs.migrations import migrated_checkpoint
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.settings import differences
from lightning_lm.training.module import BaseModule
from lightning_lm.workflows.masked_diffusion.added_weights import with_own_embedding_rate
from lightning_lm.workflows.masked_diffusion.backbone import Backbone
from lightning_lm.workflows.masked_diffusion.blocks.causal import require_rows_fit
from lightning_lm.workflows.masked_diffusion.blocks.denoiser import CausalDenoiser
from lightning_lm.workflows.masked_diffusion.blocks.sampling import require_block_sampler
from lightning_lm.workflows.masked_diffusion.images.modalities import Modalities
from lightning_lm.workflows.masked_diffusion.images.pictures import ImageSetup
from lightning_lm.workflows.masked_diffusion.images.pretrained import require_causal_can_take, with_image_weights
from lightning_lm.workflows.masked_diffusion.mdlm_import import exported_images
from lightning_lm.workflows.masked_diffusion.mup_scaling import scaled_groups
from lightning_lm.workflows.masked_diffusion.tasks import Tasks

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A network trained with one value of these means something else under another.
_MEANING = ("parameterization", "time_conditioning", "mup_base_width", "head_size")
_OTHER_IMAGES = (
    "The data's image tokenizer or caption_length is not the one that the model's weights were trained with, or only "
    "one of the two has images. Use the run's own data settings, and leave setup to Trainer."
)


class Building(Tasks, BaseModule):
    """A part of `MaskedDiffusionModule`, which sets these attributes."""

    backbone: Backbone
    base: Pretrained | None
    lora: Method | None
    _mup_shapes: dict[str, Any]

    def pretrained_tokenizer(self) -> PreTrainedTokenizerBase | None:
        export = self.backbone.mdlm_checkpoint
        if export and Path(export, "tokenizer_config.json").is_file():
            return tokenizers.load_tokenizer(export, trust_remote_code=self.trust_remote_code)
        return self.base.tokenizer() if self.base else None

    def conversation_needs(self) -> ModelNeeds:
        if not self.diffusion_block:
            raise UserError(
                "Learning answers needs diffusion_block, or each would see the turns after it. Set it, or read the "
                "conversations as plain text with MaskedDiffusionDataModule."
            )
        room = getattr(self.base.config.get_text_config(), "max_position_embeddings", None) if self.base else None
        # Noise is keyed by a row, so a row is one example.
        return ModelNeeds(can_pack=False, room=room, date=CHAT_DATE, is_pretrained=self.base is not None)

    def required_images(self) -> ImageSetup | None:
        """Return the image setup of existing weights. The data module asks before it fits an image tokenizer."""
        if self.images or hasattr(self, "model"):
            return self.images
        record = self._adopted
        if record is None and self.hparams["init_from"] is not None:
            record = CheckpointRecord.read(read_outline(find_checkpoint(self.hparams["init_from"])))
        if record is not None:
            return ImageSetup.restored(record.architecture.get("images"))
        export = self.backbone.mdlm_checkpoint or self.backbone.pretrained
        return exported_images(export) if export and Path(export).exists() else None

    def has_given_weights(self) -> bool:
        return bool(self.revisions or self.backbone.mdlm_checkpoint)

    def build_model(self, saved: CheckpointRecord | None) -> nn.Module:
        self._start_tokens = tokenizers.start_tokens(self.tokenizer)
        if saved is None and (run := self.hparams["init_from"]) is not None:
            theirs = read_outline(find_checkpoint(run))["hyper_parameters"]
            if changed := differences("", {name: theirs.get(name) for name in _MEANING[2:]}, self.hparams):
                raise UserError(f"init_from={run!r} has another model: {changed[0]}. Give this run the same.")
            require_same_lora(run, theirs, self.hparams)
        self.images = required = self.required_images()
        if saved is not None:
            self.window = saved.architecture["window"]
        elif self.data is not None:  # An export is opened with no data, and brings its own.
            self.window, self.images = self.data.block_size, self._images_of_data()
        if required and self.images and required.tokenizer.fingerprint != self.images.tokenizer.fingerprint:
            raise UserError(_OTHER_IMAGES)
        if not self.images and self.modalities != Modalities(1, 1, 0, 0):
            raise UserError("The weights and dropouts of modalities need a TextImageDataModule. Leave them out.")
        self._require_block_fits(self.window)
        if self.diffusion_block and self.images:
            self._require_causal_for_images()
        elif self.diffusion_block:
            require_block_sampler(self.sampler)
        if self.base is None:
            images = self.images.tokenizer if self.images else None
            self.denoiser, self._mup_shapes = self.backbone.dit(self.tokenizer, saved is None, images)
            return self.denoiser.model
        config = None
        if saved is not None and saved.omitted:
            self.base = self.base.as_in(saved.architecture["base"])
        elif saved is not None:
            config = saved.architecture["config"]
        self.denoiser = self.backbone.language_model(self.base, self.tokenizer, config, self.lora, self.images)
        if config is None:
            self.revisions[self.hparams["pretrained"]] = self.base.commit
        if self.window is not None:
            self._check_rows(max(self.window, getattr(self.data, "block_size", 0)))
        return self.denoiser.model

    def _images_of_data(self) -> ImageSetup | None:
        data = self.data
        return ImageSetup(data.image_tokenizer, data.layout, data.kinds) if hasattr(data, "layout") else None

    def _require_causal_for_images(self) -> None:
        if self.base is None:
            raise UserError(
                "With images, diffusion_block is for a pretrained causal model. The DiT needs none: unset it."
            )
        is_packed = self.data is not None and self.data.hparams.get("block_size") is not None
        require_causal_can_take(is_packed, self.modalities.modality_isolation)

    def weights_to_start_from(self, source: Self) -> dict[str, Any]:
        if self.images and not source.images:
            return with_image_weights(source.state_dict(), self.state_dict(), len(self.tokenizer))
        return source.state_dict()

    def configure_model(self) -> None:
        super().configure_model()
        if self.data is not None and _identity(self.images) != _identity(self._images_of_data()):
            raise UserError(_OTHER_IMAGES)
        if self.data is not None and self.window is None:
            self.window = self.data.block_size
            if self.base:
                self._check_rows(self.data.block_size)
        self._require_block_fits(getattr(self.data, "block_size", None))

    def _require_block_fits(self, row: int | None) -> None:
        if row and not self.images and (self.diffusion_block or 0) > row:
            raise UserError(
                f"diffusion_block={self.diffusion_block} does not fit a row of block_size={row} tokens. Lower it, or "
                "raise block_size."
            )

    def _check_rows(self, length: int) -> None:
        if self.images:
            length = max(length, self.images.longest_sample) + self.denoiser.is_anchored
            if 0 < self.denoiser.room < length:
                raise UserError(
                    f"A sample with images takes up to {length:,} tokens, and the model reads {self.denoiser.room:,}. "
                    "Lower image_size or caption_length, or raise patch_size."
                )
        if isinstance(self.denoiser, CausalDenoiser):
            require_rows_fit(self.denoiser, length)
        else:
            self.denoiser.check_rows(length)

    def architecture(self) -> dict[str, Any]:
        config = self.denoiser.model.config.to_json_string(use_diff=False) if self.backbone.pretrained else None
        architecture = {"window": self.window, "config": config, "images": self.images and self.images.state()}
        if self.lora and self.base:
            architecture["base"] = self.base.pinned()
        return architecture

    def frozen_pretrained_names(self) -> list[str]:
        if not self.lora:
            return []
        return [name for name, weights in self.named_parameters(remove_duplicate=False) if not weights.requires_grad]

    def changes_since(self, checkpoint: dict[str, Any], resuming: bool) -> list[str]:
        checkpoint = migrated_checkpoint(checkpoint)  # A stock Trainer reads the file itself.
        meaning = {name: checkpoint["hyper_parameters"][name] for name in _MEANING}
        images = ImageSetup.restored(CheckpointRecord.read(checkpoint).architecture.get("images"))
        if resuming or self.base:  # A bound is valid at any size of block, but a run goes on with its own.
            stored = checkpoint["hyper_parameters"].get("diffusion_block")
            if resuming or bool(stored) != bool(self.diffusion_block):
                meaning["diffusion_block"] = stored
        changed = differences("model.", meaning, self.hparams)
        changed += lora_changes(checkpoint["hyper_parameters"], self.hparams)
        if _identity(images) != _identity(self.images):
            changed.append("the image tokenizer or caption_length differs")
        return super().changes_since(checkpoint, resuming) or changed

    def parameter_groups(self) -> list[dict[str, Any]]:
        groups, sgd = super().parameter_groups(), self.optimizer_settings.name == "sgd"
        if self.base and not sgd:
            return with_own_embedding_rate(groups, self.denoiser.model)
        return scaled_groups(self.denoiser.model, self._mup_shapes, groups, sgd) if self._mup_shapes else groups


def _identity(images: ImageSetup | None) -> Any:
    return images and (images.tokenizer.fingerprint, images.layout)
