"""A model's output head and token embeddings, cached apart from it, and what two heads say about the same rows."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from lightning_lm.data.cache import cached_folder
from lightning_lm.errors import UserError
from lightning_lm.metrics.divergence import compare, log_probabilities
from lightning_lm.models.causality import require_causal
from lightning_lm.models.decoding import greedy
from lightning_lm.models.loss import Head, chunk_positions
from lightning_lm.models.split_model import SplitModel
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.torch_internals import is_faking

# On a CPU, this many logits and what is made of them stay in its cache.
_LOGITS_COMPARED_AT_ONCE = 2**17


def load_split(model: Pretrained, device: torch.device, device_map: Any = None) -> SplitModel:
    loaded = model.load("causal", device_map=device_map or (None if device.type == "cpu" else {"": device}))
    require_causal(loaded)
    return SplitModel(loaded.requires_grad_(False))


def require_separable(model: SplitModel) -> SplitModel:
    if not model.separable:
        raise UserError(
            f"The logits of {model.model.config.name_or_path!r} are not a plain head's output on its last state, so "
            "its states cannot be probed. It can still be the large model."
        )
    return model


class CachedHead:
    """A model's LM head and embeddings, cut to `vocabulary` ids, since models of one family pad them differently."""

    def __init__(self, model: Pretrained, vocabulary: int, loaded: Callable[[], SplitModel] | None = None) -> None:
        def parts() -> tuple[dict[str, Tensor], list[Any]]:
            split = require_separable(loaded() if loaded else load_split(model, torch.device("cpu")))
            head, embeddings = split.head, split.model.get_input_embeddings().weight
            tensors = {"weight": head.weight, "bias": head.bias}
            tensors["embeddings"] = None if embeddings is head.weight else embeddings
            kept = {name: t.detach()[:vocabulary].float().cpu() for name, t in tensors.items() if t is not None}
            return kept, [head.scale, head.softcap]

        def build(folder: Path) -> None:
            kept, finish = parts()
            save_file(kept, folder / "head.safetensors", {"finish": json.dumps(finish)})

        self._fake = parts() if is_faking() else None  # Fake weights must never reach the cache.
        if self._fake is None:
            self.file = cached_folder("heads", [model.commit, model.dtype, vocabulary], build) / "head.safetensors"

    def head(self, device: torch.device | str = "cpu") -> Head:
        if self._fake is not None:
            tensors, finish = self._fake
            return Head(tensors["weight"], tensors.get("bias"), *finish)
        with safe_open(self.file, "pt", device=str(device)) as saved:
            bias = saved.get_tensor("bias") if "bias" in saved.keys() else None  # noqa: SIM118
            return Head(saved.get_tensor("weight"), bias, *json.loads(saved.metadata()["finish"]))

    def embeddings(self) -> Tensor:
        if self._fake is not None:
            return self._fake[0].get("embeddings", self._fake[0]["weight"])
        with safe_open(self.file, "pt") as saved:
            return saved.get_tensor("embeddings" if "embeddings" in saved.keys() else "weight")  # noqa: SIM118


@torch.no_grad()
def compare_rows(
    small: tuple[Tensor, Callable[[Tensor], Tensor]],
    large: tuple[Tensor, Callable[[Tensor], Tensor]],
    next_tokens: np.ndarray,
    vocabulary: int,
    top_k: int | None = None,
) -> dict[str, np.ndarray]:
    """Return the store's columns that need both models.

    Each model is given as its [rows, width] states, and the function from those to logits.
    """
    device = small[0].device
    targets = torch.tensor(next_tokens, dtype=torch.long, device=device)[:, None]
    chunk = chunk_positions(vocabulary, device)
    step = max(1, _LOGITS_COMPARED_AT_ONCE // vocabulary) if device.type == "cpu" else chunk

    # Written in place: small results that outlived the large temporaries round them would keep the heap from shrinking.
    columns: dict[str, Tensor] = {}

    def compare_chunk(first: int) -> None:
        p, q = (head(states[first : first + chunk]).to(device) for states, head in (small, large))
        width = min(vocabulary, p.shape[1], q.shape[1])
        for at in range(0, len(p), step):
            rows = slice(first + at, first + min(at + step, len(p)))
            found = _compare_logits(p[at : at + step, :width], q[at : at + step, :width], targets[rows], top_k)
            for name, values in found.items():
                if name not in columns:
                    columns[name] = values.new_empty(len(targets), *values.shape[1:])
                columns[name][rows] = values

    for first in range(0, len(targets), chunk):
        compare_chunk(first)
    return {name: values.cpu().numpy() for name, values in columns.items()}


def _compare_logits(small: Tensor, large: Tensor, targets: Tensor, top_k: int | None) -> dict[str, Tensor]:
    log_p, log_q = log_probabilities(small), log_probabilities(large)
    columns = dict(zip(("small_entropy", "large_entropy", "jsd"), compare(log_p, log_q), strict=True))
    for name, logs in (("small", log_p), ("large", log_q)):
        columns[f"{name}_nll"] = torch.where(targets < 0, torch.nan, -logs.gather(1, targets.clamp(min=0)))[:, 0]
        columns[f"{name}_top"] = greedy(logs)
    if top_k:
        columns["top_log_p"], columns["top_tokens"] = log_q.topk(top_k)
    return columns
