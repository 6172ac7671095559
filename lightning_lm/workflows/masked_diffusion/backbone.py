"""The network of a diffusion run: a DiT, new or imported, a pretrained masked LM, or a causal model for blocks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_lm.data.tokenizers import start_tokens
from lightning_lm.errors import UserError
from lightning_lm.models.loading import model_from_config
from lightning_lm.models.tuning.methods import Method
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.workflows.masked_diffusion.added_weights import added_weights
from lightning_lm.workflows.masked_diffusion.blocks.causal import causal_model
from lightning_lm.workflows.masked_diffusion.blocks.denoiser import BlockDenoiser, CausalDenoiser
from lightning_lm.workflows.masked_diffusion.denoiser import Denoiser
from lightning_lm.workflows.masked_diffusion.dit import DiT, DiTShape
from lightning_lm.workflows.masked_diffusion.images import pretrained
from lightning_lm.workflows.masked_diffusion.images.image_tokenizers import ImageTokenizer
from lightning_lm.workflows.masked_diffusion.images.pictures import ImageSetup
from lightning_lm.workflows.masked_diffusion.mdlm_import import load_mdlm_weights
from lightning_lm.workflows.masked_diffusion.mup_scaling import rescale_new_model

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_DIT_ONLY = ("layers", "width", "head_size", "time_conditioning", "mup_base_width", "mdlm_checkpoint")


@dataclass(frozen=True)
class Backbone:
    """See `MaskedDiffusionModule` for the settings."""

    layers: int | None
    width: int | None
    head_size: int | None
    condition_width: int
    dropout: float | None
    parameterization: str
    time_conditioning: bool
    mup_base_width: int | None
    mdlm_checkpoint: str | None
    pretrained: str | None
    diffusion_block: int | None

    def __post_init__(self) -> None:
        self._shape(2)
        for name in _DIT_ONLY:
            if self.pretrained is not None and getattr(self, name):
                raise UserError(
                    f"{name}={getattr(self, name)!r} is for the DiT, and pretrained names another model. Unset one."
                )

    def dit(
        self, tokenizer: PreTrainedTokenizerBase, imports: bool, images: ImageTokenizer | None = None
    ) -> tuple[Denoiser, dict[str, Any]]:
        """Return the DiT and muP's shapes.

        Image codes follow the text's ids. The mask token is the tokenizer's own, or else one more id.
        """
        image_ids = range(len(tokenizer), len(tokenizer) + (images.codebook_size if images else 0))
        mask_id = image_ids.stop if tokenizer.mask_token_id is None else tokenizer.mask_token_id
        model = DiT(replace(self._shape(max(image_ids.stop, mask_id + 1)), cells=images.cells if images else 0))
        model.trained_as = {"parameterization": self.parameterization, "time_conditioning": self.time_conditioning}
        shapes = rescale_new_model(model) if self.mup_base_width else {}
        if imports and self.mdlm_checkpoint is not None:
            load_mdlm_weights(model, self.mdlm_checkpoint, len(tokenizer), len(image_ids))
        if self.diffusion_block:
            return BlockDenoiser(model, mask_id, model.shape.ids, self.diffusion_block), shapes
        return Denoiser(model, mask_id, model.shape.ids, self.time_conditioning, image_ids), shapes

    def language_model(
        self,
        base: Pretrained,
        tokenizer: PreTrainedTokenizerBase,
        config: str | None,
        lora: Method | None = None,
        images: ImageSetup | None = None,
    ) -> Denoiser:
        """Return the model with its pretrained weights, or with random ones from a checkpoint's `config`."""
        size = self.diffusion_block
        model = causal_model(base, size, config, self.dropout) if size else self._masked_lm(base, tokenizer, config)
        if images:
            pretrained.add_code_weights(model, images.tokenizer, Path(base.name))
        if lora:
            model = lora.apply(model, [], is_masked_lm=not size)
            for weights in added_weights(model).values():
                weights.requires_grad_(True)
        if size and images:
            anchor = [*start_tokens(tokenizer), images.layout.end][0]
            return pretrained.CausalImageDenoiser(model, len(tokenizer), size, anchor)
        if size:
            return CausalDenoiser(model, len(tokenizer), size)
        if images:
            return pretrained.MaskedImageDenoiser(model, tokenizer.mask_token_id, len(tokenizer))
        return Denoiser(model, tokenizer.mask_token_id, len(tokenizer), time_conditioning=False)

    def _masked_lm(self, base: Pretrained, tokenizer: PreTrainedTokenizerBase, config: str | None) -> Any:
        if tokenizer.mask_token_id is None:
            raise UserError(
                f"pretrained={base.name!r} has no mask token: expected a masked LM, such as BERT. For a causal "
                "model, set diffusion_block."
            )
        if config is not None:
            return model_from_config(config, "masked", trust_remote_code=base.trust_remote_code)
        return base.load("masked", self.dropout)

    def _shape(self, ids: int) -> DiTShape:
        layers, width, head_size = (
            default if given is None else given
            for given, default in ((self.layers, 4), (self.width, 128), (self.head_size, 32))
        )
        return DiTShape(ids, layers, width, head_size, self.condition_width, self.dropout or 0.0, self.mup_base_width)
