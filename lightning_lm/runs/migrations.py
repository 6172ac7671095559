"""What earlier releases stored, in today's terms. A stored file is migrated as it is read, and never rewritten."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning_lm.settings import TRAIN_HASH

# `builtin:facts` of 0.1.0 lacked the held-out locality prompts, and gave the same training rows.
_SAME_TRAINING_DATA = {"0c3fad43ab31e53110d296ea": "3b6b3a63921eb11e70f8e81c"}
_METRICS_OF = {"val": ("val", "held_out")}


def migrated_fingerprint(fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fingerprint that today's data module gives for a stored run's data."""
    migrated = _without_audit(fingerprint)
    if {"prompt_column", "padding"} <= migrated.keys():  # Of `MaskedDiffusionDataModule`, which framed no rows.
        migrated.setdefault("framed", False)
    if migrated.get(TRAIN_HASH) in _SAME_TRAINING_DATA:
        migrated[TRAIN_HASH] = _SAME_TRAINING_DATA[migrated[TRAIN_HASH]]
    return migrated


def migrated_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored module's arguments under today's names."""
    # Beside `modality_dropout`, 0.1.0's `attention_dropout` was not the usual one, which a user's module may have.
    renamed = {}
    if "modality_dropout" in arguments and "modality_isolation" not in arguments:
        renamed["attention_dropout"] = "modality_isolation"
    return {renamed.get(name, name): value for name, value in arguments.items()}


def migrated_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint with the arguments of its module and its data module under today's names."""
    migrations = {"hyper_parameters": migrated_arguments, "datamodule_hyper_parameters": _data_arguments}
    stored = [key for key in migrations if isinstance(checkpoint.get(key), Mapping)]
    return checkpoint | {key: migrations[key](checkpoint[key]) for key in stored}


def migrated_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a run's `config.yaml` with its module's arguments under today's names, and today's `checkpoints`."""
    if isinstance(config.get("checkpoints"), Mapping):
        config = {**config, "checkpoints": {"background": None, **config["checkpoints"]}}
    if isinstance(data := config.get("data"), Mapping) and isinstance(data.get("init_args"), Mapping):
        config = {**config, "data": {**data, "init_args": _data_arguments(data["init_args"])}}
    model = config.get("model")
    if not isinstance(model, Mapping) or not isinstance(model.get("init_args"), Mapping):
        return config
    return {**config, "model": {**model, "init_args": migrated_arguments(model["init_args"])}}


def first_release(record: Mapping[str, Any]) -> str | None:
    """Return the version of this package that a run began with. Its `packages` are those of its latest resume."""
    return record.get("began_with") or record.get("packages", {}).get("lightning_lm")


def moved_recipes(record: Mapping[str, Any]) -> dict[str, str]:
    """Return today's name for each shipped recipe whose settings were others when a run with this record began."""
    if first_release(record) != "0.1.0":
        return {}
    workflows = "distance_head", "editing", "instruction_tuning", "masked_diffusion"
    return {f"{workflow}/quickstart": f"{workflow}/longer" for workflow in workflows}


def is_old_audit(config: Mapping[str, Any]) -> bool:
    """Return whether a config has 0.1.0's `audit` of `MemorizationDataModule` switched on."""
    data = config.get("data")
    is_ours = isinstance(data, Mapping) and str(data.get("class_path")).endswith(".MemorizationDataModule")
    return is_ours and bool((config["data"].get("init_args") or {}).get("audit"))


def _data_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    migrated = _without_audit(arguments)
    if {"image_column", "image_tokenizer", "caption_length"} <= migrated.keys():  # 0.1.0 read no questions.
        migrated.setdefault("question_column", None)
    return migrated


def _without_audit(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Drop that option where it is off."""
    is_ours = "canary_candidates" in arguments and arguments.get("audit") is False
    return {name: value for name, value in arguments.items() if name != "audit" or not is_ours}


def held_out_entries(earlier: Mapping[str, Any], left_out: dict[str, int], step: int | None) -> dict[str, Any]:
    """Return what `run.json` says of held-out rows, for a run that has the `earlier` record and trains on from `step`.

    Release 0.1.0 left out no row. Where its run now does, the figures that it logged up to that step are outdated.
    """
    if not earlier or "left_out" in earlier or not left_out:
        return {"left_out": left_out, "outdated": earlier.get("outdated")}
    if step is None:  # Its figures stay as they are.
        return {}
    prefixes = [prefix for split in left_out for prefix in _METRICS_OF.get(split, (split,))]
    return {"left_out": left_out, "outdated": {"step": step, "prefixes": prefixes}}


def without_outdated(rows: Iterable[dict[str, float]], record: Mapping[str, Any]) -> list[dict[str, float]]:
    """Return the rows of `metrics.csv` without the held-out figures that counted trained rows."""
    outdated = record.get("outdated") or {"step": -1, "prefixes": ()}
    current = []
    for row in rows:
        prefixes = tuple(outdated["prefixes"]) if row.get("step", 0) <= outdated["step"] else ()
        current.append({name: value for name, value in row.items() if not name.startswith(prefixes)})
    return current
