"""The DiT, or a pretrained causal model, as a denoiser of blocks."""

from typing import Any

import torch
from torch import Tensor

from lightning_lm.models.loss import Head
from lightning_lm.models.split_model import additive_mask, maskable_width
from lightning_lm.workflows.masked_diffusion.attention import Rule, dense_mask
from lightning_lm.workflows.masked_diffusion.blocks.layout import Blocks, side_by_side
from lightning_lm.workflows.masked_diffusion.denoiser import Denoiser


class BlockDenoiser(Denoiser):
    """A DiT that denoises blocks of `size` tokens. It predicts each token at that token's own position."""

    def __init__(self, model: Any, mask_id: int, ids: int, size: int) -> None:
        super().__init__(model, mask_id, ids, time_conditioning=False)
        self.size = size

    def read(self, tokens: Tensor, positions: Tensor, allowed: Rule | Tensor, cache: Any = None) -> Tensor:
        """Return the states under a rule, or a [rows, 1, queries, keys] mask. `cache` gains these keys and values."""
        return self.model.forward(tokens, None, allowed, positions, cache=cache)

    def block_states(
        self, tokens: Tensor, segments: Tensor, positions: Tensor, blocks: Blocks, masked: Tensor
    ) -> Tensor:
        """Return [rows × K, N, width]: the state that predicts each token of the blocks, of which some are masked."""
        noised = blocks._replace(tokens=blocks.tokens.masked_fill(masked.view_as(blocks.used), self.mask_id))
        wide = side_by_side(tokens, segments, positions, noised, self.mask_id, self.is_anchored)
        slots = self.read(wide.tokens, wide.positions, wide.rule)[:, tokens.shape[1] :]
        return slots.reshape(blocks.starts.numel(), -1, slots.shape[-1])[:, : self.size]


class CausalDenoiser(BlockDenoiser):
    """A causal model with a `mask_embedding`. The mask is no id of its vocabulary, so its head stays as it was."""

    is_anchored = True

    def __init__(self, model: Any, text_ids: int, size: int) -> None:
        vocabulary = model.config.get_text_config().vocab_size
        super().__init__(model, vocabulary, vocabulary + 1, size)
        self.real_tokens = text_ids  # A head may be padded with ids that have no text.

    @property
    def room(self) -> int:
        return maskable_width(self.model)

    @property
    def head(self) -> Head:
        return self._whole_head

    def states(self, tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        """Return the states of a plain causal pass."""
        assert self.split is not None
        return self.split.states(inputs_embeds=self._embedded(tokens), use_cache=False)[0]

    def read(self, tokens: Tensor, positions: Tensor, allowed: Rule | Tensor, cache: Any = None) -> Tensor:
        assert self.split is not None
        if not isinstance(allowed, Tensor):
            allowed = dense_mask(allowed, len(tokens), tokens.shape[1], tokens.device)
        # Eager attention would add a boolean mask to its scores, and so hide nothing.
        inputs = {"attention_mask": additive_mask(allowed, self.model.dtype), "position_ids": positions}
        remembered = {"use_cache": False} if cache is None else {"use_cache": True, "cache": cache}
        return self.split.states(inputs_embeds=self._embedded(tokens), **inputs, **remembered)[0]

    def logit_chunks(self, states: Tensor, is_image: Tensor | None = None) -> Any:
        return (logits[:, : self.real_tokens] for logits in super().logit_chunks(states))

    def _embedded(self, tokens: Tensor) -> Tensor:
        is_mask = tokens == self.mask_id
        embedded = self.model.get_input_embeddings()(tokens.masked_fill(is_mask, 0))
        return torch.where(is_mask[..., None], self.model.mask_embedding.to(embedded.dtype), embedded)
