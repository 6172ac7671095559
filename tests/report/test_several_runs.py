import math

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from lightning_lm.report import Curve, group_conditions, line_plot
from lightning_lm.report.runs import load_runs


def conditions_of(*runs):
    return [(one.label, [run.name for run in one.runs]) for one in group_conditions(load_runs(runs))]


def drawn(plot):
    figure = Figure(layout="constrained")
    plot.draw(figure)
    return figure.axes[0]


def test_runs_are_labelled_by_what_differs_and_pooled_over_seeds(make_run):
    def config(seed):
        return {
            "data": {"init_args": {"seed": seed}},
            "ckpt_path": f"{seed}.ckpt",
            "trainer": {"logger": [{"a": seed}]},
        }

    assert conditions_of(
        make_run("a", model={"width": 128, "layers": 2}, config=config(0)),
        make_run("b", model={"width": 64, "layers": 2}, config=config(1)),
        make_run("c", model={"width": 64, "layers": 2}, config=config(2)),
    ) == [("width=64", ["b", "c"]), ("width=128", ["a"])]


def test_callbacks_are_compared_by_class_and_not_by_position(make_run):
    def callbacks(*entries):
        return {"trainer": {"callbacks": [{"class_path": path, "init_args": args} for path, args in entries]}}

    assert conditions_of(
        make_run("a", config=callbacks(("x.EMA", {"decay": 0.9}), ("x.MMLU", {"shots": 5}))),
        make_run("b", config=callbacks(("x.MMLU", {"shots": 5}), ("x.EMA", {"decay": 0.99}))),
    ) == [("decay=0.9", ["a"]), ("decay=0.99", ["b"])]


def test_many_differences_give_a_short_label_and_a_full_table(make_run, page_of):
    runs = [make_run(f"run{size}", model=dict.fromkeys(["width", "layers", "heads", "rate"], size)) for size in (1, 2)]
    assert ["width=2, …", "run2", "width = 2\nlayers = 2\nheads = 2\nrate = 2"] in page_of(*runs).rows


def test_same_seed_is_not_a_replicate(make_run, page_of):
    runs = make_run("a", seed=1), make_run("b", seed=1), make_run("c", seed=2)
    assert conditions_of(*runs, runs[2]) == [("a and 1 more", ["a", "c"]), ("b", ["b"])]
    assert "a and b have the same settings and the same seed" in page_of(*runs).texts(".notice")[0]


def test_unfinished_runs_and_other_models_are_not_pooled(make_run):
    runs = make_run("a", seed=1), make_run("b", seed=2, finished=False), make_run("c", seed=3, models={"gpt2": "1f"})
    assert conditions_of(*runs) == [("a", ["a"]), ("b (unfinished)", ["b"]), ("c", ["c"])]


def test_audits_of_different_checkpoints_are_not_pooled(make_run):
    runs = [make_run(f"run{n}", seed=n, stage="validate", config={"ckpt_path": f"{n}.ckpt"}) for n in (1, 2)]
    assert conditions_of(*runs) == [("ckpt_path=1.ckpt", ["run1"]), ("ckpt_path=2.ckpt", ["run2"])]


def test_folders_of_one_name_are_told_apart(make_run):
    assert [run.name for run in load_runs([make_run("a/run"), make_run("b/run")])] == ["a/run", "b/run"]


def test_seeds_give_a_mean_with_its_interval(make_run, page_of):
    shares = [0.80, 0.84, 0.88]
    runs = [
        make_run(f"run{seed}", {"trained/exact_match": share}, seed=seed, data={"train": str(seed)})
        for seed, share in enumerate(shares)
    ]
    margin = stats.t.ppf(0.975, 2) * stats.sem(shares)
    page = page_of(*runs)
    assert page.finding == (
        f"After 100 steps the model recites 84% ± {margin:.0%} of trained sequences exactly "
        "(mean ± 95% interval over 3 seeds)."
    )
    assert ["trained", f"84.0% ± {margin:.1%}"] in page.rows
    assert "different data fingerprints" in page.html


def test_threshold_that_some_seeds_never_reach_is_not_averaged(make_run, page_of):
    reached = {"trained/exact_match": 1.0, "trained/memorized_step": 40}
    page = page_of(make_run("a", reached, seed=1), make_run("b", {"trained/exact_match": 0.5}, seed=2))
    assert "it passed 90% in 1 of 2 runs" in page.finding
    assert ["trained", "1 of 2 runs: 40"] in page.rows


