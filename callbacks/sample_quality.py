"""How good is the text that a model writes unprompted?"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

import lightning as L
import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_lm.callbacks.host import evaluation_weights, find_tokenizer, language_model
from lightning_lm.callbacks.image_quality import ImageQuality
from lightning_lm.callbacks.real_rows import real_loader, rows_in_order
from lightning_lm.capabilities import HasCaptionedImages, MarksAnswers, SamplesTokens
from lightning_lm.console import say
from lightning_lm.data.tokenizers import decode, encode, encode_prompt, end_token, start_tokens
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.evaluation.drawings.clip import ClipScore
from lightning_lm.evaluation.drawings.encoder import ImageEncoder
from lightning_lm.evaluation.judge import Judge, Verdict, perplexity
from lightning_lm.metrics.entropy import token_entropy
from lightning_lm.metrics.mauve import FEWEST_TEXTS, mauve
from lightning_lm.models.answering import seeded_choice
from lightning_lm.models.decoding import Sampling, continue_prompts
from lightning_lm.models.loading import context_length
from lightning_lm.models.modes import device_of, evaluating, in_float32
from lightning_lm.models.scoring import rows_per_pass
from lightning_lm.models.sharding import call_gathered
from lightning_lm.models.split_model import SplitModel
from lightning_lm.randomness import derive_seed
from lightning_lm.ranks import gathered, map_in_batches
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.training.metrics_log import log_at_once, log_table
from lightning_lm.training.progress import position, validates_during_fit

# A batch is the unit of the noise, so it does not depend on what is free. The memory budget divides it further.
_DEFAULT_BATCH = 64
_TEXTS_FOR_A_STEADY_MAUVE = 1000


class _Passage(NamedTuple):
    """A sample or a real row, up to its first end token."""

    tokens: list[int]
    text: str
    ended: bool
    uncut: list[int]
    verdict: Verdict | None = None


class SampleQuality(L.Callback):
    """A callback that draws samples, and logs `samples/entropy`, `samples/generative_perplexity` and `samples/mauve`.

    It runs at each validation, or at each epoch's end where there is none, and after the last step. It leaves the
    model's mode and the random state as it found them. A module that has `sample_tokens` draws its own samples.
    With images, it judges drawings, captions and answers instead.

    Args:
        count: Samples to draw, and real texts to compare them with.
        judge: A Hugging Face name or folder of the causal model that scores them. None leaves entropy and the table.
        clip: With images: a Hugging Face name or folder of the CLIP model. None leaves its score out.
        encoder: With images: a Hugging Face name or folder of the encoder for the drawings' distances from real
            images, such as "facebook/dinov2-small". None leaves them out.
        length: Tokens in a sample. By default the module's own choice, or for a causal model the real rows' length.
        every_n_steps: Run only at those validations whose step is a multiple of this, and after the last step.
        temperature: The sampler's temperature.
        top_k: The sampler's top-k.
        top_p: The sampler's top-p.
        real_texts: The real text. By default the first rows of the validation data, or else of the training data.
        batch_size: The most texts in a pass on each device. It is part of what decides a causal model's samples.
        float32: Sample in float32 whatever the training precision. The judge always works in float32.
        model_attr: The module's attribute that holds the causal model: a Hugging Face one, or any that returns logits.
        tokenizer: A tokenizer or its name, if neither the module nor the data module has one as `tokenizer`.
        seed: Decides the sampler's noise, which is the same at every step, and MAUVE's clusters.
    """

    def __init__(
        self,
        count: int = 64,
        judge: str | None = "openai-community/gpt2",
        length: int | None = None,
        every_n_steps: int | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        real_texts: list[str] | None = None,
        batch_size: int | None = None,
        float32: bool = True,
        model_attr: str = "model",
        tokenizer: Any = None,
        seed: int = 0,
        clip: str | None = None,
        encoder: str | None = None,
    ) -> None:
        require_at_least(1, count=count, length=length, every_n_steps=every_n_steps, batch_size=batch_size)
        if real_texts is not None and (isinstance(real_texts, str) or not real_texts):
            raise UserError(f"real_texts={real_texts!r}: expected a list of texts, or None for the validation data.")
        self.count = count
        self.judge = judge
        self.length = length
        self.every_n_steps = every_n_steps
        self.sampling = Sampling(temperature, top_k, top_p)
        self.real_texts = real_texts
        self.batch_size = batch_size
        self.float32 = float32
        self.model_attr = model_attr
        self.tokenizer = tokenizer
        self.seed = seed
        self.clip = clip
        self.encoder = encoder
        self._clip: ClipScore | None = None
        self._encoder: ImageEncoder | None = None
        self._images: ImageQuality | None = None
        self._has_images = False
        self._judge: Judge | None = None
        self._real_rows: list[list[int]] = []
        self._real_by_length: dict[int, list[_Passage]] = {}
        self._latest: tuple[int, dict[str, float]] | None = None
        self._said: set[str] = set()

    # When.

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._real_rows, self._real_by_length, self._latest, self._images = [], {}, None, None
        self._has_images = isinstance(getattr(trainer, "datamodule", None), HasCaptionedImages)
        for argument, name in {"clip": self.clip, "encoder": self.encoder}.items():
            if name is not None and not self._has_images:
                raise UserError(f"{argument}={name!r} scores images, and the data module has none. Leave it out.")
        with isolate_rng(include_cuda=False):
            if stage in ("fit", "validate") and self.clip is not None:
                self._clip = self._clip or ClipScore(self.clip)
            if stage in ("fit", "validate") and self.encoder is not None:
                self._encoder = self._encoder or ImageEncoder(self.encoder)
            if stage in ("fit", "validate") and self.judge is not None and not (self._judge or self._has_images):
                self._load_judge(self.judge)

    def _load_judge(self, name: str) -> None:
        self._judge_tokenizer = Pretrained(name).tokenizer()
        if (end := self._judge_tokenizer.eos_token_id) is None:
            raise UserError(f"judge={name!r} has no end token: expected a causal model like 'openai-community/gpt2'.")
        self._judge = Judge(name, (start_tokens(self._judge_tokenizer) or [end])[0], end)

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._prepare(trainer)

    def on_validation_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not trainer.sanity_checking and self._is_due(trainer):
            # Every rank has the same values; Lightning warns unless they are reduced.
            pl_module.log_dict(self._metrics_now(trainer), sync_dist=True, reduce_fx="max")

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not validates_during_fit(trainer):
            with evaluation_weights(trainer):
                self.on_validation_epoch_end(trainer, pl_module)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        """For a run that stopped early or between validations, whose last numbers would be an earlier model's."""
        if self._latest is None or self._latest[0] != trainer.global_step:
            with evaluation_weights(trainer):
                log_at_once(trainer, self._metrics_now(trainer))

    def _is_due(self, trainer: L.Trainer) -> bool:
        if self.every_n_steps is None or trainer.state.fn != "fit":
            return True
        epoch, batches = position(trainer)
        last_epoch_is_done = epoch + 1 == trainer.max_epochs and batches >= trainer.num_training_batches
        is_last = trainer.global_step == trainer.max_steps or last_epoch_is_done
        return is_last or trainer.global_step % self.every_n_steps == 0

    def _metrics_now(self, trainer: L.Trainer) -> dict[str, float]:
        if self._latest is None or self._latest[0] != trainer.global_step:
            self._prepare(trainer)
            with isolate_rng(include_cuda=False):
                self._latest = trainer.global_step, self._measure(trainer)
        return self._latest[1]

    # The samples and the real text.

    def _prepare(self, trainer: L.Trainer) -> None:
        if self._has_images and self._images is None:
            self._images = ImageQuality(trainer, self.count, self.seed, self._clip, self._encoder)
        if self._real_rows or self._has_images:
            return
        if isinstance(trainer.lightning_module, SamplesTokens) and isinstance(
            getattr(trainer, "datamodule", None), MarksAnswers
        ):
            raise UserError("SampleQuality samples with no prompt, and this model only learns to answer. Remove it.")
        self._tokenizer = tokenizer = find_tokenizer(trainer, self.tokenizer)
        if tokenizer is None:
            raise UserError("SampleQuality found no tokenizer on the module or the data module. Give it tokenizer=.")
        self._end = end_token(tokenizer)
        self._starts = {tokenizer.bos_token_id, tokenizer.cls_token_id, self._end}
        if self.real_texts is not None:
            rows = [encode_prompt(tokenizer, text, "One of real_texts") for text in self.real_texts[: self.count]]
        else:
            with isolate_rng(include_cuda=False):
                rows = list(islice(rows_in_order(real_loader(trainer)), self.count))
        # Someone else's data set may itself differ between ranks.
        rows = [self._without_start(row) for row in gathered(rows)[0]]
        if not any(rows):
            raise UserError("SampleQuality found no real text to compare its samples with. Give it real_texts=[...].")
        if len(rows) < self.count:
            self._say_once("few", f"has only {len(rows):,} real texts to set beside its {self.count:,} samples.")
        if not isinstance(trainer.lightning_module, SamplesTokens):
            self._prepare_causal(trainer.lightning_module, max(map(len, rows)))
        self._real_rows = rows

    def _prepare_causal(self, pl_module: L.LightningModule, real_length: int) -> None:
        model: Any = language_model(pl_module, self.model_attr)
        self._prompt: list[Any] = start_tokens(self._tokenizer) or [self._end]
        if not model.can_generate() or model.config.is_encoder_decoder or None in self._prompt:
            raise UserError(
                f"model_attr={self.model_attr!r} is a {type(model).__name__}: expected a causal model whose tokenizer "
                "has a start or end token. Give any other kind of module a sample_tokens method."
            )
        room = (context_length(model) or 2**31) - len(self._prompt)
        self._causal_length = self.length or min(room, real_length)
        if self._causal_length > room:
            raise UserError(f"length={self.length} is beyond the model's context: expected at most {room}. Lower it.")
        self._model = SplitModel(model)

    def _sample(self, pl_module: L.LightningModule) -> tuple[list[list[int]], dict[str, Any]]:
        sampler = pl_module if isinstance(pl_module, SamplesTokens) else self._model.model
        with evaluating(sampler), in_float32(sampler) if self.float32 else nullcontext():
            if not isinstance(pl_module, SamplesTokens):
                return self._sample_causal()
            rows, settings = pl_module.sample_tokens(self.count, self.length, self.sampling, self.seed)
        return [self._without_start(row) for row in rows], settings

    def _sample_causal(self) -> tuple[list[list[int]], dict[str, Any]]:
        model, length, vocabulary = self._model.model, self._causal_length, len(self._tokenizer)
        size = self.batch_size or _DEFAULT_BATCH

        def draw(first: int) -> list[list[int]]:
            choose = seeded_choice(self.sampling, vocabulary, derive_seed(self.seed, "samples", first))
            prompts = torch.tensor([self._prompt] * min(size, self.count - first), device=device_of(model))
            return call_gathered(model, lambda: continue_prompts(self._model, prompts, length, choose)).tolist()

        # Whole batches are dealt to the ranks, so that their number changes neither the noise nor the rounding.
        batches = map_in_batches(lambda firsts: [draw(firsts[0])], range(0, self.count, size), 1, "Sampling")
        settings = {"sampler": "autoregressive", **asdict(self.sampling), "batch_size": size}
        return [row for batch in batches for row in batch], settings

    def _without_start(self, row: list[int]) -> list[int]:
        return row[1:] if row and row[0] in self._starts else row

    # Their scores.

    def _measure(self, trainer: L.Trainer) -> dict[str, float]:
        if self._images is not None:
            module = trainer.lightning_module
            with evaluating(module), in_float32(module) if self.float32 else nullcontext():
                return self._images.measure(self.sampling)
        rows, settings = self._sample(trainer.lightning_module)
        length, device = max(1, *map(len, rows)), trainer.strategy.root_device
        with self._judge.on(device) if self._judge else nullcontext():
            samples = self._passages(rows, length)
            if length not in self._real_by_length:
                self._real_by_length = {length: self._passages([row[:length] for row in self._real_rows], length)}
        real = self._real_by_length[length]
        self._point_out_caveats(samples, real)

        metrics = {f"samples/{name}": value for name, value in _summary(samples).items()}
        metrics |= {f"samples/{name}_real": value for name, value in _summary(real).items()}
        if self._judge and min(len(samples), len(real)) >= FEWEST_TEXTS:
            features = [np.stack([verdict.features for verdict in _verdicts(texts)]) for texts in (real, samples)]
            metrics["samples/mauve"] = mauve(features[0], features[1], self.seed)

        settings = {**settings, "length": length, "seed": self.seed}
        if self._judge:
            settings |= {"judge": str(self.judge), "judge_revision": self._judge.revision}
        shared = {f"settings/{name}": value for name, value in settings.items()}
        log_table(trainer, "samples", [{"step": trainer.global_step, **_table_row(one), **shared} for one in samples])
        return metrics

    def _passages(self, rows: list[list[int]], length: int) -> list[_Passage]:
        cut = [row[: row.index(self._end)] if self._end in row else row for row in rows]
        texts = [decode(self._tokenizer, tokens) for tokens in cut]
        ended = [self._end in row for row in rows]
        passages = [_Passage(*parts) for parts in zip(cut, texts, ended, rows, strict=True)]
        if (judge := self._judge) is None:
            return passages
        size = self.batch_size or rows_per_pass(judge.model, length)
        bodies = encode(self._judge_tokenizer, texts)
        parts = [slice(first, first + size) for first in range(0, len(rows), size)]
        batches = map_in_batches(lambda own: [judge.score(bodies[own[0]], ended[own[0]])], parts, 1)
        verdicts = [verdict for batch in batches for verdict in batch]
        return [passage._replace(verdict=verdict) for passage, verdict in zip(passages, verdicts, strict=True)]

    def _point_out_caveats(self, samples: list[_Passage], real: list[_Passage]) -> None:
        if empty := sum(not passage.tokens for passage in samples):
            self._say_once("empty", f"drew {empty} empty samples. They count, with entropy 0: see samples/empty.")
        drawn, found = (fmean(len(passage.tokens) for passage in texts) for texts in (samples, real))
        if min(drawn, found) < 0.8 * max(drawn, found):
            self._say_once(
                "lengths",
                f"has samples of {drawn:.0f} tokens on average and real texts of {found:.0f}. Entropy grows with "
                "length, so compare theirs only where samples/length is near samples/length_real.",
            )
        if self._judge is None:
            return
        if beyond := sum(verdict.beyond_context for verdict in _verdicts(samples + real)):
            self._say_once(
                "context",
                f"has {beyond} texts beyond the judge's context of {self._judge.context} tokens. They are scored "
                "whole, in overlapping windows, but MAUVE sees only their first window.",
            )
        fewest = min(len(samples), len(real))
        if fewest < FEWEST_TEXTS:
            self._say_once("mauve", f"logs no MAUVE, which needs {FEWEST_TEXTS} texts of each kind and has {fewest}.")
        elif fewest < _TEXTS_FOR_A_STEADY_MAUVE:
            self._say_once("mauve", f"takes MAUVE from {fewest} texts, which is rough. Use thousands for a paper.")

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            say(f"SampleQuality {message}")


def _verdicts(passages: Sequence[_Passage]) -> list[Verdict]:
    return [passage.verdict for passage in passages if passage.verdict is not None]


def _summary(passages: Sequence[_Passage]) -> dict[str, float]:
    summary = {
        "count": float(len(passages)),
        "entropy": fmean(token_entropy(passage.tokens) for passage in passages),
        "uncut_entropy": fmean(token_entropy(passage.uncut) for passage in passages),
        "length": fmean(len(passage.tokens) for passage in passages),
        "empty": fmean(not passage.tokens for passage in passages),
    }
    if verdicts := _verdicts(passages):
        summary["generative_perplexity"] = perplexity(verdicts)
    return summary


def _table_row(passage: _Passage) -> dict[str, Any]:
    row = {"text": passage.text, "tokens": len(passage.tokens), "ended": passage.ended}
    row["entropy"] = token_entropy(passage.tokens)
    if passage.verdict is not None:
        row |= {"generative_perplexity": perplexity([passage.verdict]), "judge_tokens": passage.verdict.tokens}
    return row
