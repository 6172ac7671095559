"""Each workflow on a GPU: `make test-gpu`. Every run is a process of its own, since CUDA does not survive a fork."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from lightning_lm import RunFolder
from tests.contracts.discovery import TRAINED, tiny_config, tiny_of
from tests.running import final_state, fit

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("workflow", TRAINED)]

SETTINGS = {
    "float32": (["-c", "trainer/gpu", "--trainer.precision=32-true"], 1e-3),
    "bf16 and compile": (["-c", "trainer/gpu", "--model.compile=true"], 5e-2),
    "fsdp": (["-c", "trainer/fsdp", "--trainer.precision=bf16-mixed"], 5e-2),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_gpu_agrees_with_the_cpu(workflow, setting, tiny):
    if setting == "fsdp" and hasattr(tiny_of(workflow), "NO_FSDP"):
        pytest.skip("this workflow refuses FSDP2")
    words, tolerance = SETTINGS[setting]
    if hasattr(tiny_of(workflow), "NO_COMPILE"):
        words = [word for word in words if "compile" not in word]
    ranks = min(2, torch.cuda.device_count()) if setting == "fsdp" else 1
    config = tiny_config(workflow, tiny, dropout=0.0, max_steps=6)
    expected = fit(config, "cpu", "-c", "callbacks/ema").summary()
    config["data"]["init_args"]["batch_size"] //= ranks
    Path("recipe.yaml").write_text(yaml.safe_dump(config))
    arguments = ["fit", "-c", "recipe.yaml", "-c", "callbacks/ema", *words, f"--trainer.devices={ranks}"]
    loopback = {"MASTER_ADDR": "127.0.0.1", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(
        [sys.executable, "-m", "lightning_lm", *arguments, "--trainer.default_root_dir=gpu"],
        check=True,
        env={**os.environ, **loopback},
    )
    summary = RunFolder(Path("gpu")).summary()
    assert summary["val/loss"] == pytest.approx(expected["val/loss"], rel=tolerance)
    assert summary["perf/peak_memory_gb"] > 0
    assert summary["perf/parameter_share"] == pytest.approx(1 / ranks, abs=0.05)
    assert all(group["fused"] for group in final_state("gpu")["optimizer_states"][0]["param_groups"])
