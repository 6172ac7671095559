"""The parts of a transformer by their role, under the names that each family gives them."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, Literal

from torch import nn

from lightning_lm.console import say
from lightning_lm.errors import UserError, suggest
from lightning_lm.models.towers import outside_towers, text_modules

Role = Literal[
    "attention", "query_value", "attention_output", "feed_forward", "feed_forward_input", "feed_forward_output"
]

_ATTENTION = r"(attn|self_attn|attention|self_attention|SelfAttention)"
_ANY_ATTENTION = rf"({_ATTENTION}|attn\.attention|EncDecAttention)"  # With GPT-Neo's, and a decoder's second.
_FEED_FORWARD = r"(mlp|feed_forward|DenseReluDense)"
_NAMES: dict[Role, str] = {
    "attention": _ATTENTION,
    # Where query, key and value are one matrix, that matrix.
    "query_value": rf"{_ANY_ATTENTION}\.(q_proj|v_proj|q|v|c_attn|qkv_proj|query_key_value)",
    "attention_output": rf"{_ATTENTION}\.(c_proj|o_proj|out_proj|o|dense)",
    "feed_forward": _FEED_FORWARD,
    "feed_forward_input": rf"({_FEED_FORWARD}\.(c_fc|(gate|up|gate_up)_proj|wi(_[01])?|dense_h_to_4h|fc_in)|fc1)",
    "feed_forward_output": rf"({_FEED_FORWARD}\.(c_proj|down_proj|wo|dense_4h_to_h|fc_out)|fc2)",
}


def parts(model: nn.Module, role: Role) -> dict[str, nn.Module]:
    """Return the layers with this role by name, in the model's order. An unknown family has none, nor a tower."""
    return {name: part for name, part in text_modules(model).items() if re.fullmatch(rf".*\.\d+\.{_NAMES[role]}", name)}


def stacks(module: nn.Module) -> list[Any]:
    """Return the innermost Hugging Face models in a module: each decoder, encoder and tower, without any head."""
    from transformers import PreTrainedModel

    inner = [stack for child in module.children() for stack in stacks(child)]
    return [module] if isinstance(module, PreTrainedModel) and not inner else inner


def matching(names: Iterable[str], patterns: Iterable[str], argument: str) -> list[str]:
    """The names that end, after a dot, in one of the patterns, where * stands for anything. Each must match."""
    names, found = list(names), set()
    for pattern in patterns:
        matches = [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")]
        if not matches:
            endings = {".".join(name.split(".")[-pattern.count(".") - 1 :]) for name in names}
            raise UserError(
                f"{argument} has {pattern!r}, which matches nothing in the model.{suggest(pattern, endings)} "
                f"Expected the end of a name such as {names[len(names) // 2]!r}."
            )
        found.update(matches)
    return [name for name in names if name in found]


def matching_in_text(model: nn.Module, names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """Return the names of a model's modules that `target_modules` matches, but for those in a tower."""
    names = list(names)
    found: set[str] = set()
    for pattern in patterns:
        own = outside_towers(model, dict.fromkeys(matching(names, [pattern], "target_modules")))
        if not own:
            say(f"target_modules has {pattern!r}, which matches only in a vision or audio tower, and is left out.")
        found.update(own)
    if not found:
        raise UserError("target_modules matches no layer that text reaches. Name layers of the language model.")
    return [name for name in names if name in found]


def linear_shape(layer: Any) -> tuple[int, int] | None:
    """(inputs, outputs), or None for a module that is no linear layer. GPT-2's `Conv1D` is one, stored transposed."""
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    return (layer.nx, layer.nf) if is_transposed(layer) else None


def is_transposed(layer: nn.Module) -> bool:
    from transformers.pytorch_utils import Conv1D

    return isinstance(layer, Conv1D)


def virtual_tokens(model: Any) -> int:
    """The positions that peft's prompt or prefix tuning puts before every input."""
    config = getattr(model, "active_peft_config", None)
    return config.num_virtual_tokens if config is not None and config.is_prompt_learning else 0


def untied_embeddings(model: Any) -> list[nn.Module]:
    """Return a Hugging Face model's table of input embeddings, if nothing else uses its weight."""
    if not hasattr(model, "config") or getattr(model, "get_output_embeddings", lambda: None)() is None:
        return []
    table = model.get_input_embeddings()
    if not isinstance(table, nn.Embedding):
        return []
    uses = sum(weight is table.weight for _, weight in model.named_parameters(remove_duplicate=False))
    return [table] if uses == 1 else []
