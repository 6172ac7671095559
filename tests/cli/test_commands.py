import json
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_lm import RunFolder
from lightning_lm.cli.recipes import shipped
from lightning_lm.cli.run_names import default_name
from tests.contracts.discovery import tiny_config
from tests.running import command, fit, refusal

QUICKSTART = ("fit", "-c", "memorization/quickstart")


@pytest.fixture
def config(tiny):
    return tiny_config("memorization", tiny)


def unseen_text():
    Path("unseen.txt").write_text("".join(f"Line {number} of a text that no run has seen.\n" for number in range(7)))
    return "unseen.txt"


def runs():
    return sorted(path.name for path in Path("runs").glob("*"))


@pytest.mark.parametrize("word", ["--help", "recipes"])
def test_help_and_recipes_import_neither_torch_nor_lightning(word):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "lightning_lm", word], capture_output=True, text=True
    )
    assert done.returncode == 0 and "memorization/quickstart" in done.stdout
    assert not {"torch", "lightning"} & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert word == "--help" or len(done.stdout.splitlines()) == len(shipped())


def test_a_run_folder_is_whole_and_ends_with_validation_and_test(config, tiny, capsys):
    run = fit(config, "run", "--data.test", unseen_text())
    names = "config.yaml metrics.csv summary.json run.json report.html checkpoints tokenizer manifest tables plots"
    assert {path.name for path in run.path.iterdir()} == set(names.split())
    assert {"train/loss", "val/loss", "test/loss", "trained/exact_match", "held_out/bleu_4"} <= run.summary().keys()
    assert [row["step"] for row in run.metrics() if "val/loss" in row or "test/loss" in row] == [4, 4]
    assert {"packages", "hardware", "data", "models"} <= run.record().keys()
    assert capsys.readouterr().out.count("Report: run/report.html") == 1


def test_an_earlier_run_is_never_overwritten(config, capsys):
    for _ in range(2):
        command("fit", "--model.layers", "1", config=config)
    assert runs() == ["recipe-layers=1", "recipe-layers=1-2"]
    assert "already holds a run" in refusal(
        capsys, "fit", "--trainer.default_root_dir=runs/recipe-layers=1", config=config
    )
    assert "matches 2 runs" in refusal(capsys, "report", "layers")
    command("fit", "--model.layers", "1", "--trainer.max_steps=6", "--ckpt_path=last", config=config)
    assert "Resuming from step 4" in capsys.readouterr().out and len(runs()) == 2


def test_default_names_are_safe_and_short():
    options = ["--data.train", "../a b/$(x).txt", "--seed_everything=3", "--trainer.max_steps", "9"]
    assert (
        default_name("fit", ["memorization/quickstart", "logger/wandb"], options)
        == "memorization-quickstart-train=.._a_b_x_.txt-seed=3"
    )
    long = [default_name("fit", ["a/b"], ["--x", "é" * 300 + end]) for end in "12"]
    assert long[0] != long[1] and len(long[0].encode()) <= 120


def test_a_finished_run_serves_every_command(config, tiny, capsys):
    command("fit", "-c", "callbacks/ema", config=config)
    original = RunFolder(Path("runs/recipe-ema"))
    command("validate", "--ckpt_path", "ema", "--trainer.default_root_dir=validated")
    validated = RunFolder(Path("validated")).summary()
    assert [validated[name] for name in ("val/loss", "trained/loss")] == [
        original.summary()[name] for name in ("val/loss", "trained/loss")
    ]

    command("test", "--ckpt_path", "ema", "--data.test", unseen_text(), "--trainer.default_root_dir=tested")
    assert 0 < RunFolder(Path("tested")).summary()["test/loss"] < 6

    lines = ["A line <b>of my own</b> that is quite long enough to be prompted with.", "Short."]
    Path("mine.txt").write_text("\n".join(lines))
    words = ["--data.predict=mine.txt", "--data.overlong=cut", "--trainer.default_root_dir=predicted"]
    command("predict", "--ckpt_path", "ema", *words)
    long, short = RunFolder(Path("predicted")).table("predictions")
    assert lines[0].startswith("".join(long[part] for part in ("prompt", "matched", "source_token", "source_rest")))
    assert long["length"] == 10 and "exact_match" not in short

    capsys.readouterr()
    samples = []
    for seed in (1, 1, 2):
        command("generate", "ema", "--prompt", "The <|endoftext|>", "--seed", seed)
        samples.append(capsys.readouterr().out)
    assert samples[0].startswith("The <|endoftext|>") and samples[0] == samples[1] != samples[2]

    page = original.report_file.read_text()
    original.report_file.unlink()
    command("report", "ema")
    assert original.report_file.read_text() == page


def test_several_sizes_are_compared_on_one_page(config, capsys):
    for width in (8, 16):
        fit(config, f"w{width}", f"--model.width={width}")
    command("report", "w8", "w16")
    assert "Report: comparison.html" in capsys.readouterr().out
    page = Path("comparison.html").read_text()
    assert all(f"{RunFolder(Path(name)).record()['parameters']['total']:,}" in page for name in ("w8", "w16"))


