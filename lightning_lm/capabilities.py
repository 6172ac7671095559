"""What a module may offer, and what it and its data module ask of each other.

Commands and callbacks ask for these and never for a class, so a module that has the methods is served like one of ours.
There is nothing to inherit.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, runtime_checkable

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import PreTrainedTokenizerBase

    from lightning_lm.data.conversations.chat_format import ChatFormat
    from lightning_lm.data.conversations.examples import ModelNeeds
    from lightning_lm.evaluation.audit.reader import Reader
    from lightning_lm.evaluation.extraction.sequences import ProbeSequence, Prompter
    from lightning_lm.evaluation.scorer import Scorer
    from lightning_lm.models.decoding import Sampling
    from lightning_lm.report import SectionBuilder


# What commands ask of a module.


@runtime_checkable
class Generates(Protocol):
    """A module that writes texts, for `lightning-lm generate`."""

    def generate(self, prompt: str, count: int, length: int | None, sampling: Sampling, seed: int) -> list[str]:
        """Return `count` texts for the prompt, each of up to `length` new tokens."""


@runtime_checkable
class CallsTools(Generates, Protocol):
    """A module that calls tools, for `generate --tools`. Its `generate` also takes `tools`."""

    def tool_calls(self, answer: str) -> list[dict[str, Any]] | None:
        """Return the `name` and `arguments` of each call in an answer."""


@runtime_checkable
class Denoises(Generates, Protocol):
    """A module with a diffusion sampler, which options of the command `generate` set. Its `generate` takes them too."""

    def sampler_with(self, sampling: Sampling | None = None, **settings: Any) -> Any:
        """Return the sampler that these settings give."""


@runtime_checkable
class Defers(Generates, Protocol):
    """A module that leaves a share of its tokens to a large model, for `generate --defer-share`."""

    def defer(
        self, prompt: str, share: float, count: int, length: int | None, sampling: Sampling, seed: int, costs: Any
    ) -> Any:
        """Return each text's `tokens`, their `pieces` of text, and `by_large`, which says who wrote each."""


@runtime_checkable
class Exports(Protocol):
    """A module that writes its trained model to a folder, for `lightning-lm export`. Every `BaseModule` is one."""

    def export(self, folder: str | Path) -> None:
        """Write the trained model to a new or empty folder."""


@runtime_checkable
class OpensExports(Protocol):
    """A module class that opens its exports, for `lightning_lm.load`."""

    @classmethod
    def is_export(cls, folder: str | Path) -> bool:
        """Return whether the folder is one that this class opens."""

    @classmethod
    def from_export(cls, folder: str | Path, trust_remote_code: bool = False, **changes: Any) -> Self:
        """Return the export's module: on the CPU, ready to evaluate. `changes` are constructor arguments."""


@runtime_checkable
class HasLanguageModel(Protocol):
    """A module that holds a language model, for `lightning-lm evaluate`, `mmlu` and `audit`."""

    def language_model(self) -> Any:
        """Return the causal or encoder-decoder model, in Hugging Face's interface."""


@runtime_checkable
class AnswersTasks(Protocol):
    """A module that answers tasks without reading from left to right, for `lightning-lm evaluate` and `Evaluate`."""

    def task_scorer(self, max_length: int | None) -> Scorer:
        """Return the scorer that gives log-likelihoods and writes answers, in rows of up to `max_length` tokens."""


@runtime_checkable
class RecitesWindows(Protocol):
    """A module that recites text without reading from left to right, for `lightning-lm audit`."""

    def audit_reader(self) -> Reader:
        """Return the reader that recites windows of text and scores their likelihood."""


@runtime_checkable
class ScoresTokens(Protocol):
    """A module that scores each token of a document, for `lightning-lm score`."""

    def stream_scores(self, numbered: Iterable[tuple[int, str]]) -> Iterator[dict[str, Any]]:
        """Yield a row for each token of the numbered documents."""


@runtime_checkable
class Edits(Protocol):
    """A module that has learned how to edit its language model, for `lightning-lm edit`."""

    def edit_method(self) -> Any:
        """Return the editing method: an object with `check` and `prepare`, as `lightning_lm.edit` takes one."""


@runtime_checkable
class ChecksCoordinates(Protocol):
    """A module that runs muP's coordinate check, for `lightning-lm coord-check`."""

    def check_coordinates(self, data: Any) -> Any:
        """Return muP's coordinate check on the first rows of the data module."""


@runtime_checkable
class NamesRuns(Protocol):
    """A module class that adds to the name of a run's default folder."""

    @classmethod
    def run_name(cls, arguments: Mapping[str, Any], rows_per_step: int) -> str:
        """Return what to add to the name, for a module with these arguments."""


@runtime_checkable
class Reports(Protocol):
    """A module that adds its own sections to a run's page.

    They are the class attribute `report_sections`, and the first finding among them is the page's.
    """

    report_sections: Sequence[SectionBuilder]


