"""A distribution over three binary tokens that is small enough to enumerate, and its ideal denoiser."""

import itertools
import math

import torch

K = MASK = 2
P = torch.tensor([0.30, 0.05, 0.05, 0.10, 0.02, 0.08, 0.10, 0.30], dtype=torch.float64)
CLEAN = torch.tensor(list(itertools.product((0, 1), repeat=3)))
MASKS = CLEAN.bool()
NOISY = torch.tensor(list(itertools.product((0, 1, MASK), repeat=3)))


def index_of(tokens, base):
    return (tokens * base ** torch.arange(2, -1, -1)).sum(-1)


def _conditionals():
    fits = ((NOISY[:, None] == CLEAN) | (NOISY[:, None] == MASK)).all(-1) * P
    ones = fits @ CLEAN.double() / fits.sum(1, keepdim=True)
    return torch.stack([1 - ones, ones], -1)


CONDITIONALS = _conditionals()  # [noisy sequence, position, token]


class Bayes:
    """Its "states" are logits. They are scaled so that, read as SEDD's, the scores are ρp."""

    mask_id = MASK
    real_tokens = K

    def __init__(self, excess=0.0):
        self.excess = excess
        self.calls = 0

    def states(self, tokens, masked, segments=None):
        self.calls += 1
        return CONDITIONALS[index_of(tokens, 3)].log() + math.log(K) + self.excess

    def logit_chunks(self, states):
        return [states]


def law_in_steps(steps):
    """The exact law of the sampler in so many steps of m = t, by following every path."""
    law = {(MASK,) * 3: 1.0}
    for left in range(steps, 0, -1):
        following = {}
        for tokens, chance in law.items():
            table = CONDITIONALS[index_of(torch.tensor(tokens), 3)].tolist()
            moves = [
                [(token, 1)] if token != MASK else [(MASK, 1 - 1 / left), (0, odds[0] / left), (1, odds[1] / left)]
                for token, odds in zip(tokens, table, strict=True)
            ]
            for move in itertools.product(*moves):
                state = tuple(token for token, _ in move)
                following[state] = following.get(state, 0) + chance * math.prod(odds for _, odds in move)
        law = following
    return torch.tensor([law[tuple(tokens)] for tokens in CLEAN.tolist()], dtype=torch.float64)
