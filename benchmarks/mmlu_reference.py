"""Our MMLU log-likelihoods against those that lm-evaluation-harness gave.

python -m benchmarks.mmlu_reference path/to/mmlu path/to/mmlu_reference
"""

import argparse
import json
from pathlib import Path

import numpy as np

from lightning_lm.evaluation.mmlu.exam import Exam, Protocol
from lightning_lm.runs.pretrained import Pretrained

MODELS = {"distilgpt2": "distilbert/distilgpt2", "flan-t5-small": "google/flan-t5-small"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("references", type=Path)
    options = parser.parse_args()
    for file in sorted(options.references.glob("*.jsonl")):
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        expected, answers = (np.array([row[name] for row in rows]) for name in ("loglikelihoods", "answer"))
        named = Pretrained(MODELS[file.name.partition("_")[0]])
        model, exam = named.load(), Exam(Protocol(options.data, [rows[0]["subject"]], long_prompts="cut_left"))
        exam.questions = exam.questions[: len(rows)]
        exam.prepare(model, named.tokenizer())
        found = {"as published": exam.loglikelihoods(model)}
        if model.config.tie_word_embeddings and model.lm_head.weight is not model.get_input_embeddings().weight:
            model.tie_weights()  # As the harness does, which replaces Flan-T5's trained head by its embeddings.
            found["with the head tied"] = exam.loglikelihoods(model)
        for how, ours in found.items():
            print(
                f"{file.stem}, {how}: differs by at most {np.abs(ours - expected).max():.2g}; A to D hold "
                f"{np.exp(ours).sum(1).mean():.1%} of the mass, and {(ours.argmax(1) == answers).mean():.1%} are right"
            )
