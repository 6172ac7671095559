"""A model's greedy answers, and each answer's scores: the probe's, and those that need no probe.

A higher score means less certain. All are of the answer's own tokens, from the raw logits.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm.auto import tqdm

from lightning_lm.data import tokenizers
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.metrics.answers import answer_scores
from lightning_lm.metrics.words import space_between
from lightning_lm.models.completion import Completer, Prompt, completion, end_tokens
from lightning_lm.models.modes import evaluating
from lightning_lm.models.split_model import SplitModel
from lightning_lm.workflows.distance_head.decisions.prompt_files import Asked
from lightning_lm.workflows.distance_head.scoring import window_scores
from lightning_lm.workflows.distance_head.windows import Window

POOLINGS: dict[str, Callable[[np.ndarray], Any]] = {
    "probe_sum": np.sum,
    "probe_mean": np.mean,
    "probe_max": np.max,
    "probe_q75": partial(np.quantile, q=0.75),
}
BASELINES = ("sequence_probability", "perplexity", "mean_entropy", "length")
_ANSWERS_AT_ONCE = 256
_CLOSING_MARK = re.compile(r"[.,;:!?)\]](?!\d)")


@dataclass(frozen=True)
class Answering:
    """How answers are written: greedily, for up to `length` tokens, and up to the first of `until`."""

    length: int = 32
    until: Sequence[str] = ("\n",)

    def __post_init__(self) -> None:
        require_at_least(1, answer_length=self.length)
        if isinstance(self.until, str) or not all(self.until):
            raise UserError(f"until={self.until!r}: expected a list of texts, of which none is empty.")
        object.__setattr__(self, "until", tuple(self.until))

    def __str__(self) -> str:
        return f"greedy answers of up to {self.length} tokens that end at {' or '.join(map(repr, self.until))}"


class Answer(NamedTuple):
    text: str
    tokens: list[int]


def prompt_tokens(tokenizer: Any, asked: Asked) -> list[int]:
    # A space belongs to the word that follows it.
    tokens = tokenizers.encode_prompt(tokenizer, asked.prompt.rstrip(" "), asked.place)
    if not tokens:
        raise UserError(f"{asked.place} is empty: expected something to answer.")
    return tokenizers.start_tokens(tokenizer) + tokens


def given_answer(tokenizer: Any, asked: Asked) -> Answer:
    if not (text := asked.answer) or not text.strip():
        raise UserError(f"{asked.place} has an empty answer, which has no token to score.")
    is_apart = text[0].isspace() or asked.prompt.rstrip(" ")[-1].isspace()
    if asked.prompt.endswith(" "):  # `prompt_tokens` has left it out.
        space = "" if is_apart else " "
    else:
        space = "" if is_apart or _CLOSING_MARK.match(text) else space_between(asked.prompt, text)
    return Answer(text.strip(), tokenizers.encode_prompt(tokenizer, space + text, asked.place))


def require_room(asked: Asked, prompt: Sequence[int], length: int, context: int | None) -> None:
    if context and len(prompt) + length - 1 > context:
        raise UserError(
            f"{asked.place} has {len(prompt):,} tokens, and with {length:,} of an answer does not fit the model's "
            f"{context:,}. Shorten it, or the answer."
        )


def written_answers(
    model: SplitModel, tokenizer: Any, prompts: Sequence[list[int]], answering: Answering, label: str
) -> list[Answer]:
    """Return each prompt's answer. A token that ends it counts, unless that token begins something else."""
    ends, found = end_tokens(model.model, tokenizer), {}
    requests = [Prompt(tuple(tokens), answering.length, tuple(answering.until), skips_space=True) for tokens in prompts]
    with evaluating(model.model), tqdm(None, label, len(prompts), unit=" answers", delay=2, leave=False) as bar:
        completer = Completer(model, tokenizer, ends)
        for members in completer.batches(requests):
            batch = [requests[index] for index in members]
            for index, (done, tokens) in zip(members, completer.complete_with_tokens(batch), strict=True):
                adds_nothing = completion(requests[index], tokens[:-1], tokenizer, ends).text == done.text
                is_end = tokens[-1] in ends or not tokenizers.decode(tokenizer, tokens[-1:]).strip()
                is_beyond = done.stopped and adds_nothing and not is_end and len(tokens) > 1
                found[index] = Answer(done.text.strip(), tokens[:-1] if is_beyond else tokens)
            bar.update(len(members))
    return [found[index] for index in range(len(prompts))]


@torch.no_grad()
def answer_uncertainties(
    module: Any, models: Mapping[str, SplitModel], prompts: Sequence[list[int]], answers: Sequence[Answer]
) -> list[dict[str, float]]:
    """Return each of `POOLINGS` and `BASELINES` for each answer."""
    windows = [
        Window(0, 0, prompt[:-1], np.array([prompt[-1], *answer.tokens]))
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    found = []
    for at in tqdm(range(0, len(windows), _ANSWERS_AT_ONCE), "Scoring", delay=2, leave=False):
        own = windows[at : at + _ANSWERS_AT_ONCE]
        by_token = window_scores(module, models, own)
        found += [pooled(*part.T) for part in np.split(by_token, np.cumsum(list(map(len, own)))[:-1])]
    return found


def pooled(entropies: np.ndarray, scores: np.ndarray, losses: np.ndarray) -> dict[str, float]:
    """As in LM-Polygraph, "sequence_probability" is the summed loss, and "perplexity" the mean loss."""
    baselines = losses.sum(), losses.mean(), entropies.mean(), len(losses)
    values = {name: pool(scores) for name, pool in POOLINGS.items()} | dict(zip(BASELINES, baselines, strict=True))
    return {name: float(value) for name, value in values.items()}


def is_correct(asked: Asked, answer: str) -> bool:
    return bool(answer_scores(answer, asked.references)["exact_match"]) if asked.correct is None else asked.correct
