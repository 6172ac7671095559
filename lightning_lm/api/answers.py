"""`lightning_lm.score_answers` and `lightning_lm.calibrate`: which of a small model's answers to trust."""

import secrets
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from lightning_lm.api.load import load
from lightning_lm.data.sources import resolve_source
from lightning_lm.errors import UserError
from lightning_lm.files import folder_written_aside, require_free_folder
from lightning_lm.metrics.answers import answer_scores
from lightning_lm.randomness import numpy_rng
from lightning_lm.report import write_report
from lightning_lm.report.tasks import as_text
from lightning_lm.runs import registry
from lightning_lm.runs.folder import RunFolder
from lightning_lm.runs.lookup import find_checkpoint, may_be_export
from lightning_lm.settings import plain
from lightning_lm.training.environment import package_versions
from lightning_lm.workflows.distance_head.decisions import calibration, report, selective
from lightning_lm.workflows.distance_head.decisions.answers import BASELINES, POOLINGS
from lightning_lm.workflows.distance_head.decisions.calibration import Calibration
from lightning_lm.workflows.distance_head.decisions.prompt_files import Asked, read_prompts
from lightning_lm.workflows.distance_head.module import DistanceHeadModule


def score_answers(
    run: str | Path,
    data: str | Path,
    to: str | Path | None = None,
    *,
    answer_length: int | None = None,
    until: Sequence[str] | None = None,
    ask_large: bool = True,
    **loading: Any,
) -> list[dict[str, Any]]:
    """Score a small model's answers with a distance head, and return a row for each prompt, with its `score`.

    With references, it also measures how well the scores tell right answers from wrong ones.

    Args:
        run: A distance head's run, checkpoint or export.
        data: A source with the column `prompt`. An `answer` is scored as it is given, and otherwise the small model
            writes one. A `reference` says what is right, or `correct` whether a given answer is.
        to: A new or empty folder, which becomes a run folder with the rows and a page.
        answer_length: The most tokens of a written answer. By default as for the run's threshold, or 32.
        until: The texts that end a written answer. By default as for the run's threshold, or a newline.
        ask_large: With references, let the large model answer too, to see whether it is the better one.
        loading: The keyword arguments of `load`.
    """
    if to is not None:
        require_free_folder(Path(to))
    asked = _read(data)
    module = _probe(run, loading)
    answering = module.answering(answer_length, until)
    if asks_large := ask_large and asked[0].answer is None and asked[0].is_judged:
        module.require_model("large")
    if asked[0].answer is not None and not asked[0].is_judged:
        _tell("The column answer is scored as it is given. If it holds the right answers, call it reference.")
    rows = module.scored_rows(asked, answering)
    for row, one, answer in zip(
        rows, asked, module.large_answers(asked, answering) if asks_large else (), strict=False
    ):
        row |= {"large_answer": answer, "large_correct": bool(answer_scores(answer, one.references)["exact_match"])}

    config = {"run": str(run), "data": str(data), "answering": None if asked[0].answer else asdict(answering)}
    tables, metrics = {"scored_answers": rows}, {}
    if asked[0].is_judged:
        config["score"], measured = _pooling_and_rows(module, rows)
        metrics = selective.selective_metrics(measured, str(config["score"]))
        tables["coverage"] = list(selective.coverage_curves(measured, str(config["score"])))
        final = {name.removeprefix("answers/"): value for name, value in metrics.items()}
        _tell(as_text(report.ratio_table(final, str(config["score"]))), "", " ".join(report.findings(final)))
    if to is not None:
        _write_run(Path(to), module, config, metrics, tables)
    return rows


