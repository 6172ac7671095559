"""The log-likelihoods of continuations after contexts, with each token that requests have in common computed once.

A context and its choices are one row, under a mask that hides the choices from each other. Rows that begin alike, as
with the same few-shot examples, go on from one cache. The head runs only where a token is predicted.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_lm.models.anatomy import virtual_tokens
from lightning_lm.models.batching import length_batches, right_padded
from lightning_lm.models.decoding import argmax
from lightning_lm.models.memory_budget import MemoryBudget
from lightning_lm.models.modes import device_of
from lightning_lm.models.prefix_trees import PrefixTree, Tokens, shared_prefixes
from lightning_lm.models.scoring import rows_per_pass
from lightning_lm.models.split_model import SplitModel, additive_mask, maskable_width, same_up_to_rounding

# More batches are divided into several jobs, so that ranks finish together and a progress bar moves.
_BATCHES_IN_JOB = 16


class Question(NamedTuple):
    """A context and the continuations that are scored after it. Each has one token or more."""

    context: tuple[int, ...]
    continuations: tuple[tuple[int, ...], ...]


class Scores(NamedTuple):
    """For each continuation: its summed log-probability, and whether each of its tokens was the likeliest."""

    log_p: np.ndarray
    is_greedy: np.ndarray


@dataclass(frozen=True)
class Row:
    """The continuations `members` of one question."""

    question: int
    members: list[int]
    context: Tokens
    tree: PrefixTree

    @property
    def length(self) -> int:
        return len(self.context) + len(self.tree.tokens)


@dataclass(frozen=True)
class Job:
    """Batches of rows, which all begin with the same `shared` tokens."""

    shared: int
    batches: list[list[Row]]

    @property
    def rows(self) -> list[Row]:
        return [row for batch in self.batches for row in batch]

    @property
    def tokens(self) -> int:
        return self.shared + sum(row.length - self.shared for row in self.rows)


class LikelihoodReader:
    """Use it inside `call_gathered`, with no gradients. A sharded model needs as many `passes` on every rank."""

    def __init__(self, model: SplitModel) -> None:
        self.model, self.device = model, device_of(model.model)
        self.budget = MemoryBudget(model)
        self.is_encoder_decoder = bool(model.model.config.is_encoder_decoder)
        # An encoder looks both ways, so its states of a prefix depend on what follows.
        self.shares_prefix = not self.is_encoder_decoder and self._cache_changes_nothing()
        self.widest_tree_row = maskable_width(model.model)
        if self.widest_tree_row and not self._mask_changes_nothing():
            self.widest_tree_row = 0

    def plan(self, questions: Sequence[Question]) -> list[Job]:
        tree_of = cache(PrefixTree)  # Many questions have the same choices, such as A to D.
        rows = [
            row
            for number, question in enumerate(questions)
            for row in self._rows(number, question, _in_token_order(question.continuations), tree_of)
        ]
        # A context's last token is never shared, since its state is read.
        beginnings = [row.context[:-1] if self.shares_prefix else () for row in rows]
        jobs = []
        for group in shared_prefixes(beginnings):
            own = [rows[index] for index in group.members]
            lengths = [row.length - group.length for row in own]
            # Each row gets a copy of the prefix's keys and values, which costs a fraction of the time of reading it.
            batches = length_batches(lengths, rows_per_pass(self.model.model, 1), row_cost=group.length // 8)
            for start in range(0, len(batches), _BATCHES_IN_JOB):
                chosen = batches[start : start + _BATCHES_IN_JOB]
                jobs.append(Job(group.length, [[own[index] for index in batch] for batch in chosen]))
        return jobs

    def passes(self, job: Job) -> int:
        return bool(job.shared) + sum(self.budget.passes(len(rows), *_sizes(rows, job.shared)) for rows in job.batches)

    def idle(self, passes: int) -> None:
        for _ in range(passes):
            self._states([Row(0, [], [0], PrefixTree([]))], 0, {})

    def score(self, job: Job) -> list[Scores]:
        """Return the scores of each of the job's `rows`."""
        shared, cached = job.shared, {}
        if shared:
            prefix = job.batches[0][0].context[:shared]
            [cached] = self.budget.map_alone(lambda one: [self._cache_of(one[0])], [prefix], shared, cached=shared)

        def scored(rows: Sequence[Row]) -> list[Scores]:
            return self._read(rows, *self._states(rows, shared, cached))

        return [one for rows in job.batches for one in self.budget.map_alone(scored, rows, *_sizes(rows, shared))]

    def _rows(self, number: int, question: Question, members: list[int], tree_of: Any) -> Iterator[Row]:
        """Yield one row for these continuations, or several where the model cannot take their tree."""
        row = Row(number, members, question.context, tree_of(tuple(question.continuations[at] for at in members)))
        if row.tree.is_chain or row.length <= self.widest_tree_row:
            yield row
            return
        for half in (members[: len(members) // 2], members[len(members) // 2 :]):
            yield from self._rows(number, question, half, tree_of)

    # Passes through the model.

    def _states(self, rows: Sequence[Row], shared: int, cached: dict[str, Any]) -> tuple[Tensor, list[int]]:
        """Return the rows' states, and the position at which each row's tree begins."""
        from lightning_lm.models.key_value_cache import copied_for

        if self.is_encoder_decoder:
            return self._decoder_states(rows), [1] * len(rows)
        # Padding on the right is out of a causal model's sight, so rows without branches need no mask.
        tokens, _ = right_padded([[*row.context[shared:], *row.tree.tokens] for row in rows])
        starts = [len(row.context) - shared for row in rows]
        inputs: dict[str, Any] = {"input_ids": tokens}
        if not all(row.tree.is_chain for row in rows):
            inputs |= self._tree_inputs(rows, starts, shared, tokens.shape[1])
        inputs = {name: value.to(self.device) for name, value in inputs.items()}
        inputs |= {"use_cache": bool(cached), **copied_for(cached, len(rows))}
        return self.model.last_states(tokens.shape[1] + 1 - min(starts), **inputs)[0], starts

    def _tree_inputs(self, rows: Sequence[Row], starts: list[int], shared: int, width: int) -> dict[str, Tensor]:
        allowed = np.tile(np.tri(width, shared + width, shared, dtype=bool), (len(rows), 1, 1))
        positions = np.tile(np.arange(shared, shared + width), (len(rows), 1))
        for index, (row, start) in enumerate(zip(rows, starts, strict=True)):
            end = start + len(row.tree.tokens)
            allowed[index, start:end, shared + start : shared + end] = row.tree.visible
            positions[index, start:end] = shared + start + np.array(row.tree.depths)
            positions[index, end:] = 0
        mask = additive_mask(torch.from_numpy(allowed).to(self.device)[:, None], self.model.model.dtype)
        return {"attention_mask": mask, "position_ids": torch.from_numpy(positions)}

    def _decoder_states(self, rows: Sequence[Row]) -> Tensor:
        model = self.model.model
        decoded, _ = right_padded([[model.config.decoder_start_token_id, *row.tree.tokens] for row in rows])
        contexts = list(dict.fromkeys(tuple(row.context) for row in rows))
        own = torch.tensor([contexts.index(tuple(row.context)) for row in rows], device=self.device)
        tokens, real = (tensor.long().to(self.device) for tensor in right_padded(contexts))
        inputs: dict[str, Any] = {"input_ids": tokens[own]}
        if not virtual_tokens(model):  # A wrapper adds those only on the way through the whole model.
            inputs = {"encoder_outputs": (model.get_encoder()(input_ids=tokens, attention_mask=real)[0][own],)}
        inputs |= {"attention_mask": real[own], "decoder_input_ids": decoded.to(self.device)}
        return self.model.states(**inputs, use_cache=False)[0]

    def _cache_of(self, prefix: Tokens) -> dict[str, Any]:
        from lightning_lm.models.key_value_cache import cache_argument

        tokens = right_padded([prefix])[0].to(self.device)
        return cache_argument(self.model.last_states(1, input_ids=tokens, use_cache=True)[1])

    def _read(self, rows: Sequence[Row], states: Tensor, starts: list[int]) -> list[Scores]:
        width = states.shape[1]
        places = [index * width + start + row.tree.reads for index, (row, start) in enumerate(zip(rows, starts))]  # noqa: B905
        distinct, state_of = np.unique(np.concatenate(places), return_inverse=True)
        targets = np.concatenate([row.tree.targets for row in rows])
        log_p, is_top = np.zeros(len(targets)), np.zeros(len(targets), bool)
        for part, logits in self.model.logit_chunks(states[distinct // width, distinct % width]):
            reads = (part.start <= state_of) & (state_of < part.stop)
            at, wanted = (torch.from_numpy(x).to(logits.device) for x in (state_of[reads] - part.start, targets[reads]))
            is_top[reads] = (argmax(logits)[at] == wanted).cpu().numpy()
            log_p[reads] = torch.log_softmax(logits, -1, out=logits)[at, wanted].cpu().numpy()
        ends = np.cumsum([len(row.tree.targets) for row in rows])[:-1]
        return [
            Scores(np.bincount(row.tree.owners, own_log_p), np.bincount(row.tree.owners, ~own_top) == 0)
            for row, own_log_p, own_top in zip(rows, np.split(log_p, ends), np.split(is_top, ends), strict=True)
        ]

    # What is tried once, since a wrapper may add tokens of its own, and a model may ignore a cache, mask or position.

    def _cache_changes_nothing(self) -> bool:
        rows = [Row(0, [], [3, 1, 4, 1, first], PrefixTree([rest])) for first, *rest in ([5, 9, 2, 7], [6, 5, 3, 7])]
        if not (cached := self._cache_of(rows[0].context[:4])):
            return False
        continued, alone = self._states(rows, 4, cached)[0], self._states(rows, 0, {})[0]
        return same_up_to_rounding(continued, alone[:, 4:], self.model)

    def _mask_changes_nothing(self) -> bool:
        context, wanted = [3, 1, 4, 1], [5, 9, 2, 6]
        hidden = [7, 8] * min(16, (self.widest_tree_row - 8) // 2)  # Long, so that a wrong position shows.
        shared = 2 * self.shares_prefix
        cached = self._cache_of(context[:shared]) if shared else {}
        alone = self._states([Row(0, [], context, PrefixTree([wanted]))], 0, {})[0]
        try:
            packed = self._states([Row(0, [], context, PrefixTree([hidden, wanted]))], shared, cached)[0]
        except (TypeError, ValueError, RuntimeError, IndexError):  # It takes no such mask.
            return False
        return bool(hidden) and same_up_to_rounding(packed[:, -3:], alone[:, -3:], self.model)


def _in_token_order(continuations: Sequence[tuple[int, ...]]) -> list[int]:
    return sorted(range(len(continuations)), key=lambda index: continuations[index])


def _sizes(rows: Sequence[Row], shared: int) -> tuple[int, int]:
    """Return the most tokens that one of these rows reads, and the most that it holds in a cache."""
    longest = max(row.length for row in rows)
    return longest - shared, longest if shared else 0
