"""What a model expects after each of many prompts, on one rank or shared between several."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from lightning_lm.data import tokenizers
from lightning_lm.errors import UserError
from lightning_lm.models.loading import prompt_limit
from lightning_lm.models.modes import evaluating
from lightning_lm.models.next_token import NextToken, PromptGroup
from lightning_lm.models.sharding import call_gathered, is_sharded
from lightning_lm.models.split_model import SplitModel
from lightning_lm.ranks import gathered, rank_and_size, stopping_point

# Larger groups are divided, so that ranks finish together and a progress bar moves.
_MOST_PROMPTS = 256


def next_token_probabilities(
    model: Any, tokenizer: Any, prompts: Sequence[str], candidates: Sequence[str | int] | None = None
) -> Tensor:
    """[prompts, candidates] probabilities of the next token. They are not renormalized over the candidates.

    Args:
        model: A Hugging Face causal or encoder-decoder model, with or without peft's wrapper. If it is sharded, all
            ranks must call together with the same prompts.
        tokenizer: Its tokenizer.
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
    groups = [PromptGroup(encoded)]
    return log_probabilities(model, groups, wanted or slice(None), across_ranks=is_sharded(model))[0].exp()


def encode_prompts(model: Any, tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    """With the start token, and for an encoder the end token."""
    start = tokenizers.start_tokens(tokenizer)
    end = [tokenizer.eos_token_id] * bool(model.config.is_encoder_decoder)
    return [start + tokens + end for tokens in tokenizers.encode(tokenizer, texts)]


def continuation_tokens(model: Any, tokenizer: Any, before: str, text: str) -> list[int]:
    """The tokens that `text` adds to `before`. Encoded alone, a leading space can become a token of its own."""
    alone, head, whole = tokenizers.encode(tokenizer, [text, before, before + text])
    return alone if model.config.is_encoder_decoder or whole[: len(head)] != head else whole[len(head) :]


def log_probabilities(
    model: Any,
    groups: Sequence[PromptGroup],
    candidates: Sequence[int] | slice,
    across_ranks: bool = True,
    label: str = "Prompts",
) -> list[Tensor]:
    """[prompts, candidates] for each group. With `across_ranks`, all ranks call with the same, and all get all."""
    rank, ranks = rank_and_size() if across_ranks else (0, 1)
    pieces = [
        (index, PromptGroup(group.prompts[start : start + _MOST_PROMPTS], group.stem))
        for index, group in enumerate(groups)
        for start in range(0, len(group.prompts), _MOST_PROMPTS)
    ]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    sizes = [sum(map(len, piece.prompts)) for _, piece in pieces]
    for at in sorted(range(len(pieces)), key=lambda at: -sizes[at]):
        idlest = loads.index(min(loads))
        shares[idlest].append(at)
        loads[idlest] += sizes[at]
    split = SplitModel(model)

    def read(reader: NextToken, places: list[int]) -> dict[int, Tensor]:
        passes = sum(reader.passes(pieces[at][1]) for at in places) if reader.budget.sharded else 0
        # Agreed first, since each rank has its own budget, and none can speak while another is in a pass.
        idle = max(reader.budget.from_each_rank(passes)) - passes
        found = {at: reader.log_probabilities(pieces[at][1], candidates) for at in places}
        reader.idle(idle)
        return found

    own: dict[int, Tensor] = {}
    total = sum(len(pieces[at][1].prompts) for at in shares[rank])
    with evaluating(model), tqdm(None, label, total, leave=False, delay=5, disable=bool(rank)) as bar:
        reader = call_gathered(model, lambda: NextToken(split))
        for turn in range(max(map(len, shares))):  # A piece for each rank, and those of a turn are alike in size.
            if across_ranks:
                stopping_point()
            latest = call_gathered(model, partial(read, reader, shares[rank][turn : turn + 1]))
            own |= latest
            bar.update(sum(map(len, latest.values())))
    found = {at: values for share in (gathered(own) if ranks > 1 else [own]) for at, values in share.items()}
    by_group: list[list[Tensor]] = [[] for _ in groups]
    for at, (index, _) in enumerate(pieces):
        by_group[index].append(found[at])
    return [torch.cat(parts) for parts in by_group]
