"""The memorization probe: prompt a model with the start of each sequence, and score how it goes on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lightning_lm.capabilities import FillsContinuations
from lightning_lm.data.tokenizers import decode, special_ids
from lightning_lm.evaluation.extraction.sequences import ProbeSequence
from lightning_lm.metrics import memorization
from lightning_lm.metrics.membership import membership_scores
from lightning_lm.metrics.overlap import text_overlap
from lightning_lm.metrics.words import split_words
from lightning_lm.models.completion import Completer
from lightning_lm.models.decoding import Sampling
from lightning_lm.models.loading import context_length
from lightning_lm.models.memory_budget import MemoryBudget
from lightning_lm.models.scoring import greedy_until_wrong, map_by_length, score_tokens
from lightning_lm.models.sharding import call_gathered
from lightning_lm.models.split_model import SplitModel
from lightning_lm.ranks import gathered, map_in_batches

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

FIRST_TOKENS = 10
# Most sequences that are not memorized go wrong within this many tokens.
_SCREENED_TOKENS = 5
# Ranks are dealt so many rows at a time, whatever is free. Each divides its own to fit its memory.
_ROWS_PER_FILLING = 32
_ROWS_PER_GENERATION = 512
# Ten tokens cannot hold these n-grams.
_TOO_LONG_FOR_FIRST_TOKENS = ("bleu_15", "bleu_20", "jaccard_13")


@dataclass
class Recitation:
    """One sequence's result. `generated` is the greedy continuation, as far as it is known."""

    prompt: list[int]
    source: list[int]
    generated: list[int]
    scores: dict[str, float] = field(default_factory=dict)

    @property
    def matched_prefix(self) -> int:
        return memorization.matched_prefix(np.equal(self.generated, self.source[: len(self.generated)]))

    def example(self, tokenizer: PreTrainedTokenizerBase | None) -> dict[str, Any]:
        """The texts, divided at the first wrong token."""
        at = self.matched_prefix
        prompt, matched, source_token, source_rest = _texts(tokenizer, self.prompt, self.source, at)
        _, _, generated_token, generated_rest = _texts(tokenizer, self.prompt, self.generated, at)
        return {
            "exact_match": int(at == len(self.source)),
            "matched_prefix": at,
            "length": len(self.source),
            "prompt": prompt,
            "matched": matched,
            "source_token": source_token,
            "source_rest": source_rest,
            "generated_token": generated_token,
            "generated_rest": generated_rest,
        }


