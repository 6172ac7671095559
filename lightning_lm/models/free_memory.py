"""How many more bytes this process can take on a device."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil
import torch

from lightning_lm.ranks import rank_and_size

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_M_MMAP_THRESHOLD = -3


def free_bytes(device: torch.device) -> int:
    """Return this rank's room on a device. The ranks of a node have equal shares of the CPU's memory."""
    if device.type == "cpu":
        return _free_on_host() // _ranks_on_node()
    if device.type == "mps":  # Its memory is the host's.
        return min(_free_on_host(), torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    backend = torch.get_device_module(device)
    free, total = backend.mem_get_info(device)
    allocated = backend.memory_allocated(device)
    # After a training step most of a card is reserved by torch, and empty.
    room = free + backend.memory_reserved(device) - allocated
    return min(room, int(backend.get_per_process_memory_fraction(device) * total) - allocated)


def _free_on_host() -> int:
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def _ranks_on_node() -> int:
    """Where no launcher says how the ranks are spread, all of them are taken to be here."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"])
    return math.ceil(rank_and_size()[1] / int(os.environ.get("SLURM_NNODES", "1")))


def _room_in_cgroups() -> Iterator[int]:
    """Yield the room under each limit on this process. SLURM limits a job, some levels above a task's own cgroup."""
    if not _OWN_CGROUPS.exists():
        return
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        for group in (PurePosixPath(own), *PurePosixPath(own).parents):
            name = group.relative_to("/")
            if not controllers:  # Version 2.
                yield from _room_in(_CGROUP_ROOT / name, "memory.max", "memory.current", "")
            elif "memory" in controllers.split(","):
                folder = _CGROUP_ROOT / "memory" / name
                yield from _room_in(folder, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def _room_in(folder: Path, limit_file: str, usage_file: str, count_prefix: str) -> Iterator[int]:
    try:
        limit = (folder / limit_file).read_text().strip()
        if limit == "max":
            return
        usage = int((folder / usage_file).read_text())
        counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except OSError:  # A container sees only some of the levels.
        return
    # The usage includes cached files, which the kernel gives up on demand.
    files = sum(int(counts.get(count_prefix + kind, 0)) for kind in ("active_file", "inactive_file"))
    yield int(limit) - usage + files


def return_large_blocks_when_freed() -> None:
    """Have glibc give each freed block of a megabyte or more back to the system, for the rest of this process.

    By default it keeps those of up to 32 MB, and seldom finds them fit for torch's aligned requests. On a CPU, the
    weights that FSDP2 gathers and frees block by block would add up to the whole model.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
