"""The methods by which a trained probe makes decisions."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightning_lm.data import tokenizers
from lightning_lm.data.cache import digest
from lightning_lm.errors import UserError, require_at_least, require_share
from lightning_lm.models.answering import seeded_choice
from lightning_lm.models.completion import end_tokens
from lightning_lm.models.decoding import Sampling, as_prompts
from lightning_lm.models.finite import require_sound_weights
from lightning_lm.models.modes import evaluating
from lightning_lm.models.sharding import require_unsharded
from lightning_lm.models.split_model import SplitModel
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.workflows.distance_head.decisions import answers
from lightning_lm.workflows.distance_head.decisions.answers import Answering
from lightning_lm.workflows.distance_head.decisions.attached import AttachedProbe, require_same_model
from lightning_lm.workflows.distance_head.decisions.calibration import FILE, Calibration
from lightning_lm.workflows.distance_head.decisions.cost import Cost, cost_of_transformers, metered
from lightning_lm.workflows.distance_head.decisions.deferral import Share, Written, write_deferring
from lightning_lm.workflows.distance_head.decisions.prompt_files import Asked
from lightning_lm.workflows.distance_head.decisions.selective import DEFAULT_POOLING
from lightning_lm.workflows.distance_head.lm_head import load_split
from lightning_lm.workflows.distance_head.probes import Design
from lightning_lm.workflows.distance_head.scoring import state_columns

WITHHELD = "[withheld]"
_DEFAULT_LENGTH = 100


class Decisions:
    """A part of `DistanceHeadModule`, which has these attributes."""

    model: Any
    tokenizer: Any
    device: Any
    design: Design
    calibration: Calibration | None = None
    _readers: dict[str, SplitModel]

    def _pretrained(self, role: str) -> Pretrained:
        raise NotImplementedError

    @property
    def _roles(self) -> tuple[str, ...]:
        """Return the roles of the models whose states the probe needs."""
        return ("small", "third") if self.design.inputs == "third" else ("small",)

    def _reader(self, role: str) -> SplitModel:
        require_unsharded(self, "score text")  # type: ignore[arg-type]
        if role not in self._readers:
            self._readers[role] = load_split(self._pretrained(role), self.device)
        return self._readers[role]

    def require_model(self, role: str) -> None:
        """Refuse a model that is gone or has changed, before any work."""
        self._pretrained(role)

    # The threshold.

    @property
    def weights_hash(self) -> str:
        trained = {name for name, weights in self.model.named_parameters() if weights.requires_grad}
        state = self.model.state_dict()
        return digest([state[name].float().cpu().numpy().tobytes() for name in sorted(trained)])

    def take_calibration(self, folder: Path) -> None:
        """Take a run's or an export's threshold, if it was found for these very weights."""
        self.calibration = Calibration.read(folder)
        if self.calibration and self.calibration.probe != self.weights_hash:
            self.calibration = None
            print(f"{folder / FILE} is for other weights of the probe, so no threshold applies.", file=sys.stderr)

    def _threshold_for(self, answering: Answering | None) -> Calibration | None:
        if self.calibration and self.calibration.answering != answering:
            was = self.calibration.answering or "answers that were given"
            print(f"The threshold holds only for {was}, so it is not applied here.", file=sys.stderr)
            return None
        return self.calibration

    def answering(self, answer_length: int | None = None, until: Sequence[str] | None = None) -> Answering:
        """Return how answers are written: as is said here, or else as they were for the threshold."""
        usual = (self.calibration and self.calibration.answering) or Answering()
        return Answering(usual.length if answer_length is None else answer_length, until or usual.until)

    # Answers.

    def score_answers(
        self,
        prompts: str | Sequence[str],
        answers: str | Sequence[str] | None = None,
        *,
        answer_length: int | None = None,
        until: Sequence[str] | None = None,
    ) -> list[dict[str, Any]]:
        """Return a row for each prompt, with its `answer` and `score`, and `accepted` if a threshold applies.

        Without `answers`, the small model writes them greedily. A higher score means less certain.
        """
        prompts = as_prompts(prompts)
        given: Sequence[str | None] = [None] * len(prompts) if answers is None else as_prompts(answers)
        if len(given) != len(prompts):
            raise UserError(f"There are {len(given)} answers for {len(prompts)} prompts: expected one for each.")
        asked = [Asked(*pair, place=f"Prompt {at}") for at, pair in enumerate(zip(prompts, given, strict=True))]
        return self.scored_rows(asked, self.answering(answer_length, until))

    def scored_rows(self, asked: Sequence[Asked], answering: Answering) -> list[dict[str, Any]]:
        """Return `score_answers`' rows. Those of prompts with references also have `correct`."""
        is_given = asked[0].answer is not None
        prompts = [answers.prompt_tokens(self.tokenizer, one) for one in asked]
        found = [answers.given_answer(self.tokenizer, one) for one in asked if is_given]
        context = self._context(*self._roles)
        for at, (one, prompt) in enumerate(zip(asked, prompts, strict=True)):
            answers.require_room(one, prompt, len(found[at].tokens) if is_given else answering.length, context)
        found = found or answers.written_answers(self._reader("small"), self.tokenizer, prompts, answering, "Answering")
        scores = answers.answer_uncertainties(self, {role: self._reader(role) for role in self._roles}, prompts, found)
        threshold, rows = self._threshold_for(None if is_given else answering), []
        for one, answer, own in zip(asked, found, scores, strict=True):
            row: dict[str, Any] = {"prompt": one.prompt, "answer": answer.text}
            row["score"] = own[threshold.score if threshold else DEFAULT_POOLING]
            if threshold:
                row["accepted"] = threshold.accepts(own)
            if one.is_judged:
                row |= {"reference": list(one.references), "correct": answers.is_correct(one, answer.text)}
            rows.append(row | own)
        return rows

    def large_answers(self, asked: Sequence[Asked], answering: Answering) -> list[str]:
        prompts = [answers.prompt_tokens(self.tokenizer, one) for one in asked]
        for one, prompt in zip(asked, prompts, strict=True):
            answers.require_room(one, prompt, answering.length, self._context("large"))
        found = answers.written_answers(self._reader("large"), self.tokenizer, prompts, answering, "The large model")
        return [answer.text for answer in found]

    def _context(self, *roles: str) -> int | None:
        configs = (self._pretrained(role).config.get_text_config() for role in roles)
        return min(filter(None, (getattr(own, "max_position_embeddings", None) for own in configs)), default=None)

    # Writing.

    def generate(
        self,
        prompt: str | Sequence[str] = "",
        count: int = 1,
        length: int | None = None,
        sampling: Sampling | None = None,
        seed: int = 0,
        defer_share: float | None = None,
        **settings: Any,
    ) -> list[str]:
        """Return `count` texts for each prompt, which begin with it. The large model writes about `defer_share`.

        With a threshold and no `defer_share`, each is the greedy answer alone, or "[withheld]". `settings` are fields
        of `Sampling`.
        """
        require_at_least(1, count=count)
        require_sound_weights(self.model.parameters(), "this probe")
        if self.calibration is None or defer_share is not None:
            texts = self.defer(prompt, defer_share or 0.0, count, length, Sampling.changed(sampling, settings), seed)
            prompts = (one for one in as_prompts(prompt) for _ in range(count))
            return [one + "".join(written.pieces) for one, written in zip(prompts, texts, strict=True)]
        is_sampled = (sampling or settings) and Sampling.changed(sampling, settings).temperature > 0
        if is_sampled or self.answering(length) != self.calibration.answering:
            raise UserError(
                "This probe has a threshold, which holds only for the answers that it was found on: "
                f"{self.calibration.answering or 'ones that were given'}. Leave the sampling options and the length "
                "out, or give a defer share of 0 for the small model's text with no threshold."
            )
        rows = self.score_answers(prompt)
        return [row["answer"] if row["accepted"] else WITHHELD for row in rows for _ in range(count)]

    def defer(
        self,
        prompt: str | Sequence[str],
        share: float,
        count: int = 1,
        length: int | None = None,
        sampling: Sampling | None = None,
        seed: int = 0,
        costs: dict[str, Cost] | None = None,
    ) -> list[Written]:
        """Return what follows each prompt, `count` times, with which model wrote each token.

        A dictionary that is given as `costs` gets this call's. So that the large model has its own cost there too,
        alone and assisted by the small one, it then writes as many tokens in both ways.
        """
        require_share(defer_share=share)
        require_at_least(1, count=count, length=length)
        if 0 < share < 1:
            self._require_small_states("Deferral")
        roles = [
            role for role, writes in {"small": share < 1, "large": share > 0}.items() if writes or costs is not None
        ]
        starts = [self._start_of(one, length, self._context(*roles)) for one in as_prompts(prompt)]
        models = {role: self._reader(role).model for role in roles}
        ends = end_tokens(models["large" if share == 1 else "small"], self.tokenizer)
        choice, controller, cost, found = seeded_choice(sampling, len(self.tokenizer), seed), Share(share), Cost(), []
        with evaluating(self.model), torch.autocast(self.device.type, enabled=False), metered(models, cost):
            for start, most in starts:
                for row in range(count):
                    choose = choice.for_rows([row], count)
                    tokens, by_large = write_deferring(self, self._reader, start, most, ends, choose, controller)
                    pieces = tokenizers.token_texts(self.tokenizer, start[-4:] + tokens)[len(start[-4:]) :]
                    found.append(Written(tokens, pieces, by_large))
        if costs is not None:
            cost.tokens = sum(len(written.tokens) for written in found)
            texts = [(starts[at // count][0], len(written.tokens)) for at, written in enumerate(found)]
            measure = partial(cost_of_transformers, models, self.tokenizer, texts, sampling or Sampling())
            costs |= {"Deferral": cost, "Large alone": measure(False), "Assisted generation": measure(True)}
        return found

    def _start_of(self, prompt: str, length: int | None, context: int | None) -> tuple[list[int], int]:
        """Return the prompt's tokens, and how many may follow them."""
        tokens = tokenizers.start_tokens(self.tokenizer) + tokenizers.encode_prompt(self.tokenizer, prompt)
        tokens = tokens or [self.tokenizer.eos_token_id]
        answers.require_room(Asked(prompt, place="The prompt"), tokens, length or 1, context)
        return tokens, length or min(_DEFAULT_LENGTH, (context or 2**31) - len(tokens) + 1)

    def attach(self, model: Any) -> AttachedProbe:
        """Return a context manager that scores the tokens which the Hugging Face `model`'s own `generate` writes."""
        self._require_small_states("Attaching")
        require_same_model(model, self._pretrained("small"), state_columns(self.model.columns), self.tokenizer)
        return AttachedProbe(self, model)

    def _require_small_states(self, what: str) -> None:
        if self.design.inputs == "third":
            raise UserError(f"{what} needs a probe of the small model's own states, and this one has inputs='third'.")
