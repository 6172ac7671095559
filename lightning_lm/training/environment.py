"""What a run was made with: packages and hardware."""

import os
import platform
from contextlib import suppress
from importlib import metadata
from typing import Any

import lightning as L
import torch

from lightning_lm import __version__

_PACKAGES = (
    "torch",
    "lightning",
    "transformers",
    "tokenizers",
    "datasets",
    "torchmetrics",
    "numpy",
    "nltk",
    "peft",
    "mup",
    "lm_eval",
)


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "lightning_lm": __version__}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def hardware(trainer: L.Trainer) -> dict[str, Any]:
    device = trainer.strategy.root_device
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpus": os.cpu_count(),
        "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "ranks": trainer.world_size,
        "strategy": type(trainer.strategy).__name__,
        "precision": trainer.precision,
    }
