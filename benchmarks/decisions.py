"""What a probe's decisions are worth, for one pair of models. The probe learns on Wikipedia, and is judged elsewhere.

python -m benchmarks.decisions saving --pair gpt2    # the loss saved by deferring a fifth, on four kinds of text
python -m benchmarks.decisions answers --pair gpt2   # withholding answers to LAMBADA
python -m benchmarks.decisions cost --pair gpt2      # the time of an attached probe, and of deferral
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import torch

import lightning_lm
from benchmarks.harness import SHARED_DATA
from lightning_lm.cli.main import main
from lightning_lm.report.tasks import as_text
from lightning_lm.workflows.distance_head.decisions.cost import cost_table

PAIRS = {
    "gpt2": ("distilbert/distilgpt2", "openai-community/gpt2"),
    "pythia": ("EleutherAI/pythia-70m", "EleutherAI/pythia-410m"),
}
LAMBADA = SHARED_DATA / "tasks/lambada_openai_test.jsonl"
TEXTS = {  # Each with its column and its number of tokens.
    "wiki": (SHARED_DATA / "extraction/pile_test_wikipedia.jsonl", "text", 80_000),
    "novels": (LAMBADA, "text", 20_000),
    "sums": (SHARED_DATA / "tasks/gsm8k_test.jsonl", "question", 15_000),
    "manual": ("builtin:python-docs", "text", 15_000),
}
WORD_ENDS = [" ", "\n", *'.,"?!;:']
QUESTIONS, TURNS = 1200, 15


def stored(options, kind):
    source, column, tokens = TEXTS[kind]
    folder = options.to / f"{options.pair}-{kind}"
    sizes = {"block_size": 128, "max_document_tokens": 128, "max_tokens": tokens}
    lightning_lm.DistanceHeadDataModule(
        source, *PAIRS[options.pair], layers=[3, "final"], store=folder, column=column, **sizes
    ).setup("fit")
    return str(folder / "train")


def trained(options):
    """Return the run of the recipe `deferral` for the pair and the target."""
    run = lightning_lm.RunFolder(options.to / f"{options.pair}-{options.target}")
    if not run.record_so_far().get("finished"):
        stores, (small, large) = {kind: stored(options, kind) for kind in TEXTS}, PAIRS[options.pair]
        data = {"train": stores.pop("wiki"), "domains": json.dumps(stores), "small_model": small, "large_model": large}
        words = [f"--data.{name}={value}" for name, value in data.items()]
        words += [f"--model.target={options.target}", f"--trainer.default_root_dir={run.path}"]
        if main(["fit", "-c", "distance_head/deferral", *words]):
            raise SystemExit(1)
    return run


def saving(options):
    summary = trained(options).summary()
    for group in ["val", *(f"test_{kind}" for kind in list(TEXTS)[1:])]:
        stem = f"{group}/deferral_saving"
        print(group, {name.removeprefix(stem): round(value, 3) for name, value in summary.items() if stem in name})


def last_words(count):
    passages = [json.loads(line)["text"].rpartition(" ") for line in LAMBADA.read_text("utf-8").splitlines()[:count]]
    return [{"prompt": prompt, "reference": word} for prompt, _, word in passages]


def answers(options):
    run, file = trained(options), options.to / "last_words.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in last_words(QUESTIONS)))
    to = run.path.with_name(f"{run.path.name}-answers")
    lightning_lm.score_answers(run.path, file, to, answer_length=6, until=WORD_ENDS, ask_large=options.large)


def cost(options):
    probe, model = lightning_lm.load(trained(options).path), lightning_lm.load_model(PAIRS[options.pair][0]).eval()
    prompts = [row["prompt"] for row in last_words(4)]
    tokens = torch.tensor([probe.tokenizer(prompt)["input_ids"][:32] for prompt in prompts * 2])
    attached = probe.attach(model)

    def plain(rows):
        lengths = {"max_new_tokens": 48, "min_new_tokens": 48, "pad_token_id": probe.tokenizer.eos_token_id}
        return model.generate(rows, attention_mask=torch.ones_like(rows), do_sample=False, **lengths)

    def scored(rows):
        with attached:
            written = plain(rows)
        return attached.token_scores(written)

    def seconds(work, rows):
        start = time.perf_counter()
        work(rows)
        return time.perf_counter() - start

    for rows in (tokens[:1], tokens):
        ratios = [seconds(scored, rows) / seconds(plain, rows) for _ in range(TURNS)]
        print(f"An attached probe adds {statistics.median(ratios) - 1:.1%} to generate, for {len(rows)} rows.")
    costs = {}
    written = probe.defer(prompts, 0.2, length=64, sampling=lightning_lm.Sampling(temperature=0), costs=costs)
    print(f"Deferred: {statistics.mean(one for text in written for one in text.by_large):.1%}")
    print(as_text(cost_table(costs)))


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (saving, answers, cost)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--pair", choices=PAIRS, default="gpt2")
    parser.add_argument("--target", default="loss_saved")
    parser.add_argument("--no-large", dest="large", action="store_false", help="do not let the large model answer too")
    parser.add_argument("--to", type=Path, default=Path("runs/decisions"))
    options = parser.parse_args()
    jobs[options.job](options)
