"""MMLU by lm-evaluation-harness's protocol: the log-probabilities of " A" to " D" after a few solved examples.

It departs from it in one default: a prompt that is too long loses examples, where the harness cuts it from the left.
A prompt that is cut keeps its start token and the opening of its chat turn, which the harness cuts off.
The categories are the authors', with anatomy in "other" and not in "stem".
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import eq
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from lightning_lm.data.cache import digest
from lightning_lm.data.conversations.chat_format import ChatFormat, marker_template
from lightning_lm.data.mmlu_subjects import CATEGORIES, CATEGORY_OF
from lightning_lm.errors import UserError, require_at_least, require_choice
from lightning_lm.evaluation import next_token
from lightning_lm.evaluation.mmlu import questions as mmlu
from lightning_lm.evaluation.mmlu.questions import LETTERS, Split
from lightning_lm.evaluation.scorer import CHAT_DATE, LanguageModelScorer
from lightning_lm.metrics.calibration import reliability
from lightning_lm.metrics.intervals import unanimous_standard_error
from lightning_lm.metrics.memorization import matched_prefix
from lightning_lm.models.likelihood import Question
from lightning_lm.models.loading import prompt_limit
from lightning_lm.randomness import numpy_rng

Chat = Literal["none", "template", "markers"]
LongPrompts = Literal["drop_examples", "cut_left"]

_LEAD_IN = "The answer is:"


@dataclass(frozen=True)
class Protocol:
    """The `MMLU` callback's arguments of the same names."""

    data: str | Path = mmlu.HUB_SOURCE
    subjects: Sequence[str] | None = None
    sample_size: int | None = None
    split: Split = "test"
    shots: int = 5
    chat_format: Chat = "none"
    long_prompts: LongPrompts = "drop_examples"
    max_length: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, kind in (("split", Split), ("chat_format", Chat), ("long_prompts", LongPrompts)):
            require_choice(name, getattr(self, name), get_args(kind))
        require_at_least(0, shots=self.shots)
        require_at_least(2, sample_size=self.sample_size, max_length=self.max_length)
        if isinstance(self.subjects, str):
            raise UserError(f"subjects={self.subjects!r}: expected a list, such as ['anatomy', 'virology'].")


