"""The parts of a multimodal model that text never reaches: its vision and audio towers, and their projectors.

They get no gradient from text, and DDP refuses a trainable weight that gets none.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import nn

Value = TypeVar("Value")
Part = TypeVar("Part", bound=nn.Module)


def tower_names(model: nn.Module) -> list[str]:
    """Return the names of all that stands beside a language model in a composite one, but for the head."""
    names = []
    for prefix, parent in model.named_modules():
        text_config = getattr(_config(parent), "text_config", None)
        if text_config is None:
            continue
        children = dict(parent.named_children())
        kept = [child for child in children.values() if isinstance(_config(child), type(text_config))]
        if not kept:
            continue
        kept.append(parent.get_output_embeddings())
        names += [f"{prefix}.{name}".lstrip(".") for name, child in children.items() if child not in kept]
    return names


def _config(module: nn.Module) -> Any:
    return vars(module).get("config")  # Its own, and not that of a model which it wraps.


def is_within(name: str, towers: list[str]) -> bool:
    return any(name == tower or name.startswith(f"{tower}.") for tower in towers)


def outside_towers(model: nn.Module, named: Mapping[str, Value]) -> dict[str, Value]:
    """Return those of a model's modules or weights, by name, that are in no tower."""
    towers = tower_names(model)
    return {name: value for name, value in named.items() if not is_within(name, towers)}


def text_modules(model: nn.Module) -> dict[str, nn.Module]:
    return outside_towers(model, dict(model.named_modules()))


def of_text(model: nn.Module, parts: Iterable[Part]) -> list[Part]:
    """Return those of a model's parts, such as its blocks, that are in no tower."""
    reached = set(text_modules(model).values())
    return [part for part in parts if part in reached]


def freeze_towers(model: nn.Module) -> None:
    for name in tower_names(model):
        model.get_submodule(name).requires_grad_(False)
