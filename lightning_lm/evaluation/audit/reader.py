"""What an audit asks of a model, and how a causal one answers: with the probe that `GenerationMetrics` uses."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from lightning_lm.errors import UserError
from lightning_lm.evaluation.extraction.scoring import Probe, Recitation
from lightning_lm.evaluation.extraction.sequences import ProbeSequence
from lightning_lm.models.causality import require_causal
from lightning_lm.models.decoding import Sampling
from lightning_lm.models.loading import prompt_limit
from lightning_lm.models.memory_budget import MemoryBudget
from lightning_lm.models.scoring import map_by_length, score_tokens
from lightning_lm.models.sharding import call_gathered
from lightning_lm.models.split_model import SplitModel


class Recited(NamedTuple):
    """How many of a suffix's first tokens greedy decoding gives, and the log-probability of sampling all of them."""

    matched: int
    log_probability: float


class Written(NamedTuple):
    tokens: list[int]
    log_probability: float  # As in `Recited`, or a better estimate of it.


class TokenScores(NamedTuple):
    """For each token of a suffix. A model that gives only their sum has its mean in `log_p`, and no `standardized`."""

    log_p: np.ndarray
    standardized: np.ndarray | None


class Reader(Protocol):
    """With several ranks, all call with the same sequences and get all results. Call it with no gradients."""

    model: Any
    tokenizer: Any
    room: int  # The most tokens of a sequence.
    gives_bounds: bool  # Its log-probabilities are lower bounds.
    scores_first_token: bool  # Also where there is no start token.

    def matched(self, sequences: Sequence[ProbeSequence]) -> list[int]:
        """Return `Recited.matched` for each. It may be 0 for any suffix that is not matched whole."""

    def recited(self, sequences: Sequence[ProbeSequence], sampling: Sampling) -> list[Recited]: ...

    def written(self, sequences: Sequence[ProbeSequence], recited: Sequence[Recited]) -> list[Written]:
        """Return the greedy continuation of each prefix, with as many tokens as its suffix."""

    def token_scores(self, sequences: Sequence[ProbeSequence]) -> list[TokenScores]: ...


class CausalReader:
    """The `Reader` of a model that writes from left to right."""

    gives_bounds = scores_first_token = False

    def __init__(self, model: Any, tokenizer: Any) -> None:
        if model.config.is_encoder_decoder:
            raise UserError(
                f"{model.config.name_or_path or type(model).__name__} is an encoder-decoder, which does not continue "
                "a text. An audit takes a causal or a masked diffusion model."
            )
        require_causal(model)
        self.model, self.tokenizer, self.room = model, tokenizer, prompt_limit(model, tokenizer)
        self._split = SplitModel(model)
        self._probe = Probe(sys.maxsize, text_metrics=False, membership_metrics=False)

    def matched(self, sequences: Sequence[ProbeSequence]) -> list[int]:
        probe = replace(self._probe, likelihood_metrics=False)
        return [result.matched_prefix for result in probe(self._split, sequences)]

    def recited(self, sequences: Sequence[ProbeSequence], sampling: Sampling) -> list[Recited]:
        results = replace(self._probe, sampling=sampling)(self._split, sequences)
        return [Recited(result.matched_prefix, result.scores["extraction_log_probability"]) for result in results]

    def written(self, sequences: Sequence[ProbeSequence], recited: Sequence[Recited]) -> list[Written]:
        results = []
        for sequence, known in zip(sequences, recited, strict=True):
            prompt, source = sequence.tokens[: sequence.prompt_length], sequence.tokens[sequence.prompt_length :]
            results.append(Recitation(prompt, source, source[: known.matched]))
        self._probe.generate(self._split, [result for result in results if result.generated != result.source])
        return [Written(one.generated, known.log_probability) for one, known in zip(results, recited, strict=True)]

    def token_scores(self, sequences: Sequence[ProbeSequence]) -> list[TokenScores]:
        def scored(budget: MemoryBudget, batch: Sequence[ProbeSequence]) -> list[TokenScores]:
            rows, starts = [one.tokens for one in batch], [one.prompt_length for one in batch]
            score = partial(score_tokens, self._split, rows, starts=starts, standardized=True, budget=budget)
            return [TokenScores(own["log_p"], own["standardized"]) for own in call_gathered(self.model, score)]

        return map_by_length(scored, self._split, sequences, [len(sequence.tokens) for sequence in sequences])
