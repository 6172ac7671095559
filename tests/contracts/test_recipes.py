"""Every shipped YAML runs through the real entry point."""

import math
from pathlib import Path

import pytest
import yaml

from lightning_lm import RunFolder
from lightning_lm.cli.recipes import shipped
from tests.contracts.discovery import OVERLAYS, RECIPES, WORKFLOWS, tiny_config
from tests.running import command


@pytest.mark.parametrize("recipe", RECIPES)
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
