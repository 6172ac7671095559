import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_lm import MemorizationModule, RunFolder
from tests.contracts.discovery import tiny_config
from tests.contracts.test_workflows import STRATEGIES
from tests.running import command, final_state, fit, on_ranks, refusal


def test_activation_checkpointing_changes_nothing(tiny):
    config = tiny_config("memorization", tiny, dropout=0.1)
    for recompute in (False, True):
        words = [*STRATEGIES["fsdp"], f"--trainer.strategy.activation_checkpointing={recompute}"]
        on_ranks(lambda: fit(config, str(recompute), *words))  # noqa: B023
    torch.testing.assert_close(final_state("True")["state_dict"], final_state("False")["state_dict"], rtol=0, atol=0)


@pytest.mark.parametrize("strategy", ["single", "fsdp"])
def test_an_export_loads_with_the_same_logits_and_the_average(tiny, strategy, capsys):
    config = tiny_config("memorization", tiny)
    config["model"]["init_args"]["embedding_width"] = 8 if strategy == "single" else None
    on_ranks(lambda: fit(config, "run", "-c", "callbacks/ema", *STRATEGIES[strategy]), 1 if strategy == "single" else 2)
    state = final_state("run")
    for folder, words, expected in (
        ("ema", [], state["callbacks"]["EMA"]["average"]),
        ("raw", ["--no-ema"], state["state_dict"]),
    ):
        command("export", "run", "--to", folder, *words)
        model, module = AutoModelForCausalLM.from_pretrained(folder), MemorizationModule.from_run("run", ema=not words)
        torch.testing.assert_close(
            {f"model.{name}": value for name, value in model.state_dict().items()}, dict(expected)
        )
        tokens = AutoTokenizer.from_pretrained(folder)("Some text", return_tensors="pt")["input_ids"]
        assert tokens[0].tolist() == module.tokenizer("Some text")["input_ids"]
        assert torch.equal(model(tokens).logits, module(tokens).logits)
    assert "never overwritten" in refusal(capsys, "export", "run", "--to", "raw")


def test_predictions_have_each_row_once_on_two_ranks(tiny):
    fit(tiny_config("memorization", tiny), "run")
    command("predict", "--ckpt_path=run", "--trainer.default_root_dir=alone")
    words = ["-c", "run/config.yaml", "--ckpt_path=run", "--trainer.default_root_dir=split", *STRATEGIES["fsdp"]]
    on_ranks(lambda: command("predict", *words))
    rows = RunFolder(Path("split")).table("predictions")
    assert [row["row"] for row in rows] == list(range(21))
    assert rows == RunFolder(Path("alone")).table("predictions")


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_torchrun_nodes_train_together(tiny):
    config = tiny_config("memorization", tiny)
    config["trainer"]["callbacks"] = []
    expected = fit(config, "alone").summary()["val/loss"]
    Path("recipe.yaml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    train = ["-m", "lightning_lm", "fit", "-c", "recipe.yaml", *STRATEGIES["fsdp"], "--trainer.devices=1"]
    train += ["--trainer.num_nodes=2", "--data.batch_size=2", "--trainer.default_root_dir=nodes"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    nodes = [
        subprocess.Popen([*launch, "--local-addr=127.0.0.1", f"--node-rank={rank}", *train], env=environment)
        for rank in (0, 1)
    ]
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    summary = RunFolder(Path("nodes")).summary()
    assert summary["val/loss"] == pytest.approx(expected, abs=1e-4)
    assert summary["perf/parameter_share"] == pytest.approx(0.5, abs=0.01)
