"""A training step and sampling against the plain method: logits everywhere, and every step with MDLM's cache."""

import math
from functools import partial

import torch
from torch.nn import functional as F

from benchmarks import harness
from benchmarks.flops import counted_flops
from lightning_lm.models.loss import chunked_cross_entropy
from lightning_lm.workflows.masked_diffusion.denoiser import Denoiser
from lightning_lm.workflows.masked_diffusion.dit import DiT, DiTShape
from lightning_lm.workflows.masked_diffusion.noise_schedules import NoiseSchedule
from lightning_lm.workflows.masked_diffusion.samplers import Sampler, sample

MASK = 50_257  # GPT-2's vocabulary, and the mask after it.
TRAINING_STEPS = 4


def denoiser(options):
    torch.manual_seed(0)
    model = DiT(DiTShape(MASK + 1, options.layers, options.width, 64))
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.02)
    # Word frequencies as in text, so that the samplers' laws can be told from a uniform one.
    model.output_layer["linear"].bias.data = -torch.arange(1.0, MASK + 2).log()
    return Denoiser(model.to(options.device), MASK, MASK + 1, time_conditioning=False)


def plain_logits(model, tokens):
    logits = model.output_layer["linear"](model(tokens))
    logits[..., MASK] = -math.inf
    return logits


def our_loss(network, clean, masked, time):
    states = network.states(clean.masked_fill(masked, MASK), time)[masked]
    return chunked_cross_entropy(states, network.head, clean[masked], (1 / time).expand_as(masked)[masked])[0]


def plain_loss(network, clean, masked, time):
    logits = plain_logits(network.model, clean.masked_fill(masked, MASK))
    return (
        F.cross_entropy(logits.flatten(0, 1), clean.flatten(), reduction="none").view_as(masked) * masked / time
    ).sum()


def training(options, summed_loss):
    network = denoiser(options)
    optimizer = torch.optim.AdamW(network.model.parameters(), 1e-4, fused=True)

    def step():
        clean = torch.randint(MASK, (options.batch, options.length)).to(options.device)
        time = ((torch.rand(1) + torch.arange(options.batch)) / options.batch)[:, None].to(options.device)
        loss = summed_loss(network, clean, torch.rand(clean.shape).to(options.device) < time, time) / clean.numel()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    step()
    return lambda: [step() for _ in range(TRAINING_STEPS)]


def our_samples(network, blank, steps):
    return sample(network, NoiseSchedule(), blank, Sampler(steps=steps), torch.Generator().manual_seed(0)).tokens


def plain_samples(network, tokens, steps):
    """Draws a token or the mask at every position in each step, and calls again only after something has changed."""
    cumulative = None
    for left in range(steps, 0, -1):
        if cumulative is None:
            # By the cumulative sum in float32, which is faster than MDLM's own Gumbel noise over all logits.
            cumulative = plain_logits(network.model, tokens).softmax(-1).cumsum_(-1)
        drawn = torch.searchsorted(cumulative, torch.rand_like(cumulative[..., :1]) * cumulative[..., -1:])[..., 0]
        revealed = (tokens == MASK) & (torch.rand(tokens.shape, device=tokens.device) < 1 / left)
        if revealed.any():
            tokens, cumulative = torch.where(revealed, drawn, tokens), None
    return tokens


def sampling(options, method):
    network, blank = denoiser(options), torch.full((options.batch, options.length), MASK, device=options.device)

    @torch.no_grad()
    def work(steps=options.steps):
        return method(network, blank, steps).flatten().tolist()

    work(steps=1)
    return work


def same_losses(mine, other):
    torch.testing.assert_close(mine, other, rtol=1e-4, atol=0)


def same_law(mine, other):
    """The two draw different random numbers, so their samples can agree only in distribution."""
    from scipy.stats import ks_2samp

    assert max(*mine, *other) < MASK and ks_2samp(mine, other).pvalue > 0.001


def main():
    sizes = {"layers": (4, 12), "width": (256, 768), "length": (128, 1024), "batch": (8, 8), "steps": (128, 1024)}
    options = harness.options(harness.parser(__doc__, turns=1), **sizes)
    mine = partial(training, options, our_loss)
    plain = [harness.Baseline("logits at every position", partial(training, options, plain_loss))]
    harness.compare("diffusion_training", mine, plain, same_losses, options, partial(counted_flops, mine))
    plain = [harness.Baseline("a call at every step that changed something", partial(sampling, options, plain_samples))]
    harness.compare("diffusion_sampling", partial(sampling, options, our_samples), plain, same_law, options)


if __name__ == "__main__":
    main()
