"""A sweep under a real slurmctld. `make test-slurm` runs this, and `make test` does not."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.contracts.discovery import tiny_config
from tests.running import assert_identical, fit, results
from tests.slurm.cluster import running_cluster

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(1500)]

GRID = ["--grid", "model.learning_rate=0.001,0.002,1e30"]


def test_a_sweep_outlives_its_own_process_and_a_time_limit_and_names_the_point_that_failed(tiny):
    config = tiny_config("memorization", tiny, max_steps=6, val_check_interval=2)
    config["trainer"]["callbacks"] = [{"class_path": "tests.slurm.slow_validation.SlowValidation"}]
    Path("tiny.yaml").write_text(yaml.safe_dump(config))
    words = [sys.executable, "-m", "lightning_lm", "sweep", "-c", "tiny.yaml", *GRID, "--to", "my study", "--slurm"]
    words += ["time=60", "mem=3G", "cpus-per-task=1"]
    with running_cluster() as cluster:
        variables = {
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "LIGHTNING_LM_CACHE": os.environ["LIGHTNING_LM_CACHE"],
        }
        environment = cluster.environment | variables
        with subprocess.Popen(words, env=environment | {"SLOW_STEP": "4", "SLOW_JOB": "1"}) as first:
            cluster.wait_until(lambda: Path("validating").exists() or first.poll() is not None)
            first.kill()
        cluster.run("scontrol", "update", "JobId=1", "TimeLimit=5")  # SLURM now sends the job's own signal.
        cluster.wait_until(lambda: cluster.job("1")["Restarts"] == "1")
        cluster.run("scontrol", "update", "JobId=1", "TimeLimit=60")
        second = subprocess.run(words, env=environment, capture_output=True, text=True)
    assert second.returncode == 1 and "1 of 3 points failed" in second.stderr, second.stderr
    [log] = Path("my study/logs/learning_rate=0.001").glob("*_log.out")
    assert "Resuming from step 4" in log.read_text()
    fit(config, "plain", "--model.learning_rate=0.001")
    assert_identical(results("my study/learning_rate=0.001"), results("plain"))
