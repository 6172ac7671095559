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
from lightning_lm.models.modes import evaluating
from lightning_lm.models.scoring import rows_per_pass
from lightning_lm.models.sharding import call_gathered
from lightning_lm.randomness import derive_seed
from lightning_lm.workflows.masked_diffusion import samplers
from lightning_lm.workflows.masked_diffusion.conditional_bound import DRAWS, lower_bound, maskings
from lightning_lm.workflows.masked_diffusion.denoiser import Denoiser
from lightning_lm.workflows.masked_diffusion.framing import Framer, Row, UnframedTokenizer
from lightning_lm.workflows.masked_diffusion.objective import Objective
from lightning_lm.workflows.masked_diffusion.passes import Passes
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


def _masked_states(passes: Passes, batch: Sequence[_Masked]) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return the states and the true tokens of the masked positions, and each row's mask."""
    tokens = torch.stack([one.row.tokens for one in batch])
    masked = torch.zeros_like(tokens, dtype=torch.bool)
    for own, one in zip(masked, batch, strict=True):
        own[one.row.span] = one.masked
    levels = torch.tensor([one.level for one in batch], dtype=torch.float64)
    states = passes.states(tokens.masked_fill(masked, passes.denoiser.mask_id), levels)
    return states[masked.to(passes.device)], tokens[masked].to(passes.device), [one.masked for one in batch]


@dataclass
class _RowStart:
    """The samplers' `Network` for the start of a row. What comes `after` is read, and is not filled in."""

    passes: Passes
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
        self,
        denoiser: Denoiser,
        objective: Objective,
        sampler: Sampler,
        tokenizer: Any,
        framer: Framer,
        turn_ends: Sequence[int] = (),
    ) -> None:
        self.denoiser, self.objective, self.sampler, self.framer = denoiser, objective, sampler, framer
        self.model: Any = denoiser.model
        self.turn_ends = turn_ends
        self.tokenizer: Any = UnframedTokenizer(tokenizer)
        self.max_length = framer.room - 1  # Unlike a causal model, this one has a place for the last token too.

    def loglikelihoods(self, questions: Sequence[Question], label: str) -> list[Scores]:
        rows = [self.framer.row(one.context, tokens) for one in questions for tokens in one.continuations]
        remaining = zip(self.bounds(rows, label), self.are_greedy(rows, label), strict=True)
        of_questions = [[next(remaining) for _ in question.continuations] for question in questions]
        return [Scores(*map(np.array, zip(*own, strict=True))) for own in of_questions]

    def complete(self, prompts: Sequence[Prompt], label: str) -> list[Completion]:
        written = zip(prompts, self.filled(prompts, label, may_stop=True), strict=True)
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

    def filled(self, prompts: Sequence[Prompt], label: str, may_stop: bool = False) -> list[list[int]]:
        """Return the `length` tokens that are written after each prompt. With `may_stop`, masks may follow an end."""
        asked = [(one, self.framer.row(one.tokens, [self.denoiser.mask_id] * one.length)) for one in prompts]
        # A prompt that samples is alone with its own generator, so that no text depends on the batches or the ranks.
        kinds = [
            (len(row.tokens), row.span.start, prompt.length, index if prompt.sampling.temperature else None)
            for index, (prompt, row) in enumerate(asked)
        ]
        jobs = _jobs(kinds, lambda kind: rows_per_pass(self.model, kind[0]))

        def write(passes: Passes, job: Sequence[tuple[Prompt, Row]]) -> list[list[int]]:
            return passes.map(partial(self._write, passes, may_stop), job, len(job[0][1].tokens))

        return self._in_turns(write, asked, jobs, [len(row.tokens) for _, row in asked], label)

    def _in_turns(
        self,
        function: Callable[[Passes, Sequence[Item]], list[Result]],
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
            passes = call_gathered(self.model, partial(Passes, self.denoiser))
            sizes = [sum(tokens[index] for index in job) for job in jobs]
            of_jobs = in_turns(lambda job: call_gathered(self.model, partial(work, job)), jobs, sizes, label)
        found: dict[int, Result] = {}
        for job, results in zip(jobs, of_jobs, strict=True):
            found |= zip(job, results, strict=True)
        return [found[index] for index in range(len(items))]

    def _bounds(self, draws: int, passes: Passes, rows: Sequence[Row]) -> list[float]:
        # Seeded by the context, so that a question's choices of one length are compared under the same masks.
        seeds = [derive_seed("masks", *row.tokens[: row.span.start].tolist()) for row in rows]
        ways = [maskings(self.objective, _length(row), seed, draws) for row, seed in zip(rows, seeds, strict=True)]
        noisy = [
            _Masked(row, masked, level)
            for row, own in zip(rows, ways, strict=True)
            for masked, level in zip(own.masked, own.levels.masked.tolist(), strict=True)
        ]
        remaining = iter(
            passes.map(lambda batch: passes.summaries_of(*_masked_states(passes, batch)), noisy, len(rows[0].tokens))
        )
        bounds = []
        for own in ways:
            summaries = torch.cat([next(remaining) for _ in own.masked], dim=1)
            bounds.append(lower_bound(self.objective, own, summaries, self.denoiser.real_tokens))
        return bounds

    def _are_greedy(self, passes: Passes, rows: Sequence[Row]) -> list[bool]:
        """Unmask the most confident token again and again. A row is given up at its first wrong one."""
        first, last = self.objective.schedule.ends
        masks = [torch.ones(_length(row), dtype=torch.bool) for row in rows]
        going = list(range(len(rows)))
        while going:
            levels = [min(max(float(masks[index].double().mean()), first), last) for index in going]
            noisy = [_Masked(rows[index], masks[index], level) for index, level in zip(going, levels, strict=True)]
            places = passes.map(
                lambda batch: passes.surest_of(*_masked_states(passes, batch)), noisy, len(rows[0].tokens)
            )
            right = [(index, place) for index, place in zip(going, places, strict=True) if place is not None]
            for index, place in right:
                masks[index][place] = False
            going = [index for index, _ in right if masks[index].any()]
        return [not masked.any() for masked in masks]

    def _write(self, passes: Passes, may_stop: bool, batch: Sequence[tuple[Prompt, Row]]) -> list[list[int]]:
        prompt, (tokens, span) = batch[0]
        sampler = self._sampler_for(prompt)
        after = tokens[span.stop :].to(passes.device)
        network = _RowStart(passes, after, self.denoiser.mask_id, self.denoiser.real_tokens)
        template = torch.stack([row.tokens[: span.stop] for _, row in batch]).to(passes.device)
        generator = torch.Generator().manual_seed(prompt.seed)
        filled = samplers.sample(
            network, self.objective.schedule, template, sampler, generator, start=self.framer.start
        )
        return filled.tokens[:, span].tolist()

    def _sampler_for(self, prompt: Prompt) -> Sampler:
        sampler = replace(self.sampler, sampling=prompt.sampling)
        if prompt.sampling.temperature == 0 and sampler.name != "confidence":  # The others unmask in a random order.
            return replace(sampler, name="confidence", steps=None)
        return sampler

    def _ends(self, prompt: Prompt) -> list[int]:
        """Return the end token, and each stop that is a special token, since that is in no text."""
        special = self.tokenizer.get_added_vocab()
        ends = [end_token(self.tokenizer), *self.turn_ends, *(special.get(stop) for stop in prompt.until)]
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
