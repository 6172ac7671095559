"""A causal or encoder-decoder model's answer to one prompt, and the drawing of its tokens."""

from collections.abc import Callable
from itertools import takewhile

import torch
from torch import Tensor

from lightning_lm.models.decoding import Sampling, continue_prompts
from lightning_lm.models.modes import device_of
from lightning_lm.models.split_model import SplitModel


def seeded_choice(sampling: Sampling | None, vocabulary: int, seed: int) -> Callable[[Tensor], Tensor]:
    """Return a function that draws each row's next token. A head may be padded with ids that have no text."""
    generator, sampler = torch.Generator().manual_seed(seed), sampling or Sampling()
    return lambda logits: sampler.draw(logits[:, :vocabulary], generator)


def answer_tokens(
    model: SplitModel, prompt: list[int], count: int, length: int, stops: list[int], choose: Callable[[Tensor], Tensor]
) -> list[list[int]]:
    """Return `count` answers of up to `length` tokens, each without the token that ended it."""
    prompts = torch.tensor([prompt] * count, device=device_of(model.model))
    rows = continue_prompts(model, prompts, length, choose, stops).tolist()
    return [list(takewhile(lambda token: token not in stops, row)) for row in rows]
