"""What differs between a module and a checkpoint. A pretrained model is compared by its content, and not its name."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lightning_lm.hub import commit_key, is_commit, model_commit
from lightning_lm.models.identity import what_differs
from lightning_lm.runs.checkpoints.record import CheckpointRecord
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.settings import differences

# A module's arguments that name a pretrained model. Its `revisions` has their identities under those names.
_MODEL_ARGUMENTS = ("pretrained", "pca_from")


def recorded_commits(checkpoint: Mapping[str, Any]) -> dict[str, str]:
    """Return the commit of each revision that the run named. Release 0.1.0 kept only its models' identities."""
    record, arguments = CheckpointRecord.read(checkpoint), checkpoint.get("hyper_parameters", {})
    of_models = {
        commit_key(name, arguments.get("revision") if name == arguments.get("pretrained") else None): identity
        for name, identity in record.revisions.items()
        if is_commit(identity)
    }
    return of_models | record.commits


def changed_models(
    checkpoint: Mapping[str, Any], arguments: Mapping[str, Any], revisions: Mapping[str, str], resuming: bool
) -> list[str]:
    """Return a phrase for each pretrained model that is not the checkpoint's, under its old name or a new one."""
    recorded = CheckpointRecord.read(checkpoint).revisions
    compared = [(name, name, revisions[name]) for name in recorded if name in revisions]
    for argument, (old, new) in _renamed(checkpoint, arguments).items():
        if new in revisions:
            compared.append((old, new, revisions[new]))
        elif resuming:  # The checkpoint has all the weights, but the run would record the new name as its origin.
            revision = arguments.get("revision") if argument == "pretrained" else None
            compared.append((old, new, Pretrained(new, revision).commit))
    name, revision = arguments.get("pretrained"), arguments.get("revision")
    is_named_anew = revision != checkpoint["hyper_parameters"].get("revision")
    if resuming and is_named_anew and name in recorded and not Path(name).is_dir():
        # A module that has all its weights from the checkpoint never loads the model at its new revision.
        compared.append((name, commit_key(name, revision), str(model_commit(name, revision))))
    changed = []
    for old, new, identity in compared:
        if part := what_differs(recorded[old], identity):
            changed.append(f"the revision of {old} was another base model, from which {new} differs in its {part}")
    return changed


def changed_settings(
    checkpoint: Mapping[str, Any], arguments: Mapping[str, Any], resumable: Collection[str], data: Mapping[str, Any]
) -> list[str]:
    """Return a phrase for each argument, and each entry of the data's fingerprint, that a resumed run must keep."""
    free = {*resumable, *_renamed(checkpoint, arguments)}
    fixed = {name: value for name, value in checkpoint["hyper_parameters"].items() if name not in free}
    recorded = CheckpointRecord.read(checkpoint).data
    return differences("model.", fixed, arguments) + differences("data.", recorded, data)


def same_models_elsewhere(
    checkpoint: Mapping[str, Any], arguments: Mapping[str, Any], revisions: Mapping[str, str]
) -> dict[str, str]:
    """Return those of the module's arguments that give one of the checkpoint's models another name."""
    recorded = CheckpointRecord.read(checkpoint).revisions
    return {
        argument: new
        for argument, (old, new) in _renamed(checkpoint, arguments).items()
        if new in revisions and not what_differs(recorded[old], revisions[new])
    }


def renamed_revisions(checkpoint: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, str]:
    """Return the checkpoint's identities under their models' new names, for the checkpoints that follow it."""
    recorded = CheckpointRecord.read(checkpoint).revisions
    return {new: recorded[old] for old, new in _renamed(checkpoint, arguments).values()}


def _renamed(checkpoint: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """Return the old and the new name for each argument that has changed, and whose identity was recorded."""
    recorded = CheckpointRecord.read(checkpoint).revisions
    names = {key: (checkpoint["hyper_parameters"].get(key), arguments.get(key)) for key in _MODEL_ARGUMENTS}
    return {key: (old, new) for key, (old, new) in names.items() if new and old != new and old in recorded}
