"""A probe on the user's own Hugging Face model. It reads the passes that `generate` makes anyway."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lightning_lm.data import tokenizers
from lightning_lm.data.cache import cached_folder
from lightning_lm.errors import UserError
from lightning_lm.models.completion import end_tokens
from lightning_lm.models.loading import transformer_blocks
from lightning_lm.models.modes import device_of, evaluating
from lightning_lm.models.split_model import SplitModel
from lightning_lm.models.towers import of_text
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.workflows.distance_head.lm_head import load_split
from lightning_lm.workflows.distance_head.scoring import probe_batch, state_columns
from lightning_lm.workflows.distance_head.windows import FINAL, catching_layers, layer_states

_COMPARED_TEXT = "In 1969, two people walked on the Moon, and the whole world watched them."
# How far the states may be from the probe's own model's, as a share of how far they vary along the text.
_TOLERANCE_OF_FLOAT32, _TOLERANCE_OF_FEWER_BITS = 0.01, 0.3


class AttachedProbe:
    """Inside `with`, it keeps a score for each row of each of the model's passes. Each `with` is one `generate`."""

    def __init__(self, module: Any, model: Any) -> None:
        self._module, self._model, self._split = module, model, SplitModel(model)
        self._columns = state_columns(module.model.columns)
        self._hooks = ExitStack()
        self._steps: list[dict[str, Tensor]] = []

    def __enter__(self) -> Self:
        self._steps = []
        self._states = self._hooks.enter_context(catching_layers(self._model, self._columns))
        embeddings, head = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        self._hooks.enter_context(embeddings.register_forward_pre_hook(self._before_embeddings))
        self._hooks.enter_context(head.register_forward_hook(self._after_head))
        return self

    def __exit__(self, *_: Any) -> None:
        self._hooks.close()

    def _before_embeddings(self, _: Any, arguments: tuple[Tensor, ...]) -> None:
        self._read = arguments[0][:, -1].clone()

    @torch.no_grad()
    def _after_head(self, _: Any, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        states = {name: own[:, -1].clone() for name, own in {**self._states, FINAL: arguments[0]}.items()}
        logits = self._split.head.finish(output[:, -1].float())[:, : len(self._module.tokenizer)]
        batch = probe_batch(states, logits, self._read)
        # The probe itself runs once, over all steps, unless it reads the logits.
        self._steps.append({name: batch[name] for name in {*self._module.model.columns, "token"}})

    def token_scores(self, sequences: Tensor) -> Tensor:
        """Return [rows, new tokens] scores for the ids that `generate` returned. After a row's end they are NaN."""
        sequences = getattr(sequences, "sequences", sequences)
        steps, module = len(self._steps), self._module
        read = torch.stack([step["token"] for step in self._steps], 1) if steps else None
        # On some devices `generate` makes one pass more than it keeps.
        fitting = (
            count
            for count in (steps, steps - 1)
            if read is not None and 0 < count < sequences.shape[1]
            if torch.equal(read[:, :count].cpu(), sequences[:, -count - 1 : -1].cpu())
        )
        if (count := next(fitting, None)) is None:
            raise UserError(
                "These tokens are not those that the model wrote, one a pass, inside this `with`. Call generate once "
                "in it, with no beam search and no assistant, and give its whole output."
            )
        with evaluating(module.model), torch.autocast(module.device.type, enabled=False):
            batch = {name: torch.stack([step[name] for step in self._steps[:count]], 1) for name in self._steps[0]}
            scores = module({name: own.flatten(0, 1).to(module.device) for name, own in batch.items()})
        written = sequences[:, -count:].cpu()
        is_end = torch.isin(written, torch.tensor(end_tokens(self._model, module.tokenizer), dtype=torch.long))
        return scores.view(-1, count).cpu().masked_fill(is_end.cumsum(1) > is_end.long(), torch.nan)


def require_same_model(model: Any, own: Pretrained, columns: Sequence[str], tokenizer: Any) -> None:
    """Compare states and not names, since a model in memory may have been tuned, or loaded from a copy."""
    name, depth = model.config.name_or_path or type(model).__name__, len(of_text(model, transformer_blocks(model)))
    for column in columns:
        if column != FINAL and int(column.removeprefix("layer_")) > depth:
            raise UserError(f"The probe reads {column} of {own.label}, and {name} has only {depth} layers.")
    tokens = torch.tensor([tokenizers.start_tokens(tokenizer) + tokenizers.encode(tokenizer, [_COMPARED_TEXT])[0][:16]])

    def states_of(split: SplitModel) -> dict[str, np.ndarray]:
        with evaluating(split.model):
            found = layer_states(split, tokens.to(device_of(split.model)), columns)
        return {column: found[column][0, 1:].float().cpu().numpy() for column in columns}  # The first is an outlier.

    def build(folder: Path) -> None:
        np.savez(folder / "states.npz", **states_of(load_split(own, torch.device("cpu"))))  # type: ignore[arg-type]

    expected = np.load(cached_folder("probed_states", [own.commit, own.dtype, columns], build) / "states.npz")
    is_exact = own.dtype == "float32" and model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
    tolerance = _TOLERANCE_OF_FLOAT32 if is_exact else _TOLERANCE_OF_FEWER_BITS
    found = states_of(SplitModel(model)) if model.config.get_text_config().vocab_size > tokens.max() else {}
    for column in columns:
        wanted = expected[column]
        is_alike = column in found and found[column].shape == wanted.shape
        if not is_alike or np.median(np.abs(found[column] - wanted) / (wanted.std(0) + 1e-9)) > tolerance:
            raise UserError(
                f"The probe was trained on the states of {own.label} at {column}, and {name} gives other ones. Attach "
                "it to that model, or train a probe with this one as small_model."
            )
