"""Which training sequences can the model recite?"""

import re
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast

import lightning as L
import numpy as np
import torch

from lightning_lm.callbacks.host import evaluation_weights, find_tokenizer, language_model
from lightning_lm.callbacks.probed_groups import Groups, probed_groups
from lightning_lm.capabilities import FillsContinuations, ProbeSource
from lightning_lm.console import say
from lightning_lm.data.cache import digest
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.evaluation.extraction.scoring import Probe, Recitation
from lightning_lm.evaluation.extraction.sequences import ProbeSequence, Prompter
from lightning_lm.metrics.ledger import Ledger
from lightning_lm.metrics.membership import SIGNS
from lightning_lm.metrics.memorization import auroc
from lightning_lm.metrics.meteor import meteor_name
from lightning_lm.models.causality import require_causal
from lightning_lm.models.decoding import Sampling
from lightning_lm.models.loading import context_length
from lightning_lm.models.modes import evaluating, in_float32
from lightning_lm.models.split_model import SplitModel
from lightning_lm.training.metrics_log import log_table
from lightning_lm.training.progress import position, validates_during_fit

_IN_LEDGER = (
    "exact_match",
    "matched_prefix",
    "teacher_forced_accuracy",
    "generated_accuracy",
    "extraction_probability",
    "extraction_log_probability",
)


