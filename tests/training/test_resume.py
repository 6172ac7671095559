"""Resuming with changes. That an unchanged run resumes exactly is a contract of every workflow."""

import math
import multiprocessing
import os
import shutil
import signal
import subprocess
from pathlib import Path

import lightning as L
import pytest
import torch

from lightning_lm import MemorizationModule, RunFolder, UserError, last_checkpoint
from lightning_lm.callbacks import Checkpointer, RunRecorder
from tests import running
from tests.contracts.discovery import instance, tiny_config
from tests.contracts.test_workflows import STRATEGIES
from tests.running import assert_identical, dying_at, final_state, fit, in_processes, on_ranks, refusal, results
from tests.tiny_models import tiny_model

LAST = ("--ckpt_path", "last")
AGAIN = ("fit", "--trainer.default_root_dir=run", *LAST)


@pytest.fixture
def config(tiny):
    config = tiny_config("memorization", tiny)
    config["trainer"]["callbacks"] = [{"class_path": "tests.running.DieAt"}]
    return config


def snapshot(folder):
    return {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*")}


def test_a_finished_run_is_left_as_it_is(config, capsys):
    fit(config, "run", *LAST)
    assert "starting afresh" in capsys.readouterr().out
    before = snapshot("run")
    fit(config, "run", *LAST)
    assert "left as it is" in capsys.readouterr().out
    assert snapshot("run") == before


@pytest.mark.parametrize("first", [4, 6])  # In the middle of an epoch, and at its end.
def test_more_steps_give_the_longer_run(config, capsys, first):
    fit(config, "whole", "--trainer.max_steps=9")
    fit(config, "run", f"--trainer.max_steps={first}")
    fit(config, "run", "--trainer.max_steps=9", *LAST)
    assert f"Resuming from step {first}" in capsys.readouterr().out
    whole, extended = results("whole"), results("run")
    # The shorter run ended with a validation that the longer one may not have had there.
    extended["metrics"] = [row for row in extended["metrics"] if row["step"] != 4 or "val/loss" not in row]
    assert_identical(whole, extended)


def test_another_rate_takes_effect(config):
    before = final_state(fit(config, "run").path)["state_dict"]
    run = fit(config, "run", "--trainer.max_steps=6", "--model.learning_rate=0", *LAST)
    assert [row["train/learning_rate"] > 0 for row in run.metrics() if "train/loss" in row] == [True] * 4 + [False] * 2
    torch.testing.assert_close(final_state("run")["state_dict"], before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("--model.width=32", "model.width was 16 and is now 32"),
        ("--data.max_rows=20", "data.max_rows was 21 and is now 20"),
        ("--seed_everything=1", "data.seed was 0 and is now 1"),
        ("--trainer.max_steps=4", "data.train (content hash) was"),
    ],
)
def test_changed_data_or_model_is_refused_by_name(config, capsys, change, named):
    config["data"]["init_args"]["train"] = shutil.copy(config["data"]["init_args"]["train"], "mine.txt")
    fit(config, "run")
    before = snapshot("run")
    if "content" in named:
        Path("mine.txt").write_text(Path("mine.txt").read_text().replace("the", "teh", 1))
    assert named in refusal(capsys, *AGAIN, change, config=config)
    assert snapshot("run") == before


@pytest.mark.parametrize(("batch_size", "accumulation"), [(3, 1), (5, 1), (3, 2), (20, 1)])
def test_another_batch_size_loses_and_repeats_no_row(config, batch_size, accumulation):
    seen = []

    class Watch(L.Callback):
        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            seen.extend(batch["run_positions"].tolist())

    def run(**options):
        trainer = running.trainer(callbacks=[Watch(), Checkpointer()], default_root_dir="run", **options)
        trainer.fit(instance(config["model"]), instance(config["data"]), ckpt_path=last_checkpoint("run"))

    run(max_steps=2)
    config["data"]["init_args"]["batch_size"] = batch_size
    run(max_epochs=2, accumulate_grad_batches=accumulation)
    assert seen == list(range(42))


