"""The section on what a model drew, captioned and answered."""

import re
from collections.abc import Iterator, Mapping, Sequence

from lightning_lm.report.blocks import Block, Gallery, Section, Table
from lightning_lm.report.conditions import Condition, group_conditions, metric_names
from lightning_lm.report.estimates import Estimate
from lightning_lm.report.findings import describe_result
from lightning_lm.report.plots import condition_curves, line_plot
from lightning_lm.report.runs import LoadedRun
from lightning_lm.report.tables import Column, group_table
from lightning_lm.report.wording import fine_percent, number

_MOST_PICTURES = 30
_COPIES_BELOW = 0.01  # The p-value.
_KERNEL_DISTANCE = re.compile(r"samples/(.+)_kernel_distance")
_OF_DRAWINGS = (
    Column("count", "Drawings"),
    Column("distinct_images", "That differ", fine_percent),
    Column("copy_share", "Near to one training image", fine_percent),
    Column("copy_share_real", "Real images as near", fine_percent),
    Column("copy_p_value", "p"),
    Column("clip_score", "CLIP score"),
    Column("clip_score_real", "CLIP score of real pairs"),
)
_OF_TEXTS = (
    Column("caption_exact_match", "Captions exactly right", fine_percent),
    Column("cider", "CIDEr-D"),
    Column("bleu_cumulative_1", "BLEU-1"),
    Column("bleu_cumulative_4", "BLEU-4"),
    Column("meteor", "METEOR"),
    Column("meteor_no_synonyms", "METEOR without synonyms"),
    Column("caption_clip_score", "CLIP score"),
    Column("question_count", "Questions"),
    Column("answer_exact_match", "Answers exactly right", fine_percent),
)


def gallery(runs: Sequence[LoadedRun], name: str, caption: str) -> Gallery | None:
    """Return the gallery of one run's pictures of this name."""
    rows = runs[0].folder.table(name)[:_MOST_PICTURES] if len(runs) == 1 else []
    return Gallery([(row["png"], row["text"]) for row in rows], caption) if rows else None


def pictures_section(runs: Sequence[LoadedRun]) -> Section | None:
    names = metric_names(runs)
    if not {"samples/distinct_images", "samples/answer_exact_match"} & set(names):
        return None
    conditions = group_conditions(runs)
    encoders = [match[1] for name in names if (match := _KERNEL_DISTANCE.fullmatch(name))]
    nearest = (
        "The drawings that are most like copies, and then the nearest training image of each. The number is the "
        "distance to that image over the distance to the next ten, so it is 0 for an exact copy."
    )
    blocks: list[Block | None] = [
        gallery(runs, "drawn", "Drawn for the captions of held-out images."),
        *_distance_tables(conditions, encoders),
        gallery(runs, "nearest", nearest),
        _table(
            conditions, _OF_DRAWINGS, "A model that does not copy has as few near drawings as there are real images."
        ),
        gallery(runs, "captioned", "Held-out images, with the model's captions."),
        gallery(runs, "answered", "Held-out images and questions, with the model's answers."),
        _table(
            conditions, _OF_TEXTS, "CIDEr-D is at most 10, or 2.5 for one word. Compare it only on the same images."
        ),
        line_plot("cider", "CIDEr-D during training.", condition_curves(conditions, "samples/cider"), "CIDEr-D"),
    ]
    finding = None
    if len(runs) == 1:
        finding = " ".join(drawing_findings(runs[0].final)) or None
    elif encoders:
        finding = describe_result(conditions, f"samples/{encoders[0]}_kernel_distance", "the drawings' kernel distance")
    return Section("Drawings and captions", blocks, finding)


def drawing_findings(final: Mapping[str, float]) -> Iterator[str]:
    """Yield a sentence on one run's distance from real images, and one if it copies."""
    for match in filter(None, map(_KERNEL_DISTANCE.fullmatch, final)):
        decoded = final.get(f"{match[0]}_decoded")
        yield (
            f"The drawings' kernel distance under {match[1]} is {number(final[match[0]])}, where real images have "
            f"{number(final[f'{match[0]}_real'])}{'' if decoded is None else f' and decoded ones {number(decoded)}'}."
        )
    if final.get("samples/copy_p_value", 1) < _COPIES_BELOW:
        share = Estimate.of_share(final["samples/copy_share"], final["samples/count"])
        yield (
            f"The model copies: {share.mean:.0%} of its drawings (95% interval {share.ends(fine_percent)}) lie as "
            f"near to a training image as only {final['samples/copy_share_real']:.0%} of held-out images do."
        )


def _table(conditions: Sequence[Condition], columns: Sequence[Column], caption: str) -> Table | None:
    table = group_table(conditions, ["samples"], columns, caption)
    return table and Table(table.header[1:], [row[1:] for row in table.rows], caption, table.text_columns - 1)


def _distance_tables(conditions: Sequence[Condition], encoders: Sequence[str]) -> Iterator[Table]:
    names = ["Images", "Condition"][: 1 + (len(conditions) > 1)]
    sources = {"Drawings": "", "Real images, decoded from their codes": "_decoded", "Real images": "_real"}
    for encoder in encoders:
        kinds = {"Kernel distance": f"samples/{encoder}_kernel_distance"}
        if any(condition.values(f"samples/{encoder}_frechet_distance") for condition in conditions):
            kinds["Fréchet distance"] = f"samples/{encoder}_frechet_distance"
        rows = [
            [source, condition.label][: len(names)]
            + [condition.text(metric + suffix, number) for metric in kinds.values()]
            + [condition.text("samples/distance_count", number)]
            for condition in conditions
            for source, suffix in sources.items()
            if condition.values(kinds["Kernel distance"] + suffix)
        ]
        caption = (
            f"Distances from other held-out images, over the features of {encoder}. Lower is better, and the real "
            "images' own shows how much is chance. They are not Inception's KID and FID, and a Fréchet distance "
            "compares only at the same count."
        )
        yield Table([*names, *kinds, "Count"], rows, caption, len(names))
