"""What an audit's comparison with its controls shows, always beside the classifier that sees only the text."""

import numpy as np
from matplotlib.figure import Figure

from lightning_lm.metrics.membership import FALSE_POSITIVE_PERCENTS, SIGNS, fewest_controls
from lightning_lm.report.blocks import Block, Paragraph, Plot, Table
from lightning_lm.report.runs import LoadedRun
from lightning_lm.report.style import BLUE, GREY, VERMILION
from lightning_lm.report.wording import ABSENT, counted, fine_percent

_SIGNIFICANT = 0.05
_UNEQUAL_LENGTHS = 0.15  # From 0.5, in the AUROC of length alone.


def membership_claim(run: LoadedRun) -> str | None:
    final = run.final
    if "membership/documents" not in final:
        return None
    if "membership/p_value" not in final:
        sizes = counted(final["membership/documents"], "document"), counted(final["membership/controls"], "control")
        return f"{sizes[0]} and {sizes[1]} are too few to compare the sets, or to check that they are alike."
    best = max(_scores(run), key=lambda name: final[f"membership/{name}/auroc"])
    blind, p_value = f"AUROC {_auroc(run, 'blind')}", final["membership/p_value"]
    if final["membership/blind/separates"]:
        return (
            f"The comparison with the controls shows nothing about membership: their text alone separates the two "
            f"sets, with {blind}."
        )
    result = f"p = {p_value:.2g}; the best AUROC is {_auroc(run, best)}, by {best}"
    if p_value >= _SIGNIFICANT:
        return f"The set shows no sign of having been trained on ({result}), and its text alone gives {blind}."
    if final["membership/blind/auroc"] >= final[f"membership/{best}/auroc"]:
        return (
            f"The comparison with the controls shows nothing about membership: the scores differ ({result}), but the "
            f"text alone does as well, with {blind}."
        )
    return f"The set scores as if it was trained on ({result}), while its text alone gives {blind}."


def membership_table(run: LoadedRun) -> Table | None:
    if not (names := _scores(run)):
        return None
    controls = run.final["membership/controls"]
    percents = [percent for percent in FALSE_POSITIVE_PERCENTS if controls >= fewest_controls(percent / 100)]
    rows = []
    for name in [*names, "blind"]:
        rates = [run.final.get(f"membership/{name}/tpr_at_{percent}_percent") for percent in percents]
        rows.append([name, _auroc(run, name), *(ABSENT if rate is None else fine_percent(rate) for rate in rates)])
    caption = (
        f"{counted(run.final['membership/documents'], 'document')} against {counted(controls, 'control')}, with 95% "
        "intervals. Chance is 0.5. The blind classifier sees only the text."
    )
    for percent in (percent for percent in FALSE_POSITIVE_PERCENTS if percent not in percents):
        caption += f" A rate at {percent}% false positives needs {fewest_controls(percent / 100)} controls."
    if run.final["membership/blind/separates"] and _lengths_differ(run):
        caption += " The sets differ in length: --membership-length scores only so many first tokens of each."
    return Table(["Score", "AUROC", *(f"TPR at {percent}% FPR" for percent in percents)], rows, caption)


def membership_blocks(run: LoadedRun) -> list[Block | None]:
    details = run.record["audit"]
    explanation = (
        f"A document's p is the share of controls that score at least as high by {details['p_value_score']}, counting "
        "itself as one. It holds only if the controls are like the documents, and about 1 unseen document in 20 has a "
        "p below 0.05. The set's p allows for the choice of the best score."
    )
    if details["per_byte"]:
        explanation += " The reference has another tokenizer, so the two models' losses are compared for each byte."
    return [membership_table(run), _plot(run), Paragraph(explanation)]


def _scores(run: LoadedRun) -> list[str]:
    return [name for name in SIGNS if f"membership/{name}/auroc" in run.final]


def _auroc(run: LoadedRun, name: str) -> str:
    value, low, high = (run.final[f"membership/{name}/auroc{end}"] for end in ("", "_low", "_high"))
    return f"{value:.2f} ({low:.2f} to {high:.2f})"


def _lengths_differ(run: LoadedRun) -> bool:
    return abs(run.final["membership/blind/length_auroc"] - 0.5) > _UNEQUAL_LENGTHS


def _plot(run: LoadedRun) -> Plot | None:
    if not (names := _scores(run)):
        return None
    names.append("blind")

    def draw(figure: Figure) -> None:
        axes = figure.add_subplot()
        for at, name in enumerate(names):
            value, low, high = (run.final[f"membership/{name}/auroc{end}"] for end in ("", "_low", "_high"))
            colour = VERMILION if name == "blind" else BLUE
            axes.errorbar(value, at, xerr=np.abs([[value - low], [high - value]]), marker="o", capsize=3, color=colour)
        axes.axvline(0.5, color=GREY, linestyle="--", linewidth=0.8)
        axes.set_yticks(range(len(names)), [*names[:-1], "text alone (blind)"])
        axes.set(xlim=(-0.02, 1.02), ylim=(len(names) - 0.5, -0.5), xlabel="AUROC, documents against controls")

    caption = "A score shows membership only as far as it beats the text alone."
    return Plot("membership", caption, draw, (8.0, 0.8 + 0.32 * len(names)))
