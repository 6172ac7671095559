"""The page's part on images: each modality's loss, what the image tokenizer keeps, and who attends to whom."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lightning_lm.data.images import as_picture
from lightning_lm.report import (
    Curve,
    LoadedRun,
    Section,
    condition_curves,
    describe_result,
    group_conditions,
    line_plot,
)
from lightning_lm.report.estimates import Estimate
from lightning_lm.report.findings import sentence
from lightning_lm.report.pictures import drawing_findings, gallery
from lightning_lm.report.wording import fine_percent
from lightning_lm.training.metrics_log import log_pictures
from lightning_lm.workflows.masked_diffusion.attention import attention_rule, dense_mask

_RECONSTRUCTED, _MOST_MASKS, _MASK_PIXELS = 10, 5, 256


def log_inputs(module: Any) -> None:
    """Neither depends on the weights, so they are written once for each Trainer."""
    if module.shown_for is module.trainer or not module.trainer.is_global_zero:
        return
    module.shown_for = module.trainer
    pairs = module.data.reconstructions(_RECONSTRUCTED)
    texts = [text for text in ("original", "decoded") for _ in pairs]
    log_pictures(module.trainer, "reconstructions", [pair[side] for side in (0, 1) for pair in pairs], texts)

    rows = np.arange(min(module.data.batch_size, len(module.data.rows["train"])))
    batch = module.with_noise({**module.data.rows["train"].batch(rows), "run_positions": torch.from_numpy(rows)}, True)
    isolated, length = batch["dropped"].isolated, batch["input_ids"].shape[1]
    masks: dict[bytes, tuple[np.ndarray, str]] = {}
    for row in rows.tolist():
        rule = attention_rule(*(values[row : row + 1] for values in (batch["segments"], batch["places"], isolated)))
        assert rule is not None
        allowed = dense_mask(rule, 1, length, torch.device("cpu"))[0, 0]
        kinds = torch.where(batch["segments"][row] > 0, 1 + (batch["places"][row] > 0), 0)
        colours = np.array([(255, 255, 255), (213, 94, 0), (0, 114, 178)], np.uint8)[(allowed * kinds).numpy()]
        shown = colours[:: -(-length // _MASK_PIXELS), :: -(-length // _MASK_PIXELS)]
        alone = [name for name, flag in zip(("text", "images"), isolated[row], strict=True) if flag]
        masks.setdefault(shown.tobytes(), (shown, f"row {row}" + (f": {' and '.join(alone)} alone" if alone else "")))
    kept = list(masks.values())[:_MOST_MASKS]
    log_pictures(module.trainer, "attention", [as_picture(mask) for mask, _ in kept], [text for _, text in kept])


def images_section(runs: Sequence[LoadedRun]) -> Section | None:
    split = next((s for s in ("val", "test") if any(f"{s}/image_loss" in run.final for run in runs)), None)
    if split is None:
        return None
    conditions, metric = group_conditions(runs), f"{split}/image_loss"
    finding = describe_result(conditions, metric, "the bound's part for an image code, in nats,")
    plots = [
        line_plot(
            f"{name}_loss",
            f"The {name}'s part of the bound for each of its tokens, with no weight on it.",
            [Curve.of(conditions[0], f"{s}/{name}_loss", s) for s in ("train", "val")]
            if len(conditions) == 1
            else condition_curves(conditions, f"{split}/{name}_loss"),
            "Nats",
        )
        for name in ("text", "image")
    ]
    if len(runs) == 1:
        final = runs[0].final
        claim = (
            f"the model needs at most {final[f'{split}/bits_per_token']:.3f} bits per token of held-out text and images"
        )
        claim += f" (the images' part is {final[metric] / math.log(2):.3f} for each code)"
        if (right := final.get("samples/caption_exact_match")) is not None:
            claim += f", and captions {right:.1%} of {final['samples/count']:,.0f} held-out images exactly"
            claim += f" (95% interval {Estimate.of_share(right, final['samples/count']).ends(fine_percent)})"
        sentences = [sentence(conditions[0], metric, claim)]
        if (right := final.get("samples/answer_exact_match")) is not None:
            asked = final["samples/question_count"]
            interval = Estimate.of_share(right, asked).ends(fine_percent)
            sentences.append(f"It answers {right:.1%} of {asked:,.0f} held-out questions exactly ({interval}).")
        finding = " ".join([*sentences, *drawing_findings(final)])
    attention = (
        "The distinct attention masks of a training batch. A query is a row, and it sees the keys that are coloured: "
        "blue for image codes, orange for text."
    )
    blocks = [
        gallery(runs, "reconstructions", "Images, and what their codes decode to: the best that the model can draw."),
        gallery(runs, "attention", attention),
    ]
    return Section("Text and images", [*blocks, *plots], finding)
