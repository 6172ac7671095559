"""From a user's prompt to a template of tokens and masks, and back to text."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_lm.data.tokenizers import decode, encode_prompt, end_token
from lightning_lm.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MASK_TEXT = "[MASK]"
MASK_SIGN = "░"


def tokens_with_masks(tokenizer: PreTrainedTokenizerBase, prompt: str, mask_id: int) -> list[int]:
    *pieces, last = prompt.split(MASK_TEXT)
    # Where tokens carry the space before their word, so does the mask.
    spaced = bool(pieces) and any(len(token) > 1 and token[0] in " Ġ▁" for token in tokenizer.get_vocab())
    tokens = []
    for piece in pieces:
        tokens += [*encode_prompt(tokenizer, piece.removesuffix(" ") if spaced else piece), mask_id]
    return tokens + encode_prompt(tokenizer, last)


def template_of(
    tokenizer: PreTrainedTokenizerBase,
    start: list[int],
    prompt: str,
    length: int | None,
    window: int | None,
    mask_id: int,
) -> list[int]:
    """Each [MASK] is one token. `length` masks follow; by default none if it has masks, else up to the window."""
    tokens, infills = start + tokens_with_masks(tokenizer, prompt, mask_id), MASK_TEXT in prompt
    if window is None:
        if length is None and not infills:
            raise UserError(
                "This export does not record how long its training rows were. Give a length of at most its run's "
                "block_size, open it with window=BLOCK_SIZE, or export the run again."
            )
        return tokens + [mask_id] * (length or 0)
    if len(tokens) > window - (not infills):
        raise UserError(
            f"The prompt has {len(tokens)} tokens, which leave no room in the model's window of {window}. Shorten it."
        )
    return tokens + [mask_id] * (length or (0 if infills else window - len(tokens)))


def text_of(
    tokenizer: PreTrainedTokenizerBase, start: list[int], tokens: list[int], template: list[int], mask_id: int
) -> str:
    """Return the text, with a sign for each mask, up to the first end token after what the template gave."""
    given = max((place + 1 for place, token in enumerate(template) if token != mask_id), default=0)
    end = end_token(tokenizer)
    stop = tokens.index(end, given) if end in tokens[given:] else None
    return with_mask_signs(tokenizer, tokens[len(start) : stop], mask_id)


def with_mask_signs(tokenizer: PreTrainedTokenizerBase, tokens: list[int], mask_id: int) -> str:
    runs = [(masked, list(run)) for masked, run in itertools.groupby(tokens, lambda token: token == mask_id)]
    return "".join(MASK_SIGN * len(run) if masked else decode(tokenizer, run) for masked, run in runs)


def unmasking_rows(tokenizer: PreTrainedTokenizerBase, trajectory: Tensor, mask_id: int) -> list[dict[str, Any]]:
    """Return each final token's text and the call that last revealed it, from [calls + 1, positions] tokens."""
    revealed = ((trajectory == mask_id) * torch.arange(1, len(trajectory) + 1)[:, None]).amax(0).tolist()
    tokens, rows = trajectory[-1].tolist(), []
    for place, call in enumerate(revealed):
        before = tokens[max(place - 1, 0) : place]  # Decoded alone, a token could lose its space.
        text = decode(tokenizer, [*before, tokens[place]]).removeprefix(decode(tokenizer, before))
        rows.append({"text": text, "revealed_in_pass": call})
    return rows
