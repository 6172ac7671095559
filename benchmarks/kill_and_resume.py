"""The quickstart under DDP and FSDP2; and killed at random moments and during saves, against an undisturbed run."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from lightning_lm import RunFolder, last_checkpoint

COMMAND = [sys.executable, "-m", "lightning_lm"]
KILLS = 5
SHARDED = ["-c", "trainer/fsdp", "-c", "callbacks/ema", "--trainer.accelerator=cpu", "--trainer.devices=2"]


def fit(folder, *words):
    return [*COMMAND, "fit", "-c", "memorization/quickstart", f"--trainer.default_root_dir={folder}", *words]


def outcome(folder):
    subprocess.run([*COMMAND, "export", folder, "--to", f"{folder}-export"], check=True, capture_output=True)
    run = RunFolder(folder)
    rows = [
        {name: value for name, value in row.items() if not name.startswith("perf/")}
        for row in (*run.metrics(), run.summary())
    ]
    return Path(f"{folder}-export/model.safetensors").read_bytes(), rows, run.table("ledger")


def last_step(run):
    return int(max((row["step"] for row in run.metrics()), default=0))


def killed_runs_end_the_same(scratch):
    subprocess.run(fit(scratch / "whole"), check=True, capture_output=True)
    killed, steps = RunFolder(scratch / "killed"), RunFolder(scratch / "whole").metrics()[-1]["step"]
    for target in sorted(random.uniform(0, 0.95 * steps) for _ in range(KILLS)):
        quiet = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        with subprocess.Popen(fit(killed.path, "--ckpt_path=last"), **quiet) as process:
            next(line for line in process.stdout if line.startswith(("Resuming", "No complete checkpoint")))
            while last_step(killed) < target and process.poll() is None:
                time.sleep(0.2)
            time.sleep(random.random())
            process.kill()
        print("Killed after step", last_step(killed), flush=True)
    subprocess.run(fit(killed.path, "--ckpt_path=last"), check=True, capture_output=True)
    assert outcome(killed.path) == outcome(scratch / "whole")
    print("The exported weights, the metrics and the ledger are identical.")


def saved_steps(run, pattern):
    return [int(path.name.split(".")[0].removeprefix("step-")) for path in run.checkpoints.glob(pattern)]


def kills_during_background_saves_lose_nothing(scratch):
    words = [*SHARDED, "--trainer.max_steps=40", "--checkpoints.every_n_steps=2", "--ckpt_path=last"]
    subprocess.run(
        fit(scratch / "foreground", *words, "--checkpoints.background=false"), check=True, capture_output=True
    )
    killed, quiet = RunFolder(scratch / "background"), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    for kill in range(1, KILLS + 1):
        with subprocess.Popen(fit(killed.path, *words), start_new_session=True, **quiet) as job:
            while max(saved_steps(killed, "*.partial"), default=0) < 6 * kill:
                assert job.poll() is None
                time.sleep(0.002)
            newest = max(saved_steps(killed, "*.ckpt"))
            time.sleep(random.uniform(0, 0.1))
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
        survivor, unfinished = last_checkpoint(killed.path), saved_steps(killed, "*.partial")
        assert survivor.name >= f"step-{newest:06d}.ckpt"
        print(f"Killed while saving {unfinished or 'nothing'}, and {survivor.name} is intact", flush=True)
    subprocess.run(fit(killed.path, *words), check=True, capture_output=True)
    assert outcome(killed.path) == outcome(scratch / "foreground")
    print("The exported weights, the metrics and the ledger are those of a run that saved in the foreground.")


def strategies_agree(scratch):
    losses = []
    for strategy in ("ddp", "fsdp"):
        words = [
            "-c",
            f"trainer/{strategy}",
            "--trainer.accelerator=cpu",
            "--trainer.devices=2",
            "--trainer.max_steps=20",
        ]
        subprocess.run(fit(scratch / strategy, *words), check=True, capture_output=True)
        summary = RunFolder(scratch / strategy).summary()
        print(f"{strategy}: val/loss {summary['val/loss']:.7f}, perf/parameter_share {summary['perf/parameter_share']}")
        losses.append(summary["val/loss"])
    assert abs(losses[0] - losses[1]) < 1e-4


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        strategies_agree(Path(folder))
        killed_runs_end_the_same(Path(folder))
        kills_during_background_saves_lose_nothing(Path(folder))