class Exam:
    """The questions, read and checked at once. Their prompts are made for the first model that sits it."""

    def __init__(self, protocol: Protocol) -> None:
        self.protocol = protocol
        by_subject = mmlu.read_questions(protocol.data, protocol.split, protocol.subjects)
        self.examples = mmlu.read_questions(protocol.data, "dev", list(by_subject)) if protocol.shots else {}
        for subject, examples in self.examples.items():
            if len(examples) < protocol.shots:
                raise UserError(f"shots={protocol.shots}: {subject} has only {len(examples)} examples. Lower it.")
        questions = [question for own in by_subject.values() for question in own]
        chosen = numpy_rng(protocol.seed, "mmlu").permutation(len(questions))[: protocol.sample_size]
        self.questions = [questions[index] for index in sorted(chosen)]
        self.shots: list[int] = []
        self.notes: list[str] = []
        self._prompts: list[np.ndarray] = []
        self._answers: list[list[int]] = []
        self._tokenizer: Any = None

    @property
    def fingerprint(self) -> str:
        """Equal for two exams whose results can be compared question by question."""
        settings = [getattr(self.protocol, name) for name in ("shots", "chat_format", "long_prompts", "max_length")]
        return digest(settings, [[question.subject, str(question), question.answer] for question in self.questions])

    def prepare(self, model: Any, tokenizer: Any) -> None:
        protocol, chat, self._tokenizer = self.protocol, self._chat_format(tokenizer), tokenizer
        ending = "Answer:" if chat is None else _LEAD_IN
        self._answers = [next_token.continuation_tokens(model, tokenizer, ending, f" {letter}") for letter in LETTERS]
        unknown = {tokenizer.unk_token_id} - {tokenizer.eos_token_id}
        unspelled = any(not tokens or unknown.intersection(tokens) for tokens in self._answers)
        if unspelled or len({tuple(tokens) for tokens in self._answers}) < len(LETTERS):
            raise UserError("The tokenizer cannot tell the letters A to D apart, so the model cannot answer.")
        spelled = 0 if model.config.is_encoder_decoder else max(map(len, self._answers)) - 1
        limit = prompt_limit(model, tokenizer, protocol.max_length) - spelled

        def wrapped(texts: list[str]) -> list[list[int]]:
            if chat is None:
                return next_token.encode_prompts(model, tokenizer, texts)
            end = [tokenizer.eos_token_id] * bool(model.config.is_encoder_decoder)
            return [chat.begun_answer([{"role": "user", "content": text}], _LEAD_IN) + end for text in texts]

        def encoded(indices: Sequence[int], shots: int) -> list[list[int]]:
            asked = [self.questions[index] for index in indices]
            return wrapped([mmlu.few_shot_prompt(one, self.examples.get(one.subject, [])[:shots]) for one in asked])

        opening, closing = _frame(*wrapped(["a\nAnswer:", "The\nAnswer:"]))
        if limit <= opening + closing:
            raise UserError(
                f"MMLU's prompts may have {limit} tokens, and {opening + closing} go to what opens and closes each, "
                "which leaves nothing of a question. Raise max_length."
            )

        prompts: dict[int, np.ndarray] = {}
        self.shots, cut = [protocol.shots] * len(self.questions), 0
        for shots in range(protocol.shots, -1, -1):
            waiting = [index for index in range(len(self.questions)) if index not in prompts]
            for start in range(0, len(waiting), 512):
                indices = waiting[start : start + 512]
                for index, tokens in zip(indices, encoded(indices, shots), strict=True):
                    if len(tokens) <= limit or shots == 0 or protocol.long_prompts == "cut_left":
                        kept = tokens[:opening] + tokens[opening:][opening - limit :]
                        prompts[index], self.shots[index] = np.array(kept, np.int32), shots
                        cut += len(tokens) > limit
        self._prompts = [prompts[index] for index in range(len(prompts))]
        counts = {"have fewer examples": sum(n < protocol.shots for n in self.shots), "are cut from the left": cut}
        self.notes = [f"MMLU: {n:,} prompts {what}, to fit {limit:,} tokens." for what, n in counts.items() if n]

    def requests(self) -> list[Question]:
        """Return each prepared prompt with the four letters, in tokens."""
        letters = tuple(map(tuple, self._answers))
        return [Question(tuple(prompt.tolist()), letters) for prompt in self._prompts]

    def loglikelihoods(self, model: Any) -> np.ndarray:
        """Return [questions, 4] of them. With several ranks, all call together."""
        scores = LanguageModelScorer(model, self._tokenizer).loglikelihoods(self.requests(), "MMLU")
        return np.stack([one.log_p for one in scores])

    def correct(self, loglikelihoods: np.ndarray) -> np.ndarray:
        return loglikelihoods.argmax(1) == [question.answer for question in self.questions]

    def groups(self) -> dict[str, list[int]]:
        """The questions of "accuracy" (all), of each category, and of each subject."""
        groups: dict[str, list[int]] = {name: [] for name in ("accuracy", *CATEGORIES)}
        for index, question in enumerate(self.questions):
            for name in filter(None, ("accuracy", CATEGORY_OF.get(question.subject), question.subject)):
                groups.setdefault(name, []).append(index)
        return {name: indices for name, indices in groups.items() if indices}

    def metrics(self, loglikelihoods: np.ndarray, correct_before: np.ndarray | None = None) -> dict[str, float]:
        """Means over questions. The change from `correct_before` is paired, question by question."""
        correct = self.correct(loglikelihoods)
        shares = np.exp(loglikelihoods - loglikelihoods.max(1, keepdims=True))
        metrics = {"questions": float(len(correct)), "calibration_error": reliability(1 / shares.sum(1), correct).error}
        for name, indices in self.groups().items():
            metrics.update(_mean_with_error(name, correct[indices]))
        if correct_before is not None:
            metrics["accuracy_before"] = float(correct_before.mean())
            metrics.update(_mean_with_error("change", correct.astype(int) - correct_before))
        return {f"mmlu/{name}": value for name, value in metrics.items()}

    def rows(self, loglikelihoods: np.ndarray) -> list[dict[str, Any]]:
        return [
            {"subject": question.subject, "index": question.index, "answer": question.answer}
            | {"prediction": int(own.argmax()), "loglikelihoods": own.tolist(), "shots": shots}
            for question, own, shots in zip(self.questions, loglikelihoods, self.shots, strict=True)
        ]

    def _chat_format(self, tokenizer: Any) -> ChatFormat | None:
        if self.protocol.chat_format == "template" and not tokenizer.chat_template:
            raise UserError("chat_format='template', but the tokenizer has no chat template. Use 'markers' or 'none'.")
        template = marker_template(tokenizer) if self.protocol.chat_format == "markers" else None
        return None if self.protocol.chat_format == "none" else ChatFormat(tokenizer, template, CHAT_DATE)


def _mean_with_error(name: str, values: np.ndarray) -> Iterator[tuple[str, float]]:
    yield name, float(values.mean())
    if values.min() == values.max():  # With all right or all wrong, their own spread says nothing.
        yield f"{name}_standard_error", unanimous_standard_error(len(values))
    else:
        yield f"{name}_standard_error", float(values.std(ddof=1) / math.sqrt(len(values)))


def _frame(one: list[int], other: list[int]) -> tuple[int, int]:
    """Return how many tokens two prompts of different texts share at their start, and at their end."""
    return matched_prefix(list(map(eq, one, other))), matched_prefix(list(map(eq, one[::-1], other[::-1])))
