"""Five-shot MMLU, all 57 subjects, against lm-evaluation-harness. Loading the model is not timed.

On a CPU the whole exam takes hours, so both are timed on a seeded sample and scaled by the tokens that they would read.
We encode and plan all the questions, and run a sample of that plan's batches.
"""

import importlib
import json
import random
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
from benchmarks.flops import planned_flops
from lightning_lm.evaluation.mmlu.exam import Exam, Protocol
from lightning_lm.evaluation.mmlu.questions import HUB_SOURCE, read_questions
from lightning_lm.evaluation.scorer import LanguageModelScorer
from lightning_lm.models.likelihood import Job, LikelihoodReader
from lightning_lm.models.split_model import SplitModel
from lightning_lm.runs.pretrained import Pretrained

CHECKED = 12  # The questions on which the two must agree.


def write_tasks(folder, options, sample):
    """Write the harness's own task template, pointed at local copies of these questions."""
    tasks = Path(importlib.import_module("lm_eval.tasks").__file__).parent / "mmlu" / "default"
    folder.mkdir()
    subjects = sorted({question.subject for question in sample})
    examples = read_questions(options.data, "dev", subjects)
    for subject in subjects:
        files = {split: folder / f"{subject}_{split}.jsonl" for split in ("dev", "test")}
        for split, file in files.items():
            questions = examples[subject] if split == "dev" else [one for one in sample if one.subject == subject]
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


def sitting(options):
    named = Pretrained(options.model)
    return named.load().to(options.device), named.tokenizer(), Exam(Protocol(options.data, long_prompts="cut_left"))


def planned(model, tokenizer, exam):
    exam.prepare(model, tokenizer)
    reader, requests = LikelihoodReader(SplitModel(model)), exam.requests()
    return reader, requests, reader.plan(requests)


@torch.no_grad()
def survey(options):
    """Return the harness's sample, the tokens of all prompts, our useful FLOPs, and our answers to a few questions."""
    model, tokenizer, exam = sitting(options)
    _, requests, jobs = planned(model, tokenizer, exam)
    tokens = sum(len(request.context) for request in requests)
    print(f"  The prompts have {tokens:,} tokens, of which we read {sum(job.tokens for job in jobs):,}.", *exam.notes)
    chosen = random.Random(0).sample(range(len(requests)), min(options.questions, len(requests)))
    scores = LanguageModelScorer(model, tokenizer).loglikelihoods([requests[at] for at in chosen[:CHECKED]], "MMLU")
    sample = [exam.questions[at] for at in chosen]
    answers = {(one.subject, one.text): own.log_p.tolist() for one, own in zip(sample, scores, strict=False)}
    return sample, tokens, planned_flops(model, jobs), answers


def ours(options, answers):
    model, tokenizer, exam = sitting(options)

    @torch.no_grad()
    def work():
        start = time.perf_counter()
        reader, _, jobs = planned(model, tokenizer, exam)
        batches = [Job(job.shared, [batch]) for job in jobs for batch in job.batches]
        sample = random.Random(0).sample(batches, min(options.batches, len(batches)))
        planning = time.perf_counter() - start
        for job in sample:
            reader.score(job)
        scale = sum(job.tokens for job in jobs) / sum(job.tokens for job in sample)
        return harness.Scaled(answers, planning + (time.perf_counter() - start - planning) * scale)

    return work


def theirs(folder, options, tokens, batch_size):
    model = HFLM(options.model, device=options.device, dtype="float32", batch_size=batch_size)
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    tasks = manager.load(sorted(file.stem for file in folder.glob("*.yaml")))
    for task in tasks["tasks"].values():
        task.set_config("num_fewshot", 5)
    read = []  # With the padding, of which the whole exam, sorted by length, would have next to none.
    model.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))

    # Only the model's own work is timed, since the tasks' fixed costs would be scaled up with it.
    spent, score = [], model.loglikelihood

    def timed(requests):
        score(requests[:1])  # A first pass is slow.
        read.clear()
        start = time.perf_counter()
        answers = score(requests)
        spent.append(time.perf_counter() - start)
        return answers

    model.loglikelihood = timed

    def work():
        samples = lm_eval.evaluate(model, tasks, bootstrap_iters=0)["samples"]
        seconds = sum(spent) * tokens / sum(read)
        rows = [(subject, row) for subject, own in samples.items() for row in own]
        answers = {(name, row["doc"]["question"]): [one[0] for one in row["filtered_resps"]] for name, row in rows}
        return harness.Scaled(answers, seconds)

    return work


def check(mine, other):
    torch.testing.assert_close(list(mine.values()), [other[key] for key in mine], rtol=0, atol=1e-3)


if __name__ == "__main__":
    arguments = harness.parser(__doc__, turns=1)
    arguments.add_argument(
        "--mmlu",
        dest="data",
        default=harness.local_or_hub("mmlu", HUB_SOURCE),
        help="the original folder, or the hub's",
    )
    models = "distilbert/distilgpt2", "openai-community/gpt2-xl"
    options = harness.options(arguments, model=models, largest_batch=(4, 64), questions=(60, 2000), batches=(30, 200))
    sample, tokens, flops, answers = harness.in_own_process(partial(survey, options))
    with tempfile.TemporaryDirectory() as scratch:
        few, all_chosen = Path(scratch, "few"), Path(scratch, "all")
        write_tasks(few, options, sample[: 2 * options.largest_batch])
        write_tasks(all_chosen, options, sample)
        sizes = [2**power for power in range(options.largest_batch.bit_length())]
        best = harness.fastest("batch size", {size: partial(theirs, few, options, tokens, size) for size in sizes})
        side = partial(theirs, all_chosen, options, tokens, best)
        peers = [
            harness.Baseline(f"lm-evaluation-harness, batch size {best}; both scaled from a sample", side, "lm-eval")
        ]
        harness.compare("mmlu", partial(ours, options, answers), peers, check, options, partial(float, flops))
