"""This workflow's part of the report: the probe against its baselines, and what it is good for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lightning_lm.metrics.intervals import binomial_interval
from lightning_lm.report import Condition, LoadedRun, Paragraph, Passage, Section, Span, Table, group_conditions
from lightning_lm.report.blocks import Block
from lightning_lm.report.findings import describe_result, sentence
from lightning_lm.workflows.distance_head import plots
from lightning_lm.workflows.distance_head.decisions.report import answers_section
from lightning_lm.workflows.distance_head.evaluation import LEAST_DOCUMENTS
from lightning_lm.workflows.distance_head.plots import BASELINES, NAMES

_METRICS = {
    "r2": {"r2": "R²", "mse": "MSE", "spearman": "Spearman"},
    "auroc": {"auroc": "AUROC", "average_precision": "Average precision", "accuracy": "Accuracy"},
}


def probe_section(runs: Sequence[LoadedRun]) -> Section | None:
    sets = _measured_sets(runs)
    if not sets:
        return None
    conditions = group_conditions(runs)
    first, headline = sets[0]
    results = [f"{first}/{headline}", f"{first}/{headline}_margin"]
    if len(runs) > 1:
        noun = f"the margin in {_METRICS[headline][headline]} over the best baseline"
        finding = describe_result(conditions, f"{first}/{headline}_margin", noun, "{:.3f}".format)
        return Section(
            "Against the baselines", [_runs_table(conditions, *pair) for pair in sets], finding, results=results
        )
    run, series = runs[0], _series(runs[0])
    blocks: list[Block | None] = [
        plots.roc(series["roc"]) if headline == "auroc" else plots.predicted(series["predicted"], _target(run)),
        *(_baseline_table(run, *pair) for pair in sets),
        plots.by_depth(run.final, f"{first}/{headline}", _METRICS[headline][headline]),
        *map(_confusion_table, series["confusion"]),
        plots.calibration(series["calibration"], headline == "auroc"),
    ]
    return Section(
        "Against the baselines",
        blocks,
        sentence(conditions[0], f"{first}/{headline}", _claim(run, *sets[0])),
        results=results,
    )


def tokens_section(runs: Sequence[LoadedRun]) -> Section | None:
    series = _series(runs[0]) if len(runs) == 1 else None
    if not series or not series["entropies"]:
        return None
    passages = [block for one in series["passage"] for block in _passage(one)]
    return Section("The two models", [plots.entropies(series["entropies"][0]), *passages])


def deferral_section(runs: Sequence[LoadedRun]) -> Section | None:
    measured = {name.split("/")[0] for run in runs for name in run.final if name.endswith("/deferral_saving")}
    groups = sorted(measured, key=lambda group: (group != "val", group))
    conditions = group_conditions(runs)
    orders = {NAMES[name]: f"_{name}".removesuffix("_probe") for name in ("probe", "entropy_only", "chance", "oracle")}
    orders["all tokens deferred"] = "_all"
    rows = [
        [f"{one.label}, {group}" if len(runs) > 1 else group]
        + [one.text(f"{group}/deferral_saving{suffix}", "{:z.3f}".format) for suffix in orders.values()]
        for one in conditions
        for group in groups
    ]
    table = Table(["Set", *orders], rows, "Nats a token that are saved by deferring a fifth of the tokens.")
    blocks = [plots.deferral(_series(runs[0])["deferral"]) if len(runs) == 1 else None, table if groups else None]
    finding = " ".join(_saving_claims(runs[0].final, groups)) if len(runs) == 1 and groups else None
    return Section("Deferral", blocks, finding) if any(blocks) else None


def leading_section(runs: Sequence[LoadedRun]) -> Section | None:
    """Return the section that gives the finding: for a probe of the loss saved, that is deferral."""
    return deferral_section(runs) if _target(runs[0]) == "loss_saved" else probe_section(runs)


def second_section(runs: Sequence[LoadedRun]) -> Section | None:
    return probe_section(runs) if _target(runs[0]) == "loss_saved" else deferral_section(runs)


SECTIONS = (answers_section, leading_section, second_section, tokens_section)


def _saving_claims(final: Mapping[str, float], groups: Sequence[str]) -> Iterator[str]:
    """Yield the first set's figures, and a verdict on each of the others."""
    for group in groups:
        stem = f"{group}/deferral_saving"
        own = {name.removeprefix(stem): value for name, value in final.items() if name.startswith(stem)}
        rival = "entropy_only" if own["_entropy_only"] >= own["_chance"] else "chance"
        verdict = f"{'beats' if own.get('_margin_low', 0) > 0 else 'does not beat'} {NAMES[rival]}"
        if own.get("_all_low", own["_all"]) <= 0:
            yield f"On {group} the large model is no better ({own['_all']:+.3f} nats a token saved)."
        elif group != groups[0]:
            yield f"On {group} the probe {verdict}."
        else:
            span = "too few documents for an interval"
            if "_margin_low" in own:
                span = f"95% interval {own['_margin_low']:z.3f} to {own['_margin_high']:z.3f}"
            yield (
                f"On {group}, deferring a fifth of the tokens by the probe saves {own['']:z.3f} nats a token, which "
                f"{verdict} ({own[f'_{rival}']:z.3f}): the difference is {own['_margin']:+.3f} ({span})."
            )


