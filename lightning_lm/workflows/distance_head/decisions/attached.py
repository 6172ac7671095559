"""A probe on the user's own Hugging Face model. It reads the passes that `generate` makes anyway."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from lightning_lm.data import tokenizers
from lightning_lm.data.cache import cached_folder
from lightning_lm.errors import UserError
from lightning_lm.models.loading import transformer_blocks
from lightning_lm.models.modes import device_of, evaluating
from lightning_lm.models.split_model import SplitModel
from lightning_lm.models.towers import of_text
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.workflows.distance_head.lm_head import load_split
from lightning_lm.workflows.distance_head.scoring import probe_batch, state_columns
from lightning_lm.workflows.distance_head.windows import FINAL, catching_layers, layer_states

_COMPARED_TEXT = "In 1969, two people walked on the Moon, and the whole world watched them."
# How far the states may be from the probe's own model's, as a share of how far they vary along the text. A model
# in 16 bits may be twice as far as rounding takes the probe's own.
_LEAST_TOLERANCE, _TOLERANCE_OF_FEW_BITS = 0.01, 0.3


class AttachedProbe:
    """A probe attached to a Hugging Face model, as `DistanceHeadModule.attach` returns it.

    Inside `with`, it keeps a score for each row of each of the model's passes. Each `with` is one `generate`.
    """

    def __init__(self, module: Any, model: Any) -> None:
        self._module, self._model, self._split = module, model, SplitModel(model)
        self._columns = state_columns(module.model.columns)
        self._hooks = ExitStack()
        self._steps: list[dict[str, Tensor]] = []
        self._prompt: Tensor | None = None

    def __enter__(self) -> Self:
        self._steps, self._prompt = [], None
        self._states = self._hooks.enter_context(catching_layers(self._model, self._columns))
        embeddings, head = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        self._hooks.enter_context(embeddings.register_forward_pre_hook(self._before_embeddings))
        self._hooks.enter_context(head.register_forward_hook(self._after_head))
        self._hooks.enter_context(patch.object(self._model, "generate", partial(self._generate, self._model.generate)))
        return self

    def _generate(self, generate: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Note where the prompt ends and what ends a row, which the passes do not show."""
        given = dict(zip(("inputs", "generation_config"), arguments, strict=False)) | options
        self._prompt = next((given[name] for name in ("inputs", "input_ids") if given.get(name) is not None), None)
        configs = given.get("generation_config"), self._model.generation_config

        def setting(name: str) -> Any:
            values = given.get(name), *(getattr(config, name, None) for config in configs)
            return next((value for value in values if value is not None), None)

        ends, padding = (_ids(setting(name)) for name in ("eos_token_id", "pad_token_id"))
        stops_otherwise = setting("stop_strings") or given.get("stopping_criteria")
        self._ends, self._padding = ends, (padding or ends[:1]) if stops_otherwise else []
        return generate(*arguments, **options)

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
        steps, module = self._steps_that_wrote(sequences), self._module
        with evaluating(module.model), torch.autocast(module.device.type, enabled=False):
            batch = {name: torch.stack([step[name] for step in steps], 1) for name in steps[0]}
            scores = module({name: own.flatten(0, 1).to(module.device) for name, own in batch.items()})
        written = sequences[:, -len(steps) :].cpu()
        is_end, is_padding = (torch.isin(written, torch.tensor(ids).long()) for ids in (self._ends, self._padding))
        is_beyond = (is_end.cumsum(1) > is_end.long()) | is_padding.flip(1).cummin(1).values.flip(1)
        return scores.view(written.shape).cpu().masked_fill(is_beyond, torch.nan)

    def _steps_that_wrote(self, sequences: Tensor) -> list[dict[str, Tensor]]:
        count = 0 if self._prompt is None else sequences.shape[1] - self._prompt.shape[1]
        # A long prompt may be read in several passes, and on some devices the last pass is not kept.
        for end in (len(self._steps), len(self._steps) - 1):
            steps = self._steps[end - count : end] if 0 < count <= end else []
            read = [step["token"].tolist() for step in steps]
            if steps and read == sequences[:, -count - 1 : -1].T.tolist():
                return steps
        raise UserError(
            "These tokens are not those that the model wrote, one a pass, inside this `with`. Call generate once in "
            "it, on token ids, with no beam search, assistant, prompt lookup or guidance, and give its whole output."
        )


def _ids(setting: Any) -> list[int]:
    return [] if setting is None else torch.as_tensor(setting).flatten().tolist()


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
        split = load_split(own, torch.device("cpu"))
        np.savez(folder / "states.npz", **states_of(split))  # type: ignore[arg-type]
        split.model.to(model.dtype)
        np.savez(folder / "rounded.npz", **states_of(split))  # type: ignore[arg-type]

    folder = cached_folder("probed_states", [own.commit, own.dtype, str(model.dtype), columns], build)
    expected, rounded = np.load(folder / "states.npz"), np.load(folder / "rounded.npz")
    found = states_of(SplitModel(model)) if model.config.get_text_config().vocab_size > tokens.max() else {}
    for column in columns:
        wanted = expected[column]
        tolerance = max(_LEAST_TOLERANCE, 2 * _distance(rounded[column], wanted))
        if getattr(model, "is_quantized", False) or own.dtype != "float32":
            tolerance = max(tolerance, _TOLERANCE_OF_FEW_BITS)
        if column not in found or found[column].shape != wanted.shape or _distance(found[column], wanted) > tolerance:
            raise UserError(
                f"The probe was trained on the states of {own.label} at {column}, and {name} gives other ones. Attach "
                "it to that model, or train a probe with this one as small_model."
            )


def _distance(states: np.ndarray, wanted: np.ndarray) -> float:
    return float(np.median(np.abs(states - wanted) / (wanted.std(0) + 1e-9)))
