"""`0.1.0-exports` has what that release's `export` wrote for its stored editor and probe."""

import math
import shutil
from pathlib import Path

import pytest

from lightning_lm import DistanceHeadModule, EditingModule, RunFolder, edit, load

STORED = Path(__file__).parent


def edited_answer(module):
    with module.edit("The capital of Peru is", "Rome"):
        return module.ask("The capital of Peru is", "Rome")


def scores(module):
    return module.score("The capital of Peru is Lima.")


@pytest.mark.parametrize(
    ("name", "workflow", "result"),
    [("editing", EditingModule, edited_answer), ("distance_head", DistanceHeadModule, scores)],
)
def test_a_stored_export_gives_its_runs_results(name, workflow, result):
    shutil.copytree(STORED / "0.1.0", ".", dirs_exist_ok=True)
    export = STORED / "0.1.0-exports" / name
    expected = result(workflow.from_run(f"runs/{name}"))
    module = load(export)
    assert type(module) is workflow and result(module) == expected
    module.export("again")
    assert result(load("again")) == expected


@pytest.mark.parametrize("folder", sorted(STORED.glob("*/edited")), ids=lambda folder: folder.parent.name)
def test_a_stored_edited_model_takes_another_batch(folder):
    stored = RunFolder(folder).summary()
    found = edit(folder, [("We hear that Oslo is", "far", "Oslo")], "finetune", max_loss_rise=math.inf).metrics
    assert found["earlier/edits"] == stored["edit/edits"]
    assert found["earlier/efficacy_before"] == stored["edit/efficacy"]
    assert found["edit/text_loss_before"] == pytest.approx(stored["edit/text_loss"], rel=1e-5)


@pytest.mark.parametrize("file", sorted(STORED.glob("*/runs/*/calibration.json")), ids=lambda file: file.parts[-4])
def test_a_stored_threshold_applies(file):
    shutil.copytree(file.parents[2], ".", dirs_exist_ok=True)
    probe = load("runs/distance_head")
    assert probe.calibration.risk == 0.5 and probe.score_answers("a", "b")[0]["accepted"]
