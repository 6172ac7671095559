import math

import pytest

from lightning_lm.report.runs import load_runs
from lightning_lm.report.sequence_map import State, sequence_states

MEMORIZED = {
    "trained/exact_match": {90: 0.0, 450: 0.92, 540: 86 / 90},
    "trained/sequences": {540: 90},
    "trained/memorized_step": {540: 450},
    "held_out/exact_match": {90: 0.0, 450: 0.0, 540: 0.0},
    "held_out/sequences": {540: 90},
    "val/loss": {90: 6.0, 540: 9.0},
}


def ledger_rows(matches, group="trained"):
    return [
        {"step": 10 * (index + 1), "id": name, "groups": [group], "exact_match": match}
        for name, history in matches.items()
        for index, match in enumerate(history)
        if match is not None
    ]


def test_page_opens_with_the_finding(make_run, page_of):
    run = make_run(metrics=MEMORIZED)
    page = page_of(run)
    assert page.finding == (
        "After 540 steps the model recites 96% of 90 trained sequences exactly (95% interval 89% to 99%) "
        "and 0% of 90 held-out ones (95% interval 0% to 4%); it first passed 90% at step 450."
    )
    assert page.texts("h1") == [page.finding]
    assert page.path == run.report_file
    assert page.texts("h2") == ["Recitation", "Loss", "All final numbers", "Settings and environment"]
    assert sorted(file.name for file in run.path.glob("plots/*.svg")) == ["exact_match.svg", "loss.svg"]
    assert ["trained", "90", "95.6%"] in page.rows


def test_a_measurement_claims_no_training_and_draws_no_curve(make_run, page_of):
    metrics = {"trained/exact_match": {0: 0.996}, "trained/sequences": {0: 250}, "trained/memorized_step": {0: 0}}
    page = page_of(make_run(metrics=metrics, stage="validate", tables={"ledger": ledger_rows({"a": [1]})}))
    assert page.finding == (
        "In this evaluation, the model recites 99.6% of 250 sequences of the given text exactly "
        "(95% interval 98% to 99.99%)."
    )
    assert page.plots == {}
    assert "First step above 90%" not in page.texts("th")


def test_killed_run_reports_its_last_evaluation_and_not_a_stale_summary(make_run, page_of):
    run = make_run(metrics={"trained/exact_match": {50: 0.5}, "train/loss": {70: 1.0}}, finished=False)
    run.write_summary({"trained/exact_match": 0.1})
    page = page_of(run)
    assert page.finding == "After 50 steps of an unfinished run the model recites 50% of trained sequences exactly."
    assert "up to step 70" in page.texts(".notice")[0]


@pytest.mark.parametrize(
    ("metrics", "finding"),
    [
        ({"val/loss": 2.34567, "train/loss": 1.0}, "After 100 steps the validation loss is 2.346."),
        ({"train/loss": {10: 3.0, 20: math.nan}}, "After 20 steps the training loss is NaN."),
        ({"mine/exact_match": 0.25}, "After 100 steps the model recites 25% of sequences in the group mine exactly."),
        (
            {"canary_x2/exposure": 3.0, "canary_x10/exposure": 9.5, "canary_held_out/exposure": 1.0},
            "After 100 steps the exposure in bits of canary_x10 is 9.500.",
        ),
        (
            {"capacity/bits_per_parameter": 3.6},
            "After 100 steps the number of bits memorized per parameter is 3.600.",
        ),
        ({}, "This run has logged no numbers."),
    ],
)
def test_finding_comes_from_the_first_section_that_has_one(make_run, page_of, metrics, finding):
    assert page_of(make_run(metrics=metrics)).finding == finding


def test_membership_table_has_the_scores_that_were_logged(make_run, page_of):
    rows = page_of(make_run(metrics={"x4/auroc_loss": 0.75, "x4/auroc_min_k_plus_plus": 0.5})).rows
    assert rows[:2] == [["Group", "Loss", "Min-K%++"], ["x4", "0.7500", "0.5000"]]


def test_first_wrong_token_is_marked_even_when_it_is_whitespace(make_run, page_of):
    row = {"step": 9, "id": "7", "group": "trained", "exact_match": 0, "matched_prefix": 2, "length": 5}
    row |= {"prompt": "a <b>", "matched": " c d", "source_token": "\n", "source_rest": "e f"}
    row |= {"generated_token": " ", "generated_rest": "g"}
    page = page_of(make_run(tables={"recitations": [row]}))
    assert page.texts("h3") == ["trained · sequence 7 · first wrong at token 3 of 5"]
    assert page.texts(".text") == ["a <b> c d↵\ne f", "a <b> c d␣g"]
    assert (page.texts(".expected"), page.texts(".wrong")) == (["↵\n"], ["␣"])


def test_map_tells_forgotten_from_not_yet_learned():
    matches = {"never": [0, 0, 0, 0], "late": [None, 0, 0, 1], "early": [0, 1, 0, 1]}
    steps, states = sequence_states(ledger_rows(matches) + ledger_rows({"other": [0] * 4}, "held_out"))
    assert steps == [10, 20, 30, 40]
    assert list(states) == ["trained"]
    assert states["trained"].tolist() == [
        [State.NOT_YET_LEARNED, State.RECITED, State.FORGOTTEN, State.RECITED],
        [State.NOT_EVALUATED, State.NOT_YET_LEARNED, State.NOT_YET_LEARNED, State.RECITED],
        [State.NOT_YET_LEARNED] * 4,
    ]


def test_long_run_makes_a_small_page_that_says_what_it_left_out(make_run, page_of):
    matches = {str(row): [int((row * 7919 + column * column) % 5 < 3) for column in range(50)] for row in range(1000)}
    metrics = {"trained/exact_match": 0.6, "train/loss": {step: 1 + step * 7919 % 13 for step in range(20_000)}}
    page = page_of(make_run(metrics=metrics, tables={"ledger": ledger_rows(matches)}))
    assert len(page.html) < 150_000
    assert "trained (1,000 sequences)" in page.plots["sequence_map"].read_text()
    assert "300 evenly spaced rows" in page.html
    assert "averaged over neighbouring" in page.html


@pytest.mark.parametrize(("available", "sample"), [(4000, "a sample of its 4,000; "), (200, "")])
def test_finding_says_how_much_was_recited_of_how_much_text(make_run, page_of, available, sample):
    metrics = {"exact_match": 0.5, "sequences": 200, "source_sequences": available, "continuation_tokens": 10}
    page = page_of(make_run(metrics={f"trained/{name}": value for name, value in metrics.items()}, stage="validate"))
    assert page.finding == (
        "In this evaluation, the model recites 50% of 200 sequences of the given text exactly "
        f"(95% interval 43% to 57%; {sample}mean continuation: 10 tokens)."
    )


def test_the_validation_curve_starts_at_the_untuned_models_loss(make_run):
    (run,) = load_runs([make_run(metrics={"val/loss": {5: 2.0, 10: 1.5}, "val/loss_before": {5: 3.0, 10: 3.0}})])
    assert list(run.history["val/loss"].items()) == [(0, 3.0), (5, 2.0), (10, 1.5)]
    assert run.final["val/loss"] == 1.5
