"""On every workflow's page, an interval stays inside its metric's range, and none or all of n is no certainty."""

import csv
import random
import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from lightning_lm import RunFolder
from lightning_lm.evaluation.mmlu.exam import _mean_with_error
from lightning_lm.metrics.intervals import binomial_interval, metric_range
from lightning_lm.report import Plot, Table, group_conditions, page
from lightning_lm.report.runs import load_runs
from lightning_lm.runs.registry import registered_classes
from tests.contracts.discovery import WORKFLOWS

STORED = Path(__file__).parents[1] / "stored_runs" / "0.1.0" / "runs"
SECTIONS = list(dict.fromkeys(build for kind in registered_classes() for build in getattr(kind, "report_sections", ())))
# Written out apart from the product's own table of ranges.
SHARE = re.compile(
    r"/(\w*exact_match(_first10)?|\w*accuracy\w*|bleu\w+|meteor\w+|auroc\w+|\w+_share|\w+_success\w*|empty\w*"
    r"|locality(?!_kl)\w*|unrelated_unchanged\w*|extraction\w+|distinct_images|stem|anatomy)$"
)
POSITIVE = re.compile(r"(loss|locality_kl|perplexity|entropy|nelbo|mse|bits_per_token|_step|_events|_seconds)$")
NUMBER = r"(-?[\d,.]+(?:e[-+]\d+)?)"


def make_run(name, metrics, seed=0, width=1, **record):
    run = RunFolder(Path(name))
    run.update_record(finished=True, parameters={"total": 1000 * width, "trainable": 100 * width}, **record)
    run.write_config({"seed_everything": seed, "model": {"method": "full", "width": width}})
    with run.metrics_file.open("w", newline="") as file:
        csv.writer(file).writerows([["step", *metrics], *([step, *metrics.values()] for step in (1, 2))])
    run.write_summary(metrics)
    return run


def sections_of(*runs):
    loaded = load_runs(runs)
    return {section.title: section for section in page._sections(loaded, SECTIONS, ())}


def blocks_of(sections, kind):
    return [block for section in sections for block in section.blocks if isinstance(block, kind)]


def intervals_in(text, unit=""):
    def value(digits):
        return float(digits.replace(",", "").rstrip("."))

    for mean, margin in re.findall(rf"{NUMBER}{unit} ± {NUMBER}", text):
        yield value(mean) - value(margin), value(mean) + value(margin)
    for low, high in re.findall(rf"{NUMBER}{unit} to {NUMBER}{unit}[);]", text):
        yield value(low), value(high)


def axes_of(plot):
    figure = Figure(layout="constrained")
    plot.draw(figure)
    return figure.axes


@pytest.mark.parametrize("workflow", [*WORKFLOWS, "masked_diffusion-digits"])
def test_seeds_that_disagree_widely_stay_in_range(workflow):
    rng = random.Random(workflow)
    stored = RunFolder(STORED / workflow).summary() | {"mmlu/accuracy": 0, "mmlu/anatomy": 0, "mmlu/questions": 3}

    def drawn(seed):
        shares = {name: [0.0, 1.0, rng.random()][seed] for name in stored if SHARE.search(name)}
        return stored | {name: [0.01, 9.0, rng.random()][seed] for name in stored if POSITIVE.search(name)} | shares

    runs = [make_run(f"{width}-{seed}", drawn(seed), seed, width) for width in (1, 2) for seed in range(3)]
    for sections in (sections_of(*runs[:3]), sections_of(*runs)):
        texts = [cell for table in blocks_of(sections.values(), Table) for row in table.rows for cell in row]
        texts += [section.finding or "" for section in sections.values()]
        percentages = [interval for text in texts for interval in intervals_in(text, "%")]
        assert percentages and all(0 <= low < high <= 100 for low, high in percentages)
        for name, *cells in sections["All final numbers"].blocks[0].rows:
            if SHARE.search(name) or POSITIVE.search(name):
                ((low, high),) = intervals_in(cells[0])
                assert 0 <= low < high <= (1 if SHARE.search(name) else np.inf), name

    for plot in blocks_of(sections.values(), Plot):
        for axes in axes_of(plot):
            drawn_to = [y for shape in axes.collections for path in shape.get_paths() for y in path.vertices[:, 1]]
            is_share = re.search("match|accuracy|success|rephrasings", axes.get_ylabel(), re.IGNORECASE)
            assert all(-1e-9 <= y <= (1 + 1e-9 if is_share else np.inf) for y in drawn_to), plot.name


def test_two_of_three_seeds_has_an_interval_from_0_to_100_percent():
    runs = [make_run(f"run{seed}", {"trained/exact_match": share}, seed) for seed, share in enumerate([1, 1, 0])]
    assert "recites 67% (0% to 100%) of trained sequences" in sections_of(*runs)["Recitation"].finding


