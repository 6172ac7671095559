"""What identifies a pretrained model, wherever it is kept: the hub's commit, or the content of a folder.

A folder's identity reads `<hash of the weights>+<hash of the settings>`. Release 0.1.0 stored the first part alone.
"""

import hashlib
import json
from pathlib import Path

import torch
import xxhash
from torch import nn

from lightning_lm.hub import is_commit, model_commit
from lightning_lm.models.sharding import local
from lightning_lm.torch_internals import is_faking

_SETTINGS_FILES = (
    "config.json",
    "tuning.json",
    "adapter_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)
# Saving a model again rewrites these, and no output depends on them.
_PROVENANCE = ("transformers_version", "_diffusers_version", "_name_or_path")


def model_revision(name: str | Path, revision: str | None = None) -> str:
    """Return the identity of a folder, or of a hub model that has been fetched."""
    from transformers.utils import cached_file

    if Path(name).is_dir():
        return f"{_weights_hash(Path(name))}+{_settings_hash(Path(name))}"
    if is_commit(commit := model_commit(name, revision)):
        return str(commit)
    return Path(str(cached_file(str(name), "config.json", revision=revision, local_files_only=True))).parent.name


def identity_parts(identity: str) -> dict[str, str]:
    """Return the identity's "weights", and its "config" if it has that part."""
    return dict(zip(("weights", "config"), identity.split("+"), strict=False))


def what_differs(first: str, second: str) -> str | None:
    """Return "weights" or "config", or None for the same model. A part that one identity lacks is not checked."""
    if is_faking():  # No weights were hashed.
        return None
    others = identity_parts(second)
    for part, value in identity_parts(first).items():
        if others.get(part, value) != value:
            return part
    return None


def hash_in_memory(model: nn.Module) -> str:
    """Return a hash of the weights that this process holds of a model: its share, where the model is sharded."""
    hashed = xxhash.xxh3_128()
    for weights in map(local, model.parameters()):
        if not weights.is_meta:
            hashed.update(weights.data.flatten().cpu().view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def _weights_hash(folder: Path) -> str:
    if is_faking():  # An estimate stores no identity, and reading a large model would take it minutes.
        return "fake"
    hashed = hashlib.sha256()
    for file in sorted(file for file in folder.iterdir() if file.suffix in (".safetensors", ".bin")):
        with file.open("rb") as content:
            hashed.update(hashlib.file_digest(content, "sha256").digest())
    return hashed.hexdigest()[:40]


def _settings_hash(folder: Path) -> str:
    """Hash the settings by their values, so that a file may be reformatted, and the code that the config names."""
    described: dict[str, object] = {}
    for file in (folder / name for name in _SETTINGS_FILES):
        if not file.is_file():
            continue
        settings = json.loads(file.read_bytes())
        described[file.name] = {name: value for name, value in settings.items() if name not in _PROVENANCE}
        if "auto_map" in settings:
            described |= {code.name: hashlib.sha256(code.read_bytes()).hexdigest() for code in folder.glob("*.py")}
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:16]
