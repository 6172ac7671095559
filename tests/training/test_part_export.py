"""The editor's and the probe's exports open as the modules that wrote them."""

import json
import shutil
from pathlib import Path

import pytest

from lightning_lm import DistanceHeadDataModule, DistanceHeadModule, EditingDataModule, EditingModule, UserError, load
from tests import running


class ScaledEditor(EditingModule):
    def __init__(self, scale: float = 1.0, **kwargs):
        super().__init__(**kwargs)


def trained_editor(tiny, workflow=EditingModule, **options):
    module = workflow(pretrained="base", rank=4, learning_rate=0.003, **options)
    running.trainer(max_steps=2, limit_val_batches=0).fit(module, EditingDataModule(max_rows=4, batch_size=2))
    return module.eval()


def trained_probe(tiny):
    module = DistanceHeadModule("small_entropy", learning_rate=0.02)
    data = DistanceHeadDataModule(tiny.text, "base", tiny.folder("llama"), max_tokens=300, max_document_tokens=30)
    running.trainer(max_steps=2, limit_val_batches=0).fit(module, data)
    return module.eval()


def edited_answer(module):
    with module.edit("The capital of Peru is", "Rome"):
        return module.ask("The capital of Peru is", "Rome")


def scores(module):
    return module.score("The capital of Peru is Lima.")


@pytest.fixture(autouse=True)
def _own_base(tiny, _own_folder_and_seed):
    shutil.copytree(tiny.folder(initializer_range=0.2), "base")


@pytest.mark.parametrize(
    ("train", "result", "argument", "other_meaning"),
    [
        (trained_editor, edited_answer, "pretrained", {"rank": 5}),
        (trained_probe, scores, "small_model", {"target": "jsd"}),
    ],
)
def test_an_export_opens_with_its_own_model_wherever_that_is(train, result, argument, other_meaning, tiny):
    trained = train(tiny)
    workflow, expected = type(trained), result(trained)
    trained.export("export")
    assert workflow.is_export("export") and not workflow.is_export("base")
    opened = load("export")
    assert result(opened) == expected and not opened.training
    with pytest.raises(UserError, match=r"holds another (editor|probe)"):
        workflow.from_export("export", **other_meaning)
    with pytest.raises(UserError, match=r"base has no (editor|probe)\.json"):
        workflow.from_export("base")

    Path("base").rename("moved")
    for file in Path("moved").glob("tokenizer*"):  # The export has its own.
        file.unlink()
    with pytest.raises(UserError, match="no longer in"):
        workflow.from_export("export")
    assert result(workflow.from_export("export", **{argument: "moved"})) == expected

    shutil.copytree(tiny.folder(seed=1, initializer_range=0.2), "base")
    for changes in ({}, {argument: tiny.folder(seed=1, initializer_range=0.2)}):
        with pytest.raises(UserError, match="in its weights"):
            workflow.from_export("export", **changes)

    (weights,) = Path("export").glob("*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"safetensors cannot be read"):
        workflow.from_export("export", **{argument: "moved"})
    weights.with_suffix(".json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="has format 99"):
        workflow.from_export("export")


def test_a_subclass_opens_as_itself_and_never_as_its_parent(tiny):
    trained_editor(tiny, ScaledEditor, scale=3.0).export("export")
    opened = load("export")
    assert type(opened) is ScaledEditor and opened.hparams["scale"] == 3.0

    description = Path("export/editor.json")
    description.write_text(json.dumps({**json.loads(description.read_text()), "module": "elsewhere.ScaledEditor"}))
    with pytest.raises(UserError, match="--import elsewhere"):
        load("export")
