"""The manual's job script under a real slurmctld. `make test-slurm` runs this, and `make test` does not."""

import os
import re
import sys
from pathlib import Path

import pytest
import yaml

from tests.contracts.discovery import tiny_config
from tests.running import assert_identical, results
from tests.slurm.cluster import running_cluster

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(1500)]

ROOT = Path(__file__).parents[2]
SIZES = ["--nodes=1", "--ntasks-per-node=2", "--gpus-per-node=0", "--cpus-per-task=1", "--mem=3G"]


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as running:
        yield running


@pytest.fixture
def submit(cluster, tiny):
    (script,) = re.findall(r"^```bash\n(#!/bin/bash\n.*?)^```$", (ROOT / "docs/cluster.md").read_text(), re.M | re.S)
    Path("job.sh").write_text(script)
    Path(".venv/bin").mkdir(parents=True)
    Path(".venv/bin/lightning-lm").symlink_to(Path(sys.executable).with_name("lightning-lm"))
    config = tiny_config("memorization/gpu", tiny, dropout=0.1, max_steps=6, val_check_interval=2)
    config["data"]["init_args"].update(batch_size=2, num_workers=1)
    config["trainer"]["callbacks"].append({"class_path": "tests.slurm.slow_validation.SlowValidation"})
    Path("tiny.yaml").write_text(yaml.safe_dump(config))

    def submitted(folder, *words, slow_step=""):
        variables = f"ALL,PYTHONPATH={ROOT},LIGHTNING_LM_CACHE={os.environ['LIGHTNING_LM_CACHE']},SLOW_STEP={slow_step}"
        options = ["--parsable", f"--output={folder}.log", f"--export={variables}", *SIZES]
        recipe = ["-c", "tiny.yaml", "-c", "trainer/fsdp", "-c", "callbacks/ema", "--trainer.accelerator=cpu", *words]
        return cluster.run("sbatch", *options, "job.sh", f"--trainer.default_root_dir={folder}", *recipe)

    return submitted


def ended(cluster, number):
    cluster.wait_until(lambda: cluster.job(number)["JobState"] in ("COMPLETED", "FAILED", "TIMEOUT"))
    return cluster.job(number)["JobState"], int(cluster.job(number)["Restarts"])


def test_a_job_that_nears_its_time_limit_requeues_itself_and_ends_as_an_undisturbed_one(cluster, submit):
    assert ended(cluster, submit("whole")) == ("COMPLETED", 0), Path("whole.log").read_text()

    job = submit("run", "-c", "logger/wandb", slow_step=4)  # Offline. Its service gets the signal too.
    cluster.wait_until(lambda: Path("validating").exists() or cluster.job(job)["JobState"] == "FAILED")
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=5")  # SLURM now sends the script's own signal.
    cluster.wait_until(lambda: cluster.job(job)["Restarts"] == "1" or cluster.job(job)["JobState"] != "RUNNING")
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=240")
    assert ended(cluster, job) == ("COMPLETED", 1), Path("run.log").read_text()

    log = Path("run.log").read_text()
    assert "Stopped by a signal, and saved step 4" in log and "Resuming from step 4" in log
    assert "auto-requeue" not in log
    assert_identical(results("run"), results("whole"))


def test_a_job_whose_tasks_differ_from_devices_fails_and_is_not_requeued(cluster, submit):
    assert ended(cluster, submit("run", "--trainer.devices=3")) == ("FAILED", 0)
    assert "SLURM has started 2 on 1 node(s)" in Path("run.log").read_text()
