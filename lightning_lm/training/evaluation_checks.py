"""Checks that an evaluation measures what its user takes it to: the run's own weights, on rows that it held out."""

from collections.abc import Mapping
from typing import Any

import lightning as L

from lightning_lm.console import say
from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.errors import UserError
from lightning_lm.settings import differences
from lightning_lm.training.checkpoint_format import EMA_STATE_KEY, evaluation_weights

_TRAIN, _VAL = "train (content hash)", "val (content hash)"


def keep_average(trainer: L.Trainer, checkpoint: dict[str, Any]) -> None:
    """A Trainer without the `EMA` callback would silently pass over the checkpoint's average."""
    average = checkpoint.get("callbacks", {}).get(EMA_STATE_KEY, {}).get("average")
    if not average or any(callback.state_key == EMA_STATE_KEY for callback in trainer.callbacks):  # type: ignore[attr-defined]
        return
    if trainer.state.fn == "fit":
        raise UserError(
            "The checkpoint has an EMA, which this run would drop. Add the EMA callback again (-c callbacks/ema), "
            "or start a new run (init_from takes over the weights)."
        )
    checkpoint["state_dict"] = evaluation_weights(checkpoint)
    say("Using the checkpoint's EMA weights, as its run did.")


def check_split(trained_on: Mapping[str, Any], data: Any, stage: str) -> None:
    """Refuse, or warn of, settings that divide the training text otherwise than the run did."""
    if not isinstance(data, BaseDataModule) or not trained_on.get(_TRAIN) or data.hparams.get("audit"):
        return
    if stage == "test" or (stage == "predict" and data.sources.keys() & {"predict", "test"}):
        return  # No row comes from `train`.
    current = data.fingerprint()
    if current.get(_TRAIN) != trained_on[_TRAIN]:
        return
    # Whether there is a `val` decides whether a share of `train` is held out. What it holds does not.
    ignored = (
        data.LEAVES_SPLIT | {"tokenizer (content hash)"} | ({_VAL} if trained_on[_VAL] and current[_VAL] else set())
    )
    changed = differences("data.", {name: trained_on[name] for name in trained_on if name not in ignored}, current)
    if not changed:
        return
    problem = (
        f"The weights were trained on this text with other settings: {'; '.join(changed)}. "
        "Rows that count as held out may have been trained on, and rows that count as trained may not."
    )
    if stage == "validate" and current[_VAL] in (None, trained_on[_VAL]):
        raise UserError(f"{problem} Use the run's own settings: --ckpt_path RUN, with no recipe, reads them.")
    say(f"Warning: {problem}")