def test_wandb_gets_numbers_and_tables_and_continues_its_run(config, monkeypatch):
    import wandb

    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path("wandb-home").absolute()))
    overlays = ("-c", "logger/wandb", "-c", "callbacks/log_texts")
    try:
        for steps in (2, 4):
            run = fit(config, "run", *overlays, f"--trainer.max_steps={steps}", "--ckpt_path=last")
            assert wandb.run.id == run.record()["id"]
            assert wandb.run.summary["val/loss"] == run.summary()["val/loss"]
            wandb.finish()
    finally:
        wandb.teardown()
    assert {file.name for file in run.path.rglob("*.wandb")} == {f"run-{run.record()['id']}.wandb"}
    table = json.loads(next(run.path.rglob("recitations*.table.json")).read_text())
    assert table["columns"] == list(run.table("recitations")[0]) and len(table["data"]) == 6


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--data.train=missing.txt"], "missing.txt"),
        (["--data.train=empty.txt"], "empty"),
        (["--data.train=table.csv", "--data.column=body"], "'title'"),
        (["--data.train=broken.jsonl"], "line 2"),
        (["--data.fraction=0.00001"], "fraction=1e-05 leaves no row"),
        (["--data.block_size=30"], "no sequence has 10 tokens of text after the prompt"),
        (["--model.context=64"], "block_size=100 is beyond the model's context"),
        (["--model.pretrained=no/such-model"], "The model 'no/such-model' cannot be loaded"),
        (["--model.width=30", "--model.heads=4"], "width=30 cannot be divided among heads=4"),
        (["--model.widht=30"], "Did you mean 'width'?"),
        (["--trainer.max_epoch=3"], "Did you mean 'trainer.max_epochs'?"),
        (["--modle.width=3"], "modle.width"),
        (["--data.batch_size=many"], "--data.batch_size: Expected a <class 'int'>. Got value: many."),
        (["--model.width=abc"], "--model.width: Expected a <class 'int'>. Given value: abc."),
        (["--data.overlong=x"], "--data.overlong: Expected a typing.Literal['split', 'cut', 'drop']. Got value: x."),
        (["--trainer.callbacks.prompt_length=x"], "--trainer.callbacks.prompt_length: Expected a <class 'int'>."),
        (["--prompt_length=3"], "Did you mean --trainer.callbacks.prompt_length?"),
        (["-c", "callbacks/ema", "--trainer.callbacks.prompt_length=0"], "prompt_length=0: expected a number"),
        (["--data.batch_size=0"], "batch_size=0: expected a number of at least 1"),
        (["--trainer.callbacks.prompt_lenght=3"], "Did you mean 'prompt_length'?"),
        (["--trainer.val_check_interval=1000"], "val_check_interval"),
        (["-c", "memorization/quikstart"], "Did you mean 'memorization/quickstart'?"),
        (["-c", "table.csv"], "table.csv is no recipe"),
        (["-c", "unquoted.yaml"], "--data.column: Expected a <class 'str'>. Given value: 7. YAML keeps text"),
        (["--ckpt_path=nowhere"], "There is no run 'nowhere'"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(words, message, capsys):
    Path("empty.txt").touch()
    Path("table.csv").write_text("title,text\na,b\n")
    Path("unquoted.yaml").write_text("data: {init_args: {column: 007}}")
    Path("broken.jsonl").write_text('{"text": "a"}\n{"text": \n')
    printed = refusal(capsys, *QUICKSTART, "--trainer.enable_progress_bar=false", *words)
    assert message in printed and len(printed.splitlines()) < 12
    assert len(printed[printed.index("lightning-lm: error") :].splitlines()) <= 2
    assert runs() == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"trainer:\n  max_steps: 1\n  devices: 1\n  max_steps: 2\n", "'max_steps' on line 2 and again on line 4"),
        ("trainer: {}".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_recipe_that_would_be_misread_is_refused(content, cause, capsys):
    Path("mine.yaml").write_bytes(content)
    assert cause in refusal(capsys, "fit", "-c", "memorization/quickstart", "-c", "mine.yaml")


def test_another_workflows_run_is_not_resumed(config, tiny, capsys):
    run, other = fit(config, "run"), tiny_config("masked_diffusion", tiny)
    record = run.record()
    for words in (["--trainer.default_root_dir=run", "--ckpt_path=last"], ["--ckpt_path=run"]):
        assert "MemorizationModule, which MaskedDiffusionModule cannot" in refusal(capsys, "fit", *words, config=other)
    assert run.record() == record


def test_a_model_is_not_matched_by_a_part_of_a_runs_name(config, tiny, capsys):
    fit(config, "runs/tuned-from-some-model")
    assert "'some-model' cannot be loaded" in refusal(capsys, "mmlu", "some-model", "--shots=1", "--data", tiny.mmlu)
