import argparse
import json
import os
import random
import time
from collections import deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from lightning_lm.errors import UserError
from lightning_lm.runs.checkpoints import inventory, pruning
from lightning_lm.runs.checkpoints.choice import SCORES_KEY, best_checkpoint
from lightning_lm.runs.checkpoints.files import read_checkpoint, verify
from lightning_lm.runs.checkpoints.inventory import Footprint, Inventory, StoredCheckpoint
from lightning_lm.runs.checkpoints.pruning import Policy, delete, linked_to, strip
from lightning_lm.runs.checkpoints.sharded import INDEX_FILE, SHARDED_KEY, shard_file

WEIGHT = torch.arange(4096.0).reshape(4, -1)


def content(step, **more):
    return {"global_step": step, "state_dict": {"weight": WEIGHT}, "optimizer_states": [{"m": -WEIGHT}], **more}


def loss(value, mode="min", name="loss"):
    return {SCORES_KEY: {name: {"mode": mode, "value": value}}}


def save(path, step, **more):
    torch.save(content(step, **more), path)
    return path


def save_sharded(path, step, **more):
    path.mkdir()
    weight, moment, average = ({SHARDED_KEY: number, "shape": list(WEIGHT.shape)} for number in range(3))
    outline = {
        "global_step": step,
        "state_dict": {"weight": weight},
        "optimizer_states": [{"m": moment}],
        "callbacks": {"EMA": {"average": {"weight": average}}},
        **more,
    }
    torch.save({"format_version": 1, "ranks": 2, "checkpoint": outline}, path / INDEX_FILE)
    for rank, rows in enumerate(WEIGHT.chunk(2)):
        torch.save([rows.clone(), -rows, rows / 2], shard_file(path, rank))
    return path


def folder_of(path, *names):
    path.mkdir()
    for name in names:
        (path / name).write_text("{}")
    return path


