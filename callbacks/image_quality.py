"""`SampleQuality`'s part for a model of text and images: it captions held-out images, and draws their captions."""

from statistics import fmean
from typing import Any

import lightning as L

from lightning_lm.capabilities import DrawsAndCaptions
from lightning_lm.errors import UserError
from lightning_lm.evaluation.clip import ClipScore
from lightning_lm.metrics.cider import caption_words, cider_d
from lightning_lm.models.decoding import Sampling
from lightning_lm.training.metrics_log import log_pictures


def require_images_to_measure(trainer: L.Trainer) -> None:
    if not isinstance(module := trainer.lightning_module, DrawsAndCaptions):
        raise UserError(f"The data has images, so SampleQuality needs {type(module).__name__} to draw and caption.")
    if not trainer.datamodule.captioned_images(1):  # type: ignore[attr-defined]
        raise UserError("SampleQuality found no held-out image with a caption. Give val, or a higher val_share.")


def measure_images(
    trainer: L.Trainer, count: int, sampling: Sampling, seed: int, clip: ClipScore | None
) -> dict[str, float]:
    module: Any = trainer.lightning_module
    held_out = trainer.datamodule.captioned_images(count)  # type: ignore[attr-defined]
    real, references = [picture for picture, _ in held_out], [own for _, own in held_out]
    prompts, captions = [own[0] for own in references], module.caption(real)
    drawn = [picture for picture, _ in module.draw_for(prompts, sampling, seed)]
    matches = [caption_words(one) in map(caption_words, own) for one, own in zip(captions, references, strict=True)]
    metrics = {
        "count": float(len(real)),
        "caption_exact_match": fmean(matches),
        "cider": fmean(cider_d(captions, references)),
    }
    metrics["distinct_images"] = len({picture.tobytes() for picture in drawn}) / len(drawn)
    if clip is not None:
        pairs = {
            "clip_score": (drawn, prompts),
            "caption_clip_score": (real, captions),
            "clip_score_real": (real, prompts),
        }
        metrics |= {name: clip(*pair, trainer.strategy.root_device) for name, pair in pairs.items()}
    log_pictures(trainer, "drawn", drawn, prompts)
    shown = [
        one if right else f"{one} (was: {own})" for one, own, right in zip(captions, prompts, matches, strict=True)
    ]
    log_pictures(trainer, "captioned", real, shown)
    return {f"samples/{name}": value for name, value in metrics.items()}
