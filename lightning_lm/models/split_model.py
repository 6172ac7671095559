"""A Hugging Face language model as hidden states and an output head, so that logits are made only where needed."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_lm.errors import UserError
from lightning_lm.models.anatomy import virtual_tokens
from lightning_lm.models.experts import without_router_logits
from lightning_lm.models.last_block import last_mlp, only_at_end
from lightning_lm.models.learned_tokens import LearnedTokens
from lightning_lm.models.loss import Head, chunk_positions, chunked_cross_entropy
from lightning_lm.models.mask_checks import without_padding_checks
from lightning_lm.models.modes import device_of, evaluating
from lightning_lm.models.sharding import call_gathered


class SplitModel:
    """Use its methods inside `call_gathered` if the model may be sharded.

    "logits = head(last state)" is false for some architectures, so it is checked once against the model's own
    forward pass. Where it fails, `separable` is false, and the "states" are the model's own logits.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.linear = self.model.get_output_embeddings()
        config = self.model.config.get_text_config()
        self.scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self.softcap = getattr(config, "final_logit_softcapping", None)
        plain = type(self.linear) is nn.Linear and not self.linear.weight.is_meta
        with evaluating(model):
            self.separable = plain and call_gathered(model, self._head_gives_the_logits)
            self._last_mlp = self._mlp_that_may_skip() if self.separable else None

    @property
    def head(self) -> Head:
        return Head(self.linear.weight, self.linear.bias, self.scale, self.softcap)

    def states(self, **inputs: Any) -> tuple[Tensor, Any]:
        """Return what the head would be given, [rows, positions, width], and the rest of the model's output."""
        read = inputs.get("decoder_input_ids", inputs.get("input_ids"))
        own = slice(None if read is None else -read.shape[1], None)  # Prompt tuning puts positions of its own first.
        # A cache already holds the virtual tokens, which peft's wrapper would add again.
        goes_on = virtual_tokens(self.model) and "cache" in inputs
        model = self.model.get_base_model() if goes_on else self.model
        if not self.separable:
            output = _forward(model, inputs)
            return output.logits[:, own], output
        caught: list[Tensor] = []

        def catch(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            caught.append(arguments[0])
            return arguments[0][:, :0].detach()

        with self.linear.register_forward_pre_hook(catch):
            output = _forward(model, inputs)
        return caught[0][:, own].to(self.linear.weight.device), output

    def last_states(self, count: int, **inputs: Any) -> tuple[Tensor, Any]:
        """As `states` without gradients, where only each row's last `count` will be read. The others are not right."""
        if self._last_mlp is None or count >= inputs["input_ids"].shape[1]:
            return self.states(**inputs)
        with only_at_end(self._last_mlp, count):
            return self.states(**inputs)

    def logits(self, states: Tensor) -> Tensor:
        return self.head(states) if self.separable else states.float()

    def logit_chunks(self, states: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The logits of [positions, width] states, a bounded number at a time."""
        size = chunk_positions(self.linear.weight.shape[0] if self.separable else states.shape[-1], states.device)
        for start in range(0, len(states), size):
            yield slice(start, start + size), self.logits(states[start : start + size])

    def cross_entropy(self, states: Tensor, targets: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the summed loss and each position's own, as `chunked_cross_entropy` does."""
        if self.separable:
            return chunked_cross_entropy(states, self.head, targets, weights)
        losses = F.cross_entropy(states.float(), targets, reduction="none")
        return (losses if weights is None else losses * weights).sum(), losses.detach()

    def summed_loss(self, inputs: Mapping[str, Any], learned: LearnedTokens) -> tuple[Tensor, Tensor]:
        """Return the cross-entropy summed over the learned tokens, and their number. It gathers a sharded model."""

        def loss() -> Tensor:
            return self.cross_entropy(learned.states(self.states(**inputs)[0]), learned.targets)[0]

        return call_gathered(self.model, loss), learned.number

    def _mlp_that_may_skip(self) -> nn.Module | None:
        """Tried once, since a block may run several times, and an MLP may mix positions or take other arguments."""
        mlp = last_mlp(self.model)
        if mlp is None:
            return None
        inputs = {"input_ids": torch.tensor([[3, 1, 4, 1, 5]], device=device_of(self.model)), "use_cache": False}
        calls: list[None] = []
        with mlp.register_forward_hook(lambda *_: calls.append(None)):
            expected = self.states(**inputs)[0][:, -2:]
        try:
            with only_at_end(mlp, 2):
                found = self.states(**inputs)[0][:, -2:]
        except (TypeError, ValueError, RuntimeError, IndexError):
            return None
        return mlp if len(calls) == 1 and same_up_to_rounding(found, expected, self) else None

    def _head_gives_the_logits(self) -> bool:
        planted: list[Tensor] = []

        # A new model's own logits are too small for a cap on them to show, so large ones are planted.
        def plant(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            planted.append(torch.linspace(-100, 100, output.shape[-1]).to(output).expand_as(output))
            return planted[-1].clone()

        tokens = torch.ones(1, 2, dtype=torch.long, device=device_of(self.model))
        decoded = {"decoder_input_ids": tokens} if self.model.config.is_encoder_decoder else {}
        with self.linear.register_forward_hook(plant):
            logits = self.model.forward(input_ids=tokens, **decoded).logits
        if len(planted) != 1 or planted[0].shape != logits.shape:
            return False
        tolerance = max(1e-5, 4 * torch.finfo(planted[0].dtype).eps)
        return torch.allclose(self.head.finish(planted[0].float()), logits.float(), tolerance, tolerance)


def _forward(model: Any, inputs: Mapping[str, Any]) -> Any:
    trains_with_mask = torch.is_grad_enabled() and "attention_mask" in inputs
    with without_padding_checks() if trains_with_mask else nullcontext():
        return model.forward(**{**without_router_logits(model), **inputs})


def additive_mask(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean [rows, 1, queries, keys] mask in the form that all of transformers' attention kernels take."""
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, torch.finfo(dtype).min)


def attention_window(config: Any) -> int | None:
    """Return how far back some layers look, where that is limited by a mask that one of ours would replace."""
    config = config.get_text_config()
    return getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)


def require_isolation(model: Any, way_out: str) -> None:
    """Under `causal_inputs`, a sequence must get the logits that it gets alone. For a model that is not yet sharded.

    A convolution or a state ignores the mask, and some models ignore position ids, without a word.
    """
    device, middle = device_of(model), model.config.get_text_config().vocab_size // 2

    def logits(tokens: list[int], segments: list[int], positions: list[int]) -> Tensor:
        rows = {"input_ids": [middle + token for token in tokens], "segments": segments, "position_ids": positions}
        batch = {name: torch.tensor([row], device=device) for name, row in rows.items()}
        found = _forward(model, causal_inputs(model, {**batch, "needs_mask": True})).logits[0].float()
        return found[batch["segments"][0] == 1]

    with evaluating(model), torch.autocast(device.type, enabled=False):
        try:  # The same tokens in both rows, so that quantized layers choose the same scales.
            first = logits([0, 1, 2, 3], [1, 1, 2, 2], [0, 1, 0, 1])
            second = logits([2, 3, 0, 1], [2, 2, 1, 1], [0, 1, 0, 1])
            isolates = (first - second).norm() <= max(1e-3, 4 * torch.finfo(model.dtype).eps) * first.norm()
        except (TypeError, ValueError, RuntimeError, IndexError):  # It takes no such mask.
            isolates = torch.tensor(False)
    if not isolates:
        raise UserError(
            f"This {model.config.model_type} model cannot keep the sequences of one row apart, so its loss would be "
            f"wrong. {way_out}."
        )


def causal_inputs(model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a causal model's forward pass for a batch from `data.packing.collate`."""
    inputs = {"input_ids": batch["input_ids"], "use_cache": False}
    if not batch["needs_mask"]:
        return inputs
    width = batch["input_ids"].shape[1]
    window = attention_window(model.config)
    if window and window < width:
        raise UserError(
            f"Rows of {width} tokens with isolate or left padding would override this model's sliding window of "
            f"{window}. Use padding_side='right' and isolate=False, or a block_size of at most {window}."
        )
    # Padding attends to padding, so no query is left with no key.
    segments = batch["segments"]
    mask = additive_mask((segments[:, None, :, None] == segments[:, None, None, :]).tril(), model.dtype)
    return {**inputs, "attention_mask": mask, "position_ids": batch["position_ids"]}


def seq2seq_inputs(model: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of an encoder-decoder's forward pass for a batch whose labels are the target."""
    decoded = F.pad(batch["labels"][:, :-1].clamp(min=0), (1, 0), value=model.config.decoder_start_token_id)
    inputs = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}
    return {**inputs, "decoder_input_ids": decoded, "use_cache": False}


def maskable_width(model: Any) -> int:
    """Return the widest row that a causal model's config lets us give a mask and positions of our own, or 0."""
    config = model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None)
    # ALiBi, a state and virtual tokens go by a token's place in the row.
    has_states = not set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
    if not context or has_states or getattr(config, "alibi", False) or virtual_tokens(model):
        return 0
    if model.config.is_encoder_decoder:
        return 0
    return min(context, attention_window(config) or context, getattr(config, "window_size", None) or context)


def same_up_to_rounding(found: Tensor, expected: Tensor, model: SplitModel) -> bool:
    is_exact = model.model.dtype == torch.float32 and not torch.is_autocast_enabled(device_of(model.model).type)
    return bool((found.float() - expected.float()).norm() <= (1e-4 if is_exact else 3e-2) * expected.float().norm())
