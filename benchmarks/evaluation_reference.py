"""Our figures on whole tasks beside the published ones, and our answers beside the stock harness's."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from lm_eval.models.huggingface import HFLM

import lightning_lm
from benchmarks.local_tasks import responses, stock_results, write_tasks

PYTHIA, GPT2, CHAT = "EleutherAI/pythia-70m", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
# With standard errors. Pythia's are from its repository's evals, and GPT-2's from the harness's issue 2159.
PUBLISHED = {
    PYTHIA: {
        "arc_easy/acc": (0.3737, 0.0099),
        "arc_easy/acc_norm": (0.3502, 0.0098),
        "piqa/acc": (0.5947, 0.0115),
        "lambada_openai/acc": (0.1846, 0.0054),
        "lambada_openai/perplexity": (142.43, 6.04),
    },
    GPT2: {"lambada_openai/acc": (0.3256, 0.0065), "lambada_openai/perplexity": (40.06, None)},
}


def published(folder, name):
    tasks = list(dict.fromkeys(metric.partition("/")[0] for metric in PUBLISHED[name]))
    ours = lightning_lm.evaluate(name, tasks, include_path=folder)
    for metric, (value, error) in PUBLISHED[name].items():
        print(f"{name}, {metric}: {ours[metric]:.4f}, and published {value} ± {error}", flush=True)


def stock_lambada(folder):
    model = HFLM(PYTHIA, device="cpu", dtype="float32", batch_size=8)
    print(f"{PYTHIA} in the stock harness:", stock_results(model, folder, ["lambada_openai"])["results"], flush=True)


def agreement(folder):
    for name in (GPT2, PYTHIA, CHAT):
        models = lightning_lm.harness_model(name), HFLM(name, device="cpu", dtype="float32", batch_size=4)
        chat = {"apply_chat_template": name == CHAT}
        tasks = ["arc_easy", "piqa", "lambada_openai"]
        ours, theirs = (responses(stock_results(model, folder, tasks, limit=10, **chat), tasks) for model in models)
        difference = np.abs(np.concatenate(ours) - np.concatenate(theirs))
        writing = {"limit": 4, "num_fewshot": 1, "gen_kwargs": {"max_gen_toks": 48}, **chat}
        ours, theirs = (responses(stock_results(model, folder, ["gsm8k"], **writing), ["gsm8k"]) for model in models)
        equal = sum(one == other for one, other in zip(ours, theirs, strict=True))
        print(
            f"{name}: {len(difference)} log-likelihoods within {difference.max():.1e}; {equal} of 4 texts equal",
            flush=True,
        )


PARTS = {
    "agreement": agreement,
    "pythia": lambda folder: published(folder, PYTHIA),
    "gpt2": lambda folder: published(folder, GPT2),
    "stock_lambada": stock_lambada,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    with tempfile.TemporaryDirectory() as scratch:
        write_tasks(Path(scratch))
        for part in parser.parse_args().parts:
            PARTS[part](Path(scratch))
