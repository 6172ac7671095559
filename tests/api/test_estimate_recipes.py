"""Every recipe for GPUs takes its steps at its full size, on fake tensors and eight fake ranks."""

import re
from pathlib import Path

import pytest
import yaml

from lightning_lm.api import estimate as api
from lightning_lm.cli.recipes import shipped
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.training.simulation.memory_log import ACTIVATIONS, COMMUNICATION, GRADIENTS, OPTIMIZER, WEIGHTS
from lightning_lm.workflows.distance_head.made_up import weight_bytes
from tests import published_shapes as published
from tests.contracts.discovery import RECIPES
from tests.running import command

PAGE = Path(__file__).parents[2] / "docs" / "estimate.md"
FOR_GPUS = [
    name for name in RECIPES if yaml.safe_load(shipped()[name].read_text())["trainer"].get("accelerator") == "gpu"
]
OPTIONS = {"distance_head/gpu": ["--data.device_map=null"]}  # With one, it refuses several ranks.


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A folder in which the recipes find their models by name. It has no weights, and there is no data."""
    root = tmp_path_factory.mktemp("hub")
    published.write_folders(root)
    return root


@pytest.mark.parametrize("name", published.MODELS)
def test_a_config_has_the_published_number_of_parameters(name, hub):
    assert weight_bytes(Pretrained(str(hub / name))) == 4 * published.MODELS[name][1]


def require_hand_arithmetic(estimated):
    """OLMo 2 7B in float32 shards on eight ranks, with AdamW, gathered in bfloat16 and recomputed."""
    parameters, table, block = published.MODELS["allenai/OLMo-2-1124-7B"][1], 100_352 * 4096, 202_391_552
    assert parameters == 2 * table + 32 * block + 4096 == estimated.parameters
    shards = {WEIGHTS: 4 * parameters / 8, GRADIENTS: 4 * parameters / 8, OPTIMIZER: 8 * parameters / 8}
    assert {part: estimated.parts[part] for part in shards} == pytest.approx(shards, rel=1e-3)
    assert estimated.checkpoint == 12 * parameters
    # The embeddings and the head are gathered together. Their gradients are the largest that are reduced, in float32.
    gathered, reduced, block_inputs = 2 * (2 * table + 2 * block), 4 * (2 * table + block), 32 * 2 * 4 * 2048 * 4096
    rest = estimated.parts[COMMUNICATION] + estimated.parts[ACTIVATIONS]
    assert gathered + block_inputs < rest < 1.25 * (gathered + reduced + block_inputs)


@pytest.mark.parametrize("recipe", FOR_GPUS)
def test_a_recipe_steps_at_full_size_and_needs_what_the_manual_says(recipe, hub, monkeypatch):
    estimates, estimate = [], api.estimate
    monkeypatch.setattr(api, "estimate", lambda *parts, **options: estimates.append(estimate(*parts, **options)))
    monkeypatch.chdir(hub)
    command("estimate", "-c", recipe, "--devices=8", *OPTIONS.get(recipe, []))
    (estimated,) = estimates
    if recipe == "instruction_tuning/gpu":
        require_hand_arithmetic(estimated)
    row = re.search(rf"^\| `{recipe}` \|(.*)\|$", PAGE.read_text(encoding="utf-8"), re.MULTILINE)
    *_, peak, checkpoint = (float(cell.strip(" *")) for cell in row[1].split("|")[1:])
    assert (estimated.peak / 1e9, estimated.checkpoint / 1e9) == pytest.approx((peak, checkpoint), rel=0.05, abs=0.05)
