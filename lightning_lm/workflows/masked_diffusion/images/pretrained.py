"""A model of text that takes image codes as further tokens, with all that it does on text left as it was.

A Hugging Face model gets embeddings for the codes and their places, and a head for the codes, beside its own weights.
A causal one denoises a sample with images as one block, as MeDiM (Mao et al. 2025) does by lifting the causal mask. It
still predicts each text token at the position before, but each code at its own.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_lm.errors import UserError
from lightning_lm.models.loss import Head, chunk_positions
from lightning_lm.models.split_model import additive_mask
from lightning_lm.workflows.masked_diffusion.attention import attention_rule, dense_mask
from lightning_lm.workflows.masked_diffusion.blocks.denoiser import CausalDenoiser
from lightning_lm.workflows.masked_diffusion.denoiser import Denoiser
from lightning_lm.workflows.masked_diffusion.images.image_tokenizers import ImageTokenizer

CODES_FILE = "image_codes.safetensors"
NEW_EMBEDDINGS = ("code_embedding", "place_embedding")
NEW_WEIGHTS = (*NEW_EMBEDDINGS, "code_head", "code_bias")


def add_code_weights(model: Any, images: ImageTokenizer, folder: Path) -> None:
    """Give a Hugging Face model the weights for images: those of an export in `folder`, or else new ones."""
    layer, codes = model.get_input_embeddings(), images.codebook_size
    table = layer.weight.detach() * getattr(layer, "embed_scale", 1.0)  # Gemma's layer scales its table.
    mean, spread = table.mean(0), table.std(0)
    weights = {
        "code_embedding": mean + spread * torch.randn(codes, len(mean)),
        "place_embedding": spread * torch.randn(images.cells, len(mean)),
        "code_head": torch.zeros(codes, model.get_output_embeddings().weight.shape[1]),
        "code_bias": torch.zeros(codes),
    }
    if (folder / CODES_FILE).is_file():
        weights = load_file(folder / CODES_FILE)
    for name in NEW_WEIGHTS:
        setattr(model, name, nn.Parameter(weights[name]))


def with_image_weights(text: Mapping[str, Tensor], new: Mapping[str, Tensor], text_ids: int) -> dict[str, Tensor]:
    """Return a text model's weights, completed from those of a `new` one with images.

    In a DiT the codes' rows come after the text's, and before the mask's.
    """
    weights = dict(text)
    for name, fresh in new.items():
        last, old = name.rpartition(".")[2], text.get(name)
        if old is None and last in NEW_WEIGHTS:
            weights[name] = fresh
        elif old is None and last == "place_embed":  # Text has the first place, at which nothing is added.
            weights[name] = F.pad(fresh[1:], (0, 0, 1, 0))
        elif old is not None and ("vocab_embed" in name or "output_layer.linear" in name):
            codes = fresh[text_ids : text_ids + len(fresh) - len(old)]
            if old.shape[1:] == fresh.shape[1:]:
                weights[name] = torch.cat([old[:text_ids], codes, old[text_ids:]])
    return weights


class _WithCodes(Denoiser):
    """What a masked LM and a causal model share once they have `add_code_weights`."""

    def _take_codes(self, text_ids: int) -> None:
        self.image_ids = range(text_ids, text_ids + len(self.model.code_embedding))
        self.sizes = self.real_tokens, len(self.image_ids)

    def logit_chunks(self, states: Tensor, is_image: Tensor | None = None) -> Iterator[Tensor]:
        if is_image is None:
            return super().logit_chunks(states)
        size = chunk_positions(self.image_ids.stop, states.device)
        return map(self._logits, states.split(size), is_image.split(size))

    def _logits(self, states: Tensor, is_image: Tensor) -> Tensor:
        first = self.image_ids.start
        logits = torch.full((len(states), self.image_ids.stop), -torch.inf, dtype=torch.float32, device=states.device)
        logits[~is_image, :first] = self.head(states[~is_image])[:, :first].float()
        logits[is_image, first:] = self._code_head(states[is_image]).float()
        return logits

    def _heads(self, text_count: int) -> list[tuple[slice, Head, int]]:
        return [(slice(text_count), self.head, 0), (slice(text_count, None), self._code_head, self.image_ids.start)]

    @property
    def _code_head(self) -> Head:
        return Head(self.model.code_head, self.model.code_bias)

    def _with_codes(self, embedded: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        """Return the embeddings with each code's own in its place, and a cell's place added, masked or not."""
        is_image = places > 0
        is_code = is_image & (tokens != self.mask_id)
        codes = F.embedding((tokens - self.image_ids.start) * is_code, self.model.code_embedding)
        cells = F.embedding((places - 1) * is_image, self.model.place_embedding) * is_image[..., None]
        return torch.where(is_code[..., None], codes.to(embedded.dtype), embedded) + cells.to(embedded.dtype)


class MaskedImageDenoiser(_WithCodes):
    def __init__(self, model: Any, mask_id: int, ids: int) -> None:
        super().__init__(model, mask_id, ids, time_conditioning=False)
        self._take_codes(ids)

    def _inputs(self, tokens: Tensor, places: Tensor | None) -> dict[str, Tensor]:
        if places is None:
            return {"input_ids": tokens}
        embedded = self.model.get_input_embeddings()(tokens.masked_fill(places > 0, self.mask_id))
        return {"inputs_embeds": self._with_codes(embedded, tokens, places)}


class CausalImageDenoiser(_WithCodes, CausalDenoiser):
    """Without `places` it is the model of text that it was. `anchor` is the token that is read before a sample."""

    def __init__(self, model: Any, text_ids: int, size: int, anchor: int) -> None:
        super().__init__(model, text_ids, size)
        self._take_codes(text_ids)
        self.anchor = anchor
        self.mask_id = max(self.mask_id, self.image_ids.stop)
        self.ids = self.mask_id + 1

    def states(
        self,
        tokens: Tensor,
        masked: Tensor | None = None,
        segments: Tensor | None = None,
        positions: Tensor | None = None,
        places: Tensor | None = None,
        isolated: Tensor | None = None,
    ) -> Tensor:
        if places is None:
            return super().states(tokens)
        assert self.split is not None
        segments = F.pad(torch.ones_like(tokens) if segments is None else segments, (1, 0), value=1)
        tokens, places = F.pad(tokens, (1, 0), value=self.anchor), F.pad(places, (1, 0))
        (rows, length), is_mask = tokens.shape, tokens == self.mask_id
        rule = attention_rule(segments, places, isolated)
        assert rule is not None
        allowed = dense_mask(rule, rows, length, tokens.device)
        allowed[:, 0, 0] &= ~is_mask  # As before any block, the anchor sees no mask.
        embedded = self._with_codes(self._embedded(tokens.masked_fill(places > 0, self.mask_id)), tokens, places)
        states = self.split.states(
            inputs_embeds=embedded,
            attention_mask=additive_mask(allowed, self.model.dtype),
            position_ids=torch.arange(length, device=tokens.device).expand(rows, -1),
            use_cache=False,
        )[0]
        return torch.where(places[:, 1:, None] > 0, states[:, 1:], states[:, :-1])


def require_causal_can_take(is_packed: bool, isolation: float) -> None:
    if is_packed:
        raise UserError("A causal model reads one sample with images in each row. Unset the data's block_size.")
    if isolation:
        raise UserError(
            f"modality_isolation={isolation} cannot work with a causal model, which predicts a caption's first token "
            "at the image's last cell. Set it to 0."
        )
