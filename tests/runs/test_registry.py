"""A run is opened by its real class, and a stored name imports nothing."""

import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

import lightning_lm
from lightning_lm import BaseModule, EditingModule, MemorizationModule, UserError, load
from lightning_lm.runs import registry
from tests.contracts.discovery import tiny_config
from tests.running import command, fit, in_processes, refusal

SHOUTING = """
from pathlib import Path
from lightning_lm import MemorizationModule
Path("imported").touch()

class Shouting(MemorizationModule):
    def __init__(self, marks: int = 1, **kwargs):
        super().__init__(**kwargs)
        self.ending = "!" * marks if marks else "!" + marks

    def generate(self, *arguments, **options):
        return [text + self.ending for text in super().generate(*arguments, **options)]
"""


@pytest.fixture
def config(tiny, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    Path("shouting.py").write_text(SHOUTING)
    config = tiny_config("memorization", tiny, max_steps=1, callbacks=[])
    config["model"]["class_path"] = "shouting.Shouting"
    return config


def apart(function):
    """In a process of its own, since a class cannot be imported and then forgotten."""
    assert in_processes(function) == [0]


def test_each_workflow_is_registered():
    public = [getattr(lightning_lm, name) for name in lightning_lm.__all__ if name.endswith("Module")]
    assert set(registry.registered_classes()) >= {kind for kind in public if issubclass(kind, BaseModule)} - {
        BaseModule
    }


def test_a_subclass_is_opened_as_itself_or_not_at_all(config, capsys):
    apart(lambda: fit(config, "run", "--import=shouting.py", "--model.marks=3"))
    Path("imported").unlink()
    for words in (["generate", "run"], ["export", "run", "--to=out"], ["fit", "--ckpt_path=run"]):
        assert "--import shouting" in refusal(capsys, *words)
    with pytest.raises(UserError, match=r"shouting\.Shouting, which is not imported"):
        MemorizationModule.from_run("run")
    assert not Path("imported").exists()

    def with_import():
        command("generate", "run", "--import", "shouting", "--length=2")
        assert capsys.readouterr().out.endswith("!!!\n")
        command("export", "run", "--to=out")
        assert load("out").generate("a", length=2) == load("run").generate("a", length=2)
        assert type(load("run")) is type(MemorizationModule.from_run("run")) is sys.modules["shouting"].Shouting
        with pytest.raises(UserError, match="is of Shouting, which EditingModule cannot open"):
            EditingModule.from_run("run")

    def when_registered():
        registry.registered = lambda: [EntryPoint("mine", "shouting:Shouting", registry.ENTRY_POINT)]
        assert load("run").hparams["marks"] == 3

    apart(with_import)
    apart(when_registered)


def test_a_bug_in_the_users_constructor_keeps_its_traceback(config):
    def run():
        with pytest.raises(TypeError, match="can only concatenate"):
            fit(config, "run", "--import=shouting", "--model.marks=0")

    apart(run)


def test_an_unknown_import_or_folder_is_named(capsys):
    assert "--import nowhere: there is no such module" in refusal(capsys, "generate", "run", "--import=nowhere")
    Path("empty").mkdir()
    with pytest.raises(UserError, match="neither a run nor an export"):
        load("empty")
