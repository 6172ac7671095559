"""The page's plots, from the series that an evaluation wrote. Each is None if its series are missing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lightning_lm.report import Plot
from lightning_lm.report.style import BLUE, GREEN, GREY, INK, VERMILION, add_legend, line_style

Series = Sequence[Mapping[str, Any]]

BASELINES = (
    "entropy_only",
    "entropy_curve",
    "token_identity",
    "entropy_and_token",
    "majority_class",
    "mean",
    "shuffled_labels",
)
NAMES = {
    "probe": "probe",
    "min_entropy": "least entropy over the hints",
    "mutual_information": "mutual information with the hint",
    "entropy_only": "small entropy alone",
    "entropy_curve": "a curve through the small entropy",
    "token_identity": "token identity",
    "entropy_and_token": "entropy and token together",
    "majority_class": "majority class",
    "mean": "the mean",
    "shuffled_labels": "shuffled labels",
    "sequence_probability": "sequence probability",
    "perplexity": "perplexity",
    "mean_entropy": "mean entropy",
    "length": "length",
    "chance": "chance",
    "oracle": "oracle",
}
_FLOORS = ("chance", "majority_class")


def roc(series: Series) -> Plot | None:
    labels = {"xlabel": "False positive rate", "ylabel": "True positive rate"}
    return lines("roc", "ROC of the last class against the rest.", series, lambda axes: axes.set(**labels))


def deferral(series: Series) -> Plot | None:
    def finish(axes: Axes) -> None:
        axes.set(xlabel="Tokens handed to the large model", ylabel="Loss recovered (nats a token)")
        axes.xaxis.set_major_formatter(PercentFormatter(1))

    caption = (
        "Deferral, on tokens of every kind. The oracle knows the next token, so it also keeps those on which the "
        "small model was lucky."
    )
    return lines("deferral", caption, series, finish)


def predicted(series: Series, target: str) -> Plot | None:
    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        axes.plot(series[0]["x"], series[0]["y"], ".", markersize=3, alpha=0.4, markeredgewidth=0)
        _diagonal(axes, series[0]["y"])
        axes.set(xlabel=f"True value of {target}", ylabel="Predicted")

    return Plot("predicted", "Predicted against true, for a sample of held-out tokens.", draw) if series else None


def calibration(series: Series, classifies: bool) -> Plot | None:
    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        axes.plot(series[0]["x"], series[0]["y"], marker="o")
        _diagonal(axes, [0, 1] if classifies else series[0]["x"])
        what = ("probability", "Observed share") if classifies else ("value", "Mean target")
        axes.set(xlabel=f"Predicted {what[0]}", ylabel=what[1])

    return Plot("calibration", "Calibration, in ten bins of the prediction.", draw, (8.0, 2.8)) if series else None


def entropies(series: Mapping[str, Any]) -> Plot:
    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        axes.plot(series["x"], series["y"], ".", color=INK, markersize=3, alpha=0.35, markeredgewidth=0)
        low, high = series["band"]
        top = max(*series["x"], *series["y"], low or 0)
        x = np.array([2.0 if low is None else low, high or top])
        limit, within = series["epistemic_below"], series["aleatoric_within"]
        same = (limit, top) if series["name"] == "gapless" else (x - within, x + within)
        bands = [
            axes.fill_between(x, 0, limit, color=VERMILION, alpha=0.4, linewidth=0),
            axes.fill_between(x, *same, color=BLUE, alpha=0.3, linewidth=0),
        ]
        axes.set(xlabel="Small model's entropy (nats)", ylabel="Large model's entropy (nats)")
        add_legend(figure, bands, ["epistemic", "aleatoric"])

    caption = "Both models' entropies on a sample of held-out tokens, with the bands that define gap labels."
    return Plot("entropies", caption, draw)


def by_depth(final: Mapping[str, float], metric: str, label: str) -> Plot | None:
    stem = f"{metric}_layer_"
    layers = [name.removeprefix(stem) for name in final if name.startswith(stem) and not name.endswith(("low", "high"))]
    layers.sort(key=lambda layer: int(layer) if layer.isdigit() else 2**31)

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        lines = axes.plot(layers, [final[stem + layer] for layer in layers], marker="o")
        low, high = ([final.get(f"{stem}{layer}_{end}", np.nan) for layer in layers] for end in ("low", "high"))
        axes.fill_between(layers, low, high, color=BLUE, alpha=0.16, linewidth=0)
        best = max(final.get(f"{metric}_{name}", -np.inf) for name in BASELINES)
        axes.set(xlabel="Layer", ylabel=label)
        add_legend(figure, [*lines, axes.axhline(best, color=GREY, linestyle="--")], ["probe", "best baseline"])

    return Plot("by_depth", "A probe on each layer, with its 95% interval.", draw, (8.0, 2.8)) if layers else None


def lines(name: str, caption: str, series: Series, finish: Callable[[Axes], Any]) -> Plot | None:
    def draw(figure: Figure) -> None:
        axes, drawn = figure.subplots(), []
        styles: dict[str, Any] = {floor: {"color": GREY, "linestyle": "--"} for floor in _FLOORS}
        styles["oracle"] = {"color": GREEN, "linestyle": ":"}
        for index, one in enumerate(series):
            drawn += axes.plot(one["x"], one["y"], **styles.get(one["name"], line_style(index)))
        finish(axes)
        add_legend(figure, drawn, [NAMES[one["name"]] for one in series])

    return Plot(name, caption, draw) if series else None


def _diagonal(axes: Axes, values: Sequence[float]) -> None:
    ends = [min(values), max(values)]
    axes.plot(ends, ends, color=GREY, linestyle="--", linewidth=1, label="diagonal")
