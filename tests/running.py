"""Running the product as users do: the command, a Trainer, several ranks, a process that dies."""

import functools
import importlib
import os
import tempfile
from pathlib import Path

import lightning as L
import pytest
import torch
import yaml

import lightning_lm.callbacks
from lightning_lm import RunFolder, last_checkpoint
from lightning_lm.cli.main import main
from lightning_lm.runs.checkpoints.files import read_checkpoint
from lightning_lm.testing import running as public

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
TIMEOUT, trainer = public.TIMEOUT_SECONDS, public.trainer
_IMPORTED_ON_USE = (
    "attrs",
    "datasets",
    "lightning_lm.cli.lightning_cli",
    "lightning_lm.cli.trainer",
    "lightning_lm.models.key_value_cache",
    "lightning_lm.report",
    "lightning_lm.runs.checkpoints.torch_distributed",
    "nltk",
    "torch.utils.serialization",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.optimization",
)


def shared(name):
    if not (SHARED_DATA / name).exists():
        pytest.skip(f"{name} is not in ../shared/data")
    return str(SHARED_DATA / name)


def command(*words, config=None):
    """Run `lightning-lm` in this process, with `config` as the first recipe, and expect it to succeed."""
    words = [str(word) for word in words]
    if config is not None:
        file = Path(tempfile.mkdtemp(dir=".")) / "recipe.yaml"
        file.write_text(yaml.safe_dump(config))
        words[1:1] = ["-c", str(file)]
    assert main(words) == 0


def fit(config, folder, *words):
    command("fit", "--trainer.default_root_dir", folder, *words, config=config)
    return RunFolder(Path(folder))


def refusal(capsys, *words, config=None):
    """What the command prints when it refuses."""
    capsys.readouterr()
    with pytest.raises(AssertionError):
        command(*words, config=config)
    message = capsys.readouterr().err
    assert "lightning-lm: error: " in message and "Traceback" not in message
    return message


def in_processes(function, ranks=1):
    """The exit codes of `function` in forked processes. Several are ranks of one group, on loopback."""
    import_for_children()
    return public.in_processes(function, ranks)


def on_ranks(function, ranks=2):
    assert in_processes(function, ranks) == [0] * ranks


@functools.cache
def import_for_children():
    """Once here, and not again in every child."""
    # Joining a killed process also waits for its loader's workers, which look for their parent only every 5 s.
    torch.utils.data._utils.worker.MP_STATUS_CHECK_INTERVAL = 0.05
    for name in _IMPORTED_ON_USE:
        importlib.import_module(name)
    for package in (lightning_lm, lightning_lm.callbacks):
        for name in package.__all__:
            getattr(package, name)


def final_state(folder):
    return read_checkpoint(last_checkpoint(folder))


def results(folder):
    """Everything of a run that must not depend on interruptions."""
    run, state = RunFolder(Path(folder)), final_state(folder)

    def timeless(row):
        return {name: value for name, value in row.items() if not name.startswith("perf/")}

    return {
        "weights": state["state_dict"],
        "optimizer": state["optimizer_states"][0]["state"],
        "average": state["callbacks"].get("EMA", {}).get("average", {}),
        "metrics": [timeless(row) for row in run.metrics()],
        "summary": timeless(run.summary()),
        "tables": {file.name: file.read_bytes() for file in run.path.glob("tables/*.jsonl")},
    }


def assert_identical(first, second):
    for name in ("metrics", "summary", "tables"):
        assert first[name] == second[name]
    for name in ("weights", "optimizer", "average"):
        torch.testing.assert_close(first[name], second[name], rtol=0, atol=0)


class DieAt(L.Callback):
    """Sends this process a signal in the middle of a step, if the environment names the step."""

    def on_before_backward(self, trainer, pl_module, loss):
        step, _, number = os.environ.get("DIE_AT", "").partition(":")
        if step == str(trainer.global_step):
            del os.environ["DIE_AT"]
            os.kill(os.getpid(), int(number))


def dying_at(step, number, function):
    def run():
        os.environ["DIE_AT"] = f"{step}:{int(number)}"
        function()

    return run