def _measured_sets(runs: Sequence[LoadedRun]) -> list[tuple[str, str]]:
    """Return each set with its headline metric, validation first."""
    names = {tuple(name.rsplit("/", 1)) for run in runs for name in run.final if name.endswith("_margin")}
    pairs = [(group, metric.removesuffix("_margin")) for group, metric in names]
    return sorted(
        (pair for pair in pairs if pair[1] in _METRICS), key=lambda pair: (not pair[0].startswith("val"), pair)
    )


def _series(run: LoadedRun) -> Mapping[str, list[dict[str, Any]]]:
    rows = run.folder.table("val_probe") or run.folder.table("test_probe")
    kinds = ("roc", "predicted", "confusion", "calibration", "entropies", "deferral", "passage")
    return {kind: [row for row in rows if row["plot"] == kind] for kind in kinds}


def _subject(run: LoadedRun, group: str) -> str:
    return "min_entropy" if f"{group}/auroc_mutual_information" in run.final else "probe"


def _target(run: LoadedRun) -> str:
    return run.settings.get("model.target", "the target")


def _claim(run: LoadedRun, group: str, headline: str) -> str:
    final, key = run.final, f"{group}/{headline}"
    best = max((name for name in BASELINES if f"{key}_{name}" in final), key=lambda name: final[f"{key}_{name}"])
    subject = f"the probe for {_target(run)}" if _subject(run, group) == "probe" else "the in-context test"
    margin, low, high = final[f"{key}_margin"], final.get(f"{key}_margin_low"), final.get(f"{key}_margin_high")
    opening = f"{subject} has {_METRICS[headline][headline]} {final[key]:.3f} on held-out documents"
    rival = f"the best baseline ({NAMES[best]}, {final[f'{key}_{best}']:.3f})"
    if low is None:
        return f"{opening}, {margin:+.3f} against {rival}; too few documents for an interval, so no margin is shown"
    span = f"95% interval {low:.3f} to {high:.3f}"
    if low > 0:
        return f"{opening}, a margin of {margin:.3f} ({span}) over {rival}"
    return f"{opening}, and no margin over {rival}: the difference is {margin:+.3f} ({span})"


def _baseline_table(run: LoadedRun, group: str, headline: str) -> Table:
    final = run.final
    metrics = {key: title for key, title in _METRICS[headline].items() if f"{group}/{key}" in final}

    def cell(key: str) -> str:
        if key not in final:
            return "–"
        if f"{key}_low" not in final:
            return f"{final[key]:z.3f}"
        low, high = final[f"{key}_low"], final[f"{key}_high"]
        # Where every document is all right or all wrong, so is every resample of them.
        if headline == "auroc" and low == high and low in (0, 1):
            low, high = binomial_interval(low, final[f"{group}/documents"])
        return f"{final[key]:z.3f} ({low:z.3f} to {high:z.3f})"

    suffixes = {_subject(run, group): "", **{name: f"_{name}" for name in ("mutual_information", *BASELINES)}}
    rows = [
        [NAMES[name], *(cell(f"{group}/{key}{suffix}") for key in metrics)]
        for name, suffix in suffixes.items()
        if f"{group}/{headline}{suffix}" in final
    ]
    caption = f"{group}: {final[f'{group}/rows']:,.0f} tokens of {final[f'{group}/documents']:,.0f} documents"
    caption += ", not balanced. " if group.endswith("_natural") else ". "
    caption += f"95% intervals are bootstrapped by document, where there are at least {LEAST_DOCUMENTS}."
    return Table(["Predictor", *metrics.values()], rows, caption)


def _runs_table(conditions: Sequence[Condition], group: str, headline: str) -> Table:
    key = f"{group}/{headline}"
    present = [name for name in BASELINES if any(one.values(f"{key}_{name}") for one in conditions)]
    columns = {"Probe": key, "Margin": f"{key}_margin", **{NAMES[name]: f"{key}_{name}" for name in present}}
    rows = [[one.label, *(one.text(name, "{:.3f}".format) for name in columns.values())] for one in conditions]
    return Table(["Condition", *columns], rows, f"{_METRICS[headline][headline]} on {group}.")


def _confusion_table(series: Mapping[str, Any]) -> Table:
    rows = [[name, *map("{:,}".format, row)] for name, row in zip(series["classes"], series["counts"], strict=True)]
    return Table(["True class", *(f"Predicted: {name}" for name in series["classes"])], rows, "The confusion matrix.")


def _passage(series: Mapping[str, Any]) -> Iterator[Block]:
    low, high = series["range"]
    spans = [
        Span(text, heat=(score - low) / (high - low)) for text, score in zip(series["x"], series["y"], strict=True)
    ]
    yield Passage("A held-out passage", {"Each token by the score of its prediction": spans})
    yield Paragraph(f"The colour runs from none at a score of {low:.3g} to full at {high:.3g}.")
