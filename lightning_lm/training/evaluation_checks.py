"""Checks that trained weights are measured on rows that their run held out.

A data module leaves out what overlaps its own `train`. That protects a measurement only if the weights were trained on
that text, divided in the same way. `trained_on` is the fingerprint of the data behind the weights.
"""

from collections.abc import Collection, Mapping
from typing import Any

from lightning_lm.console import say
from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.data.sources import resolve_source
from lightning_lm.errors import UserError
from lightning_lm.settings import STREAMED_TEST_HASH, TRAIN_HASH, TRAINING_ROWS, VAL_HASH, VAL_LEFT_OUT, differences

_OWN_SETTINGS = "Use the run's own settings: --ckpt_path RUN, with no recipe, reads them."


def check_split(trained_on: Mapping[str, Any], data: Any, stage: str) -> None:
    """Refuse data in which a row that the weights were trained on could count as held out.

    The stage "fit" is a new run that starts from those weights.
    """
    if stage == "predict" or not _is_comparable(trained_on, data):
        return
    current = data.fingerprint()
    if stage == "validate":
        _announce_correction(trained_on, current)
    if _has_same_rows(trained_on, current):
        return
    if current[TRAIN_HASH] is None:
        if stage != "fit":
            _require_own_rows(trained_on, data)
        return
    if current[TRAIN_HASH] != trained_on[TRAIN_HASH] and not _was_streamed_from(trained_on, data):
        if stage != "fit":
            raise UserError(
                f"train={data.hparams['train']!r} is not what these weights were trained on: its content has changed, "
                "or it is other data. So the rows that they have never seen cannot be told. Give the run's own train, "
                "and name any other data as val or test."
            )
        return
    if data.streaming or STREAMED_TEST_HASH in trained_on:
        _check_split_of_stream(trained_on, data, stage)
        return
    if stage == "validate":
        names = trained_on.keys() - data.LEAVES_SPLIT
    elif data.draws_from_train("test") or (stage == "fit" and data.holds_out_share):
        names = data.READS_TRAIN | data.DIVIDES_TRAIN | {VAL_HASH}
    else:
        names = data.READS_TRAIN  # The held-out rows have been compared with all of train.
    way_out = "Give the data module the same, or a val source of other data." if stage == "fit" else _OWN_SETTINGS
    _require_same(trained_on, data, names, way_out)


def require_same_training_rows(trained_on: Mapping[str, Any], data: Any) -> None:
    """Refuse to measure "the trained rows" on another sample of train than the weights were trained on."""
    if _is_comparable(trained_on, data) and STREAMED_TEST_HASH in trained_on:
        raise UserError(
            "These weights were trained with streaming=True, so which rows of train they have seen is not known. "
            "Give GenerationMetrics sequences={'name': rows}, or leave it out."
        )
    if _is_comparable(trained_on, data) and not (data.rows_from or _has_same_rows(trained_on, data.fingerprint())):
        _require_same(trained_on, data, {"max_rows"}, _OWN_SETTINGS)


def _was_streamed_from(trained_on: Mapping[str, Any], data: BaseDataModule) -> bool:
    """Return whether the weights streamed the files that the data reads whole. Large ones have two fingerprints."""
    source = data.sources["train"]
    if STREAMED_TEST_HASH not in trained_on or (source.hub and source.hub.revision):
        return False
    return resolve_source(source.spec, "train", sampled=True).fingerprint == trained_on[TRAIN_HASH]


def _check_split_of_stream(trained_on: Mapping[str, Any], data: BaseDataModule, stage: str) -> None:
    """A stream is never searched for overlaps. Only the rows that it was kept from, as it was read, are held out."""
    current, was_streamed = data.fingerprint(), STREAMED_TEST_HASH in trained_on
    measured = {"fit": ("val", "test"), "validate": ("val",), "test": ("test",)}[stage]
    way_out = "Give the data module the same." if stage == "fit" else _OWN_SETTINGS
    for split in (split for split in measured if split in data.rows):
        if not data.streaming:
            is_held_out = not data.draws_from_train(split)  # It has been compared with all of train.
        else:
            entry = VAL_HASH if split == "val" else STREAMED_TEST_HASH
            is_held_out = was_streamed and trained_on[entry] == current[entry]
        if not is_held_out:
            raise UserError(
                f"These weights were trained on this text with streaming={was_streamed}, and the rows of {split} were "
                f"not kept from them. Use the run's own streaming, val and test. To measure other text, name it as "
                f"{split} and set streaming=False, which compares it with all of train."
            )
        names = data.READS_TRAIN
        if data.streaming:  # Which rows were kept out depends on how the held-out text was cut.
            names = frozenset(trained_on.keys() - data.LEAVES_SPLIT - {STREAMED_TEST_HASH})
        _require_same(trained_on, data, names, way_out)


def _is_comparable(trained_on: Mapping[str, Any], data: Any) -> bool:
    if not isinstance(data, BaseDataModule) or not trained_on:
        return False
    # A run of 0.1.0 that took its rows from a manifest has nothing that a text could be compared with.
    return TRAINING_ROWS in trained_on or bool(trained_on[TRAIN_HASH]) or not data.content_hash("train")


def _require_own_rows(trained_on: Mapping[str, Any], data: BaseDataModule) -> None:
    """Refuse stored rows unless they come from a run with these weights' data. 0.1.0 kept no hash of the rows."""
    deciding = {name: value for name, value in trained_on.items() if name not in data.LEAVES_SPLIT}
    for stored in (data.rows_from, data.fingerprint()):
        if stored and not differences("", deciding, stored):
            return
    raise UserError("The data's stored rows are not those that these weights were trained on. Name the run's own.")


def _has_same_rows(trained_on: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    return TRAINING_ROWS in trained_on and trained_on[TRAINING_ROWS] == current.get(TRAINING_ROWS)


def _require_same(trained_on: Mapping[str, Any], data: BaseDataModule, names: Collection[str], way_out: str) -> None:
    ignored = {"tokenizer (content hash)", TRAINING_ROWS, VAL_LEFT_OUT, VAL_HASH}
    current = data.fingerprint()
    changed = differences("data.", {k: v for k, v in trained_on.items() if k in names and k not in ignored}, current)
    # What a `val` source holds does not matter, but whether it spares train its held-out share does.
    held_out_share = trained_on[VAL_HASH] is None and bool(trained_on["val_share"])
    if not changed and VAL_HASH in names and held_out_share != data.holds_out_share:
        changed = [f"the run {'held out a share of train' if held_out_share else 'trained on all of train'}"]
        if held_out_share:
            way_out = "To measure it on another val, load it with from_run, or use the command line."
    if changed:
        raise UserError(
            f"The weights were trained on this text with other settings: {'; '.join(changed)}. Rows that count as "
            f"held out may have been trained on, and rows that count as trained may not. {way_out}"
        )


def _announce_correction(trained_on: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    same_data = all(current[name] == trained_on[name] for name in (TRAIN_HASH, VAL_HASH))
    if same_data and VAL_LEFT_OUT in current and VAL_LEFT_OUT not in trained_on:
        say(
            "The run's own held-out figures were taken without leaving out the rows that overlap its training set. "
            f"These figures are corrected: {current[VAL_LEFT_OUT]:,} such rows are left out."
        )
