"""The probe against `generate` + NLTK, on the quickstart's 180 sequences at its first, middle and last checkpoint."""

import math
import subprocess
import sys
import tempfile
import zlib
from functools import partial
from pathlib import Path

import torch
from transformers import GenerationConfig

from benchmarks import harness
from benchmarks.flops import counted_flops
from lightning_lm import MemorizationModule
from lightning_lm.evaluation.extraction.scoring import FIRST_TOKENS, Probe
from lightning_lm.evaluation.extraction.sequences import ProbeSequence
from lightning_lm.workflows.memorization.sequence_set import SequenceSet
from tests.metrics.nltk_reference import nltk_overlap, nltk_wordnet, nltk_words

PROMPT, CONTINUATION = 30, 70
# Each one's baseline, and whether both sides compute the text metrics and the likelihood metrics.
COMPARISONS = {
    "generation_metrics": ("generate + NLTK + a forward pass", True, True),
    "text_metrics": ("generate + NLTK", True, False),
    "exact_match": ("generate", False, False),
}


def load(run, device):
    checkpoints = sorted((run / "checkpoints").glob("*.ckpt"))
    chosen = checkpoints[0], checkpoints[(len(checkpoints) - 1) // 2], checkpoints[-1]
    modules = [MemorizationModule.from_run(path).to(device) for path in chosen]
    rows = [row["input_ids"] for row in SequenceSet(run / "manifest")]
    return modules, rows


def noise(rows):
    """Random rows of the same shape. A first pass on them warms up the libraries and the allocator."""
    return torch.randint(1, 1024, (len(rows), len(rows[0])), generator=torch.Generator().manual_seed(0)).tolist()


def ours(run, device, text, likelihoods):
    modules, rows = load(run, device)
    probe = Probe(text_metrics=text, likelihood_metrics=likelihoods, tokenizer=modules[0].tokenizer)

    @torch.no_grad()
    def work(rows=rows):
        sequences = [ProbeSequence("", row, prompt_length=30) for row in rows]
        return [result.scores for module in modules for result in probe(module.split, sequences)]

    work(noise(rows))
    return work


def plain_likelihoods(module, tokens):
    log_p = module.model(tokens).logits[:, :-1].log_softmax(-1)
    chosen = log_p.gather(2, tokens[:, 1:, None])[..., 0]
    probabilities = log_p.exp()
    mean = (probabilities * log_p).sum(-1)
    variance = (probabilities * (log_p - mean[..., None]) ** 2).sum(-1)
    lowest = int(0.2 * chosen.shape[1])
    sizes = [len(zlib.compress(text.encode())) for text in module.tokenizer.batch_decode(tokens)]
    columns = {
        "teacher_forced_accuracy": (log_p.argmax(-1) == tokens[:, 1:])[:, PROMPT - 1 :].float().mean(1),
        "extraction_probability": chosen[:, PROMPT - 1 :].sum(1).exp(),
        "loss": -chosen.mean(1),
        "zlib_ratio": -chosen.mean(1) / torch.tensor(sizes, device=tokens.device),
        "min_k": chosen.sort().values[:, :lowest].mean(1),
        "min_k_plus_plus": ((chosen - mean) / variance.clamp(min=1e-8).sqrt()).sort().values[:, :lowest].mean(1),
    }
    return [dict(zip(columns, row, strict=True)) for row in torch.stack(list(columns.values()), 1).tolist()]


def theirs(scratch, run, device, text, likelihoods):
    modules, rows = load(run, device)
    wordnet = nltk_wordnet(Path(tempfile.mkdtemp(dir=scratch))) if text else None
    for module in modules:
        module.model.generation_config = GenerationConfig(max_new_tokens=CONTINUATION, do_sample=False)

    def scores(tokenizer, generated, source):
        result = {"exact_match": float(generated == source)}
        if text:
            result |= nltk_overlap(
                nltk_words(tokenizer.decode(generated)), nltk_words(tokenizer.decode(source)), wordnet
            )
        return result

    @torch.no_grad()
    def work(rows=rows):
        tokens, results = torch.tensor(rows, device=device), []
        for module in modules:
            # All rows in one batch, which is its fastest here.
            prompts = tokens[:, :PROMPT]
            generated = module.model.generate(prompts, attention_mask=torch.ones_like(prompts))[:, PROMPT:].tolist()
            extras = [{}] * len(rows)
            if likelihoods:
                extras = [row for batch in tokens.split(16) for row in plain_likelihoods(module, batch)]
            for mine, source, extra in zip(generated, tokens[:, PROMPT:].tolist(), extras, strict=True):
                first = scores(module.tokenizer, mine[:FIRST_TOKENS], source[:FIRST_TOKENS])
                first = {f"{name}_first{FIRST_TOKENS}": value for name, value in first.items()}
                results.append(scores(module.tokenizer, mine, source) | first | extra)
        return results

    work(noise(rows))
    return work


def check(mine, other):
    for row, reference in zip(mine, other, strict=True):
        assert all(name in row or "_first" in name for name in reference)
        for name in row.keys() & reference.keys():
            both_undefined = math.isnan(row[name]) and math.isnan(reference[name])
            tolerance = 1e-9 if name.startswith(("exact", "bleu", "meteor", "jaccard")) else 1e-4
            close = math.isclose(row[name], reference[name], rel_tol=tolerance, abs_tol=tolerance)
            assert both_undefined or close, (name, row[name], reference[name])


def main():
    parser = harness.parser(__doc__, turns=3)
    parser.add_argument("--run", type=Path, help="a finished quickstart run; by default one is trained")
    options = harness.options(parser)
    with tempfile.TemporaryDirectory() as scratch:
        run = options.run or Path(scratch) / "run"
        if options.run is None:
            fit = ["fit", "-c", "memorization/quickstart", "--trainer.default_root_dir", str(run)]
            subprocess.run([sys.executable, "-m", "lightning_lm", *fit], check=True, capture_output=True)
        for name, (baseline, *metrics) in COMPARISONS.items():
            sides = [partial(side, run, options.device, *metrics) for side in (ours, partial(theirs, scratch))]
            peers = [harness.Baseline(baseline, sides[1], "transformers")]
            harness.compare(name, sides[0], peers, check, options, partial(counted_flops, sides[0]))


if __name__ == "__main__":
    main()
