"""Stores a tiny finished run of each workflow, with its data and models, in a folder named for this version.

python -m tests.stored_runs.make

Run it when a format changes. The folders of released versions stay as they are. The texts come from the built-in,
model-written table of facts, and the pictures from scikit-learn's digits (Alpaydin and Kaynak, UCI, CC BY 4.0).
"""

import csv
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import yaml

import lightning_lm
from lightning_lm.data.builtin.facts import facts
from tests.contracts.discovery import TRAINED, tiny_config
from tests.running import fit
from tests.tiny_models import TinyModels

RESUMED_TO = 6


def write_data():
    """The built-in texts differ between versions of Python, so the runs have files of their own."""
    rows = facts()[::4][:60]
    sentences = [f"{row['prompt']} {row['target_new']}." for row in rows]
    Path("text.txt").write_text("".join(f"{a} {b}\n" for a, b in zip(sentences, sentences[7:], strict=False)))
    Path("edits.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with Path("chats.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("instruction", "output"), *((row["prompt"], row["target_new"]) for row in rows)])


def recipe(workflow, tiny):
    config = tiny_config(workflow, tiny, dropout=0.0)
    data = config["data"]["init_args"]
    files = {"editing": "edits.jsonl", "instruction_tuning": "chats.csv", "masked_diffusion/digits": data["train"]}
    data["train"] = files.get(workflow, "text.txt")
    if workflow == "distance_head":
        data["store"] = "store"
    config["checkpoints"]["every_n_steps"] = config["trainer"]["max_steps"]
    return config


def make(target):
    tiny = TinyModels(Path())
    write_data()
    for workflow in TRAINED:
        fit(recipe(workflow, tiny), f"runs/{workflow.replace('/', '-')}", "-c", "callbacks/ema")
    Path("sharded.yaml").write_text(yaml.safe_dump(recipe("memorization", tiny)))
    words = "fit -c sharded.yaml -c trainer/fsdp --trainer.accelerator=cpu --trainer.devices=2 --data.batch_size=2"
    loopback = {**os.environ, "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "lightning_lm", *words.split(), "--trainer.default_root_dir=runs/sharded"]
    subprocess.run(command, check=True, env=loopback)
    lightning_lm.edit(tiny.folder(initializer_range=0.2), facts()[:12:4], "memit", "edited", max_loss_rise=math.inf)
    sentences = Path("text.txt").read_text().splitlines()
    lightning_lm.audit(
        "runs/memorization", sentences[:6], "audited", control=sentences[6:12], prefix_length=8, suffix_length=8
    )
    judged = [{"prompt": row["prompt"], "answer": row["target_new"], "correct": True} for row in facts()[:80:4]]
    Path("judged.jsonl").write_text("".join(json.dumps(row) + "\n" for row in judged))
    lightning_lm.calibrate("runs/distance_head", "judged.jsonl", risk=0.5)
    # Pages and plots are made anew from what is stored.
    unused = shutil.ignore_patterns("report.html", "plots", "tmp*", "prose.txt", "sharded.yaml", "*.lock")
    shutil.copytree(".", target, ignore=unused)
    resumed = {run.name: resume(run).summary()["val/loss"] for run in sorted(Path("runs").iterdir())}
    (target / "resumed_losses.json").write_text(json.dumps(resumed, indent=2) + "\n")


def resume(run):
    return fit(None, run, "--ckpt_path", run, f"--trainer.max_steps={RESUMED_TO}", *on_one_process(run))


def on_one_process(run):
    return ["--trainer.strategy=auto", "--trainer.devices=1", "--data.batch_size=4"] * (run.name == "sharded")


if __name__ == "__main__":
    folder = Path(__file__).resolve().parent / lightning_lm.__version__
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache, chdir(scratch):
        os.environ["LIGHTNING_LM_CACHE"] = cache
        make(folder)