def test_sizes_are_compared_and_plotted(make_run, page_of):
    def run(width, share, step):
        metrics = {"trained/exact_match": {50: 0.0, 100: share}, "trained/memorized_step": step}
        metrics["capacity/bits_per_parameter"] = 3.0
        return make_run(f"w{width}", metrics, model={"width": width}, parameters={"total": 1000 * width})

    page = page_of(run(128, 1.0, 60), run(64, 0.92, 100))
    assert page.finding == (
        "Exact match on trained sequences ranges from 92% with width=64 to 100% with width=128; "
        "the first step above 90% ranges from 60 with width=128 to 100 with width=64."
    )
    assert page.rows[1] == ["width=64", "1", "64,000", "100", "92.0%", "100", "3"]
    assert set(page.plots) == {
        "trained_exact_match_by_width",
        "capacity_bits_per_parameter_by_width",
        "exact_match_by_size",
        "memorized_step_by_size",
        "capacity_by_size",
        "exact_match_trained",
    }
    assert page.plots["capacity_by_size"].parent.name == "comparison_plots"


def test_nearly_equal_sizes_are_not_plotted_against(make_run, page_of):
    runs = [make_run(f"r{n}", {"val/loss": n}, model={"rank": n}, parameters={"total": 10**6 + n}) for n in (1, 2)]
    assert "loss_by_size" not in page_of(*runs).plots


@pytest.mark.parametrize("other", ["A", "B"])
def test_losses_of_different_modules_come_with_a_notice(other, make_run, page_of):
    page = page_of(make_run("a", {"val/loss": 1}, module="A"), make_run("b", {"val/loss": 2}, module=other))
    assert ("different modules" in page.html) == (other == "B")


@pytest.mark.parametrize(
    ("losses", "finding"),
    [
        ([[2.0], [2.0]], "The validation loss is 2 in each of 2 conditions."),
        (
            [[1.0, 2.0, 3.0], [2.0, 3.0, 4.0]],
            "The validation loss ranges from 2 (0 to 4.484) (n = 3) with rate=0 to 3 ± 2.5 (n = 3) with rate=1, "
            "and their 95% intervals overlap.",
        ),
        ([[2.0], [math.nan]], "The validation loss is 2 with rate=0; it is not finite in 1 of the 2 conditions."),
        ([[2.0], [None]], "The validation loss is 2 with rate=0; it is missing from 1 of the 2 conditions."),
        ([[1.0], [1.0], [3.0]], "The validation loss ranges from 1 with rate=0 (tied with 1 more) to 3 with rate=2."),
    ],
)
def test_comparison_says_no_more_than_the_numbers_do(make_run, page_of, losses, finding):
    runs = [
        make_run(f"{rate}-{seed}", {} if loss is None else {"val/loss": loss}, seed=seed, model={"rate": rate})
        for rate, by_seed in enumerate(losses)
        for seed, loss in enumerate(by_seed)
    ]
    assert page_of(*runs).finding == finding


def test_unfinished_run_is_not_ranked_against_finished_ones(make_run, page_of):
    runs = [make_run(f"run{n}", {"val/loss": n}, model={"rate": n}, finished=n < 3) for n in (1, 2, 3)]
    assert page_of(*runs).finding == (
        "The validation loss ranges from 1 with rate=1 to 2 with rate=2, leaving out 1 unfinished run."
    )


def test_band_is_the_t_interval_at_each_step():
    values = np.array([[1.0, 5.0], [2.0, 7.0], [4.0, 6.5]])
    axes = drawn(line_plot("loss", "", [Curve("a", [{10: early, 20: late} for early, late in values])], "Loss"))
    low, high = stats.ttest_1samp(values, 0).confidence_interval(0.95)
    outline = axes.collections[0].get_paths()[0].vertices
    assert axes.lines[0].get_ydata() == pytest.approx(values.mean(axis=0))
    for column, step in enumerate((10, 20)):
        edges = outline[outline[:, 0] == step, 1]
        assert (edges.min(), edges.max()) == pytest.approx((low[column], high[column]))


def test_seeds_measured_at_different_steps_are_not_averaged():
    axes = drawn(line_plot("loss", "", [Curve("a", [{10: 1.0, 20: 2.0}, {10: 3.0, 25: 4.0}])], "Loss"))
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[10, 1], [20, 2]], [[10, 3], [25, 4]]]
    assert not axes.collections


def test_exposures_are_compared_and_not_their_cap(make_run, page_of):
    runs = [
        make_run(f"w{bits}", {"canary/max_exposure": 12, "canary_x4/exposure": bits}, model={"width": bits})
        for bits in (3, 7)
    ]
    assert [row[4:] for row in page_of(*runs).rows[:3]] == [["Exposure (bits): canary_x4"], ["3"], ["7"]]