@pytest.mark.parametrize(("first", "then"), [("fsdp", 1), ("fsdp", 3), ("single", 2)])
def test_a_checkpoint_goes_on_with_another_number_of_ranks(config, first, then):
    config["model"]["init_args"].update(optimizer="sgd", learning_rate=0.1)

    def run(folder, ranks, steps):
        sharded = [*STRATEGIES["fsdp"], f"--trainer.devices={ranks}"] if ranks > 1 else []
        words = ["-c", "callbacks/ema", f"--data.batch_size={6 // ranks}", f"--trainer.max_steps={steps}", *sharded]
        on_ranks(lambda: fit(config, folder, *words, *LAST), ranks)

    run("whole", 1, 6)
    run("run", 2 if first == "fsdp" else 1, 3)
    run("run", then, 6)
    for name in ("weights", "optimizer", "average"):
        torch.testing.assert_close(results("run")[name], results("whole")[name], rtol=0, atol=1e-5)


def test_a_damaged_checkpoint_is_passed_over_and_kept(config, capsys):
    whole = results(fit(config, "whole", "--trainer.max_steps=6").path)
    run = fit(config, "run", "--trainer.max_steps=6")
    run.update_record(finished=False, stages_done=[])
    cut, flipped = run.checkpoints / "step-000006.ckpt", run.checkpoints / "step-000004.ckpt"
    cut.write_bytes(cut.read_bytes()[:5000])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    fit(config, "run", "--trainer.max_steps=6", *LAST)
    printed = capsys.readouterr().out
    assert "step-000006.ckpt is damaged" in printed and "step-000004.ckpt is damaged" in printed
    assert "Resuming from step 2" in printed
    assert (run.checkpoints / "step-000004.ckpt.damaged").read_bytes() == content
    assert_identical(results("run"), whole)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_first(config, number):
    assert in_processes(dying_at(2, number, lambda: fit(config, "run"))) == [128 + number]
    assert last_checkpoint("run").name == "step-000003.ckpt"
    fit(config, "run", *LAST)
    assert_identical(results("run"), results(fit(config, "whole").path))


def test_a_signal_to_one_rank_saves_on_all(config):
    def run():
        train = lambda: fit(config, "run", *STRATEGIES["fsdp"])  # noqa: E731
        (dying_at(2, signal.SIGTERM, train) if torch.distributed.get_rank() == 1 else train)()

    assert in_processes(run, 2) == [128 + signal.SIGTERM] * 2
    assert last_checkpoint("run").name == "step-000003.ckpt"


@pytest.mark.parametrize(("hook", "what"), [("on_train_batch_start", "loss"), ("on_train_batch_end", "weights")])
def test_what_is_not_finite_stops_the_run_and_displaces_nothing(config, hook, what):
    def poison(self, trainer, pl_module, *_):
        if trainer.global_step == 3:
            pl_module.model.transformer.ln_f.bias.data[0] = math.nan

    saver = L.pytorch.callbacks.ModelCheckpoint("run", every_n_train_steps=1)
    trainer = running.trainer(max_steps=6, callbacks=[type("Poison", (L.Callback,), {hook: poison})(), saver])
    with pytest.raises(UserError, match=f"Non-finite {what}"):
        trainer.fit(instance(config["model"]), instance(config["data"]))
    assert all(weights.isfinite().all() for weights in final_state("run")["state_dict"].values())


def test_a_script_resumes_as_the_command_does(config):
    def run(folder):
        callbacks = [RunRecorder(resume=True), Checkpointer(every_n_steps=3), running.DieAt()]
        trainer = running.trainer(max_epochs=2, default_root_dir=folder, log_every_n_steps=2, callbacks=callbacks)
        trainer.fit(instance(config["model"]), instance(config["data"]), ckpt_path=last_checkpoint(folder))

    run("whole")
    for step in (2, 5, 7):
        assert in_processes(dying_at(step, signal.SIGKILL, lambda: run("run"))) == [-signal.SIGKILL]
    run("run")
    assert_identical(results("run"), results("whole"))
    assert [row["step"] for row in RunFolder(Path("run")).metrics() if "train/loss" in row] == [2, 4, 6, 8, 10, 12]


