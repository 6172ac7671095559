"""What is read of a checkpoint, by which rank, and what is noticed when it is damaged."""

import os
import pickle
import shutil
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from lightning_lm import UserError, best_checkpoint, last_checkpoint
from lightning_lm.ranks import gathered
from lightning_lm.runs.checkpoints import files, sharded
from lightning_lm.runs.checkpoints.files import checking_for_rank_zero, read_checkpoint, read_lazily, verify
from lightning_lm.runs.checkpoints.inventory import Inventory
from lightning_lm.runs.checkpoints.nested import replaced
from lightning_lm.runs.checkpoints.plugin import load_together
from lightning_lm.runs.checkpoints.pruning import strip
from lightning_lm.runs.checkpoints.writing import write_file, write_sharded
from tests.running import on_ranks

NEWEST = Path("run/step-2.ckpt")
MARKERS = {"weights": 101.0, "average": 202.0, "optimizer": 303.0}


def state(step, lay_out=lambda tensor: tensor):
    """Each part's large tensor ends in its marker. Of three ranks, two have no row of "short" and "other"."""
    large = {part: torch.arange(70.0).view(7, 10) / 8 + step for part in MARKERS}
    for part, marker in MARKERS.items():
        large[part][-1, -1] = marker
    large = {part: lay_out(tensor) for part, tensor in large.items()}
    small = {"short": lay_out(torch.ones(1, 2, dtype=torch.bfloat16)), "other": lay_out(torch.zeros(1, 2).bfloat16())}
    return {
        "global_step": step,
        "state_dict": {"w": large["weights"], "tied": large["weights"].detach(), "buffer": torch.ones(2), **small},
        "optimizer_states": [{"state": {0: {"step": torch.tensor(step), "exp_avg": large["optimizer"]}}}],
        "callbacks": {"EMA": {"average": dict.fromkeys(["w", "tied"], large["average"]) | small}},
    }


def by_rows(tensor):
    return distribute_tensor(tensor, init_device_mesh("cpu", (dist.get_world_size(),)), [Shard(0)])


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")

    def write():
        for step in (1, 2):
            write_sharded(state(step, by_rows), folder / f"step-{step}.ckpt")
        diverged = state(3, by_rows)
        if dist.get_rank() == 2:
            diverged["state_dict"]["w"].to_local().fill_(torch.nan)
        write_sharded(diverged, folder / "nan" / "step-3.ckpt")

    on_ranks(write, 3)
    return folder


@pytest.fixture(autouse=True)
def run(written, tmp_path):
    shutil.copytree(written, "run")


