"""Every shipped YAML runs through the real entry point."""

import math
from pathlib import Path

import pytest
import yaml

from lightning_lm import RunFolder
from lightning_lm.cli.recipes import shipped
from tests.contracts.discovery import OVERLAYS, RECIPES, WORKFLOWS, tiny_config
from tests.running import command, refusal


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.real_plots
def test_a_recipe_runs(recipe, tiny):
    trains = "validate -c" not in shipped()[recipe].read_text()
    command("fit" if trains else "validate", "--trainer.default_root_dir=run", config=tiny_config(recipe, tiny))
    run = RunFolder(Path("run"))
    assert 0 < run.summary()["val/auroc" if recipe.endswith("in_context") else "val/loss"] < math.inf
    assert run.report_file.stat().st_size > 1000
    assert len(list(run.checkpoints.glob("*.ckpt"))) >= trains


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_parses_as_shipped_and_saves_as_it_goes(recipe, capsys):
    with pytest.raises(SystemExit) as stop:
        command("fit", "-c", recipe, "--print_config")
    assert stop.value.code == 0
    config = yaml.safe_load(capsys.readouterr().out)
    saving = [config["checkpoints"].get(name) for name in ("every_n_steps", "every_n_epochs", "count")]
    assert any(saving) or "validate -c" in shipped()[recipe].read_text()


@pytest.mark.parametrize("overlay", [name for name in OVERLAYS if not name.startswith("method/")])
def test_an_overlay_stacks_and_keeps_the_recipes_callbacks(overlay, capsys):
    with pytest.raises(SystemExit) as stop:
        command("fit", "-c", "memorization/quickstart", "-c", overlay, "--print_config")
    assert stop.value.code == 0
    assert "GenerationMetrics" in capsys.readouterr().out


@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_every_workflow_has_a_quickstart_that_downloads_no_data(workflow):
    config = yaml.safe_load(shipped()[f"{workflow}/quickstart"].read_text())
    assert config["data"]["init_args"]["train"].startswith("builtin:")


@pytest.mark.parametrize("recipe", [name for name in RECIPES if "accelerator: gpu" in shipped()[name].read_text()])
def test_a_recipe_for_gpus_prunes_its_checkpoints_also_under_fsdp(recipe, capsys):
    with pytest.raises(SystemExit):
        command("fit", "-c", recipe, "-c", "trainer/fsdp", "--print_config")
    trainer = yaml.safe_load(capsys.readouterr().out)["trainer"]
    own = yaml.safe_load(shipped()[recipe].read_text())["trainer"]
    kept = [callback["class_path"].rpartition(".")[2] for callback in trainer["callbacks"]]
    assert kept == [callback["class_path"].rpartition(".")[2] for callback in own["callbacks"]]
    assert kept.count("CheckpointPruner") == 1
    # The overlay must not undo what lets a large model fit.
    assert own.get("strategy", {}).get("init_args", {}).items() <= trainer["strategy"]["init_args"].items()


def test_an_overlay_that_repeats_a_recipes_callback_is_named(tiny, capsys):
    message = refusal(capsys, "fit", "-c", "callbacks/prune", config=tiny_config("memorization/gpu", tiny))
    assert "CheckpointPruner" in message and "leave out the overlay" in message
