"""The in-context test of Ahdritz et al. (2024): a model copies a hint more readily when its doubt is ignorance.

For a prefix x, each of the model's k likeliest next tokens is continued greedily to give c, and the model then reads
"x c SEPARATOR x". Unlike there, x is run once for all k.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_lm.data import tokenizers
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.metrics.divergence import entropy, log_probabilities
from lightning_lm.models.batching import right_padded
from lightning_lm.models.decoding import greedy
from lightning_lm.models.likelihood import LikelihoodReader
from lightning_lm.models.loading import context_length
from lightning_lm.models.modes import device_of, evaluating
from lightning_lm.models.split_model import SplitModel


class InContextScores(NamedTuple):
    """Epistemic doubt gives a low `min_entropy` and a high `mutual_information`. Both are in nats."""

    min_entropy: float
    mutual_information: float


def in_context_test(
    model: Any,
    tokenizer: Any,
    prefixes: Sequence[str],
    top_k: int = 10,
    continuation_length: int = 100,
    separator: str | None = None,
) -> list[InContextScores]:
    """Run the in-context test of Ahdritz et al. (2024), and return the scores of the token after each prefix.

    Epistemic doubt gives a low `min_entropy` and a high `mutual_information`. Both are in nats.

    Args:
        model: A Hugging Face causal model.
        tokenizer: The model's tokenizer.
        prefixes: Texts. One that does not fit the context twice, with its continuation, is cut from the left.
        top_k: How many hints to try.
        continuation_length: The most tokens of a continuation, its hint included.
        separator: The text between the two copies. By default the end token.
    """
    test = InContextTest(SplitModel(model), tokenizer, top_k, continuation_length, separator)
    with evaluating(model):
        return [test.scores(tokens) for tokens in tokenizers.encode(tokenizer, prefixes)]


@dataclass
class InContextTest:
    model: SplitModel
    tokenizer: Any
    top_k: int
    continuation_length: int
    separator: str | None

    def __post_init__(self) -> None:
        require_at_least(2, top_k=self.top_k)
        require_at_least(1, continuation_length=self.continuation_length)
        self.start, self.end = tokenizers.start_tokens(self.tokenizer), tokenizers.end_token(self.tokenizer)
        if self.separator is not None:
            self.between = tokenizers.encode(self.tokenizer, [self.separator])[0]
        elif self.end is not None:
            self.between = [self.end]
        else:
            raise UserError("The tokenizer has no end token to put between the two copies. Set separator to a text.")
        context = context_length(self.model.model) or 2**31
        self.longest_prefix = (context - len(self.start) - self.continuation_length - len(self.between)) // 2
        if self.longest_prefix < 1:
            raise UserError(
                f"continuation_length={self.continuation_length} leaves no room in a context of {context}. Lower it."
            )

    def scores(self, prefix: Sequence[int]) -> InContextScores:
        """Return the scores of the token after `prefix`, which has no start token."""
        from lightning_lm.models.key_value_cache import cache_argument, copied_for

        prefix = list(prefix[-self.longest_prefix :])
        if not self.start + prefix:
            raise UserError("A prefix is empty: expected some text, whose next token is tested.")
        read = torch.tensor([self.start + prefix], device=device_of(self.model.model))
        states, output = self.model.states(input_ids=read, use_cache=True)
        cache = cache_argument(output) if self._cache_works else {}
        likeliest = self._log_p(states[:, -1])[0].topk(self.top_k)
        # A model with no working cache reads the prefix again.
        again = [] if cache else self.start + prefix
        hinted = self._continuations(again, likeliest.indices, copied_for(cache, self.top_k))
        tokens, real = right_padded([again + hint + self.between + prefix for hint in hinted])
        states, _ = self.model.states(input_ids=tokens.to(read.device), use_cache=True, **copied_for(cache, self.top_k))
        log_p = self._log_p(states[torch.arange(self.top_k), real.sum(1) - 1])

        hint, given_hint = likeliest.values.softmax(-1), log_p[:, likeliest.indices].log_softmax(-1)
        information = entropy((hint @ given_hint.exp()).log()) - hint @ entropy(given_hint)
        return InContextScores(float(entropy(log_p).min()), max(float(information), 0.0))

    @cached_property
    def _cache_works(self) -> bool:
        return LikelihoodReader(self.model).shares_prefix

    def _log_p(self, states: Tensor) -> Tensor:
        return log_probabilities(self.model.logits(states)[:, : len(self.tokenizer)])

    def _continuations(self, again: list[int], hints: Tensor, cache: dict[str, Any]) -> list[list[int]]:
        """Return each hint's continuation. It ends with its first token that has a period, or before the end token."""
        continuations: list[list[int]] = [[] for _ in hints]
        growing = set(range(len(hints)))
        tokens = torch.cat([hints.new_tensor([again] * len(hints)), hints[:, None]], dim=1)
        for step in range(1, self.continuation_length + 1):
            for row, token in enumerate(tokens[:, -1].tolist()):
                if row in growing and (token != self.end or step == 1):
                    continuations[row].append(token)
                if token == self.end or "." in tokenizers.decode(self.tokenizer, [token]):
                    growing.discard(row)
            if not growing or step == self.continuation_length:
                break
            states, _ = self.model.states(input_ids=tokens[:, -1:] if cache else tokens, use_cache=True, **cache)
            chosen = greedy(self.model.logits(states[:, -1])[:, : len(self.tokenizer)])
            tokens = torch.cat([tokens, chosen[:, None]], dim=1)
        return continuations
