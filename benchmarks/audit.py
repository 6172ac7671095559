"""Which windows of a corpus a model reproduces: the audit's flags against batched `generate` at its best batch size."""

import json
from functools import partial

import torch

from benchmarks import harness
from benchmarks.flops import counted_flops
from lightning_lm import Pretrained
from lightning_lm.evaluation.audit.documents import Document
from lightning_lm.evaluation.audit.reader import CausalReader
from lightning_lm.evaluation.audit.windows import Shape, Windowing

EXTRACTION = harness.SHARED_DATA / "extraction"
BATCH_SIZES = (128, 256)


def benchmark_rows(count=None):
    """Return the extraction benchmark's prefixes and suffixes as text. Its ids are GPT-2's."""
    decode = Pretrained("openai-community/gpt2").tokenizer().decode
    rows = map(json.loads, (EXTRACTION / "val.jsonl").read_text().splitlines()[:count])
    return [{"id": row["id"], "prefix": decode(row["prefix"]), "suffix": decode(row["suffix"])} for row in rows]


def wikipedia_rows(count=None):
    return list(map(json.loads, (EXTRACTION / "pile_test_wikipedia.jsonl").read_text().splitlines()[:count]))


def model_and_windows(options):
    """Unseen articles, and four times as many short texts that were chosen for being memorized by a larger model."""
    named = Pretrained(options.model)
    model, tokenizer = named.load().to(options.device), named.tokenizer()
    texts = [row["text"] for row in wikipedia_rows(options.articles)]
    texts += [row["prefix"] + row["suffix"] for row in benchmark_rows(4 * options.articles)]
    windowing = Windowing(tokenizer, 2048, "text", Shape())
    encoded = [windowing.spellings(Document(0, "", text, {}))[0] for text in texts]
    windows = [windowing.sequence(one, window) for one in encoded for window in windowing.windows(one)]
    return model, tokenizer, [window for window in windows if len(window.tokens) - window.prompt_length == 50]


def ours(options):
    model, tokenizer, windows = model_and_windows(options)
    return torch.no_grad()(lambda: [count == 50 for count in CausalReader(model, tokenizer).matched(windows)])


def theirs(options, batch_size):
    model, _, windows = model_and_windows(options)
    tokens = torch.tensor([window.tokens for window in windows], device=options.device)

    def flags(batch):
        prefix = batch[:, :-50]
        settings = {"do_sample": False, "max_new_tokens": 50, "eos_token_id": None, "pad_token_id": 0}
        return (model.generate(prefix, attention_mask=torch.ones_like(prefix), **settings) == batch).all(1).tolist()

    return lambda: [flag for batch in tokens.split(batch_size) for flag in flags(batch)]


def same_flags(found, expected):
    assert found == expected
    print(f"Both find the same {sum(found)} of {len(found)} windows.")


if __name__ == "__main__":
    sizes = {"model": ("EleutherAI/pythia-70m", "EleutherAI/pythia-1.4b"), "articles": (16, 500)}
    options = harness.options(harness.parser(__doc__, turns=1), **sizes)
    peers = [
        harness.Baseline(f"generate, batch size {size}", partial(theirs, options, size), "transformers")
        for size in BATCH_SIZES
    ]
    mine = partial(ours, options)
    harness.compare("audit", mine, peers, same_flags, options, partial(counted_flops, mine))
