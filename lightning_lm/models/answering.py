"""A causal or encoder-decoder model's answer to one prompt, and the drawing of its tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_lm.models.decoding import Sampling
from lightning_lm.models.modes import device_of
from lightning_lm.models.split_model import SplitModel


def seeded_choice(sampling: Sampling | None, vocabulary: int, seed: int) -> Callable[[Tensor], Tensor]:
    """Draws each row's next token from its logits. A head may be padded with ids that have no text."""
    generator, sampler = torch.Generator().manual_seed(seed), sampling or Sampling()
    return lambda logits: sampler.draw(logits[:, :vocabulary], generator)


def answer_tokens(
    model: SplitModel, prompt: list[int], count: int, length: int, stops: list[int], choose: Callable[[Tensor], Tensor]
) -> list[list[int]]:
    """`count` answers of up to `length` tokens, each without the token that ended it."""
    from lightning_lm.models.key_value_cache import cache_argument

    config, device = model.model.config, device_of(model.model)
    read = torch.tensor([prompt] * count, device=device)
    fixed: dict[str, Any] = {}
    name = "input_ids"
    if config.is_encoder_decoder:
        fixed, name = {"input_ids": read, "attention_mask": torch.ones_like(read)}, "decoder_input_ids"
        read = read.new_full((count, 1), config.decoder_start_token_id)
    written, ends = read.shape[1], read.new_tensor(stops)
    cache: dict[str, Any] = {}
    for _ in range(length):
        states, output = model.states(**{name: read[:, -1:] if cache else read}, **fixed, **cache, use_cache=True)
        cache = cache_argument(output)
        if config.is_encoder_decoder and cache:  # The encoder has read the prompt, with any virtual tokens before it.
            fixed = {"encoder_outputs": (output.encoder_last_hidden_state,)}
        read = torch.cat([read, choose(model.logits(states[:, -1]))[:, None].to(device)], dim=1)
        if torch.isin(read[:, written:], ends).any(1).all():
            break
    rows = read[:, written:].tolist()
    return [row[: min((row.index(stop) for stop in stops if stop in row), default=length)] for row in rows]
