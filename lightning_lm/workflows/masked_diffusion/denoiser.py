"""A backbone as the losses and samplers use it: states for all positions, and the head only where it is needed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lightning_lm.errors import UserError
from lightning_lm.models.anatomy import stacks
from lightning_lm.models.flops import attention_flops, step_flops
from lightning_lm.models.loading import context_length
from lightning_lm.models.loss import Head, chunk_positions, chunked_cross_entropy
from lightning_lm.models.modes import evaluating
from lightning_lm.models.split_model import SplitModel, additive_mask
from lightning_lm.workflows.masked_diffusion.attention import attention_rule, dense_mask
from lightning_lm.workflows.masked_diffusion.dit import DiT
from lightning_lm.workflows.masked_diffusion.noise_schedules import sigma_of


class Denoiser:
    """A DiT or a Hugging Face masked LM as a denoiser. Use it inside `call_gathered` if the model may be sharded.

    Args:
        model: The backbone.
        mask_id: The mask token.
        ids: How many ids there are, the mask token's included. A head may have unused rows beyond them.
        time_conditioning: Whether the network is told the time.
        image_ids: The ids of image codes, which follow the text's. A position may predict its own modality alone.
    """

    is_anchored = False  # Whether it predicts each token at the position before, as a causal model does.

    def __init__(
        self, model: Any, mask_id: int, ids: int, time_conditioning: bool, image_ids: range = range(0)
    ) -> None:
        self.model = model
        self.mask_id = mask_id
        self.ids = ids
        self.real_tokens = ids - 1
        self.image_ids = image_ids
        self.sizes = self.real_tokens - len(image_ids), len(image_ids)
        self.time_conditioning = time_conditioning
        self.split = None if isinstance(model, DiT) else SplitModel(model)
        self._packs = True
        self._first_position = _first_position(model)
        if self.split is not None and not self.split.separable:
            raise UserError(f"pretrained: the head of a {type(model).__name__} cannot be applied apart. Name another.")

    @property
    def room(self) -> int:
        """The most tokens of a row that the network can read. A DiT has no limit."""
        context = None if self.split is None else context_length(self.model)
        return (context or 2**31) - self._first_position

    def check_rows(self, length: int) -> None:
        """Refuse rows too long for a masked LM, and find out whether a mask of ours leaves its states as they are."""
        if length > self.room:
            raise UserError(f"block_size={length} is beyond the model's context: expected at most {self.room}.")
        positions = torch.arange(length)[None]
        tokens, level = self.ids - 1 - positions % 7, torch.zeros(1)
        with evaluating(self.model):
            try:
                packed = self.states(tokens, level, torch.ones_like(tokens), positions)
                self._packs = torch.allclose(packed, self.states(tokens, level), atol=1e-3)
            except (RuntimeError, ValueError):
                self._packs = False

    def training_flops(self, masked: Tensor, is_image: Tensor, rows: int, length: int) -> Tensor:
        """Return the FLOPs of a step on so many rows of this length. Only masked positions reach the head."""
        head = self.model.output_layer["linear"] if self.split is None else self.split.linear
        layers = self.model.named_modules()
        body = (own for name, own in layers if own is not head and "adaLN" not in name and "sigma_map" not in name)
        scored_ids = (masked * self.choices(is_image)).sum()
        if self.split is None:
            attention = 4 * self.model.shape.layers * self.model.shape.width * length
        else:
            attention = sum(attention_flops(stack, length) for stack in stacks(self.model))
        return (step_flops(body) + 3 * attention) * rows * length + step_flops([head]) // head.out_features * scored_ids

    def states(
        self,
        tokens: Tensor,
        masked: Tensor,
        segments: Tensor | None = None,
        positions: Tensor | None = None,
        places: Tensor | None = None,
        isolated: Tensor | None = None,
    ) -> Tensor:
        """Return [rows, positions, width] states for each row's m(t). `segments` marks padding or packing."""
        rule = attention_rule(segments, places, isolated)
        if self.split is None:
            sigma = sigma_of(masked).to(tokens.device) if self.time_conditioning else None
            return self.model.forward(tokens, sigma, rule, positions, places)
        inputs = self._inputs(tokens, places)
        if segments is not None and positions is None and isolated is None:
            inputs["attention_mask"] = (segments > 0).long()  # Padding alone: the model's own mask, with any window.
        elif rule is not None:
            if not self._packs:
                raise UserError(f"A {type(self.model).__name__} cannot keep packed documents apart. Set pack=False.")
            allowed = dense_mask(rule, len(tokens), tokens.shape[1], tokens.device)
            inputs["attention_mask"] = additive_mask(allowed, self.model.dtype)
            if positions is not None:
                inputs["position_ids"] = positions + self._first_position
        return self.split.states(**inputs)[0]

    def _inputs(self, tokens: Tensor, places: Tensor | None) -> dict[str, Tensor]:
        return {"input_ids": tokens}

    @property
    def head(self) -> Head:
        """The head over the real tokens: every other id has probability 0."""
        head = self._whole_head
        ruled_out = torch.zeros(len(head.weight), dtype=head.weight.dtype, device=head.weight.device)
        ruled_out[self.ids :] = ruled_out[self.mask_id] = -torch.inf
        return replace(head, bias=ruled_out if head.bias is None else head.bias + ruled_out)

    def choices(self, is_image: Tensor) -> Tensor:
        """How many tokens each position may hold."""
        return torch.where(is_image, self.sizes[1], self.sizes[0])

    def logit_chunks(self, states: Tensor, is_image: Tensor | None = None) -> Iterator[Tensor]:
        """Logits of [positions, width] states, a bounded number at a time: −inf for what a position may not hold."""
        head, size = self.head, chunk_positions(self.ids, states.device)
        if is_image is None:
            return map(head, states.split(size))
        is_code = torch.arange(len(head.weight), device=states.device) >= self.image_ids.start
        chunks = zip(states.split(size), is_image.split(size), strict=True)
        return (head(part).masked_fill(kinds[:, None] != is_code, -torch.inf) for part, kinds in chunks)

    def cross_entropy(self, states: Tensor, targets: Tensor, weights: Tensor, text_count: int) -> tuple[Tensor, Tensor]:
        """Return the weighted sum and each position's loss. The first `text_count` are text, and the rest images."""
        total, each = [], []
        for own, head, first in self._heads(text_count):
            summed, losses = chunked_cross_entropy(states[own], head, targets[own] - first, weights[own])
            total.append(summed)
            each.append(losses.to(weights.dtype))
        return torch.stack(total).sum(), torch.cat(each)

    def logit_summaries(self, states: Tensor, targets: Tensor, text_count: int) -> Tensor:
        """Return for each position its target's logit, ln Σ exp of its logits, the mask's logit, and 1 for a hit."""
        mask_row = min(self.mask_id, len(self._whole_head.weight) - 1)  # A causal model has none, and needs none.
        mask_head, size = _rows(self._whole_head, mask_row, mask_row + 1), chunk_positions(self.ids, states.device)

        def summarize(head: Head, states: Tensor, targets: Tensor) -> Tensor:
            logits = head(states)
            target = logits.gather(1, targets[:, None])[:, 0]
            return torch.stack([target, logits.logsumexp(-1), mask_head(states)[:, 0], logits.argmax(-1) == targets])

        summaries = states.new_empty(4, len(states), dtype=torch.float32)
        for own, head, first in self._heads(text_count):
            # The logits are computed again in the backward pass, so that only one chunk's exist at a time.
            chunks = zip(states[own].split(size), (targets[own] - first).split(size), strict=True)
            summaries[:, own] = torch.cat(
                [checkpoint(summarize, head, *chunk, use_reentrant=False) for chunk in chunks], dim=1
            )
        return summaries

    def _heads(self, text_count: int) -> list[tuple[slice, Head, int]]:
        """Return each modality's positions, its rows of the head, and its first id."""
        head, codes = self.head, self.image_ids
        if not codes:
            return [(slice(None), head, 0)]
        return [
            (slice(text_count), _rows(head, 0, codes.start), 0),
            (slice(text_count, None), _rows(head, codes.start, codes.stop), codes.start),
        ]

    @property
    def _whole_head(self) -> Head:
        if self.split is not None:
            return self.split.head
        return Head(self.model.output_layer["linear"].weight, self.model.output_layer["linear"].bias)


def _first_position(model: Any) -> int:
    """Return the first position id. RoBERTa and its kin count from just after their padding id."""
    for name, part in model.named_modules():
        padding = getattr(part, "padding_idx", None)
        if name.endswith(".embeddings") and padding is not None:
            return padding + 1
    return 0


def _rows(head: Head, start: int, stop: int) -> Head:
    return replace(head, weight=head.weight[start:stop], bias=None if head.bias is None else head.bias[start:stop])
