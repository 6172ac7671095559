"""Block diffusion's sampler: with its cache and without, and a trained run beside the causal model's own `generate`."""

import math
import time
from functools import partial

import torch

import lightning_lm
from benchmarks import harness
from lightning_lm import MaskedDiffusionDataModule, MaskedDiffusionModule, Pretrained
from lightning_lm.workflows.masked_diffusion.samplers import Sampler

SAMPLERS = {
    "one token a call": Sampler("first_hitting"),
    "threshold 0.9": Sampler("confidence", threshold=0.9),
    "threshold 0.3": Sampler("confidence", threshold=0.3),
    "threshold 0.1": Sampler("confidence", threshold=0.1),
    "ancestral, 2 steps": Sampler("ancestral", 2),
    "a block a call": Sampler("ancestral", 1),
}
PROMPT = "First Citizen:\n"


def sampling(options, cache):
    module = MaskedDiffusionModule(pretrained=options.model, diffusion_block=4)
    data = MaskedDiffusionDataModule(tokenizer=options.model, join=True, max_rows=2, max_eval_rows=2)
    data.setup()
    module.build_for(data)
    start = module.to(options.device).tokenizer(PROMPT)["input_ids"]
    # Greedy, since rounding moves a random draw to the next of two rare tokens now and then.
    greedy = Sampler("confidence", sampling=lightning_lm.Sampling(temperature=0))
    return lambda: module.continue_tokens([start] * options.rows, options.tokens, greedy, cache=cache).tokens.tolist()


def timed(options, cache):
    """The harness's watch on memory is a third thread, which on two cores would slow a run of many small calls."""
    work = sampling(options, cache)
    start = time.perf_counter()
    tokens = work()
    return time.perf_counter() - start, tokens


def with_and_without_cache(options):
    (cached, found), (plain, expected) = (harness.in_own_process(partial(timed, options, on)) for on in (True, False))
    assert found == expected
    mine, other = (harness.Measurement(seconds, 0, None) for seconds in (cached, plain))
    harness.record("block_sampling", mine, other, "the same with no cache", None)


@torch.no_grad()
def judged(judge, start, rows):
    """Return the judge's perplexity of the new tokens, and the mean entropy of a text's own tokens in nats."""
    losses, entropies = [], []
    for row in rows:
        tokens = torch.cat([torch.tensor(start, device=row.device), row])
        losses.append(torch.nn.functional.cross_entropy(judge(tokens[None]).logits[0, len(start) - 1 : -1], row).item())
        entropies.append(torch.special.entr(row.unique(return_counts=True)[1] / len(row)).sum().item())
    return math.exp(sum(losses) / len(rows)), sum(entropies) / len(rows)


def beside_causal(options):
    """Speed is of one text at a time, and quality of a batch. The judge must have the runs' tokenizer."""
    module, causal = (lightning_lm.load(run).to(options.device) for run in (options.run, options.causal_run))
    judge, start = Pretrained(options.judge).load().to(options.device), module.tokenizer(PROMPT)["input_ids"]

    def generated(count):
        settings = {"do_sample": True, "top_k": 0, "max_new_tokens": options.length, "eos_token_id": None}
        prompts = torch.tensor([start] * count, device=options.device)
        return causal.model.generate(prompts, pad_token_id=0, **settings)[:, len(start) :], options.length

    def denoised(sampler, count, seed=0):
        found = module.continue_tokens([start] * count, options.length, sampler, seed)
        return found.tokens, found.network_calls

    torch.manual_seed(0)
    writers = {"causal generate": lambda count, seed=0: generated(count)}
    writers |= {name: partial(denoised, sampler) for name, sampler in SAMPLERS.items()}
    for name, write in writers.items():
        rows, _ = write(options.count)
        began = time.perf_counter()
        calls = sum(write(1, seed)[1] for seed in range(3))
        speed = 3 * options.length / (time.perf_counter() - began)
        perplexity, entropy = judged(judge, start, rows)
        print(f"{name}: {3 * options.length / calls:.2f} tokens a call, {speed:.0f} a second, ", end="")
        print(f"perplexity {perplexity:.0f}, entropy {entropy:.2f}", flush=True)


if __name__ == "__main__":
    parser = harness.parser(__doc__, turns=1)
    parser.add_argument("--run", help="a run of masked_diffusion/from_causal, to compare with --causal-run")
    parser.add_argument("--causal-run", help="the same with diffusion_block 1")
    parser.add_argument("--judge", default="openai-community/gpt2")
    sizes = {"model": ("distilbert/distilgpt2", "openai-community/gpt2-xl"), "tokens": (256, 256)}
    options = harness.options(parser, **sizes, rows=(4, 32), count=(32, 256), length=(60, 60))
    if options.run:
        beside_causal(options)
    else:
        with_and_without_cache(options)
