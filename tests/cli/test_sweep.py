import multiprocessing
import os
import runpy
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

import lightning_lm
from lightning_lm.api import launching
from lightning_lm.api.results import report
from lightning_lm.cli.sweep import _grid
from lightning_lm.runs.sweep_folder import SweepFolder
from tests.contracts.discovery import tiny_config
from tests.running import assert_identical, command, fit, import_for_children, refusal, results

GRID = ["--grid", "model.width=16,32", "--grid", "seed_everything=0,1"]


@pytest.fixture
def started(monkeypatch):
    """Fork in place of starting Python, which takes seconds. It is the list of the points that were started."""
    names = []

    def start(module, arguments, variables={}, log=None):  # noqa: B006
        def run():
            os.environ.update(variables)
            sys.argv = [module, *arguments]
            if log:
                sys.stdout = sys.stderr = open(log.name, "a", buffering=1)  # noqa: SIM115, PTH123
            runpy.run_module(module, run_name="__main__")

        names.extend(Path(word).name for word in arguments if "default_root_dir" in word)
        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        return Forked(process)

    import_for_children()
    monkeypatch.setattr(launching, "start", start)
    return names


class Forked:
    def __init__(self, process):
        self.process, self.terminate = process, process.terminate

    def poll(self):
        self.returncode = self.process.exitcode
        return self.returncode

    def wait(self):
        self.process.join()
        return self.poll()


@pytest.fixture
def recipe(tiny):
    config = tiny_config("memorization", tiny)
    config["trainer"]["callbacks"] = [{"class_path": "tests.running.DieAt"}]
    Path("tiny.yaml").write_text(yaml.safe_dump(config))
    return config


def sweep(*words):
    return "sweep", "-c", "tiny.yaml", "--to", "study", *words


def test_killed_points_go_on_to_the_numbers_of_a_plain_fit_and_nothing_is_done_twice(
    recipe, started, monkeypatch, capsys
):
    command(*sweep("--grid", "model.width=16", "--grid", "seed_everything=0,1"))
    monkeypatch.setenv("DIE_AT", f"3:{int(signal.SIGKILL)}")
    assert "2 of 4 points failed" in refusal(capsys, *sweep(*GRID))
    assert lightning_lm.results("study")["finished"].tolist() == [True, True, False, False]
    monkeypatch.delenv("DIE_AT")
    started.clear()
    command(*sweep(*GRID[2:], *GRID[:2]))
    assert started == ["width=32-seed=0", "width=32-seed=1"]
    assert "Resuming from step 2" in Path("study/logs/width=32-seed=1/fit.log").read_text()
    fit(recipe, "plain", "--model.width=32", "--seed_everything=1")
    assert_identical(results("study/width=32-seed=1"), results("plain"))
    assert Path("study/comparison_plots/val_loss_by_width.csv").exists()
    assert len(lightning_lm.results(list(Path("study").iterdir()))) == 4

    assert "another sweep: its grid is model.width=16,32" in refusal(capsys, *sweep("--grid", "model.layers=1,2"))
    assert "model.learning_rate was" in refusal(capsys, *sweep(*GRID, "--model.learning_rate", "0.5"))
    assert len(started) == 2


def test_a_failed_point_stops_no_other(recipe, started):
    outcome = lightning_lm.sweep(
        "tiny.yaml", {"model.learning_rate": [1e30, 0.001]}, "study", jobs=1, metrics=["val/los"]
    )
    assert [run.name for run in outcome.runs] == ["learning_rate=0.001"]
    assert list(outcome.failed) == ["learning_rate=1e+30"] and "fit.log" in outcome.failed["learning_rate=1e+30"]
    assert "unfinished" in outcome.report.path.read_text()
    shutil.rmtree("study/learning_rate=1e+30")
    assert "have not begun: learning_rate=1e+30" in report("study", "page.html").path.read_text()
    assert not lightning_lm.sweep("tiny.yaml", {"model.learning_rate": [0.001]}, "study").failed
    with pytest.raises(lightning_lm.UserError, match="another sweep"):
        lightning_lm.sweep("tiny.yaml", {"model.learning_rate": [0.002]}, "study")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--grid", "model.widht=16,32"], "Did you mean 'width'"),
        (["--grid", "model.heads=2,7"], "heads=7 cannot: width="),
        (["--grid", "data.train=builtin:python-docs,absent.txt"], "absent.txt"),
        (["--grid", "model.learning_rate=0.001,1e-3"], "have the same settings"),
        ([], "The grid is empty"),
        (["--grid", "model.width="], "an empty name or value"),
        (["--grid", "model.width=16,16"], "'16' twice"),
        (["--grid", "model.width=16", "--model.width=32"], "also an option"),
        (["--grid", "model.width=16", "--ckpt_path", "last"], "no meaning for a sweep"),
        (["--grid", "model.width=16", "--to", "."], "holds no sweep"),
    ],
)
def test_a_mistake_is_named_before_any_point_starts(recipe, started, capsys, words, said):
    assert said in refusal(capsys, *sweep(*words))
    assert not started and not Path("study").exists()


def test_values_may_be_lists_and_paths():
    grid = _grid(["model.betas=[0.9, 0.95], [0.8,0.9]", "--data.train=a/x.txt,b/x.txt,../x.txt"])
    assert grid["model.betas"] == ["[0.9, 0.95]", "[0.8,0.9]"]
    points = SweepFolder(Path("study")).points(grid)
    assert len({point.name for point in points}) == 6 and {point.run.path.parent for point in points} == {Path("study")}


def test_each_point_gets_free_gpus_of_its_own(monkeypatch):
    given = []

    def start(module, arguments, variables, log):
        given.append(variables["CUDA_VISIBLE_DEVICES"])
        return SimpleNamespace(poll=lambda: 0, returncode=0)

    monkeypatch.setattr(launching, "start", start)
    jobs = [launching.Job(point, [], "cuda", 2, 1) for point in SweepFolder(Path("study")).points({"seed": "012"})]
    machine = launching.Machine(jobs, ["1", "2", "4", "5", "7"], None)
    assert [machine.try_start(job) for job in jobs] == [True, True, False]
    assert machine.ended() == jobs[:2] and machine.try_start(jobs[2])
    assert given == ["1,2", "4,5", "7,1"]
    with pytest.raises(lightning_lm.UserError, match="needs 2 GPUs, and 1 are free"):
        launching.Machine(jobs, ["3"], None)
