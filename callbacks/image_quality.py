"""`SampleQuality`'s part for a module that draws: it draws held-out captions, and captions held-out images."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import lightning as L
import numpy as np
from PIL.Image import Image
from torch import Tensor

from lightning_lm.capabilities import (
    AnswersAboutImages,
    Captions,
    DecodesImages,
    Draws,
    HasQuestions,
    HasTrainingImages,
)
from lightning_lm.console import say
from lightning_lm.errors import UserError
from lightning_lm.evaluation.drawings.clip import ClipScore
from lightning_lm.evaluation.drawings.copies import TrainingImages, copying
from lightning_lm.evaluation.drawings.encoder import ImageEncoder
from lightning_lm.metrics.answers import answer_scores
from lightning_lm.metrics.captions import caption_scores, is_right
from lightning_lm.metrics.image_distances import frechet_distance, kernel_distance
from lightning_lm.models.decoding import Sampling
from lightning_lm.randomness import numpy_rng
from lightning_lm.training.metrics_log import log_pictures

_FEWEST_FOR_A_DISTANCE = 2
_SHOWN_NEAREST = 10


class ImageQuality:
    """It is made for one Trainer's data, and keeps what does not change as the model trains."""

    def __init__(
        self, trainer: L.Trainer, count: int, seed: int, clip: ClipScore | None, encoder: ImageEncoder | None
    ) -> None:
        self.trainer, self.count, self.seed, self.clip, self.encoder = trainer, count, seed, clip, encoder
        self.module: Any = trainer.lightning_module
        self.data: Any = trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(self.module, Draws):
            raise UserError(f"The data has images, so SampleQuality needs {type(self.module).__name__} to draw_for.")
        held_out = self.data.captioned_images(count)
        self.real, self.references = [image for image, _ in held_out], [own for _, own in held_out]
        can_ask = isinstance(self.module, AnswersAboutImages) and isinstance(self.data, HasQuestions)
        self.questions = self.data.questions_about_images(count) if can_ask else []
        if not held_out and not self.questions:
            raise UserError("SampleQuality found no held-out image with a caption. Give val, or a higher val_share.")
        if encoder is not None:
            self._judged, self._reference = self._two_sets()
        self._reference_features: Tensor | None = None
        self._baselines: dict[str, float] = {}
        self._training: TrainingImages | None = None

    def measure(self, sampling: Sampling) -> dict[str, float]:
        metrics = self._answers() if self.questions else {}
        if self.real:
            prompts = [own[0] for own in self.references]
            drawn = [picture for picture, _ in self.module.draw_for(prompts, sampling, self.seed)]
            log_pictures(self.trainer, "drawn", drawn, prompts)
            metrics |= {"count": float(len(drawn)), "distinct_images": len(set(map(Image.tobytes, drawn))) / len(drawn)}
            if self.clip is not None:
                metrics["clip_score"] = self.clip(drawn, prompts, self._device)
                metrics["clip_score_real"] = self.clip(self.real, prompts, self._device)
            if isinstance(self.module, Captions):
                metrics |= self._captions()
            if self.encoder is not None:
                metrics |= self._distances(drawn, self.encoder)
            if isinstance(self.data, HasTrainingImages):
                metrics |= self._copies(drawn)
        return {f"samples/{name}": value for name, value in metrics.items()}

    @property
    def _device(self) -> Any:
        return self.trainer.strategy.root_device

    def _captions(self) -> dict[str, float]:
        captions = self.module.caption(self.real)
        right = map(is_right, captions, self.references)
        log_pictures(self.trainer, "captioned", self.real, list(map(_corrected, captions, self.references, right)))
        scores = caption_scores(captions, self.references)
        if self.clip is not None:
            scores["caption_clip_score"] = self.clip(self.real, captions, self._device)
        return scores

    def _answers(self) -> dict[str, float]:
        images, questions, references = zip(*self.questions, strict=True)
        answers = self.module.answer_about(images, questions)
        right = [scores["exact_match"] for scores in map(answer_scores, answers, references)]
        shown = [
            f"{asked} {text}"
            for asked, text in zip(questions, map(_corrected, answers, references, right), strict=True)
        ]
        log_pictures(self.trainer, "answered", images, shown)
        return {"question_count": float(len(answers)), "answer_exact_match": fmean(right)}

    def _two_sets(self) -> tuple[list[int], list[Image]]:
        """Return the places of the held-out images that are judged, and as many others to judge them against."""
        own = set(map(Image.tobytes, self.real))
        others = [image for image, _ in self.data.captioned_images(2 * self.count) if image.tobytes() not in own]
        size = min(len(self.real), (len(self.real) + len(others)) // 2)
        if size < _FEWEST_FOR_A_DISTANCE:
            raise UserError(
                f"A distance needs two sets of at least {_FEWEST_FOR_A_DISTANCE} held-out images with captions, and "
                f"there are {len(self.real) + len(others)}. Raise count or val_share, or leave encoder out."
            )
        if size < self.count:
            say(f"SampleQuality takes distances over {size:,} images, since it needs two held-out sets of one size.")
        shuffled = numpy_rng(self.seed, "judged").permutation(len(self.real)).tolist()
        return shuffled[:size], [*others, *(self.real[place] for place in shuffled[size:])][:size]

    def _distances(self, drawn: Sequence[Image], encoder: ImageEncoder) -> dict[str, float]:
        def distances(pictures: Sequence[Image], suffix: str) -> dict[str, float]:
            assert self._reference_features is not None
            features = self._reference_features, encoder([pictures[place] for place in self._judged], self._device)
            found = {"kernel": kernel_distance(*features), "frechet": frechet_distance(*features)}
            return {f"{encoder.label}_{kind}_distance{suffix}": own for kind, own in found.items() if own is not None}

        if self._reference_features is None:
            self._reference_features = encoder(self._reference, self._device)
            self._baselines = {"distance_count": float(len(self._judged)), **distances(self.real, "_real")}
            if isinstance(self.data, DecodesImages):
                self._baselines |= distances(self.data.decoded(self.real), "_decoded")
        return distances(drawn, "") | self._baselines

    def _copies(self, drawn: Sequence[Image]) -> dict[str, float]:
        if self._training is None:
            self._training = TrainingImages(self.data.training_images())
        if len(self._training) < 2:
            return {}
        # Decoding smooths an image, so real ones are compared as the model could have drawn them.
        real = self.data.decoded(self.real) if isinstance(self.data, DecodesImages) else self.real
        nearest = self._training.nearest(drawn)
        found = copying(nearest.ratios, self._training.nearest(real).ratios)
        shown = np.argsort(nearest.ratios, kind="stable")[:_SHOWN_NEAREST].tolist()
        pictures = [drawn[at] for at in shown] + [self._training.images[int(nearest.numbers[at])] for at in shown]
        texts = [f"drawn ({nearest.ratios[at]:.2f})" for at in shown] + ["trained on"] * len(shown)
        log_pictures(self.trainer, "nearest", pictures, texts)
        return {"copy_share": found.share, "copy_share_real": found.expected, "copy_p_value": found.p_value}


def _corrected(text: str, references: Sequence[str], right: float) -> str:
    return text if right else f"{text} (was: {references[0]})"
