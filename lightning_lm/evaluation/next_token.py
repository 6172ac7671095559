"""What a model expects after each of many prompts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_lm.data import tokenizers
from lightning_lm.errors import UserError
from lightning_lm.evaluation.scorer import LanguageModelScorer
from lightning_lm.models.likelihood import Question
from lightning_lm.models.loading import prompt_limit
from lightning_lm.models.sharding import is_sharded


def next_token_probabilities(
    model: Any, tokenizer: Any, prompts: Sequence[str], candidates: Sequence[str | int] | None = None
) -> Tensor:
    """Return the probability of each candidate as the next token of each prompt, as a [prompts, candidates] tensor.

    The probabilities are not renormalized over the candidates.

    Args:
        model: A Hugging Face causal or encoder-decoder model, with or without peft's wrapper. If it is sharded, all
            ranks must call together with the same prompts.
        tokenizer: The model's tokenizer.
        prompts: Texts that fit the model's context.
        candidates: Token ids, or texts of one token each, which mostly begin with a space. By default all tokens.
    """
    if isinstance(prompts, str) or not prompts:
        raise UserError("prompts: expected a list of one or more texts.")
    encoded, limit = encode_prompts(model, tokenizer, prompts), prompt_limit(model, tokenizer)
    for number, tokens in enumerate(encoded):
        if not 0 < len(tokens) <= limit:
            raise UserError(f"Prompt {number} has {len(tokens):,} tokens: expected 1 to {limit:,}.")
    wanted: list[int] = []
    for candidate in candidates or ():
        tokens = continuation_tokens(model, tokenizer, "a", candidate) if isinstance(candidate, str) else [candidate]
        if len(tokens) != 1:
            raise UserError(f"The candidate {candidate!r} is {len(tokens)} tokens: expected one.")
        wanted += tokens
    head = model.get_output_embeddings()
    vocabulary = model.config.get_text_config().vocab_size if head is None else len(head.weight)
    continuations = tuple((token,) for token in wanted or range(vocabulary))
    scorer = LanguageModelScorer(model, tokenizer, across_ranks=is_sharded(model))
    scores = scorer.loglikelihoods([Question(tuple(tokens), continuations) for tokens in encoded], "these prompts")
    return torch.from_numpy(np.stack([one.log_p for one in scores])).exp().float()


def encode_prompts(model: Any, tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """With the start token, and for an encoder the end token."""
    start = tokenizers.start_tokens(tokenizer)
    end = [tokenizer.eos_token_id] * bool(model.config.is_encoder_decoder)
    return [start + tokens + end for tokens in tokenizers.encode(tokenizer, texts)]


def continuation_tokens(model: Any, tokenizer: Any, before: str, text: str) -> list[int]:
    """The tokens that `text` adds to `before`. Encoded alone, a leading space can become a token of its own."""
    alone, head, whole = tokenizers.encode(tokenizer, [text, before, before + text])
    return alone if model.config.is_encoder_decoder or whole[: len(head)] != head else whole[len(head) :]
