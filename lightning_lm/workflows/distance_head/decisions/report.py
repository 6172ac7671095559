"""The page's section on answers: error against coverage, and the probe's margin over what needs no probe."""

from collections.abc import Iterator, Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from lightning_lm.report import LoadedRun, Section, Table, group_conditions
from lightning_lm.report.findings import describe_result
from lightning_lm.workflows.distance_head import plots
from lightning_lm.workflows.distance_head.decisions.answers import BASELINES
from lightning_lm.workflows.distance_head.plots import NAMES

Final = Mapping[str, float]


def answers_section(runs: Sequence[LoadedRun]) -> Section | None:
    measured = [run for run in runs if "answers/accuracy" in run.final]
    if not measured:
        return None
    tables = [ratio_table(_own(run), run.settings["score"], run.name if len(runs) > 1 else "") for run in measured]
    if len(runs) > 1:
        noun = "the probe's margin in prediction-rejection ratio"
        return Section("Answers", tables, describe_result(group_conditions(runs), "answers/prr_margin", noun))

    def finish(axes: Axes) -> None:
        axes.set(xlabel="Answers given, from the surest on", ylabel="Wrong among them")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))

    plot = plots.lines("coverage", "Error against coverage. Lower is better.", runs[0].folder.table("coverage"), finish)
    return Section("Answers", [plot, *tables], " ".join(findings(_own(runs[0]))))


def ratio_table(final: Final, pooling: str, title: str = "") -> Table:
    def cells(suffix: str) -> list[str]:
        return [_estimate(final, metric + suffix, "{:z.3f}") for metric in ("prr", "prr_full")]

    rows = [[f"probe ({pooling.removeprefix('probe_')})", *cells("")]]
    rows += [[NAMES[name], *cells(f"_{name}")] for name in BASELINES]
    rows += [["chance", "0", "0"], ["probe less the best of these", *cells("_margin")]]
    caption = (
        f"Prediction-rejection ratios of {final['count']:,.0f} answers, where 1 is the oracle's. The 95% intervals are "
        "from the same resamples for all scores."
    )
    return Table([title or "Score", "Withholding up to half", "Withholding up to all"], rows, caption)


def findings(final: Final) -> Iterator[str]:
    yield f"Of {final['count']:,.0f} answers, {_estimate(final, 'accuracy', '{:.1%}', '95% interval ')} are right."
    if "prr" not in final:
        yield "With so few, or with all of them alike, no score can be judged."
    else:
        best = max(BASELINES, key=lambda name: final[f"prr_{name}"])
        rival = f"{NAMES[best]} ({final[f'prr_{best}']:.3f})" if final[f"prr_{best}"] > 0 else "chance"
        verdict = "beats" if final.get("prr_margin_low", 0) > 0 else "does not beat"
        yield (
            f"The probe's prediction-rejection ratio is {final['prr']:z.3f}, which {verdict} {rival}: the "
            f"difference is {_estimate(final, 'prr_margin', '{:+.3f}')}."
        )
    if "large_accuracy" in final:
        verdict = "is better" if final["large_change_low"] > 0 else "is no better, so it cannot stand in for the truth"
        yield f"The large model, with {final['large_accuracy']:.1%} right, {verdict}."
    if "accepted_share" in final:
        wrong = f", of which {_estimate(final, 'wrong_share', '{:.1%}')} are wrong" if "wrong_share" in final else ""
        yield f"The threshold accepts {final['accepted_share']:.1%}{wrong}."


def _own(run: LoadedRun) -> Final:
    return {name.removeprefix("answers/"): value for name, value in run.final.items()}


def _estimate(final: Final, name: str, form: str, opening: str = "") -> str:
    if name not in final:
        return "–"
    ends = [form.format(final[key]) for key in (f"{name}_low", f"{name}_high") if key in final]
    return form.format(final[name]) + (f" ({opening}{' to '.join(ends)})" if ends else "")
