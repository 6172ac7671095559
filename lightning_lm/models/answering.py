"""A causal or encoder-decoder model's answer to one prompt, and the drawing of its tokens."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import torch

from lightning_lm.errors import UserError, require_at_least
from lightning_lm.models.decoding import Choice, Sampling, SeededChoice, continue_prompts
from lightning_lm.models.loading import prompt_limit
from lightning_lm.models.modes import device_of, evaluating
from lightning_lm.models.sharding import require_unsharded
from lightning_lm.models.split_model import SplitModel


def seeded_choice(sampling: Sampling | None, vocabulary: int, seed: int) -> SeededChoice:
    """Return the choice that draws each row's next token, by default from the model's own distribution."""
    return SeededChoice(sampling or Sampling(), vocabulary, seed)


def answer_tokens(
    model: SplitModel, prompt: list[int], count: int, length: int, stops: list[int], choose: Choice
) -> list[list[int]]:
    """Return `count` answers of up to `length` tokens, each without the token that ended it."""
    prompts = torch.tensor([prompt] * count, device=device_of(model.model))
    rows = continue_prompts(model, prompts, length, choose, stops).tolist()
    return [list(takewhile(lambda token: token not in stops, row)) for row in rows]


def sample_continuations(
    model: Any,
    tokenizer: Any,
    prompt: list[int],
    count: int = 1,
    length: int = 100,
    sampling: Sampling | None = None,
    seed: int = 0,
    stops: Sequence[int] | None = None,
) -> list[str]:
    """Return `count` texts that a Hugging Face causal model writes after the prompt's tokens.

    Args:
        model: The model, which must not be sharded.
        tokenizer: The model's tokenizer.
        prompt: The prompt's token ids.
        count: How many texts to write.
        length: The most tokens of a text. It also ends where the model's context does.
        sampling: How each token is drawn. By default from the model's own distribution.
        seed: Decides the draws.
        stops: The ids of the tokens before which a text ends. By default the tokenizer's end token.
    """
    require_at_least(1, count=count, length=length)
    require_unsharded(model, "write text")
    room = prompt_limit(model, tokenizer) - len(prompt) + 1
    if not prompt or room < 1:
        raise UserError(f"The prompt has {len(prompt):,} tokens: expected 1 to {prompt_limit(model, tokenizer):,}.")
    choose = seeded_choice(sampling, len(tokenizer), seed)
    stops = [tokenizer.eos_token_id] if stops is None else list(stops)
    with evaluating(model):
        return tokenizer.batch_decode(answer_tokens(SplitModel(model), prompt, count, min(length, room), stops, choose))
