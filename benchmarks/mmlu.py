"""Five-shot MMLU against lm-evaluation-harness, on the same questions. Loading the model is not timed."""

import importlib
import json
import tempfile
import time
from functools import partial
from pathlib import Path

import lm_eval
import torch
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from benchmarks import harness
from lightning_lm.evaluation.mmlu.exam import Exam, Protocol
from lightning_lm.evaluation.mmlu.questions import HUB_SOURCE, read_questions
from lightning_lm.runs.pretrained import Pretrained


def write_tasks(folder, options):
    """The harness's own task template, pointed at local copies of the questions."""
    tasks = Path(importlib.import_module("lm_eval.tasks").__file__).parent / "mmlu" / "default"
    for subject in options.subjects:
        files = {split: folder / f"{subject}_{split}.jsonl" for split in ("dev", "test")}
        for split, file in files.items():
            questions = read_questions(options.data, split, [subject])[subject]
            rows = [{"question": q.text, "choices": q.choices, "answer": q.answer} for q in questions]
            file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        task = yaml.safe_load((tasks / "_default_template_yaml").read_text())
        task["description"] = yaml.safe_load((tasks / f"mmlu_{subject}.yaml").read_text())["description"]
        task |= {"task": subject, "dataset_path": "json"}
        task["dataset_kwargs"] = {
            "data_files": {split: str(file) for split, file in files.items()},
            "cache_dir": str(folder),
        }
        (folder / f"{subject}.yaml").write_text(yaml.safe_dump(task))


def ours(options):
    named = Pretrained(options.model)
    model, tokenizer = named.load().to(options.device), named.tokenizer()
    exam = Exam(Protocol(options.data, options.subjects, long_prompts="cut_left"))

    def work():
        exam.prepare(model, tokenizer)
        return exam.loglikelihoods(model).tolist()

    return work


def theirs(folder, options, batch_size, limit=None):
    model = HFLM(options.model, device=options.device, dtype="float32", batch_size=batch_size)
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    tasks = manager.load(sorted(options.subjects))
    for task in tasks["tasks"].values():
        task.set_config("num_fewshot", 5)

    def work():
        samples = lm_eval.evaluate(model, tasks, limit=limit, bootstrap_iters=0)["samples"]
        documents = [row for name in sorted(samples) for row in sorted(samples[name], key=lambda row: row["doc_id"])]
        return [[response[0] for response in row["filtered_resps"]] for row in documents]

    return work


def trial_seconds(folder, options, batch_size):
    work = theirs(folder, options, batch_size, limit=options.largest_batch)
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


if __name__ == "__main__":
    arguments = harness.parser(__doc__, turns=1)
    arguments.add_argument(
        "--mmlu",
        dest="data",
        default=harness.local_or_hub("mmlu", HUB_SOURCE),
        help="the original folder, or the hub's",
    )
    arguments.add_argument("--subjects", nargs="+", default=["abstract_algebra", "college_biology"])
    models = "distilbert/distilgpt2", "openai-community/gpt2-xl"
    options = harness.options(arguments, model=models, largest_batch=(8, 64))
    sizes = [2**power for power in range(options.largest_batch.bit_length())]
    with tempfile.TemporaryDirectory() as scratch:
        write_tasks(folder := Path(scratch), options)
        trials = {size: harness.in_own_process(partial(trial_seconds, folder, options, size)) for size in sizes}
        best = min(trials, key=trials.get)
        print("The harness's seconds by batch size:", {size: round(seconds, 1) for size, seconds in trials.items()})
        check = partial(torch.testing.assert_close, rtol=0, atol=1e-3)
        sides = partial(ours, options), partial(theirs, folder, options, best)
        harness.compare("mmlu", f"lm-evaluation-harness, batch size {best}", *sides, check, options.turns)