def calibrate(
    run: str | Path,
    data: str | Path,
    risk: float,
    *,
    confidence: float = 0.95,
    score: str = "probe",
    answer_length: int | None = None,
    until: Sequence[str] | None = None,
    **loading: Any,
) -> Calibration:
    """Find the threshold at which accepted answers are wrong at most `risk` of the time, and store it with the probe.

    Args:
        run: A distance head's run or export.
        data: Prompts with references, as for `score_answers`. They must be like the prompts that are to come.
        risk: The greatest share of wrong answers among those that are accepted.
        confidence: The chance that the threshold keeps that promise.
        score: "probe" for its best pooling, a pooling such as "probe_max", or a baseline: "sequence_probability",
            "perplexity" or "mean_entropy".
        answer_length: The most tokens of a written answer. By default as for an earlier threshold, or 32.
        until: The texts that end a written answer. By default as for an earlier threshold, or a newline.
        loading: The keyword arguments of `load`.
    """
    folder = Path(run) if may_be_export(run) else calibration.folder_of(find_checkpoint(run, loading.get("ema", True)))
    calibration.require_own_file(folder)
    asked = _read(data)
    if not asked[0].is_judged:
        raise UserError(
            f"data={str(data)!r} does not say which answers are right. Give it the column reference, or correct beside "
            "answer. If its column answer holds the right answers, call that reference."
        )
    asked = _distinct(asked, [one.prompt for one in asked])
    calibration.require_calibratable(len(asked), risk, confidence, score)
    module = _probe(run, loading)
    answering, earlier = module.answering(answer_length, until), module.calibration
    module.calibration = None
    rows = module.scored_rows(asked, answering)
    best = selective.best_score(selective.set_aside(rows)[0], (*POOLINGS, *BASELINES[:-1]))
    if score == "probe" and best in BASELINES:
        _tell(f"The score {best} orders these answers better than the probe does, and may accept more of them.")
    written = answering if asked[0].answer is None else None
    try:
        found = calibration.calibrated(rows, risk, confidence, score, written, module.weights_hash)
    except UserError as error:
        outcome = f"The earlier threshold, for risk={earlier.risk:g}, still applies." if earlier else "None is stored."
        raise UserError(f"{error} {outcome}") from None
    found.write(folder)
    return found


def _tell(*lines: str) -> None:
    print(*lines, sep="\n", file=sys.stderr)  # A command's standard output may be its rows.


def _read(data: str | Path) -> list[Asked]:
    asked, notes = read_prompts(resolve_source(data, "data"))
    for note in notes:
        _tell(note)
    return asked


def _distinct(rows: Sequence[Any], prompts: Sequence[str]) -> list[Any]:
    """Return one row of each prompt, since an interval and a guarantee need independent rows.

    It is drawn at random: a file with several answers to a prompt often lists the right one first.
    """
    order = numpy_rng("one row of each prompt").permutation(len(rows))
    places = sorted({prompts[at].strip(): at for at in order.tolist()}.values())
    if len(places) < len(rows):
        _tell(f"{len(rows) - len(places):,} rows repeat a prompt. One row of each prompt counts, drawn at random.")
    return [rows[at] for at in places]


def _probe(run: str | Path, loading: dict[str, Any]) -> DistanceHeadModule:
    module = load(run, **loading)
    if not isinstance(module, DistanceHeadModule):
        raise UserError(f"{str(run)!r} is of {type(module).__name__}, and this command is for DistanceHeadModule.")
    return module.cuda() if torch.cuda.is_available() else module


def _pooling_and_rows(module: DistanceHeadModule, rows: list[dict[str, Any]]) -> tuple[str, Sequence[Any]]:
    """Return the probe's pooling, and the rows that had no part in choosing it."""
    distinct = _distinct(rows, [row["prompt"] for row in rows])
    threshold = module.calibration if "accepted" in rows[0] else None
    if threshold and threshold.prompts == calibration.prompts_hash(rows):
        _tell(
            "The threshold was found on these very prompts, so only other ones can test it. Its figures are left out."
        )
        distinct = [{name: value for name, value in row.items() if name != "accepted"} for row in distinct]
    elif threshold and threshold.score in POOLINGS:
        return threshold.score, distinct
    aside, rest = selective.set_aside(distinct)
    pooling = selective.best_score(aside)
    _tell(f"{len(aside):,} answers are set aside to choose how the probe's scores are pooled, and are in no figure.")
    if "accepted" not in rows[0]:
        for row in rows:
            row["score"] = row[pooling]
    return pooling, rest


def _write_run(
    to: Path, module: DistanceHeadModule, config: dict[str, Any], metrics: dict[str, float], tables: dict[str, Any]
) -> None:
    with folder_written_aside(to) as path:
        folder = RunFolder(path)
        record = {"id": secrets.token_hex(6), "stage": "score", "finished": True, "models": module.revisions}
        folder.update_record(**record, module=registry.class_path(type(module)), packages=package_versions())
        folder.write_config(plain(config))
        folder.write_summary(metrics)
        for name, rows in tables.items():
            folder.write_table(name, rows)
        write_report([folder], sections=module.report_sections)
    _tell(f"Report: {RunFolder(to).report_file}")
