"""A diffusion model's answers to tasks: a bound on each continuation's likelihood, and written text."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from lightning_lm.data.tokenizers import end_token
from lightning_lm.errors import UserError
from lightning_lm.evaluation.scorer import in_turns
from lightning_lm.models.completion import Completion, Prompt, completion
from lightning_lm.models.likelihood import Question, Scores
from lightning_lm.models.memory_budget import MemoryBudget
from lightning_lm.models.modes import device_of, evaluating
from lightning_lm.models.scoring import rows_per_pass
from lightning_lm.models.sharding import call_gathered
from lightning_lm.randomness import derive_seed
from lightning_lm.workflows.masked_diffusion import samplers
from lightning_lm.workflows.masked_diffusion.conditional_bound import DRAWS, lower_bound, maskings
from lightning_lm.workflows.masked_diffusion.denoiser import Denoiser
from lightning_lm.workflows.masked_diffusion.framing import Framer, Row, UnframedTokenizer
from lightning_lm.workflows.masked_diffusion.objective import Objective
from lightning_lm.workflows.masked_diffusion.samplers import Sampler

Item = TypeVar("Item")
Result = TypeVar("Result")

# More batches are divided into several jobs, so that ranks finish together and a progress bar moves.
_BATCHES_IN_JOB = 16


class _Masked(NamedTuple):
    """A row with some of its span masked, at the level m(t)."""

    row: Row
    masked: Tensor
    level: float


class _Passes:
    """The network's passes in one evaluation. With a sharded model, a rank that is done idles until all are."""

    def __init__(self, denoiser: Denoiser) -> None:
        self.denoiser, self.device = denoiser, device_of(denoiser.model)
        self.budget = MemoryBudget(denoiser.model)

    def states(self, tokens: Tensor, levels: Tensor) -> Tensor:
        self.budget.from_each_rank(True)
        return self.denoiser.states(tokens.to(self.device), levels)

    def finish(self) -> None:
        while any(self.budget.from_each_rank(False)):
            self.denoiser.states(torch.full((1, 2), self.denoiser.mask_id, device=self.device), torch.zeros(1))

    def map(
        self, function: Callable[[Sequence[Item]], Iterable[Result]], items: Sequence[Item], width: int
    ) -> list[Result]:
        size = rows_per_pass(self.denoiser.model, width)
        batches = (items[at : at + size] for at in range(0, len(items), size))
        return [result for batch in batches for result in self.budget.map_alone(function, batch, width)]

    def summaries(self, batch: Sequence[_Masked]) -> Iterable[Tensor]:
        """Return each row's `logit_summaries`."""
        states, targets = self._masked_states(batch)
        summaries = self.denoiser.logit_summaries(states, targets, len(targets))
        return summaries.cpu().split([int(one.masked.sum()) for one in batch], dim=1)

    def surest(self, batch: Sequence[_Masked]) -> Iterable[int | None]:
        """Return the place in each span of the masked token that the model is surest of, or None if it is wrong."""
        states, targets = self._masked_states(batch)
        best = [logits.log_softmax(-1).max(-1) for logits in self.denoiser.logit_chunks(states)]
        counts = [int(one.masked.sum()) for one in batch]
        confidences = torch.cat([own.values for own in best]).cpu().split(counts)
        hits = (torch.cat([own.indices for own in best]) == targets).cpu().split(counts)
        places = []
        for one, confidence, hit in zip(batch, confidences, hits, strict=True):
            chosen = int(confidence.argmax())
            places.append(int(one.masked.nonzero()[chosen]) if hit[chosen] else None)
        return places

    def _masked_states(self, batch: Sequence[_Masked]) -> tuple[Tensor, Tensor]:
        tokens = torch.stack([one.row.tokens for one in batch])
        masked = torch.zeros_like(tokens, dtype=torch.bool)
        for own, one in zip(masked, batch, strict=True):
            own[one.row.span] = one.masked
        levels = torch.tensor([one.level for one in batch], dtype=torch.float64)
        states = self.states(tokens.masked_fill(masked, self.denoiser.mask_id), levels)
        return states[masked.to(self.device)], tokens[masked].to(self.device)