def corrupt(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0xFF
    file.write_bytes(data)


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


def described(folder):
    return {each.path.name: (each.kind, each.step, each.complete) for each in Inventory().of(folder)}


def pruned(folder, hours_later=2, **policy):
    """The names that are left."""
    known = Inventory()
    now = time.time() + 3600 * hours_later
    for verdict in Policy(**policy).decide(known.of(folder), known.is_intact, now, linked_to(folder.iterdir())):
        if not verdict.keep:
            assert delete(verdict.checkpoint)
    return {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("seed", range(5))
def test_policy_agrees_with_a_plain_reference(seed):
    draw = random.Random(seed)
    for _ in range(200):
        mode = draw.choice(["min", "max"])
        policy = Policy(
            draw.randint(1, 4),
            draw.randint(0, 3),
            "loss",
            mode,
            draw.choice([None, 7]),
            frozenset(draw.sample(range(120), 10)),
            keep_damaged=draw.random() < 0.5,
        )
        steps = draw.sample(range(120), draw.randint(0, 12))
        state = {step: draw.choice(["sound"] * 4 + ["corrupt", "cut", "writing"]) for step in steps}
        score = {step: draw.randint(0, 4) for step in steps if draw.random() < 0.7}
        checkpoints = [
            StoredCheckpoint(
                Path(f"{step}.ckpt"),
                "file",
                Footprint(1, 9000 if state[step] == "writing" else 0),
                step,
                complete=state[step] in ("sound", "corrupt"),
                plain=True,
                scores={("loss", mode): score[step]} if step in score else {},
            )
            for step in steps
        ]
        verdicts = policy.decide(checkpoints, lambda each, state=state: state[each.step] == "sound", now=10_000)
        kept = {verdict.checkpoint.step for verdict in verdicts if verdict.keep}

        sound = sorted((step for step in steps if state[step] == "sound"), reverse=True)
        ranked = sorted((step for step in sound if step in score), key=score.get, reverse=mode == "max")
        expected = {*sound[: policy.keep_last], *ranked[: max(policy.keep_best, 1)]}
        expected |= {step for step in sound if step in policy.milestones}
        expected |= {step for step in sound if policy.keep_every_n_steps and step % 7 == 0}
        expected |= {step for step in steps if state[step] == "writing"}
        if policy.keep_damaged or not sound:
            assert kept == expected | (set(steps) - set(sound))
        else:  # A corrupt one stays only if it was looked at.
            assert {step for step in kept if state[step] != "corrupt"} == expected


@pytest.mark.parametrize("seed", range(8))
def test_best_checkpoint_names_the_same_one_afterwards(tmp_path, seed):
    draw = random.Random(seed)
    for step in draw.sample(range(200), 8):
        more = draw.choice([{}, loss(draw.randint(0, 2)), loss(draw.random(), "max", "accuracy")])
        if draw.random() < 0.3:
            more["hyper_parameters"] = argparse.Namespace()
        path = save(tmp_path / f"{step}.ckpt", step, **more)
        if draw.random() < 0.2:
            corrupt(path)
    best = best_checkpoint(tmp_path)
    left = pruned(tmp_path, keep_last=1)
    assert best.name in left and len(left) < 8


def test_kinds_are_told_by_their_contents(tmp_path):
    save(tmp_path / "step-1.ckpt", 900)
    torch.save({"global_step": 4, "state_dict": {}}, tmp_path / "weights.ckpt")
    truncate(save(tmp_path / "cut.ckpt", 5))
    save_sharded(tmp_path / "sharded.ckpt", 6)
    shard_file(save_sharded(tmp_path / "short.ckpt", 7), 1).unlink()
    (save_sharded(tmp_path / "no-index.ckpt", 7) / INDEX_FILE).unlink()
    torch.save({"global_step": 8}, folder_of(tmp_path / "dcp.ckpt", ".metadata", "__0_0.distcp") / "meta.pt")
    folder_of(tmp_path / "dcp-begun.ckpt", "__0_0.distcp")
    (tmp_path / "a.ckpt.partial").touch()
    folder_of(tmp_path / "b.ckpt.partial", "shard-00000.pt")
    folder_of(tmp_path / "checkpoint-20", "trainer_state.json", "model.safetensors")
    folder_of(tmp_path / "checkpoint-30", "model.safetensors")
    (folder_of(tmp_path / "checkpoint-40") / "trainer_state.json").write_text('{"global_st')
    folder_of(tmp_path / "step_1", "random_states_0.pkl", "random_states_1.pkl")
    folder_of(tmp_path / "step_2", "random_states_0.pkl")
    folder_of(tmp_path / "step_3", "optimizer.bin")
    assert described(tmp_path) == {
        "step-1.ckpt": ("file", 900, True),
        "weights.ckpt": ("file", 4, True),
        "cut.ckpt": ("file", 0, False),
        "sharded.ckpt": ("sharded", 6, True),
        "short.ckpt": ("sharded", 0, False),
        "no-index.ckpt": ("sharded", 0, False),
        "dcp.ckpt": ("distributed", 8, True),
        "dcp-begun.ckpt": ("distributed", 0, False),
        "a.ckpt.partial": ("leftover", 0, False),
        "b.ckpt.partial": ("leftover", 0, False),
        "checkpoint-20": ("hugging_face", 20, True),
        "checkpoint-30": ("hugging_face", 30, False),
        "checkpoint-40": ("hugging_face", 40, False),
        "step_1": ("accelerate", 1, True),
        "step_2": ("accelerate", 2, False),
        "step_3": ("accelerate", 3, False),
    }
    assert pruned(tmp_path, keep_last=1) == {"step-1.ckpt", "checkpoint-20", "step_1", "step_2"}


def test_what_only_has_the_name_stays(tmp_path):
    (tmp_path / "notes.ckpt").write_text("not a checkpoint")
    (tmp_path / "empty.ckpt").touch()
    (tmp_path / "checkpoint-1").write_text("a file")
    torch.save({"state_dict": {}}, tmp_path / "no-step.ckpt")
    torch.save(WEIGHT, tmp_path / "tensor.ckpt")
    for name in ("checkpoint-2", "step_2", "folder.ckpt", "folder.ckpt.partial"):
        folder_of(tmp_path / name, "notes.txt")
    folder_of(tmp_path / "checkpoint_2", "model.safetensors")
    save(tmp_path / "1.ckpt.damaged", 1)
    truncate(save(tmp_path / "1.ckpt.damaged1", 1))
    save_sharded(tmp_path / "newer-format.ckpt", 1)
    torch.save({"format_version": 3, "ranks": 3}, tmp_path / "newer-format.ckpt" / INDEX_FILE)
    save(tmp_path / "9.ckpt", 9)
    folder_of(tmp_path / "checkpoint-9", "trainer_state.json")
    folder_of(tmp_path / "step_9", "random_states_0.pkl")
    before = {path.name for path in tmp_path.iterdir()}
    assert pruned(tmp_path, keep_last=1) == before


class MakesFolderWhenUnpickled:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("writer", [save, save_sharded])
def test_other_objects_are_not_unpickled_and_still_pruned_by_step(tmp_path, writer):
    settings = {"object": MakesFolderWhenUnpickled(tmp_path / "unpickled"), "global_step": 0, "mode": "value"}
    saver = {"ModelCheckpoint": {"best_model_path": "/moved/20.ckpt", "last_model_path": ""}}
    for step, value in {9: 0.1, 10: 0.5, 20: 0.6, 70_000: 0.7}.items():
        scores = {"first": {"mode": "max", "value": float(step)}, "loss": {"mode": "min", "value": value}}
        writer(tmp_path / f"{step}.ckpt", step, hyper_parameters=settings, callbacks=saver, **{SCORES_KEY: scores})
    assert pruned(tmp_path, keep_last=1) == {"9.ckpt", "20.ckpt", "70000.ckpt"}


class Outer:
    class Settings(dict):
        pass


OTHER_OBJECTS = {
    "nested class": Outer.Settings(rate=1),
    "namespace": argparse.Namespace(folder=Path("data"), kinds={1, 2}, order=deque([1])),
    "numpy": [np.arange(3), np.float32(1), np.random.default_rng(0)],
    "function": partial(torch.optim.AdamW, lr=1),
    "module": torch.nn.Linear(2, 2),
    "module with no weights yet": torch.nn.Linear(2, 2, device="meta"),
    "rare tensors": [argparse.Namespace(), WEIGHT.to(torch.float8_e4m3fn), WEIGHT.to_sparse()],
}


@pytest.mark.parametrize("other", OTHER_OBJECTS.values(), ids=OTHER_OBJECTS)
def test_checkpoints_with_other_objects_are_read_and_told_apart_by_their_plain_settings(tmp_path, other):
    for step, width in {1: 8, 2: 8, 3: 16}.items():
        save(tmp_path / f"{step}.ckpt", step, hyper_parameters={"other": other, "width": width}, **loss(step / 2))
    found = Inventory().of(tmp_path)
    assert [(each.step, each.complete, each.plain, each.resumable, each.scores) for each in found] == [
        (step, True, False, True, {("loss", "min"): step / 2}) for step in (1, 2, 3)
    ]
    assert found[0].origin.traits == found[1].origin.traits != found[2].origin.traits


def test_copies_of_one_step_count_once(tmp_path):
    for name, step in {"a": 1, "b": 2, "c": 3, "last": 3}.items():
        save(tmp_path / f"{name}.ckpt", step)
    assert pruned(tmp_path, keep_last=2) == {"b.ckpt", "c.ckpt", "last.ckpt"}


def test_incomplete_ones_stay_for_an_hour_and_while_nothing_sound_is_beside_them(tmp_path):
    truncate(save(tmp_path / "cut.ckpt", 1))
    (tmp_path / "a.ckpt.partial").touch()
    corrupt(save(tmp_path / "corrupt.ckpt", 2))
    broken = {"cut.ckpt", "a.ckpt.partial", "corrupt.ckpt"}
    assert pruned(tmp_path, keep_last=1) == broken
    save(tmp_path / "sound.ckpt", 1)
    assert pruned(tmp_path, hours_later=0.9, keep_last=1) == broken | {"sound.ckpt"}
    assert pruned(tmp_path, keep_last=1, keep_damaged=True) == {"cut.ckpt", "corrupt.ckpt", "sound.ckpt"}
    assert pruned(tmp_path, keep_last=1) == {"corrupt.ckpt", "sound.ckpt"}


def test_a_folder_is_as_fresh_as_its_newest_file(tmp_path):
    folder_of(tmp_path / "checkpoint-1", "trainer_state.json")
    os.utime(folder_of(tmp_path / "checkpoint-2", "model.safetensors"), (0, 0))
    assert pruned(tmp_path, hours_later=0, keep_last=1) == {"checkpoint-1", "checkpoint-2"}


def test_damaged_ones_do_not_count_as_kept(tmp_path):
    for step in (1, 2):
        save(tmp_path / f"{step}.ckpt", step)
    corrupt(save(tmp_path / "3.ckpt", 3))
    corrupt(shard_file(save_sharded(tmp_path / "4.ckpt", 4), 1))
    for step in (1, 2, 3):
        weights = folder_of(tmp_path / f"checkpoint-{step}", "trainer_state.json") / "model.safetensors"
        save_file({"weight": WEIGHT}, weights, {"format": "pt"})
    truncate(weights)
    assert pruned(tmp_path, keep_last=1) == {"2.ckpt", "3.ckpt", "4.ckpt", "checkpoint-2", "checkpoint-3"}


def test_checksums_are_read_once_and_only_before_a_deletion(tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(inventory, "verify", lambda path: read.append(path.name))
    known = Inventory()
    for step, expected in enumerate([[], [], ["1.ckpt", "2.ckpt"], ["1.ckpt", "2.ckpt", "3.ckpt"]]):
        save(tmp_path / f"{step}.ckpt", step)
        Policy(keep_last=2).decide(known.of(tmp_path), known.is_intact, time.time())
        assert sorted(read) == expected


def test_the_savers_best_is_that_of_the_newest_checkpoint(tmp_path):
    for step, best in {1: 1, 2: 2, 3: 2, 4: 2}.items():
        state = {"best_model_checkpoint": f"elsewhere/checkpoint-{best}"}
        (folder_of(tmp_path / f"checkpoint-{step}") / "trainer_state.json").write_text(json.dumps(state))
    assert pruned(tmp_path, keep_last=1) == {"checkpoint-2", "checkpoint-4"}
    (tmp_path / "checkpoint-2" / "trainer_state.json").rename(tmp_path / "checkpoint-2" / "model.safetensors")
    assert pruned(tmp_path, keep_last=1) == {"checkpoint-2", "checkpoint-4"}


def test_a_deletion_that_is_killed_leaves_no_checkpoint_and_is_finished_later(tmp_path, monkeypatch):
    for step in (1, 2):
        folder_of(tmp_path / f"checkpoint-{step}", "trainer_state.json", "model.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr(pruning, "remove", lambda path: None)
        pruned(tmp_path, keep_last=1)
    assert sorted(kind for kind, _, _ in described(tmp_path).values()) == ["hugging_face", "leftover"]
    assert [path.name for path in tmp_path.glob("checkpoint*")] == ["checkpoint-2"]
    assert pruned(tmp_path, keep_last=1) == {"checkpoint-2"}


def test_one_that_was_rewritten_since_it_was_listed_is_not_deleted(tmp_path):
    path = save(tmp_path / "a.ckpt", 1)
    os.utime(path, (0, 0))
    (listed,) = Inventory().of(tmp_path)
    save(path, 2)
    assert not delete(listed) and path.exists()


@pytest.mark.parametrize(("writer", "writes"), [(save, 1), (save_sharded, 3)])
def test_stripping_keeps_the_weights_wherever_it_fails(tmp_path, monkeypatch, writer, writes):
    path = writer(tmp_path / "a.ckpt", 1)
    size = inventory.footprint(path).size
    real_save = torch.save
    for attempt in range(writes + 1):
        allowed = [True] * min(attempt, 1)  # Each attempt gets one write further.

        def save_until_the_disk_is_full(value, stream, allowed=allowed):
            if not allowed:
                stream.write(b"half")
                raise OSError("No space left on device")
            allowed.pop()
            real_save(value, stream)

        monkeypatch.setattr(torch, "save", save_until_the_disk_is_full)
        if attempt < writes:
            with pytest.raises(OSError, match="No space"):
                strip(*Inventory().of(tmp_path))
        else:
            strip(*Inventory().of(tmp_path))
        verify(path)
        assert torch.equal(read_checkpoint(path)["state_dict"]["weight"], WEIGHT)
    stripped = read_checkpoint(path)
    assert "optimizer_states" not in stripped and not list(tmp_path.rglob("*.partial"))
    assert inventory.footprint(path).size < size - 0.95 * WEIGHT.nbytes
    if writer is save_sharded:
        assert torch.equal(stripped["callbacks"]["EMA"]["average"]["weight"], WEIGHT / 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keep_last": 0}, "keep_last=0"),
        ({"keep_best": -1}, "keep_best=-1"),
        ({"keep_best": 2}, "Set monitor"),
        ({"mode": "lowest"}, "mode='lowest'"),
        ({"keep_every_n_steps": 0}, "keep_every_n_steps=0"),
        ({"milestones": frozenset([-5])}, "milestones=-5"),
    ],
)
def test_a_senseless_policy_is_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        Policy(**{"keep_last": 1, **arguments})