class GenerationMetrics(L.Callback):
    """A callback that measures verbatim memorization: which training sequences the model can recite.

    It prompts a causal model with the start of fixed sequences, and logs `<group>/exact_match` and related metrics.
    It runs at each validation, or at each epoch's end where there is none, and leaves the model's mode and the random
    state as it found them. `ledger` has every sequence's history. A module with `fill_continuations`, as the
    diffusion one has, recites by that method, and gets no likelihood metrics.

    Args:
        prompt_length: Tokens that the model is given. A conversation is given all that precedes its longest answer.
        continuation_length: Tokens that it must produce. A shorter text is scored on what it has, if that is ten.
        sample_size: Sequences in each group's fixed sample. None probes them all.
        sequences: Groups to probe, as name → data set or list of token-id lists. Membership is scored against a group
            named "held_out". By default the data module's own groups, or else the training set as "trained".
        text_metrics: Generate, for BLEU, METEOR, Jaccard and `generated_accuracy`. Exact match needs no generation.
        likelihood_metrics: Score teacher-forced accuracy, extraction probability and membership. Without these, a
            sequence is followed no further than it must be to settle exact match.
        tokens_as_words: Take tokens as the words of the text metrics, as strings of digits need.
        temperature: The temperature of the sampler whose extraction probability is scored.
        top_k: The top-k of that sampler.
        top_p: The top-p of that sampler.
        tries: The n of `extraction_within_<n>`.
        examples: Recited texts of each group for the report and for loggers that take tables.
        batch_size: The most sequences in a pass on each device. Fewer are taken where memory is short.
        float32: Measure in float32 whatever the training precision.
        model_attr: The module's attribute that holds the model: a Hugging Face one, or any that returns logits.
        tokenizer: A tokenizer or its name, if neither the module nor the data module has one as `tokenizer`.
        seed: Chooses the sample.
    """

    def __init__(
        self,
        prompt_length: int = 30,
        continuation_length: int = 70,
        sample_size: int | None = 90,
        sequences: dict[str, Any] | None = None,
        text_metrics: bool = True,
        likelihood_metrics: bool = True,
        tokens_as_words: bool = False,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        tries: int = 100,
        examples: int = 3,
        batch_size: int | None = None,
        float32: bool = True,
        model_attr: str = "model",
        tokenizer: Any = None,
        seed: int = 0,
    ) -> None:
        require_at_least(1, prompt_length=prompt_length, continuation_length=continuation_length, tries=tries)
        require_at_least(1, sample_size=sample_size, batch_size=batch_size)
        require_at_least(0, examples=examples)
        sampling = Sampling(temperature, top_k, top_p)
        switches = text_metrics, likelihood_metrics, tokens_as_words
        self.probe = Probe(continuation_length, batch_size, *switches, sampling, tries)
        self.prompter = Prompter(prompt_length, continuation_length)
        self.sample_size = sample_size
        self.sequences = sequences
        self.examples = examples
        self.float32 = float32
        self.model_attr = model_attr
        self.tokenizer = tokenizer
        self.seed = seed
        self.ledger = Ledger([], {})
        self._probed: list[ProbeSequence] | None = None
        self._sample_hash = ""
        self._split: SplitModel | None = None
        self._attached = False
        self._fitted: tuple[Any, Any] = None, None  # The module and data module whose `fit` the ledger records.
        self._fit_ended = 0, 0  # At this step and epoch.
        self._saved: dict[str, Any] | None = None
        self._window = {"prompt_length": prompt_length, "continuation_length": continuation_length}

    # When.

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._split, self._attached = None, False
        data = getattr(trainer, "datamodule", None)
        # Only what follows a fit, on the same objects, adds to its ledger. Anything else is a measurement of its own.
        if stage == "fit" or pl_module is not self._fitted[0] or data is not self._fitted[1]:
            self._probed, self._saved = None, None
            self._fitted = (pl_module, data) if stage == "fit" else (None, None)

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._prepare(trainer)

    def on_validation_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not trainer.sanity_checking:
            self._evaluate(trainer, pl_module)

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not validates_during_fit(trainer):
            with evaluation_weights(trainer):
                self._evaluate(trainer, pl_module)

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._write_ledger(trainer)

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._prepare(trainer)  # A run that resumes at its last step never starts training.
        self._fit_ended = trainer.global_step, position(trainer)[0]
        self._write_ledger(trainer)

    def state_dict(self) -> dict[str, Any]:
        if not self._probed:
            return self._saved or {}
        return {"ledger": self.ledger.state_dict(), "sample": self._sample_hash, **self._window}

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        # Only a resumed fit goes on with the ledger. Validating a checkpoint is a measurement of its own.
        self._probed = None
        self._saved = checkpoint["callbacks"].get(self.state_key) if trainer.state.fn == "fit" else None

    # What.

    def _prepare(self, trainer: L.Trainer) -> None:
        if self._probed is None:
            self._choose_sequences(trainer)
            self._attached = False
        if self._probed and not self._attached:
            self._attach(trainer, self._probed)
            self._attached = True

    def _choose_sequences(self, trainer: L.Trainer) -> None:
        prompter = replace(self.prompter, tokenizer=find_tokenizer(trainer, self.tokenizer))
        groups = probed_groups(trainer, self.sequences, self.sample_size, prompter, self.seed)
        self._sample_hash = digest({name: [one.id for one in group] for name, group in groups.items()})
        if self._saved:
            groups = self._followed_so_far(groups, self._saved)
        elif not groups:
            raise UserError(
                f"prompt_length={prompter.prompt_length}: no sequence has {prompter.shortest_continuation} tokens of "
                "text after the prompt, so there is nothing to recite. Lower it (--trainer.callbacks.prompt_length), "
                "or make longer sequences (join=True joins short lines into blocks)."
            )
        distinct = {sequence.id: sequence for group in groups.values() for sequence in group}
        places = {identity: place for place, identity in enumerate(distinct)}
        self.ledger = Ledger(list(distinct), {name: [places[s.id] for s in group] for name, group in groups.items()})
        self._fit_ended = 0, 0
        if self._saved and distinct:
            self.ledger.load_state_dict(self._saved["ledger"])
        self._probed = list(distinct.values())

    def _followed_so_far(self, groups: Groups, saved: Mapping[str, Any]) -> Groups:
        """Return the sequences that a resumed run has a history of. A ledger of format 1 chose them by other rules."""
        if changed := [name for name, value in self._window.items() if saved[name] != value]:
            raise UserError(
                f"GenerationMetrics had {changed[0]}={saved[changed[0]]} in this run. "
                f"Keep it (--trainer.callbacks.{changed[0]})."
            )
        if saved.get("sample", self._sample_hash) != self._sample_hash:
            raise UserError(
                "The checkpoint's ledger is of other sequences than are probed now. "
                "Resume with the same data, and the same sample_size and seed for GenerationMetrics."
            )
        known = set(saved["ledger"]["ids"])
        followed = {name: [one for one in group if one.id in known] for name, group in groups.items()}
        if dropped := known - {one.id for group in followed.values() for one in group}:
            say(
                f"GenerationMetrics stops probing {len(dropped):,} of the run's {len(known):,} sequences, which "
                "overlap the training set or have too little text after the prompt."
            )
        return {name: group for name, group in followed.items() if group}

    def _attach(self, trainer: L.Trainer, probed: list[ProbeSequence]) -> None:
        module = trainer.lightning_module
        window = max(min(len(one.tokens), one.prompt_length + self.probe.continuation_length) for one in probed)
        self._split = None
        if not isinstance(module, FillsContinuations):
            model = language_model(module, self.model_attr)
            if window > (context_length(model) or window):
                raise UserError(
                    f"prompt_length + continuation_length = {window} is beyond the model's context of "
                    f"{context_length(model)} tokens. Lower --trainer.callbacks.prompt_length or "
                    "--trainer.callbacks.continuation_length."
                )
            require_causal(model)
            self._split = SplitModel(model)
        tokenizer = find_tokenizer(trainer, self.tokenizer)
        self.probe = replace(self.probe, tokenizer=tokenizer)
        if self.probe.text_metrics and tokenizer is None:
            say("GenerationMetrics has no tokenizer, so tokens serve as the words of its text metrics.")
        if self.probe.text_metrics and meteor_name() != "meteor":
            say(f"WordNet is not installed, so METEOR knows no synonyms and is logged as {meteor_name()}.")

    def _evaluate(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._prepare(trainer)
        if not self._probed:
            return
        model = self._split.model if self._split else pl_module
        with evaluating(model), in_float32(model) if self.float32 else nullcontext():
            if self._split is None:
                results = self.probe.by_filling(cast(FillsContinuations, pl_module), self._probed)
            else:
                results = self.probe(self._split, self._probed)
        scores = {name: np.array([result.scores[name] for result in results]) for name in results[0].scores}

        epoch, batches = position(trainer)
        data = getattr(trainer, "datamodule", None)
        knows = isinstance(data, ProbeSource) and self.sequences is None and trainer.global_step > 0
        seen = data.times_seen(self.ledger.ids, epoch, batches) if knows else [np.nan] * len(results)  # type: ignore[union-attr]
        kept = {name: scores[name] for name in (*_IN_LEDGER, *SIGNS) if name in scores}
        # A new Trainer counts from 0, which would replace the whole history of the fit.
        step, epoch = (trainer.global_step, epoch) if trainer.global_step else self._fit_ended
        self.ledger.add(step, epoch, {"times_seen": np.array(seen), **kept})

        for group in self.ledger.groups:
            for name, value in self._group_metrics(group, scores).items():
                shown = name == "exact_match" and group in ("trained", "held_out")
                logged = _loggable(name, value, pl_module.device)
                # Every rank has the same value; Lightning warns unless it is reduced.
                pl_module.log(f"{group}/{name}", logged, prog_bar=shown, sync_dist=True, reduce_fx="max")
        log_table(trainer, "recitations", self._examples(results, step))

    def _group_metrics(self, group: str, scores: Mapping[str, np.ndarray]) -> dict[str, float]:
        members = self.ledger.groups[group]
        metrics: dict[str, float] = {"sequences": len(members)}
        for name, values in scores.items():
            # Jaccard is undefined for a row with no 13-gram. Any other NaN must show.
            counted = values[members][~np.isnan(values[members])] if name == "jaccard_13" else values[members]
            if len(counted):
                metrics[name] = counted.mean()
        control = self._control(group)
        if control and not group.startswith("held_out"):
            for name in (name for name in SIGNS if name in scores):
                signed = SIGNS[name] * scores[name]
                metrics[f"auroc_{name}"] = auroc(signed[members], signed[control])
        return metrics | self.ledger.summary(group)

    def _control(self, group: str) -> list[int] | None:
        """Held-out sequences of the group's own kind: telling text from random rows is not membership."""
        groups = self.ledger.groups
        if "held_out_text" in groups or "held_out_random" in groups:
            if re.fullmatch(r"x\d+|repeated", group):
                return groups.get("held_out_text")
            if group == "random":
                return groups.get("held_out_random")
        return groups.get(f"held_out_{group}") or groups.get("held_out")

    def _examples(self, results: list[Recitation], step: int) -> list[dict[str, Any]]:
        """Each group's longest match, its shortest, and some evenly between."""
        rows = []
        for group, members in self.ledger.groups.items():
            ranked = sorted(members, key=lambda index: -results[index].scores["matched_prefix"])
            for place in np.linspace(0, len(ranked) - 1, min(self.examples, len(ranked))).round().astype(int):
                example = results[ranked[place]].example(self.probe.tokenizer)
                rows.append({"step": step, "id": self.ledger.ids[ranked[place]], "group": group, **example})
        return rows

    def _write_ledger(self, trainer: L.Trainer) -> None:
        if self.ledger.evaluations and trainer.is_global_zero:
            log_table(trainer, "ledger", self.ledger.rows(), large=True)
            log_table(trainer, "sequences", self.ledger.histories(), large=True)


def _loggable(name: str, value: float, device: torch.device) -> float | torch.Tensor:
    """Lightning keeps a number in float32, in which the chance of most continuations is 0. MPS has no float64."""
    if name.startswith("extraction_") and device.type != "mps":
        return torch.tensor(value, dtype=torch.float64, device=device)
    return float(value)