@pytest.mark.parametrize(
    ("metric", "bounds"),
    [
        ("x4/auroc_min_k", (0, 1)),
        ("x4/min_k", (-np.inf, np.inf)),
        ("trained/max_exact_match_step", (0, np.inf)),
        ("val/locality_kl_finetune", (0, np.inf)),
        ("val/locality_finetune_kl", (0, 1)),
        ("val/r2", (-np.inf, 1)),
        ("val/r2_margin", (-np.inf, np.inf)),
        ("mmlu/change", (-1, 1)),
    ],
)
def test_names_that_look_alike_have_their_own_ranges(metric, bounds):
    assert metric_range(metric) == bounds


def test_a_users_metric_is_not_cut_to_a_range_that_its_values_leave():
    assert metric_range("val/accuracy", [60, 70]) == (0, np.inf)
    assert metric_range("val/reward", [-1, 2]) == (-np.inf, np.inf)


@pytest.mark.parametrize(("hits", "trials"), [(0, 1), (0, 20), (7, 20), (20, 20)])
def test_the_binomial_interval_is_scipys(hits, trials):
    assert binomial_interval(hits / trials, trials) == pytest.approx(stats.binomtest(hits, trials).proportion_ci())


EDITING = {"val/edits": 20, "val/unrelated_unchanged": 0.5, "val/unrelated_kl": 0.25}


@pytest.mark.parametrize("seeds", [1, 2])
@pytest.mark.parametrize(("share", "cell"), [(0, "0% (0% to 16.8%)"), (1, "100% (83.2% to 100%)")])
def test_none_or_all_of_twenty_has_an_interval(share, cell, seeds):
    metrics = dict.fromkeys(["trained/exact_match", "mmlu/accuracy", "mmlu/anatomy", "val/edit_success"], share)
    metrics |= {**EDITING, "trained/sequences": 20, "mmlu/questions": 20, "mmlu/accuracy_standard_error": 0}
    runs = [make_run(f"run{seed}", metrics, seed) for seed in range(seeds)]
    for run in runs:
        run.write_table("mmlu", [{"subject": "anatomy"}] * 20)
    sections = sections_of(*runs)
    for title in ("Recitation", "MMLU", "MMLU by subject", "Against the baselines"):
        assert cell in blocks_of([sections[title]], Table)[0].rows[0], title
    assert f"95% interval {'83% to 100%' if share else '0% to 17%'}" in sections["Recitation"].finding


def test_a_probe_that_is_right_on_every_document_has_an_interval_too():
    metrics = {f"val/{name}{end}": 1 for name in ("auroc", "accuracy") for end in ("", "_low", "_high")}
    metrics |= {"val/auroc_margin": 0.5, "val/auroc_majority_class": 0.5, "val/rows": 900, "val/documents": 20}
    (table,) = blocks_of([sections_of(make_run("run", metrics))["Against the baselines"]], Table)
    assert table.rows[0] == ["probe", "1.000 (0.832 to 1.000)", "1.000 (0.832 to 1.000)"]


@pytest.mark.parametrize("right", [False, True])
def test_mmlu_logs_an_error_when_all_answers_are_alike(right):
    error = dict(_mean_with_error("accuracy", np.full(20, right)))["accuracy_standard_error"]
    assert 1.96 * error == pytest.approx(1 - 0.025 ** (1 / 20))


def test_editing_without_locality_prompts_speaks_of_the_unrelated_ones():
    section = sections_of(make_run("run", {**EDITING, "val/edit_success": 1}))["Against the baselines"]
    (table,), (trade_off, progress) = blocks_of([section], Table), blocks_of([section], Plot)
    assert "leaves 50% of the unrelated prompts unchanged" in section.finding
    row = dict(zip(table.header, table.rows[0], strict=True))
    assert (row["Unrelated unchanged"], row["Unrelated KL"]) == ("50.0% (27.2% to 72.8%)", "0.2500")
    assert axes_of(trade_off)[0].get_xlabel() == "Unrelated prompts unchanged"
    assert len(axes_of(progress)[0].lines) == 2
    assert "ocality" not in str([section.finding, table, trade_off.caption])


def test_locality_has_the_interval_of_the_edits_that_have_such_prompts():
    metrics = {**EDITING, "val/edit_success": 1, "val/locality": 1, "val/locality_edits": 2}
    (table,) = blocks_of([sections_of(make_run("run", metrics))["Against the baselines"]], Table)
    assert table.rows[0][table.header.index("Locality")] == "100% (15.8% to 100%)"


@pytest.mark.parametrize(
    ("changed", "is_pooled"),
    [
        ("train (content hash)", False),
        ("val (content hash)", False),
        ("manifest", False),
        ("seed", True),
        ("image tokenizer (content hash)", True),
    ],
)
def test_seeds_are_pooled_only_over_the_same_data(changed, is_pooled):
    runs = [make_run(f"run{seed}", {"val/loss": seed}, seed, data={changed: seed}) for seed in (1, 2)]
    assert len(group_conditions(load_runs(runs))) == (1 if is_pooled else 2)
    assert ("different data, and are not averaged" in str(sections_of(*runs)["Comparison"])) != is_pooled
