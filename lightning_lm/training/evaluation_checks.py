"""Checks that an evaluation measures what its user takes it to: rows that the run held out."""

from collections.abc import Mapping
from typing import Any

from lightning_lm.console import say
from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.errors import UserError
from lightning_lm.settings import differences

_TRAIN, _VAL = "train (content hash)", "val (content hash)"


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
