"""The two things that any task asks of a model, in tokens: how likely continuations are, and what it writes."""

import datetime
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
from tqdm.auto import tqdm

from lightning_lm.errors import UserError
from lightning_lm.models.causality import require_causal
from lightning_lm.models.completion import Completer, Completion, Prompt, end_tokens
from lightning_lm.models.likelihood import Job, LikelihoodReader, Question, Scores
from lightning_lm.models.loading import prompt_limit
from lightning_lm.models.modes import evaluating
from lightning_lm.models.sharding import call_gathered
from lightning_lm.models.split_model import SplitModel
from lightning_lm.ranks import gathered, rank_and_size, stopping_point

CHAT_DATE = datetime.date(2024, 7, 26)  # For templates that write the day, which must not move a score. Llama 3.1's.

Work = TypeVar("Work")
Result = TypeVar("Result")


class Scorer(Protocol):
    """With several ranks, all call with the same requests and get all results. Each is computed on one rank."""

    model: Any
    tokenizer: Any
    gives_bounds: bool  # Its log-likelihoods are lower bounds.

    @property
    def max_length(self) -> int:
        """The most tokens that the model reads: of a context and its continuation, all but the last."""

    @property
    def is_encoder_decoder(self) -> bool: ...

    def loglikelihoods(self, questions: Sequence[Question], label: str) -> list[Scores]: ...

    def complete(self, prompts: Sequence[Prompt], label: str) -> list[Completion]: ...


class LanguageModelScorer:
    """The `Scorer` of a causal or encoder-decoder model. Without `across_ranks`, each rank works alone."""

    gives_bounds = False

    def __init__(self, model: Any, tokenizer: Any, max_length: int | None = None, across_ranks: bool = True) -> None:
        self.model, self.tokenizer, self.across_ranks = model, tokenizer, across_ranks
        self.max_length = prompt_limit(model, tokenizer, max_length)
        self.is_encoder_decoder = bool(model.config.is_encoder_decoder)

    def loglikelihoods(self, questions: Sequence[Question], label: str) -> list[Scores]:
        with evaluating(self.model):
            reader = call_gathered(self.model, partial(LikelihoodReader, SplitModel(self.model)))
            if self.across_ranks:  # All must make the same plan.
                reader.shares_prefix = all(gathered(reader.shares_prefix))
                reader.widest_tree_row = min(gathered(reader.widest_tree_row))

            def score(job: Job | None) -> list[Scores]:
                passes = reader.passes(job) if job and reader.budget.sharded else 0
                # Agreed first, since each rank has its own budget, and none can speak while another is in a pass.
                idle = max(reader.budget.from_each_rank(passes)) - passes
                scores = reader.score(job) if job else []
                reader.idle(idle)
                return scores

            jobs = reader.plan(questions)
            sizes = [job.tokens for job in jobs]
            found = in_turns(self._gathered(score), jobs, sizes, label, self.across_ranks)
        counts = [len(question.continuations) for question in questions]
        totals = [Scores(np.zeros(count), np.zeros(count, bool)) for count in counts]
        for job, of_job in zip(jobs, found, strict=True):
            for row, scores in zip(job.rows, of_job, strict=True):
                totals[row.question].log_p[row.members] = scores.log_p
                totals[row.question].is_greedy[row.members] = scores.is_greedy
        if any(np.isnan(scores.log_p).any() for scores in totals):
            raise UserError(f"The model gave NaN logits on {label}, so it has no result. Try it in float32.")
        return totals

    def complete(self, prompts: Sequence[Prompt], label: str) -> list[Completion]:
        by_length = defaultdict(list)
        for index, prompt in enumerate(prompts):
            by_length[prompt.length].append(index)
        found: dict[int, Completion] = {}
        with evaluating(self.model):
            writer = call_gathered(
                self.model,
                partial(Completer, SplitModel(self.model), self.tokenizer, end_tokens(self.model, self.tokenizer)),
            )
            if self.across_ranks:
                writer.pads = all(gathered(writer.pads))
            for indices in by_length.values():
                own = [prompts[index] for index in indices]
                found |= zip(indices, self._complete_alike(writer, own, label), strict=True)
        return [found[index] for index in range(len(prompts))]

    def _complete_alike(self, writer: Completer, prompts: Sequence[Prompt], label: str) -> list[Completion]:
        def complete(batch: list[int] | None) -> list[Completion]:
            if batch is None and not writer.budget.sharded:
                return []
            return writer.complete([prompts[index] for index in batch or [0]])

        batches = writer.batches(prompts)
        sizes = [sum(len(prompts[index].tokens) + prompts[index].length for index in batch) for batch in batches]
        found: dict[int, Completion] = {}
        written = in_turns(self._gathered(complete), batches, sizes, label, self.across_ranks)
        for batch, completions in zip(batches, written, strict=True):
            found |= zip(batch, completions, strict=True)
        return [found[index] for index in range(len(prompts))]

    def _gathered(self, function: Callable[[Work], Result]) -> Callable[[Work], Result]:
        return lambda work: call_gathered(self.model, partial(function, work))


def language_model_scorer(model: Any, tokenizer: Any, max_length: int | None = None) -> Scorer:
    """Return the scorer of a model that is first checked not to see the tokens that it predicts."""
    if not model.config.is_encoder_decoder:
        require_causal(model)
    return LanguageModelScorer(model, tokenizer, max_length)


def in_turns(
    function: Callable[[Work | None], Result],
    works: Sequence[Work],
    tokens: Sequence[int],
    label: str,
    across_ranks: bool = True,
) -> list[Result]:
    """Return `function(work)` for each work, on every rank, with a progress bar that counts their `tokens`.

    In each turn the ranks take one work each, of like size. A rank that is left with none is given None.
    """
    rank, ranks = rank_and_size() if across_ranks else (0, 1)
    order = sorted(range(len(works)), key=lambda index: -tokens[index])
    found: dict[int, Result] = {}
    with tqdm(None, label, sum(tokens), leave=False, unit="token", unit_scale=True, delay=2, disable=bool(rank)) as bar:
        for start in range(0, len(order), ranks):
            if across_ranks:
                stopping_point()
            turn = order[start : start + ranks]
            if rank < len(turn):
                found[turn[rank]] = function(works[turn[rank]])
            else:
                function(None)
            bar.update(sum(tokens[index] for index in turn))
    if ranks > 1:
        found = {index: result for own in gathered(found) for index, result in own.items()}
    return [found[index] for index in range(len(works))]
