"""The memorization probe: prompt a model with the start of each sequence, and score how it goes on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lightning_lm.data.tokenizers import decode
from lightning_lm.metrics import memorization
from lightning_lm.metrics.overlap import text_overlap
from lightning_lm.metrics.words import split_words
from lightning_lm.models.decoding import Sampling, continue_prompts
from lightning_lm.models.modes import device_of
from lightning_lm.models.scoring import score_tokens
from lightning_lm.models.sharding import call_gathered
from lightning_lm.models.split_model import SplitModel
from lightning_lm.training.ranks import map_in_batches

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

FIRST_TOKENS = 10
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
    """See `GenerationMetrics` for the settings. With several ranks, all call it with the same sequences."""

    prompt_length: int = 30
    continuation_length: int = 70
    batch_size: int = 64
    text_metrics: bool = True
    likelihood_metrics: bool = True
    tokens_as_words: bool = False
    sampling: Sampling = field(default_factory=Sampling)
    tries: int = 100
    tokenizer: PreTrainedTokenizerBase | None = None

    def __call__(self, model: SplitModel, sequences: Sequence[Sequence[int]]) -> list[Recitation]:
        windows = [list(sequence[: self.prompt_length + self.continuation_length]) for sequence in sequences]
        results = map_in_batches(lambda batch: self._teacher_forced(model, batch), windows, self.batch_size)
        if self.text_metrics:
            # Greedy decoding gives the source exactly when the argmax is right everywhere: only the rest is generated.
            failed = [result for result in results if result.generated != result.source]
            texts = map_in_batches(lambda batch: self.generate(model, batch), failed, self.batch_size)
            for result, generated in zip(failed, texts, strict=True):
                result.generated = generated
            overlaps = map_in_batches(lambda batch: list(map(self._text_scores, batch)), results, self.batch_size)
            for result, scores in zip(results, overlaps, strict=True):
                result.scores |= scores
        return results

    def generate(self, model: SplitModel, batch: Sequence[Recitation]) -> list[list[int]]:
        prompts = torch.tensor([result.prompt for result in batch], device=device_of(model.model))
        # The same length on every rank, whatever rows it has: a sharded model hangs otherwise.
        tokens = call_gathered(model.model, lambda: continue_prompts(model, prompts, self.continuation_length))
        return [row[: len(result.source)] for row, result in zip(tokens.tolist(), batch, strict=True)]

    def _teacher_forced(self, model: SplitModel, windows: Sequence[list[int]]) -> list[Recitation]:
        likelihoods = self.likelihood_metrics
        sampling = self.sampling if likelihoods else None
        scored = call_gathered(
            model.model,
            lambda: score_tokens(
                model, windows, argmax_from=self.prompt_length, log_p=likelihoods, standardized=True, sampling=sampling
            ),
        )
        results = []
        for window, tensors in zip(windows, scored, strict=True):
            prompt, source = window[: self.prompt_length], window[self.prompt_length :]
            by_token = {name: values.numpy() for name, values in tensors.items()}
            argmax = by_token["argmax"][-len(source) :]
            correct = argmax == source
            scores = _with_first_tokens(_match_scores(correct), _match_scores(correct[:FIRST_TOKENS]))
            if likelihoods:
                scores |= self._likelihood_scores(window, by_token)
            results.append(Recitation(prompt, source, argmax[: int(scores["matched_prefix"]) + 1].tolist(), scores))
        return results

    def _likelihood_scores(self, window: list[int], by_token: dict[str, np.ndarray]) -> dict[str, float]:
        def extraction(log_p: np.ndarray) -> dict[str, float]:
            total = float(log_p.sum(dtype=np.float64))
            within = memorization.extraction_within(total, self.tries)
            return {"extraction_probability": math.exp(total), f"extraction_within_{self.tries}": within}

        continuation = by_token["sampler_log_p"][self.prompt_length - 1 :]
        scores = _with_first_tokens(extraction(continuation), extraction(continuation[:FIRST_TOKENS]))
        scores["loss"] = -float(by_token["log_p"].mean(dtype=np.float64))
        if self.tokenizer is not None:
            scores["zlib_ratio"] = memorization.zlib_ratio(scores["loss"], decode(self.tokenizer, window))
        scores["min_k"] = memorization.min_k(by_token["log_p"])
        scores["min_k_plus_plus"] = memorization.min_k(by_token["standardized"])
        return scores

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
            return [f"#{token}" for token in tokens]  # Marked, or WordNet would find synonyms of numbers.
        return split_words(decode(self.tokenizer, tokens))


def _match_scores(correct: np.ndarray) -> dict[str, float]:
    return {
        "exact_match": float(correct.all()),
        "matched_prefix": float(memorization.matched_prefix(correct)),
        "teacher_forced_accuracy": float(correct.mean()),
    }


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