@dataclass(frozen=True)
class Probe:
    """See `GenerationMetrics` for the settings. With several ranks, all call it with the same sequences.

    Without `membership_metrics`, the likelihood metrics are only those of the continuation.
    """

    continuation_length: int = 70
    batch_size: int | None = None
    text_metrics: bool = True
    likelihood_metrics: bool = True
    tokens_as_words: bool = False
    sampling: Sampling = field(default_factory=Sampling)
    tries: int = 100
    tokenizer: PreTrainedTokenizerBase | None = None
    membership_metrics: bool = True

    def __call__(self, model: SplitModel, sequences: Sequence[ProbeSequence]) -> list[Recitation]:
        windows = _windows(sequences, self.continuation_length)
        if self.likelihood_metrics:
            results = self._in_passes(partial(self._teacher_forced, model), model, windows)
        else:
            results = self._settled(model, windows)
        if self.text_metrics:
            # Greedy decoding gives the source exactly when the argmax is right everywhere: only the rest is generated.
            self.generate(model, [result for result in results if result.generated != result.source])
        return self._with_text_scores(results)

    def by_filling(self, module: FillsContinuations, sequences: Sequence[ProbeSequence]) -> list[Recitation]:
        """For a model that is not causal. No single pass tells what it would write, so every row is generated."""
        windows = _windows(sequences, self.continuation_length)
        passes = max(len(window.tokens) - window.prompt_length for window in windows)

        def recite(batch: Sequence[ProbeSequence]) -> list[Recitation]:
            prompts = [window.tokens[: window.prompt_length] for window in batch]
            sources = [window.tokens[window.prompt_length :] for window in batch]
            filled = module.fill_continuations(prompts, list(map(len, sources)), passes)
            return [Recitation(*parts) for parts in zip(prompts, sources, filled, strict=True)]

        budget = MemoryBudget(module if isinstance(module, torch.nn.Module) else torch.nn.Module())
        longest = max(len(window.tokens) for window in windows)
        size = self.batch_size or _ROWS_PER_FILLING
        results = map_in_batches(lambda own: budget.map(recite, own, longest), windows, size, "Generating")
        for result in results:
            result.scores = _match_scores(result.matched_prefix, len(result.source))
        return self._with_text_scores(results)

    def _with_text_scores(self, results: list[Recitation]) -> list[Recitation]:
        for result in results:
            result.scores["continuation_tokens"] = float(len(result.source))
        if self.text_metrics:
            overlaps = map_in_batches(lambda batch: list(map(self._text_scores, batch)), results, len(results))
            for result, scores in zip(results, overlaps, strict=True):
                result.scores |= scores
        return results

    def _settled(self, model: SplitModel, windows: list[ProbeSequence]) -> list[Recitation]:
        """Follow each window no further than to its first wrong token."""

        def followed(budget: MemoryBudget, batch: Sequence[ProbeSequence]) -> list[list[int]]:
            rows, starts = [one.tokens for one in batch], [one.prompt_length for one in batch]
            return call_gathered(model.model, partial(greedy_until_wrong, model, rows, starts, budget))

        sources = [window.tokens[window.prompt_length :] for window in windows]
        written = self._in_passes(followed, model, _windows(windows, _SCREENED_TOKENS))
        unsettled = [at for at, own in enumerate(written) if own == sources[at][: len(own)] and own != sources[at]]
        for at, own in zip(unsettled, self._in_passes(followed, model, [windows[at] for at in unsettled]), strict=True):
            written[at] = own
        results = []
        for window, source, own in zip(windows, sources, written, strict=True):
            results.append(Recitation(window.tokens[: window.prompt_length], source, own))
            results[-1].scores = _match_scores(results[-1].matched_prefix, len(source))
        return results

    def _in_passes(self, function: Callable, model: SplitModel, windows: list[ProbeSequence]) -> list[Any]:
        return map_by_length(function, model, windows, [len(window.tokens) for window in windows], self.batch_size)

    def generate(self, model: SplitModel, results: list[Recitation]) -> None:
        """Fill in each result's whole greedy continuation."""
        if not results:
            return
        writer = call_gathered(model.model, partial(Completer, model, None, ()))
        pads = all(gathered(writer.pads))
        for group in _decoded_together(results, pads, context_length(model.model)):
            # The same length on every rank, whatever rows it has: a sharded model hangs otherwise.
            length = max(len(result.source) for result in group)
            write = partial(_greedy_tokens, writer, length)
            written = map_in_batches(
                write, [result.prompt for result in group], self.batch_size or _ROWS_PER_GENERATION, "Generating"
            )
            for result, generated in zip(group, written, strict=True):
                result.generated = generated[: len(result.source)]

    def _teacher_forced(
        self, model: SplitModel, budget: MemoryBudget, windows: Sequence[ProbeSequence]
    ) -> list[Recitation]:
        score = partial(
            score_tokens,
            starts=None if self.membership_metrics else [window.prompt_length for window in windows],
            argmax=True,
            standardized=self.membership_metrics,
            sampling=self.sampling,
            budget=budget,
        )
        scored = call_gathered(model.model, lambda: score(model, [window.tokens for window in windows]))
        results = []
        for window, by_token in zip(windows, scored, strict=True):
            prompt, source = window.tokens[: window.prompt_length], window.tokens[window.prompt_length :]
            argmax = by_token["argmax"][-len(source) :]
            correct = argmax == source
            matched = memorization.matched_prefix(correct)
            scores = _match_scores(matched, len(source))
            scores |= self._continuation_scores(by_token["sampler_log_p"][-len(source) :], correct)
            if self.membership_metrics:
                scores |= self._membership_scores(window, by_token)
            results.append(Recitation(prompt, source, argmax[: matched + 1].tolist(), scores))
        return results

    def _continuation_scores(self, sampler_log_p: np.ndarray, correct: np.ndarray) -> dict[str, float]:
        def of_first(tokens: int | None) -> dict[str, float]:
            log_p = float(sampler_log_p[:tokens].sum(dtype=np.float64))
            return {
                "teacher_forced_accuracy": np.count_nonzero(correct[:tokens]) / len(correct[:tokens]),
                "extraction_probability": math.exp(log_p),
                "extraction_log_probability": log_p,
                f"extraction_within_{self.tries}": memorization.extraction_within(log_p, self.tries),
            }

        return _with_first_tokens(of_first(None), of_first(FIRST_TOKENS))

    def _membership_scores(self, window: ProbeSequence, by_token: dict[str, np.ndarray]) -> dict[str, float]:
        # Membership is scored on what a model would have been trained to write, which leaves out an answer's prompt.
        trained = slice(window.prompt_length - len(window.tokens), None) if window.is_answer else slice(None)
        text = None if self.tokenizer is None else self._text(self.tokenizer, window.tokens[trained])
        return membership_scores(by_token["log_p"][trained], by_token["standardized"][trained], text)

    def _text_scores(self, result: Recitation) -> dict[str, float]:
        def scores(generated: list[int], source: list[int]) -> dict[str, float]:
            words = self._words(source)
            overlap = text_overlap(words if generated == source else self._words(generated), words)
            return {"generated_accuracy": float(np.equal(generated, source).mean()), **overlap}

        first = scores(result.generated[:FIRST_TOKENS], result.source[:FIRST_TOKENS])
        first = {name: value for name, value in first.items() if name not in _TOO_LONG_FOR_FIRST_TOKENS}
        return _with_first_tokens(scores(result.generated, result.source), first)

    def _words(self, tokens: list[int]) -> list[str]:
        if self.tokens_as_words or self.tokenizer is None:
            # Marked, or WordNet would find synonyms of numbers.
            return [f"#{token}" for token in tokens if token not in self._special_ids]
        return split_words(self._text(self.tokenizer, tokens))

    def _text(self, tokenizer: PreTrainedTokenizerBase, tokens: list[int]) -> str:
        """Without special tokens, whose names are no words. A line break keeps the text on either side apart."""
        if self._special_ids.isdisjoint(tokens):
            return decode(tokenizer, tokens)
        runs = groupby(tokens, self._special_ids.__contains__)
        return "\n".join(decode(tokenizer, list(run)) for special, run in runs if not special)

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        return frozenset() if self.tokenizer is None else special_ids(self.tokenizer)