def test_an_older_checkpoint_branches_into_its_own_folder(config, capsys):
    run = fit(config, "run")
    before, older = snapshot("run"), run.checkpoints / "step-000002.ckpt"
    assert "is later than step 2" in refusal(capsys, *AGAIN[:2], "--ckpt_path", older, config=config)
    running.command("fit", "--ckpt_path", older)
    assert snapshot("run") == before
    assert_identical(results(next(Path("runs").iterdir())), results("run"))


def test_a_new_run_starts_from_anothers_weights_and_tokenizer(config, capsys):
    first = final_state(fit(config, "first").path)
    Path("other.txt").write_text(Path(config["data"]["init_args"]["train"]).read_text().upper())
    words = ["--model.init_from=first", "--data.train=other.txt", "--model.learning_rate=0", "--trainer.max_steps=1"]
    second = final_state(fit(config, "second", *words).path)
    torch.testing.assert_close(second["state_dict"], first["state_dict"], rtol=0, atol=0)
    assert second["lightning_lm"]["tokenizer_fingerprint"] == first["lightning_lm"]["tokenizer_fingerprint"]
    assert second["optimizer_states"][0]["state"][0]["step"] == 1
    assert "has another model" in refusal(capsys, "fit", *words, "--model.width=32", config=config)


def test_frozen_pretrained_weights_stay_out_and_must_not_change(tiny, capsys):
    config = tiny_config("memorization/finetune", tiny)
    config["model"]["init_args"].update(pretrained=shutil.copytree(tiny.folder(), "base"), freeze_embeddings=True)
    fit(config, "run")
    assert not [
        name for name in final_state("run")["state_dict"] if "wte" in name or "wpe" in name or "lm_head" in name
    ]
    assert torch.equal(MemorizationModule.from_run("run").model.lm_head.weight, tiny_model().lm_head.weight)
    tiny_model(seed=1).save_pretrained("base")
    assert "the revision of base was" in refusal(capsys, *AGAIN, "--trainer.max_steps=6", config=config)


@pytest.mark.parametrize(("batch_size", "total"), [(4, 12), (11, 9), (2, 16)])
def test_a_schedule_ends_with_the_steps_that_really_remain(config, batch_size, total):
    config["model"]["init_args"].update(schedule="linear", learning_rate=0.01)
    rates = {}

    class Watch(L.Callback):
        def on_before_optimizer_step(self, trainer, pl_module, optimizer):
            rates[trainer.global_step] = optimizer.param_groups[0]["lr"]

    def run(saver, **options):
        trainer = running.trainer(max_epochs=2, callbacks=[Watch(), saver], default_root_dir="run", **options)
        trainer.fit(instance(config["model"]), instance(config["data"]), ckpt_path=last_checkpoint("run"))

    run(Checkpointer(), max_steps=7)
    config["data"]["init_args"]["batch_size"] = batch_size
    run(Checkpointer(count=total))
    assert list(rates.values())[7:] == pytest.approx([0.01 * (1 - step / total) for step in range(7, total)])
    assert len(list(Path("run/checkpoints").iterdir())) == total - 6


def test_a_signal_to_every_process_of_a_job_saves_first(config):
    config["data"]["init_args"]["num_workers"] = 1

    def signal_all(trainer, pl_module, loss):
        if trainer.global_step == 1:
            # From another process, as a scheduler does: a worker takes its parent's signal for a request to exit.
            workers = [str(worker.pid) for worker in multiprocessing.active_children()]
            subprocess.run(["sh", "-c", 'kill -TERM "$@"; sleep 0.2', "sh", str(os.getpid()), *workers], check=True)

    def run():
        callbacks = [L.pytorch.callbacks.LambdaCallback(on_before_backward=signal_all), Checkpointer()]
        trainer = running.trainer(max_steps=6, callbacks=callbacks, default_root_dir="run", num_sanity_val_steps=0)
        trainer.fit(instance(config["model"]), instance(config["data"]))

    assert in_processes(run) == [128 + signal.SIGTERM]
    assert last_checkpoint("run").name == "step-000002.ckpt"


def test_a_process_exits_with_a_loader_half_read(config):
    config["data"]["init_args"]["num_workers"] = 1
    data, kept = instance(config["data"]), []
    data.setup("fit")

    def run():
        kept.append(iter(data.train_dataloader()))
        next(kept[0])

    assert in_processes(run) == [0]
