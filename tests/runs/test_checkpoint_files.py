import errno
import itertools
import os
import pickle
import signal
from pathlib import Path

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from lightning_lm import UserError, last_checkpoint
from lightning_lm.files import remove
from lightning_lm.runs.checkpoints.files import read_checkpoint
from lightning_lm.runs.checkpoints.writing import write_file, write_sharded
from tests.running import in_processes, on_ranks


def write(step, name, ranks):
    weights = torch.arange(15.0).view(5, 3) + step
    if ranks > 1:
        weights = distribute_tensor(weights, init_device_mesh("cpu", (ranks,)), [Shard(0)])
    (write_sharded if ranks > 1 else write_file)({"global_step": step, "state_dict": {"w": weights}}, Path("run", name))


def surviving_step():
    checkpoint = read_checkpoint(last_checkpoint("run"))
    assert torch.equal(checkpoint["state_dict"]["w"], torch.arange(15.0).view(5, 3) + checkpoint["global_step"])
    return checkpoint["global_step"]


def die_at_stage(stage):
    """SIGKILL at the given one of all the writes, flushes, renames and deletions, and half-way through a write."""
    calls = itertools.count()

    def guarded(function):
        def call(*arguments, **options):
            if next(calls) == stage:
                if function is save:
                    arguments[1].write(b"PK\x03\x04 cut short")
                    arguments[1].flush()
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    save = torch.save
    torch.save = guarded(save)
    for name in ("fsync", "rename", "replace", "rmdir", "unlink"):
        setattr(os, name, guarded(getattr(os, name)))


@pytest.mark.parametrize(("ranks", "victim"), [(1, 0), (2, 0), (2, 1)])
@pytest.mark.parametrize("name", ["last.ckpt", "new.ckpt"])
def test_a_kill_at_any_stage_of_a_save_leaves_a_whole_checkpoint(ranks, victim, name):
    def save_twice(stage):
        write(1, "last.ckpt", ranks)
        if int(os.environ.get("LOCAL_RANK", 0)) == victim:
            die_at_stage(stage)
        write(2, name, ranks)

    survivors = []
    for stage in itertools.count():
        remove(Path("run"))
        codes = in_processes(lambda stage=stage: save_twice(stage), ranks)
        survivors.append(surviving_step())
        if codes == [0] * ranks:
            break
        assert codes[victim] == -signal.SIGKILL
    assert len(survivors) > 2 and survivors == sorted(survivors) and (survivors[0], survivors[-1]) == (1, 2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_full_disk_is_reported_on_every_rank_and_costs_nothing(ranks):
    def full(content, stream):
        stream.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    def save_twice():
        write(1, "last.ckpt", ranks)
        if int(os.environ.get("LOCAL_RANK", 0)) == ranks - 1:
            torch.save = full
        with pytest.raises(UserError, match="No space left"):
            write(2, "last.ckpt", ranks)

    on_ranks(save_twice, ranks)
    assert surviving_step() == 1
    assert os.listdir("run") == ["last.ckpt"]  # noqa: PTH208


def test_a_missing_shard_makes_a_folder_damaged(capsys):
    on_ranks(lambda: [write(step, f"step-{step}.ckpt", 2) for step in (9, 10)])
    assert surviving_step() == 10
    Path("run/step-10.ckpt/weights/__1_0.distcp").unlink()
    assert surviving_step() == 9
    assert "weights/__1_0.distcp is missing" in capsys.readouterr().out


def test_code_in_a_checkpoint_is_not_run():
    class Runs:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"state_dict": {}, "extra": Runs()}, "a.ckpt")
    Path("b.ckpt").write_bytes(pickle.dumps(Runs()))
    for name in ("a.ckpt", "b.ckpt"):
        with pytest.raises(UserError, match=name):
            read_checkpoint(name)
    assert not Path("ran").exists()