def flip(file, place=None):
    content = bytearray(file.read_bytes())
    content[len(content) // 2 if place is None else place] ^= 0x10
    file.write_bytes(content)


def damage(path, part):
    """Flip a bit of the part's marker, wherever that is stored."""
    marker = torch.tensor(MARKERS[part]).numpy().tobytes()
    (file,) = [file for file in (path, *path.rglob("*")) if file.is_file() and marker in file.read_bytes()]
    flip(file, file.read_bytes().index(marker))
    return file


def in_form(form):
    if form == "file":
        write_file(state(2), Path("one.ckpt"))
        return Path("one.ckpt")
    if form == "folder":
        return NEWEST
    tensors = []

    def placeholder(tensor, _):
        tensors.append(tensor)
        return {sharded.SHARDED_KEY: len(tensors) - 1, "shape": list(tensor.shape)}

    index = replaced(state(2), lambda value: isinstance(value, torch.Tensor) and value.ndim == 2, placeholder)
    Path("old.ckpt").mkdir()
    torch.save({"format_version": 1, "ranks": 1, "checkpoint": index}, "old.ckpt/index.pt")
    torch.save(tensors, "old.ckpt/shard-00000.pt")
    return Path("old.ckpt")


def test_one_process_reads_it_whole_and_so_does_torch_alone():
    torch.testing.assert_close(read_checkpoint(NEWEST), state(2), rtol=0, atol=0)
    assert set(dcp.FileSystemReader(NEWEST / "weights").read_metadata().state_dict_metadata) == {"w", "short", "other"}
    weights = {"w": torch.empty(7, 10)}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(weights, checkpoint_id=NEWEST / "weights")
    assert torch.equal(weights["w"], state(2)["state_dict"]["w"])


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_divide_the_checksums_read_their_rows_and_agree_on_damage(ranks, monkeypatch):
    summed, opened, checksum, open_path = [], [], sharded.checksum, Path.open
    monkeypatch.setattr(sharded, "checksum", lambda file: summed.append(file) or checksum(file))
    monkeypatch.setattr(files, "_SETTLED_SECONDS", float("inf"))  # No file counts as checked already.
    every_file = sorted(NEWEST.glob("*/*"))
    shutil.copytree("run", "damaged")
    damage(Path("damaged/step-2.ckpt"), "optimizer")

    def load():
        mesh, rank = init_device_mesh("cpu", (ranks,)), dist.get_rank()
        assert last_checkpoint("run") == best_checkpoint("run") == NEWEST and not summed
        loaded = load_together(NEWEST, True, mesh)
        whole = replaced(loaded, lambda value: hasattr(value, "full_tensor"), lambda value, _: value.full_tensor())
        torch.testing.assert_close(whole, state(2), rtol=0, atol=0)
        assert summed and sorted(file for own in gathered(summed) for file in own) == every_file
        if ranks == 3:
            monkeypatch.setattr(Path, "open", lambda file, *a, **k: opened.append(file) or open_path(file, *a, **k))
            read_checkpoint(NEWEST, mesh)
            for touched in (summed, opened):
                assert {file.name for file in touched} - {".metadata"} == {f"__{rank}_0.distcp"}

        with pytest.raises(UserError, match=r"optimizer/__2_0\.distcp is damaged"):
            load_together(Path("damaged/step-2.ckpt"), True, mesh)
        assert "optimizer_states" not in load_together(Path("damaged/step-2.ckpt"), False, mesh)
        assert load_together(last_checkpoint("damaged"), True, mesh)["global_step"] == 1
        assert last_checkpoint("damaged").name == "step-1.ckpt"

        summed.clear()
        with checking_for_rank_zero() as check:
            if rank == 0:
                found = Inventory().of(Path("damaged"))
                assert [Inventory().is_intact(each, check) for each in found] == [True, False]
        assert summed

    on_ranks(load, ranks)


def test_ranks_that_a_process_starts_pass_over_what_it_has_passed_over(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    damage(NEWEST, "optimizer")
    assert last_checkpoint("run").name == "step-1.ckpt"
    os.environ["WORLD_SIZE"] = "2"
    assert last_checkpoint("run").name == "step-1.ckpt"
    assert best_checkpoint("run") == NEWEST


def test_every_flipped_byte_and_missing_file_is_named():
    for file in sorted(filter(Path.is_file, NEWEST.rglob("*"))):
        intact = file.read_bytes()
        for spoil in (lambda file: flip(file, 200), lambda file: os.truncate(file, len(intact) - 1), Path.unlink):  # noqa: B023
            spoil(file)
            with pytest.raises(UserError, match=str(file)):
                verify(NEWEST)
            file.write_bytes(intact)
    verify(NEWEST)


def test_a_file_is_checked_again_only_once_it_has_changed(monkeypatch):
    summed, checksum = [], sharded.checksum
    monkeypatch.setattr(sharded, "checksum", lambda file: summed.append(file) or checksum(file))
    monkeypatch.setattr(files, "_SETTLED_SECONDS", 0.02)
    time.sleep(0.03)
    verify(NEWEST)
    verify(NEWEST, "ema_weights")
    assert len(summed) == len(set(summed))
    with pytest.raises(UserError, match=str(damage(NEWEST, "weights"))):
        verify(NEWEST)


@pytest.mark.parametrize("form", ["file", "folder", "first format"])
@pytest.mark.parametrize(("content", "used"), [("ema_weights", "average"), ("training_weights", "weights")])
def test_only_the_weights_that_are_used_are_checked_and_read(form, content, used):
    path = in_form(form)
    for part in MARKERS.keys() - {used}:
        damage(path, part)
        if form == "folder":
            shutil.rmtree(path / part)
    verify(path, content)
    checkpoint = read_lazily(path, content)
    assert checkpoint["state_dict"]["tied"][-1, -1] == MARKERS[used]
    assert "optimizer_states" not in checkpoint and not checkpoint["callbacks"]
    with pytest.raises(UserError):
        verify(path)
    with pytest.raises(UserError, match=str(damage(path, used))):
        verify(path, content)


def test_code_in_torchs_metadata_is_not_run():
    class Runs:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    (NEWEST / "weights/.metadata").write_bytes(pickle.dumps(Runs()))
    with pytest.raises(UserError, match=r"weights/\.metadata is damaged.*mkdir"):
        read_checkpoint(NEWEST)
    assert not Path("ran").exists()


def test_it_is_listed_and_stripped():
    (Path("run/step-1.ckpt") / "average/__1_0.distcp").unlink()
    shutil.copytree(NEWEST, "run/step-4.ckpt.lightning-lm.partial", ignore=lambda *_: ["index.pt"])
    inventory = Inventory()
    _, whole, _ = found = inventory.of(Path("run"))
    assert [(each.kind, each.complete) for each in found] == [
        ("sharded", False),
        ("sharded", True),
        ("leftover", False),
    ]
    (diverged,) = inventory.of(Path("run/nan"))
    assert inventory.is_intact(whole) and diverged.complete and not inventory.is_intact(diverged)
    strip(whole)
    verify(NEWEST)
    expected = {key: value for key, value in state(2).items() if key != "optimizer_states"}
    torch.testing.assert_close(read_checkpoint(NEWEST), expected, rtol=0, atol=0)
    assert sorted(entry.name for entry in NEWEST.iterdir()) == ["average", "index.pt", "weights"]
    assert inventory.at(NEWEST).complete and not inventory.at(NEWEST).resumable


def test_a_later_format_is_refused():
    torch.save({"format_version": 3}, NEWEST / "index.pt")
    with pytest.raises(UserError, match="has format 3, and this version reads up to 2"):
        read_checkpoint(NEWEST)