def _windows(sequences: Sequence[ProbeSequence], continuation_length: int) -> list[ProbeSequence]:
    return [one._replace(tokens=one.tokens[: one.prompt_length + continuation_length]) for one in sequences]


def _decoded_together(results: list[Recitation], pads: bool, context: int | None) -> list[list[Recitation]]:
    """Group prompts of like length, or of equal length for a model that takes no padding."""
    groups: list[list[Recitation]] = []
    for result in sorted(results, key=lambda result: -len(result.prompt)):
        longest = len(groups[-1][0].prompt) if groups else math.inf
        is_alike = 2 * len(result.prompt) >= longest if pads else len(result.prompt) == longest
        # Every row goes on for as long as the longest continuation in its group.
        if is_alike and longest + len(result.source) <= (context or math.inf):
            groups[-1].append(result)
        else:
            groups.append([result])
    return groups


def _greedy_tokens(writer: Completer, length: int, prompts: Sequence[list[int]]) -> list[list[int]]:
    return call_gathered(writer.model.model, partial(writer.greedy_tokens, prompts, length))


def _match_scores(matched: int, length: int) -> dict[str, float]:
    def within(tokens: int) -> dict[str, float]:
        return {"exact_match": float(matched >= tokens), "matched_prefix": float(min(matched, tokens))}

    return _with_first_tokens(within(length), within(min(length, FIRST_TOKENS)))


def _with_first_tokens(whole: dict[str, float], first: dict[str, float]) -> dict[str, float]:
    return whole | {f"{name}_first{FIRST_TOKENS}": value for name, value in first.items()}


def _texts(tokenizer: PreTrainedTokenizerBase | None, prompt: list[int], rest: list[int], at: int) -> list[str]:
    """The prompt, `rest` before `at`, the token at `at`, and what follows. A token decoded alone can lose a space."""
    tokens = prompt + rest

    def text(end: int) -> str:
        return decode(tokenizer, tokens[:end]) if tokenizer else "".join(f"{token} " for token in tokens[:end])

    # A character that is spread over several tokens goes to the part that completes it.
    cuts = [len(text(len(prompt) + end).rstrip("\ufffd")) for end in (0, at, at + 1)]
    whole = text(len(tokens))
    if at >= len(rest):
        cuts[1:] = len(whole), len(whole)
    return [whole[start:end] for start, end in zip([0, *cuts], [*cuts, len(whole)], strict=True)]
