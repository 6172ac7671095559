"""A probe's threshold for answers: how it is found, and the file in which a run or an export keeps it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from lightning_lm.data.cache import digest
from lightning_lm.errors import UserError, require_choice, require_known_format
from lightning_lm.files import write_json
from lightning_lm.metrics.risk_control import Rows, fewest_accepted, safe_threshold
from lightning_lm.runs.lookup import run_of_checkpoint
from lightning_lm.runs.ownership import require_own_output
from lightning_lm.workflows.distance_head.decisions.answers import BASELINES, POOLINGS, Answering
from lightning_lm.workflows.distance_head.decisions.selective import SET_ASIDE, Row, best_score, column, set_aside

CALIBRATION_FORMAT_VERSION = 1
FILE = "calibration.json"
SCORES = ("probe", *POOLINGS, *BASELINES[:-1])


@dataclass(frozen=True)
class Calibration:
    """The threshold that `calibrate` returns, with its guarantee.

    With chance `confidence`, answers whose `score` is at most `threshold` are wrong at most `risk` of the time.
    """

    score: str
    threshold: float
    risk: float
    confidence: float
    answering: Answering | None  # None if the answers were given.
    probe: str  # A hash of the weights that gave the scores.
    prompts: str  # A hash of those that it was found on.
    tested: int
    accepted: int
    wrong: int

    def accepts(self, scores: Mapping[str, float]) -> bool:
        return bool(scores[self.score] <= self.threshold)

    def __str__(self) -> str:
        rule = f"Answers with a {self.score} of at most {self.threshold:.4g} are accepted"
        if math.isinf(self.threshold):
            rule = "All answers are accepted"
        return (
            f"{rule}. With {100 * self.confidence:g}% confidence, at most {100 * self.risk:g}% of them are wrong. Of "
            f"{self.tested:,} that were tested, {self.accepted:,} were accepted, and {self.wrong:,} of those wrongly."
        )

    def write(self, folder: Path) -> None:
        threshold = None if math.isinf(self.threshold) else self.threshold  # JSON has no infinity.
        write_json(
            folder / FILE, {"format_version": CALIBRATION_FORMAT_VERSION, **asdict(self), "threshold": threshold}
        )

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (file := folder / FILE).is_file():
            return None
        try:
            stored = json.loads(file.read_bytes())
            require_known_format(file, stored.pop("format_version"), CALIBRATION_FORMAT_VERSION)
            threshold = math.inf if stored["threshold"] is None else float(stored["threshold"])
            answering = stored["answering"] and Answering(**stored["answering"])
            return cls(**stored | {"threshold": threshold, "answering": answering})
        except UserError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{file} is damaged ({error!r}). Delete it, and calibrate again.") from error


def folder_of(checkpoint: Path) -> Path:
    """Return where a checkpoint's threshold is kept: in its run, or else beside it."""
    run = run_of_checkpoint(checkpoint)
    return checkpoint.parent if run is None else run.path


def require_own_file(folder: Path) -> None:
    def is_ours(file: Path) -> bool:
        return all(f'"{key}":'.encode() in file.read_bytes() for key in ("format_version", "threshold", "probe"))

    require_own_output(folder / FILE, is_ours, "a calibration")


def require_calibratable(count: int, risk: float, confidence: float, score: str) -> None:
    """Refuse what can be told before any answer is written."""
    require_choice("score", score, SCORES)
    for name, value in {"risk": risk, "confidence": confidence}.items():
        if not 0 < value < 1:
            raise UserError(f"{name}={value}: expected a share above 0 and below 1, such as 0.1 for 10%.")
    accepted = fewest_accepted(risk, confidence)
    needed = max(SET_ASIDE, (accepted - 1) * SET_ASIDE // (SET_ASIDE - 1) + 1)
    if count < needed:
        raise UserError(
            f"risk={risk:g} at confidence={confidence:g} needs at least {needed:,} different prompts, and there are "
            f"{count:,}. Even if none is wrong, {accepted:,} answers must be accepted, and a quarter are set aside to "
            "plan the test. Give more, or raise the risk."
        )


def calibrated(
    rows: Sequence[Row], risk: float, confidence: float, score: str, answering: Answering | None, probe: str
) -> Calibration:
    """Return the threshold for scored rows that have `correct`."""
    aside, rest = set_aside(rows)
    score = best_score(aside) if score == "probe" else score
    planning, testing = (Rows(column(own, score), column(own, "correct") == 0) for own in (aside, rest))
    threshold = safe_threshold(planning, testing, risk, confidence)
    if threshold is None:
        raise UserError(_why_none(testing, score, risk, confidence))
    accepted, wrong = testing.counts(np.array([threshold]))
    counts = len(rest), int(accepted[0]), int(wrong[0])
    return Calibration(score, threshold, risk, confidence, answering, probe, prompts_hash(rows), *counts)


def prompts_hash(rows: Sequence[Row]) -> str:
    return digest(sorted({row["prompt"].strip() for row in rows}))


def _why_none(testing: Rows, score: str, risk: float, confidence: float) -> str:
    surest: Any = np.quantile(testing.scores, [0.2], method="lower")
    (accepted,), (wrong,) = testing.counts(surest)
    return (
        f"No threshold on {score} can be shown to meet risk={risk:g} at confidence={confidence:g}. "
        f"Of {len(testing.wrong):,} tested answers {testing.wrong.mean():.0%} are wrong, and of the surest "
        f"{accepted:,} still {wrong / accepted:.0%}. Raise the risk, give more prompts, or try another score."
    )
