"""Audits Pythia on a positive and a negative control, and checks the set's p-value on halves of the negative one."""

import argparse
from pathlib import Path

import numpy as np

import lightning_lm
from benchmarks.audit import benchmark_rows, wikipedia_rows
from lightning_lm.metrics.blind import blind_baseline
from lightning_lm.metrics.membership import SIGNS, set_p_value

SPLITS = 200
TOKENS = 100


def audited(options, name, data, **settings):
    run = lightning_lm.RunFolder(options.to / name)
    if not run.record_so_far().get("finished"):
        lightning_lm.audit(options.model, data, run.path, **settings)
    print(name, run.summary(), flush=True)
    return run


def false_alarms(rows, tokens):
    """Return in how many random halvings of unseen documents the set's test, and the blind check, raise an alarm."""
    scores = np.array([[sign * row[name] for row in rows] for name, sign in SIGNS.items() if name in rows[0]])
    by_test = by_blind = 0
    for seed in range(SPLITS):
        rng = np.random.default_rng(seed)
        first, second = np.array_split(rng.permutation(len(rows)), 2)
        by_test += set_p_value(scores[:, first], scores[:, second], rng) < 0.05
        by_blind += blind_baseline(([tokens[at]] for at in first), ([tokens[at]] for at in second), rng).separates
    return by_test, by_blind


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--to", type=Path, default=Path("runs/audit-controls"))
    options = parser.parse_args()
    tokenizer = lightning_lm.Pretrained(options.model).tokenizer()
    audited(options, "positive", benchmark_rows())

    openings = [tokenizer(row["text"])["input_ids"][:TOKENS] for row in wikipedia_rows()]
    texts = [row["prefix"] + row["suffix"] for row in benchmark_rows(300)]
    both = audited(options, "both", texts, control=tokenizer.batch_decode(openings), membership_length=TOKENS)
    print(f"False alarms in {SPLITS} splits, by the set's test and the blind check:")
    print(false_alarms(both.table("controls"), openings), flush=True)

    audited(options, "negative", wikipedia_rows(), verbatim_only=True)
