"""`evaluate` against lm-evaluation-harness at its best batch size: on a loaded model, and as whole commands."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from lm_eval.models.huggingface import HFLM

from benchmarks import harness
from benchmarks.flops import planned_flops
from benchmarks.local_tasks import responses, stock_results, write_tasks
from lightning_lm import Pretrained, RunFolder
from lightning_lm.evaluation.scorer import language_model_scorer
from lightning_lm.evaluation.tasks.suite import Suite
from lightning_lm.evaluation.tasks.task import TaskSettings
from lightning_lm.models.likelihood import LikelihoodReader, Scores
from lightning_lm.models.split_model import SplitModel

BATCH_SIZES = {"cpu": (1, 4, 16), "cuda": (16, 64, 256)}


def ours(folder, options, tasks, shots, limit):
    named = Pretrained(options.model)
    model, tokenizer = named.load().to(options.device), named.tokenizer()

    def work():
        suite, scorer = Suite(tasks, TaskSettings(str(folder), shots, limit)), language_model_scorer(model, tokenizer)
        suite.prepare(scorer)
        results = suite.judge(suite.answers(scorer))
        results.table()
        return [row["loglikelihoods"] for row in results.rows]

    return work


def theirs(folder, options, tasks, shots, limit, batch_size):
    model = HFLM(options.model, device=options.device, dtype="float32", batch_size=batch_size)
    return lambda: responses(stock_results(model, folder, tasks, num_fewshot=shots, limit=limit), tasks)


def flops(folder, options, tasks, shots, limit):
    """Return the useful FLOPs of the plans that we make for the tasks, which are not run."""
    named, counts = Pretrained(options.model), []
    model = named.load()
    scorer = language_model_scorer(model, named.tokenizer())

    def count(questions, label):
        counts.append(planned_flops(model, LikelihoodReader(SplitModel(model)).plan(questions)))
        return [Scores(*np.zeros((2, len(question.continuations)))) for question in questions]

    scorer.loglikelihoods = torch.no_grad()(count)
    suite = Suite(tasks, TaskSettings(str(folder), shots, limit))
    suite.prepare(scorer)
    suite.answers(scorer)
    return sum(counts)


def best_batch_size(options, side):
    return harness.fastest("batch size", {size: partial(side, size) for size in BATCH_SIZES[options.device]})


def agree(mine, other):
    difference = np.abs(np.concatenate(mine) - np.concatenate(other))
    print(f"Log-likelihoods differ by {np.median(difference):.1e} in the median, and at most {difference.max():.1e}.")
    np.testing.assert_allclose(np.concatenate(mine), np.concatenate(other), rtol=1e-3, atol=1e-2)


def whole_commands(folder, options):
    """Start-up is timed too. The harness's command indexes all of its tasks, and ours only the folder."""
    name, limit = options.command_model, str(options.command_questions)
    options.model = name
    size = best_batch_size(options, partial(theirs, folder, options, ["arc_easy"], 5, 4))
    mine = ["lightning_lm", "evaluate", name, "--include-path", folder, "--shots=5", "--to", folder / "ours"]
    other = ["lm_eval", "--model=hf", f"--model_args=pretrained={name},dtype=float32", "--include_path", folder]
    other += [
        "--num_fewshot=5",
        f"--batch_size={size}",
        f"--device={options.device}",
        "--output_path",
        folder / "theirs",
    ]
    seconds = []
    for words in (mine, other):
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", *words, "--tasks=arc_easy", "--limit", limit], check=True, capture_output=True
        )
        seconds.append(time.perf_counter() - start)
    results = json.loads(next((folder / "theirs").rglob("results*.json")).read_bytes())["results"]
    assert RunFolder(folder / "ours").summary()["arc_easy/acc"] == results["arc_easy"]["acc,none"]
    mine, other = (harness.Measurement(own, 0, None) for own in seconds)
    least = harness.in_own_process(partial(flops, folder, options, ["arc_easy"], 5, int(limit))) / harness.peak(options)
    harness.record("evaluate_command", mine, other, f"lm_eval's command, batch size {size}", "lm-eval", least)


if __name__ == "__main__":
    options = harness.options(
        harness.parser(__doc__, turns=1),
        model=("EleutherAI/pythia-70m", "EleutherAI/pythia-1.4b"),
        command_model=("openai-community/gpt2", "openai-community/gpt2-xl"),
        questions=(400, 2000),
        five_shot_questions=(100, 2000),
        command_questions=(50, 2000),
    )
    workloads = {
        "evaluate_zero_shot": (["lambada_openai", "arc_easy"], 0, options.questions),
        "evaluate_five_shot": (["arc_easy"], 5, options.five_shot_questions),
    }
    with tempfile.TemporaryDirectory() as scratch:
        write_tasks(folder := Path(scratch))
        for name, (tasks, shots, limit) in workloads.items():
            best = best_batch_size(options, partial(theirs, folder, options, tasks, shots, limit // 10))
            work = folder, options, tasks, shots, limit
            peers = [
                harness.Baseline(f"lm-evaluation-harness, batch size {best}", partial(theirs, *work, best), "lm-eval")
            ]
            harness.compare(name, partial(ours, *work), peers, agree, options, partial(flops, *work))
        whole_commands(folder, options)
