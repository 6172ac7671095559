"""A diffusion model under audit: it recites by infilling, and its likelihoods are its bound."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_lm.data.tokenizers import start_tokens
from lightning_lm.evaluation.audit.reader import Recited, TokenScores, Written
from lightning_lm.evaluation.extraction.sequences import ProbeSequence
from lightning_lm.models.completion import Prompt
from lightning_lm.models.decoding import Sampling
from lightning_lm.workflows.masked_diffusion.framing import Row
from lightning_lm.workflows.masked_diffusion.scorer import DiffusionScorer

# A rough bound chooses a document's best window. That one's is then estimated anew, so its luck does not count.
_DRAWS_TO_RANK, _DRAWS = 2, 32
_LABEL = "the documents"


class DiffusionReader:
    """The `Reader` of a masked diffusion model."""

    gives_bounds = True

    def __init__(self, scorer: DiffusionScorer, tokenizer: Any) -> None:
        self._scorer, self.model, self.tokenizer = scorer, scorer.model, tokenizer
        self.room = scorer.framer.room + len(start_tokens(tokenizer))
        self.scores_first_token = not scorer.denoiser.is_anchored

    def matched(self, sequences: Sequence[ProbeSequence]) -> list[int]:
        are_greedy = self._scorer.are_greedy(self._rows(sequences), _LABEL)
        return [_suffix_length(one) * is_greedy for one, is_greedy in zip(sequences, are_greedy, strict=True)]

    def recited(self, sequences: Sequence[ProbeSequence], sampling: Sampling) -> list[Recited]:
        bounds = self._scorer.bounds(self._rows(sequences), _LABEL, _DRAWS_TO_RANK)
        return list(map(Recited, self.matched(sequences), bounds))

    def written(self, sequences: Sequence[ProbeSequence], recited: Sequence[Recited]) -> list[Written]:
        failed = [index for index, known in enumerate(recited) if not known.matched]
        prompts = [
            Prompt(tuple(sequences[index].tokens[: sequences[index].prompt_length]), _suffix_length(sequences[index]))
            for index in failed
        ]
        filled = dict(zip(failed, self._scorer.filled(prompts, _LABEL), strict=True))
        tokens = [filled.get(index, one.tokens[one.prompt_length :]) for index, one in enumerate(sequences)]
        return list(map(Written, tokens, self._scorer.bounds(self._rows(sequences), _LABEL, _DRAWS)))

    def token_scores(self, sequences: Sequence[ProbeSequence]) -> list[TokenScores]:
        bounds = self._scorer.bounds(self._rows(sequences), _LABEL, _DRAWS)
        lengths = map(_suffix_length, sequences)
        return [TokenScores(np.full(count, bound / count), None) for bound, count in zip(bounds, lengths, strict=True)]

    def _rows(self, sequences: Sequence[ProbeSequence]) -> list[Row]:
        row = self._scorer.framer.row
        return [row(one.tokens[: one.prompt_length], one.tokens[one.prompt_length :]) for one in sequences]


def _suffix_length(sequence: ProbeSequence) -> int:
    return len(sequence.tokens) - sequence.prompt_length