@dataclass
class _RowStart:
    """The samplers' `Network` for the start of a row. What comes `after` is read, and is not filled in."""

    passes: _Passes
    after: Tensor
    mask_id: int
    real_tokens: int

    def states(self, tokens: Tensor, levels: Tensor, segments: None) -> Tensor:
        whole = torch.cat([tokens, self.after.expand(len(tokens), -1)], dim=1)
        return self.passes.states(whole, levels)[:, : tokens.shape[1]]

    def logit_chunks(self, states: Tensor) -> Iterable[Tensor]:
        return self.passes.denoiser.logit_chunks(states)


class DiffusionScorer:
    """The `Scorer` of a masked diffusion model. Its log-likelihoods are lower bounds."""

    is_encoder_decoder, gives_bounds = False, True

    def __init__(
        self, denoiser: Denoiser, objective: Objective, sampler: Sampler, tokenizer: Any, framer: Framer
    ) -> None:
        self.denoiser, self.objective, self.sampler, self.framer = denoiser, objective, sampler, framer
        self.model: Any = denoiser.model
        self.tokenizer: Any = UnframedTokenizer(tokenizer)
        self.max_length = framer.room - 1  # Unlike a causal model, this one has a place for the last token too.

    def loglikelihoods(self, questions: Sequence[Question], label: str) -> list[Scores]:
        rows = [self.framer.row(one.context, tokens) for one in questions for tokens in one.continuations]
        remaining = zip(self.bounds(rows, label), self.are_greedy(rows, label), strict=True)
        of_questions = [[next(remaining) for _ in question.continuations] for question in questions]
        return [Scores(*map(np.array, zip(*own, strict=True))) for own in of_questions]

    def complete(self, prompts: Sequence[Prompt], label: str) -> list[Completion]:
        written = zip(prompts, self.filled(prompts, label), strict=True)
        return [completion(prompt, tokens, self.tokenizer, self._ends(prompt)) for prompt, tokens in written]

    def bounds(self, rows: Sequence[Row], label: str, draws: int = DRAWS) -> list[float]:
        """Return a lower bound on the log-likelihood of each row's span, from about `draws` passes."""
        widths = [len(row.tokens) for row in rows]
        jobs = _jobs(widths, lambda width: _BATCHES_IN_JOB * rows_per_pass(self.model, width) // draws)
        found = self._in_turns(partial(self._bounds, draws), rows, jobs, widths, label)
        if any(map(math.isnan, found)):
            raise UserError(f"The model gave NaN logits on {label}, so it has no result. Try it in float32.")
        return found

    def are_greedy(self, rows: Sequence[Row], label: str) -> list[bool]:
        """Return whether filling each row's span, the most confident token first, gives its tokens."""
        widths = [len(row.tokens) for row in rows]
        jobs = _jobs(widths, lambda width: _BATCHES_IN_JOB * rows_per_pass(self.model, width))
        return self._in_turns(self._are_greedy, rows, jobs, widths, label)

    def filled(self, prompts: Sequence[Prompt], label: str) -> list[list[int]]:
        """Return all `length` tokens that are written after each prompt."""
        asked = [(one, self.framer.row(one.tokens, [self.denoiser.mask_id] * one.length)) for one in prompts]
        # A prompt that samples is alone with its own generator, so that no text depends on the batches or the ranks.
        kinds = [
            (len(row.tokens), row.span.start, prompt.length, index if prompt.sampling.temperature else None)
            for index, (prompt, row) in enumerate(asked)
        ]
        jobs = _jobs(kinds, lambda kind: rows_per_pass(self.model, kind[0]))

        def write(passes: _Passes, job: Sequence[tuple[Prompt, Row]]) -> list[list[int]]:
            return passes.map(partial(self._write, passes), job, len(job[0][1].tokens))

        return self._in_turns(write, asked, jobs, [len(row.tokens) for _, row in asked], label)

    def _in_turns(
        self,
        function: Callable[[_Passes, Sequence[Item]], list[Result]],
        items: Sequence[Item],
        jobs: list[list[int]],
        tokens: list[int],
        label: str,
    ) -> list[Result]:
        def work(job: list[int] | None) -> list[Result]:
            results = function(passes, [items[index] for index in job]) if job else []
            passes.finish()
            return results

        with evaluating(self.model):
            passes = call_gathered(self.model, partial(_Passes, self.denoiser))
            sizes = [sum(tokens[index] for index in job) for job in jobs]
            of_jobs = in_turns(lambda job: call_gathered(self.model, partial(work, job)), jobs, sizes, label)
        found: dict[int, Result] = {}
        for job, results in zip(jobs, of_jobs, strict=True):
            found |= zip(job, results, strict=True)
        return [found[index] for index in range(len(items))]

    def _bounds(self, draws: int, passes: _Passes, rows: Sequence[Row]) -> list[float]:
        # Seeded by the context, so that a question's choices of one length are compared under the same masks.
        seeds = [derive_seed("masks", *row.tokens[: row.span.start].tolist()) for row in rows]
        ways = [maskings(self.objective, _length(row), seed, draws) for row, seed in zip(rows, seeds, strict=True)]
        noisy = [
            _Masked(row, masked, level)
            for row, own in zip(rows, ways, strict=True)
            for masked, level in zip(own.masked, own.levels.masked.tolist(), strict=True)
        ]
        remaining = iter(passes.map(passes.summaries, noisy, len(rows[0].tokens)))
        bounds = []
        for own in ways:
            summaries = torch.cat([next(remaining) for _ in own.masked], dim=1)
            bounds.append(lower_bound(self.objective, own, summaries, self.denoiser.real_tokens))
        return bounds

    def _are_greedy(self, passes: _Passes, rows: Sequence[Row]) -> list[bool]:
        """Unmask the most confident token again and again. A row is given up at its first wrong one."""
        first, last = self.objective.schedule.ends
        masks = [torch.ones(_length(row), dtype=torch.bool) for row in rows]
        going = list(range(len(rows)))
        while going:
            levels = [min(max(float(masks[index].double().mean()), first), last) for index in going]
            noisy = [_Masked(rows[index], masks[index], level) for index, level in zip(going, levels, strict=True)]
            places = passes.map(passes.surest, noisy, len(rows[0].tokens))
            right = [(index, place) for index, place in zip(going, places, strict=True) if place is not None]
            for index, place in right:
                masks[index][place] = False
            going = [index for index, _ in right if masks[index].any()]
        return [not masked.any() for masked in masks]

    def _write(self, passes: _Passes, batch: Sequence[tuple[Prompt, Row]]) -> list[list[int]]:
        prompt, (tokens, span) = batch[0]
        sampler = replace(self.sampler, sampling=prompt.sampling)
        if prompt.sampling.temperature == 0 and sampler.name != "confidence":  # The others unmask in a random order.
            sampler = replace(sampler, name="confidence", steps=None)
        after = tokens[span.stop :].to(passes.device)
        network = _RowStart(passes, after, self.denoiser.mask_id, self.denoiser.real_tokens)
        template = torch.stack([row.tokens[: span.stop] for _, row in batch]).to(passes.device)
        generator = torch.Generator().manual_seed(prompt.seed)
        filled = samplers.sample(
            network, self.objective.schedule, template, sampler, generator, start=self.framer.start
        )
        return filled.tokens[:, span].tolist()

    def _ends(self, prompt: Prompt) -> list[int]:
        """Return the end token, and each stop that is a special token, since that is in no text."""
        special = self.tokenizer.get_added_vocab()
        ends = [end_token(self.tokenizer), *(special.get(stop) for stop in prompt.until)]
        return [token for token in ends if token is not None]


def _length(row: Row) -> int:
    return row.span.stop - row.span.start


def _jobs(kinds: Sequence[Hashable], size_of: Callable[[Any], int]) -> list[list[int]]:
    """Return the indices in groups of one kind, so that no row is padded for another's sake."""
    by_kind = defaultdict(list)
    for index, kind in enumerate(kinds):
        by_kind[kind].append(index)
    jobs = []
    for kind, indices in by_kind.items():
        size = max(1, size_of(kind))
        jobs += [indices[at : at + size] for at in range(0, len(indices), size)]
    return jobs