# What callbacks ask of a module. With several ranks, all call together and get the same.


@runtime_checkable
class SamplesTokens(Protocol):
    """A module with a sampler of its own, for `SampleQuality`."""

    def sample_tokens(
        self, count: int, length: int | None, sampling: Sampling, seed: int
    ) -> tuple[list[list[int]], dict[str, Any]]:
        """Return token ids, and the sampler's settings as plain values."""


@runtime_checkable
class Draws(Protocol):
    """A module that draws images, for `SampleQuality` beside a data module that has captioned images."""

    def draw_for(self, captions: Sequence[str], sampling: Sampling, seed: int) -> list[tuple[Image, str]]:
        """Return an image for each caption, with the text that it was drawn from."""


@runtime_checkable
class Captions(Protocol):
    """A module that captions images, for `SampleQuality`'s scores of captions."""

    def caption(self, images: Sequence[Any]) -> list[str]:
        """Return a caption for each image."""


@runtime_checkable
class AnswersAboutImages(Protocol):
    """A module that answers questions about images, for `SampleQuality`'s score of answers."""

    def answer_about(self, images: Sequence[Image], questions: Sequence[str]) -> list[str]:
        """Return the answer to each image's question."""


@runtime_checkable
class FillsContinuations(Protocol):
    """A module that fills in continuations without writing from left to right, for `GenerationMetrics`."""

    def fill_continuations(self, starts: Sequence[list[int]], lengths: Sequence[int], passes: int) -> list[list[int]]:
        """Return the most likely `lengths` tokens after each of `starts`. All ranks must make `passes` passes."""


@runtime_checkable
class AddsToModel(Protocol):
    """A module that can switch off what it adds to its model, for figures from before training.

    An untrained prompt or prefix would be mere noise in those.
    """

    def untuned(self) -> AbstractContextManager[None]:
        """Return a context manager that switches off what the module has added to the model."""


# What commands ask of a data module.


@runtime_checkable
class OffersWidestBatch(Protocol):
    """A data module that makes up its largest batch, so that `lightning-lm estimate` need not read the real data."""

    def widest_batch(self) -> tuple[Any, str]:
        """Return a made-up training batch that is as large as the settings allow, and a sentence that describes it.

        It is called in place of `setup`, so it also sets what the module reads of the data module, such as `tokenizer`.
        """


# What callbacks ask of a data module.


@runtime_checkable
class ProbeSource(Protocol):
    """A data module that knows its own groups of sequences, for `GenerationMetrics`."""

    def probe_groups(self, limit: int | None, prompter: Prompter, seed: int) -> dict[str, list[ProbeSequence]]:
        """Return up to `limit` distinct sequences of each group."""

    def times_seen(self, ids: list[str], epoch: int, batches: int) -> list[int]:
        """Return how often each sequence has been trained on after so many batches of `epoch`."""


@runtime_checkable
class HasCaptionedImages(Protocol):
    """A data module with held-out images and their captions, for `SampleQuality`."""

    def captioned_images(self, count: int) -> list[tuple[Image, list[str]]]:
        """Return up to `count` images that were not trained on, each with all its captions."""


@runtime_checkable
class HasQuestions(Protocol):
    """A data module with held-out questions about images, for `SampleQuality`'s score of answers."""

    def questions_about_images(self, count: int) -> list[tuple[Image, str, list[str]]]:
        """Return up to `count` images that were not trained on, each with a question and its right answers."""


@runtime_checkable
class HasTrainingImages(Protocol):
    """A data module that gives its training images, for `SampleQuality`'s search for copies."""

    def training_images(self) -> Sequence[Image]:
        """Return the images that are trained on, as the model could draw them."""


@runtime_checkable
class DecodesImages(Protocol):
    """A data module whose images lose something on their way to the model, for `SampleQuality`."""

    def decoded(self, images: Sequence[Image]) -> list[Image]:
        """Return these images as the model could draw them."""


# What a module asks of its data module.


@runtime_checkable
class MarksAnswers(Protocol):
    """A data module of conversations, in whose batches `labels` is −100 at all but the answers."""

    def chat_format(self) -> ChatFormat:
        """Return the format in which the conversations are written."""


# What a data module asks of its module, before any weights are loaded.


@runtime_checkable
class RequiresTokenizer(Protocol):
    """A module that tells its data module which tokenizer its weights need. Every `BaseModule` is one."""

    def required_tokenizer(self) -> PreTrainedTokenizerBase | None:
        """Return the tokenizer that the model's weights were trained with, or None if it has none yet."""


@runtime_checkable
class LearnsConversations(RequiresTokenizer, Protocol):
    """A module that tells `InstructionDataModule` how to encode conversations for it."""

    def conversation_needs(self) -> ModelNeeds:
        """Return how conversations must be encoded and batched for the model."""
