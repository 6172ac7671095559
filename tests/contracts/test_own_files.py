"""We delete and replace only what we wrote."""

import io
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from lightning_lm import UserError, last_checkpoint
from lightning_lm.callbacks import Checkpointer, CheckpointPruner, RunRecorder
from lightning_lm.cli.main import COMMANDS, main
from lightning_lm.runs.ownership import RUN_ENTRIES
from tests import running
from tests.callbacks.test_checkpoint_pruner import fit as fit_foreign
from tests.contracts.discovery import TRAINED, tiny_config
from tests.running import command, fit, refusal

STORED = Path(__file__).parents[1] / "stored_runs" / "0.1.0"
MINE = "Mine, and nobody else's.\n"
RUN = "runs/memorization"

# How each command is told where to write. `{}` is a file, or a folder, that the user has put something in.
FILE_OUTPUTS = {
    "report": f"{RUN} --output {{}}",
    "score": "runs/distance_head line.txt --output {}",
    "mmlu": "llama-0 --data MMLU --shots 0 --subjects astronomy --output {}",
}
FOLDER_OUTPUTS = {
    **dict.fromkeys(("fit", "validate", "test", "predict"), f"--ckpt_path {RUN} --trainer.default_root_dir {{}}"),
    "generate": "runs/masked_diffusion-digits --output {}",
    "import-shards": "small large --small-model llama-0 --large-model llama-0 --to {}",
    "edit": "runs/editing --prompt a --target b --to {}",
    "export": f"{RUN} --to {{}}",
    "evaluate": "llama-0 --tasks quiz.csv --to {}",
    "audit": "llama-0 --data text.txt --to {}",
    "sweep": "-c memorization/quickstart --grid model.width=16 --to {}",
    "coord-check": "-c masked_diffusion/quickstart --output {}",
}


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def put(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(MINE)
    return Path(name)


def names(folder="checkpoints"):
    return {path.name for path in Path(folder).iterdir()}


@pytest.fixture
def stored():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def test_every_command_that_writes_is_covered():
    assert {*FILE_OUTPUTS, *FOLDER_OUTPUTS, "prune", "recipes", "estimate", "calibrate"} == set(COMMANDS)


@pytest.mark.parametrize("name", FILE_OUTPUTS)
@pytest.mark.real_plots
def test_a_command_replaces_only_its_own_output_file(name, stored, tiny, capsys):
    def words(output):
        return [name, *FILE_OUTPUTS[name].format(output).replace("MMLU", tiny.mmlu).split()]

    Path("line.txt").write_text("A short line.")
    Path("rows.html").write_text('{"document": 0, "subject": "a"}\n')
    Path("link.html").symlink_to(put("mine.html"))
    shutil.copy(last_checkpoint(RUN), "checkpoint.html")
    for beside in ("out.html.partial", "out_plots/loss.svg", "out_plots/loss.svg.partial"):
        put(beside)
    before = contents()
    for output in ("mine.html", "rows.html", "link.html", "checkpoint.html"):
        assert "is not replaced" in refusal(capsys, *words(output))
    assert contents() == before
    command(*words("out.html"))
    first = contents()
    os.utime("out.html", (0, 0))
    command(*words("out.html"))
    assert Path("out.html").stat().st_mtime > 0 and contents() == first and before.items() < first.items()
    with Path("out.html").open("a") as file:
        file.write(MINE)
    assert "is not replaced" in refusal(capsys, *words("out.html"))


@pytest.mark.parametrize("name", FOLDER_OUTPUTS)
def test_a_command_leaves_the_users_folder_alone(name, stored, capsys):
    put("out/tokenizer/tokenizer.json")
    before = contents("out")
    assert "never overwritten" in refusal(capsys, name, *FOLDER_OUTPUTS[name].format("out").split())
    assert contents("out") == before


@pytest.mark.parametrize("output", ["x.txt", "x.pdf", "x"])
def test_a_page_is_written_only_under_a_pages_name(output, stored, capsys):
    assert ".html for a page" in refusal(capsys, "report", RUN, "--output", output)
    assert not list(Path().glob("x*"))


@pytest.mark.real_plots
def test_an_unsigned_page_and_its_plots_are_ours_and_an_edited_plot_is_not(stored, monkeypatch):
    with monkeypatch.context() as patch:  # As release 0.1.0 wrote them.
        patch.setattr("lightning_lm.report.page.signed", lambda markup: markup)
        patch.setattr("lightning_lm.report.plot_files.signed", lambda markup: markup)
        command("report", RUN)
    plots = names(f"{RUN}/plots")
    command("report", RUN)
    assert names(f"{RUN}/plots") == plots
    plot = Path(RUN, "plots/loss.svg")
    plot.write_text(edited := plot.read_text().replace("<svg", "<svg id='for-the-paper'"))
    command("report", RUN)
    assert plot.read_text() == edited and names(f"{RUN}/plots") == plots | {"loss-2.svg", "loss-2.pdf", "loss-2.csv"}


@pytest.mark.parametrize("entry", RUN_ENTRIES)
def test_fit_replaces_nothing_of_the_users(entry, capsys):
    put(Path("out", entry, "" if "." in entry else "mine.json"))
    before = contents()
    words = ["fit", "-c", "memorization/quickstart", "--data.train=never-read.txt", "--trainer.default_root_dir=out"]
    assert f"already holds {entry}," in refusal(capsys, *words, "--ckpt_path=last")
    with pytest.raises(UserError, match=f"already holds {entry},"):
        fit_foreign("out", RunRecorder(resume=True))
    assert contents() == before


@pytest.mark.parametrize("workflow", TRAINED)
def test_a_run_writes_only_the_names_that_are_guarded(workflow, tiny):
    mine = [put(f"run/{name}") for name in ("notes.txt", "config.yaml.partial", "run.lock")]
    fit(tiny_config(workflow, tiny, max_steps=1), "run")
    assert names("run") - {path.name for path in mine} <= set(RUN_ENTRIES)
    assert all(path.read_text() == MINE for path in mine)


SAVERS = {
    "ours": lambda: Checkpointer(every_n_steps=2),
    "stock": lambda: ModelCheckpoint(save_top_k=-1),
    "weights only": lambda: ModelCheckpoint(save_top_k=-1, save_weights_only=True),
}


def steps(paths):
    return sorted(torch.load(Path("checkpoints", path), weights_only=True)["global_step"] for path in paths)


@pytest.mark.parametrize("saver", SAVERS.values(), ids=SAVERS)
def test_the_pruner_touches_neither_another_run_nor_what_was_made_by_hand(saver):
    fit_foreign(".", ModelCheckpoint(save_top_k=-1), steps=6)
    others = contents("checkpoints")

    def by_hand(trainer, *_):
        if trainer.global_step == 3:
            (own,) = set(contents("checkpoints")) - set(others)
            for name in ("best.ckpt", "epoch=77-step=2.ckpt"):
                shutil.copy(own, f"checkpoints/{name}")
            trainer.save_checkpoint("checkpoints/before-step-4.ckpt")
            os.utime(put("checkpoints/download.ckpt.partial"), (0, 0))
            others.update({path: data for path, data in contents("checkpoints").items() if path != own})

    fit_foreign(".", saver(), CheckpointPruner(1, strip_finished=True), LambdaCallback(on_train_batch_start=by_hand))
    left = contents("checkpoints")
    assert others.items() < left.items() and steps(path.name for path in left.keys() - others.keys()) == [12]


@pytest.mark.parametrize("saver", ["ours", "stock"])
def test_the_pruner_takes_over_a_run_that_began_without_it(saver):
    fit_foreign(".", SAVERS[saver](), steps=6)
    shutil.copy(min(Path("checkpoints").iterdir()), "checkpoints/best.ckpt")
    fit_foreign(".", SAVERS[saver](), CheckpointPruner(3), steps=8, ckpt_path=last_checkpoint("."))
    assert steps(names() - {"best.ckpt"}) == [4, 6, 8]
    fit_foreign(".", SAVERS[saver](), CheckpointPruner(1), ckpt_path=last_checkpoint("."))
    assert steps(names() - {"best.ckpt"}) == [12] and "best.ckpt" in names()


def test_the_pruner_takes_over_a_run_of_the_first_release(stored):
    shutil.copy(f"{RUN}/checkpoints/step-000004.ckpt", f"{RUN}/checkpoints/best-4.ckpt")
    words = ["--ckpt_path", f"{RUN}/checkpoints/step-000004.ckpt", "--trainer.default_root_dir", RUN]
    command("fit", "-c", f"{RUN}/config.yaml", "-c", "callbacks/prune", *words, "--trainer.max_steps=10")
    assert names(f"{RUN}/checkpoints") == {"best-4.ckpt", "step-000008.ckpt", "step-000010.ckpt"}


def test_a_branch_leaves_the_run_that_it_came_from():
    fit_foreign(".", SAVERS["stock"](), CheckpointPruner(3), steps=6)
    trunk = names()
    fit_foreign(".", SAVERS["stock"](), CheckpointPruner(1), ckpt_path="checkpoints/epoch=0-step=2.ckpt")
    assert trunk < names() and steps(names() - trunk) == [12]


@pytest.mark.parametrize("saver", SAVERS.values(), ids=SAVERS)
def test_prune_keeps_what_the_runs_own_pruner_kept(saver):
    fit_foreign(".", saver(), CheckpointPruner(9, 2, "loss", keep_every_n_steps=10, milestones=[2]))
    command("prune", ".", "--keep", 1)
    assert steps(names()) == [2, 4, 8, 10, 12]


def test_prune_reads_the_milestones_of_a_run_of_the_first_release():
    Path("checkpoints").mkdir()
    rules = {"keep_best": 0, "monitor": None, "mode": "min", "keep_every_n_steps": None, "milestones": [2]}
    recorder = {"id": "a", "settings": {f"trainer.callbacks.CheckpointPruner.{k}": v for k, v in rules.items()}}
    for step in (2, 4, 6):
        content = {"global_step": step, "state_dict": {}, "callbacks": {"RunRecorder": recorder}}
        torch.save(content, f"checkpoints/step-{step:06d}.ckpt")
    command("prune", ".", "--keep", 1)
    assert steps(names()) == [2, 6]


@pytest.mark.parametrize("saver", ["stock", "weights only"])
def test_prune_counts_stock_runs_in_one_folder_apart(saver):
    for length in (6, 12):
        fit_foreign(".", SAVERS[saver](), steps=length)
    shutil.copy("checkpoints/epoch=0-step=2.ckpt", "checkpoints/best.ckpt")
    command("prune", ".", "--keep", 1)
    assert names() == {"best.ckpt", "epoch=2-step=6.ckpt", "epoch=5-step=12.ckpt"}


def test_prune_counts_hugging_face_runs_in_one_folder_apart():
    for step, first_loss in {10: 1.0, 20: 1.0, 30: 2.0, 40: 2.0}.items():
        state = {"global_step": step, "log_history": [{"loss": first_loss}] * (step // 10)}
        put(f"out/checkpoint-{step}/trainer_state.json").write_text(json.dumps(state))
    command("prune", "out", "--keep", 1)
    assert names("out") == {"checkpoint-20", "checkpoint-40"}


@pytest.mark.parametrize(("ranks", "kept"), [([4, 4, 2, 2, 2], {4}), ([4, 4, 2], {1, 2}), ([2, 2, 4], {2})])
def test_prune_keeps_the_newest_of_an_accelerate_run_whose_ranks_changed(ranks, kept):
    for number, count in enumerate(ranks):
        for rank in range(count):
            os.utime(put(f"out/checkpoint_{number}/random_states_{rank}.pkl"), (number, number))
        os.utime(f"out/checkpoint_{number}", (number, number))
    command("prune", "out", "--keep", 1)
    assert names("out") == {f"checkpoint_{number}" for number in kept}


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        (f"export {RUN} --to out", 2000),  # safetensors
        ("export runs/distance_head --to out", 200),
        (f"report {RUN}", 200),
        *((f"fit -c {RUN}/config.yaml", limit) for limit in (100, 3000, 9000, 60_000)),
        ("fit -c runs/distance_head/config.yaml --data.store new-store", 6000),  # numpy's maps
    ],
)
def test_a_full_disk_is_one_line(words, limit, stored):
    resource = pytest.importorskip("resource")
    reading, writing = os.pipe()

    def run():
        os.environ["LIGHTNING_LM_CACHE"] = "cache"
        sys.stdout, sys.stderr = io.StringIO(), os.fdopen(writing, "w", buffering=1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        assert main(words.split()) == 1

    exit_codes = running.in_processes(run)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        printed = pipe.read()
    assert exit_codes == [0] and "Traceback" not in printed, printed
    assert re.search(r"^lightning-lm: error: Could not write .*Free some disk space.*\n\Z", printed, re.MULTILINE)
    assert not Path("out").exists() and not list(Path().rglob("*.partial"))
