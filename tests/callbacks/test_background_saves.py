"""Saves in the background: training goes on meanwhile, and neither a kill nor a failure loses anything."""

import errno
import os
import shutil
import signal
import threading
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from torch.utils.data import DataLoader

from lightning_lm import MemorizationModule, UserError, last_checkpoint
from lightning_lm.callbacks import EMA, Checkpointer, CheckpointPruner
from lightning_lm.runs.checkpoints import files, sharded
from lightning_lm.runs.checkpoints.files import read_checkpoint
from lightning_lm.testing.running import strategy_options
from tests import running
from tests.contracts.discovery import tiny_config
from tests.contracts.test_workflows import STRATEGIES
from tests.runs.test_checkpoint_size import PartlyFrozen

RANKS = {"single": 1, "ddp": 2, "fsdp": 2}


class Small(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.model = torch.nn.Linear(3, 5)

    def configure_model(self):
        if hasattr(self.trainer.strategy, "shard"):
            self.trainer.strategy.shard(self.model)

    def training_step(self, batch):
        return self.model(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.1)


def fit(strategy, *callbacks, folder="run", steps=6, resume=False):
    options = {"default_root_dir": folder, "callbacks": list(callbacks), **strategy_options(strategy)}
    rows, checkpoint = DataLoader(torch.arange(36.0).view(12, 3)), last_checkpoint(folder) if resume else None
    running.trainer(max_steps=steps, **options).fit(Small(), rows, ckpt_path=checkpoint)


def before_background_writes(action):
    """Call `action` whenever a saving thread is about to write some tensors."""
    save = torch.save

    def intercepted(*arguments, **options):
        if threading.current_thread() is not threading.main_thread():
            action()
        save(*arguments, **options)

    torch.save = intercepted


def names(folder="run"):
    return sorted(path.name for path in Path(folder, "checkpoints").glob("*.ckpt"))


def rank():
    return int(os.environ.get("LOCAL_RANK", 0))


@pytest.mark.parametrize("strategy", RANKS)
def test_training_goes_on_and_the_checkpoint_is_of_its_own_step(strategy):
    def run():
        fit(strategy, Checkpointer(every_n_steps=1, background=False), EMA(), folder="plain")
        released, seen = threading.Event(), {}
        if rank() == (strategy == "fsdp"):
            before_background_writes(lambda: released.wait(running.TIMEOUT))

        def watch(trainer, *_):
            seen[trainer.global_step] = names()
            if trainer.global_step == 5:
                trainer.strategy.barrier()
                released.set()

        saver = Checkpointer(every_n_steps=3, background=None if strategy == "fsdp" else True)
        fit(strategy, saver, EMA(), LambdaCallback(on_train_batch_end=watch))
        assert seen[4] == seen[5] == []
        fit(strategy, Checkpointer(every_n_steps=1, background=True), CheckpointPruner(2), watching, folder="pruned")
        assert max(kept) <= 4 and names("pruned") == ["step-000005.ckpt", "step-000006.ckpt"]

    kept = []
    watching = LambdaCallback(on_train_batch_end=lambda *_: kept.append(len(names("pruned"))))
    running.on_ranks(run, RANKS[strategy])
    assert names() == ["step-000003.ckpt", "step-000006.ckpt"]
    for name in names():
        found, expected = (read_checkpoint(Path(folder, "checkpoints", name)) for folder in ("run", "plain"))
        assert found["loops"] == expected["loops"]
        for tensors in (
            lambda saved: saved["state_dict"],
            lambda saved: saved["optimizer_states"][0]["state"],
            lambda saved: saved["callbacks"]["EMA"],
        ):
            torch.testing.assert_close(tensors(found), tensors(expected), rtol=0, atol=0)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_failure_on_one_rank_is_raised_on_all_and_prunes_nothing(strategy):
    def fail_once_one_is_saved():
        if names():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def run():
        if rank() == (strategy == "fsdp"):
            before_background_writes(fail_once_one_is_saved)
        with pytest.raises(UserError, match=r"step-000004\.ckpt could not be written.*No space left"):
            fit(strategy, Checkpointer(every_n_steps=2, background=True), CheckpointPruner(1))

    running.on_ranks(run)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000002.ckpt"]


@pytest.mark.parametrize("by_signal", [True, False])
def test_a_stop_waits_for_the_save(by_signal):
    def stop(trainer, *_):
        if trainer.global_step == 2:
            threading.Timer(0.3, released.set).start()
            if not by_signal:
                raise SystemExit(7)
            signal.raise_signal(signal.SIGTERM)

    def run():
        before_background_writes(lambda: released.wait(running.TIMEOUT))
        fit("fsdp", Checkpointer(every_n_steps=2), LambdaCallback(on_before_backward=stop))

    released = threading.Event()
    assert running.in_processes(run, 2) == [143 if by_signal else 7] * 2
    assert names() == ["step-000002.ckpt", "step-000003.ckpt"][: 1 + by_signal]


def test_kills_during_background_saves_lose_nothing(tiny):
    config = tiny_config("memorization", tiny, dropout=0.1, max_steps=8)
    config["trainer"]["callbacks"] = [
        {"class_path": "lightning_lm.callbacks.CheckpointPruner", "init_args": {"keep_last": 1}}
    ]
    words = ["-c", "callbacks/ema", *STRATEGIES["fsdp"], "--checkpoints.every_n_steps=2", "--ckpt_path=last"]

    def killed(victim, step, owner, name):
        """SIGKILL one rank as its saving thread calls a function, while it saves the given step."""
        function = getattr(owner, name)

        def fatal(*arguments, **options):
            is_saving = threading.current_thread().name == "checkpoint"
            if is_saving and list(Path("run/checkpoints").glob(f"step-{step:06d}.*.partial")):
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        if rank() == victim:
            setattr(owner, name, fatal)
        running.fit(config, "run", *words)

    running.on_ranks(lambda: running.fit(config, "whole", *words, "--checkpoints.background=false"))
    for kill in [(1, 4, torch, "save"), (0, 6, os, "rename")]:
        codes = running.in_processes(lambda kill=kill: killed(*kill), 2)
        assert codes[kill[0]] == -signal.SIGKILL
        assert last_checkpoint("run").name == f"step-{kill[1] - 2:06d}.ckpt"
    running.on_ranks(lambda: running.fit(config, "run", *words))
    running.assert_identical(running.results("run"), running.results("whole"))
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000008.ckpt"]

    # Neither a run that starts from it nor `from_run` needs more than the average.
    average = running.final_state("run")["callbacks"]["EMA"]["average"]
    for part in ("weights", "optimizer"):
        for file in Path("run/checkpoints/step-000008.ckpt", part).iterdir():
            file.write_bytes(bytes(file.stat().st_size))
    torch.testing.assert_close(dict(MemorizationModule.from_run("run").state_dict()), average, rtol=0, atol=0)
    unchanged = ["--model.init_from=run", "--model.learning_rate=0", "--trainer.max_steps=1", *STRATEGIES["fsdp"]]

    def start_from_it():
        files._passed.clear()  # The parent has checked them, before it was forked.
        summed, checksum = [], sharded.checksum
        sharded.checksum = lambda file: summed.append(file.name) or checksum(file)
        running.fit(config, "next", *unchanged)
        assert set(summed) - {".metadata"} == {f"__{rank()}_0.distcp"}

    running.on_ranks(start_from_it)
    torch.testing.assert_close(running.final_state("next")["state_dict"], average, rtol=0, atol=0)


def test_ranks_pass_over_a_corrupt_checkpoint_as_they_load_it():
    def run():
        fit("fsdp", Checkpointer(every_n_epochs=1), CheckpointPruner(2), steps=12)
        if rank() == 0:
            shutil.copytree("run", "whole")
            file = Path("run/checkpoints/step-000012.ckpt/optimizer/__1_0.distcp")
            file.write_bytes(file.read_bytes()[::-1])
        torch.distributed.barrier()
        fit("fsdp", Checkpointer(every_n_epochs=1), CheckpointPruner(1, strip_finished=True), steps=12, resume=True)

    running.on_ranks(run)
    kept = sorted(path.name for path in Path("run/checkpoints").iterdir())
    assert kept == ["step-000012.ckpt", "step-000012.ckpt.damaged"]
    found, expected = (running.final_state(folder) for folder in ("run", "whole"))
    torch.testing.assert_close(found["state_dict"], expected["state_dict"], rtol=0, atol=0)
    assert "optimizer_states" not in found


def test_another_plugin_is_refused():
    trainer = running.trainer(callbacks=[Checkpointer(background=True)], plugins=[AsyncCheckpointIO()])
    with pytest.raises(UserError, match="Unset background"):
        trainer.fit(Small(), DataLoader(torch.ones(1, 3)))


def test_too_little_disk_is_named_before_training(monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=8_000_000))

    def train(*callbacks):
        trainer = running.trainer(max_steps=1, callbacks=[Checkpointer(dirpath="not/yet"), *callbacks])
        try:
            trainer.fit(PartlyFrozen(), DataLoader(torch.ones(1, 500)))
        finally:
            steps.append(trainer.global_step)

    steps = []
    with pytest.raises(UserError, match=r"takes 9\.0 MB, and the disk of not/yet has 8\.0 MB free"):
        train(EMA())
    train()
    assert steps == [0, 1]
