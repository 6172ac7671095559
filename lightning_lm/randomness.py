"""Random streams that are pure functions of a key, so that nothing about them has to be saved."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed. Keys that differ anywhere give unrelated seeds."""
    text = "/".join(map(str, key))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def numpy_rng(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*key))


def reseed_torch(device: torch.device, *key: int | str) -> None:
    """Seed the CPU's and this device's generator. `torch.manual_seed` visits every backend: too slow for each batch."""
    seed = derive_seed(*key)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def kept_torch_rng(device: torch.device) -> Iterator[None]:
    """Leave the CPU's and this device's generator as they were found."""
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        yield
