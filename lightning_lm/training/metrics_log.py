"""`metrics.csv` as a Lightning logger, with no lost or doubled row after a resume; and tables for any logger."""

import base64
import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import Logger

from lightning_lm.files import naming_full_disk, write_text
from lightning_lm.runs.folder import RunFolder
from lightning_lm.training.privacy import loggers_for_texts
from lightning_lm.training.progress import position

_COUNTERS = ("step", "epoch")
_MOST_PICTURES = 100


class MetricsLog(Logger):
    """`step` is the number of optimizer steps taken, where Lightning's own loggers have one less."""

    def __init__(self, folder: RunFolder, trainer: L.Trainer) -> None:
        super().__init__()
        self.folder = folder
        self.trainer = trainer
        self.rows: list[dict[str, float]] = []
        self._columns: dict[str, None] = dict.fromkeys(_COUNTERS)

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.folder.path)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """They are in `config.yaml`."""

    def start_with(self, rows: list[dict[str, float]]) -> None:
        self.rows = rows
        self._columns = dict.fromkeys([*_COUNTERS, *(name for row in rows for name in row)])
        self._rewrite()

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        values = {name: float(value) for name, value in metrics.items() if name not in _COUNTERS}
        if not values or not self.trainer.is_global_zero:
            return
        row = {"step": self.trainer.global_step, "epoch": position(self.trainer).epoch, **values}
        grown = not values.keys() <= self._columns.keys()
        self._columns.update(dict.fromkeys(values))
        # A validation that a resumed run repeats replaces its first record.
        if repeated := self._row_of_step_with(row["step"], values):
            repeated.update(row)
        else:
            self.rows.append(row)
        if grown or repeated:
            self._rewrite()
        else:
            path = self.folder.metrics_file
            with naming_full_disk(path), path.open("a", encoding="utf-8", newline="") as file:
                file.write(self._text([row], header=False))

    def _row_of_step_with(self, step: float, values: Mapping[str, float]) -> dict[str, float] | None:
        for row in reversed(self.rows):
            if row["step"] != step:
                break
            if row.keys() & values.keys():
                return row
        return None

    def _rewrite(self) -> None:
        write_text(self.folder.metrics_file, self._text(self.rows, header=True))

    def _text(self, rows: list[dict[str, float]], header: bool) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(self._columns), lineterminator="\n")
        if header:
            writer.writeheader()
        writer.writerows({**row, **{name: int(row[name]) for name in _COUNTERS}} for row in rows)
        return text.getvalue()


def final_values(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    return {name: value for row in rows for name, value in row.items() if name not in _COUNTERS}


def log_table(
    trainer: L.Trainer, name: str, rows: Sequence[Mapping[str, Any]], large: bool = False, even_if_empty: bool = False
) -> None:
    """Write a table to the run folder. On request, one that is not large also goes to loggers that take tables."""
    if not trainer.is_global_zero or not (rows or even_if_empty):
        return
    for logger in trainer.loggers:
        if isinstance(logger, MetricsLog):
            logger.folder.write_table(name, rows)
    for logger in loggers_for_texts(trainer):
        if not large and hasattr(logger, "log_table"):
            logger.log_table(key=name, columns=list(rows[0]), data=[list(row.values()) for row in rows])


def log_pictures(trainer: L.Trainer, name: str, pictures: Sequence[Any], texts: Sequence[str]) -> None:
    """Write Pillow images to the run folder, as a grid and as a table for the page, and on request to loggers."""
    from lightning_lm.data.images import png_bytes, write_grid

    if not trainer.is_global_zero or not pictures:
        return
    pictures, texts = pictures[:_MOST_PICTURES], texts[:_MOST_PICTURES]
    for logger in trainer.loggers:
        if isinstance(logger, MetricsLog):
            files = (base64.b64encode(png_bytes(picture)).decode() for picture in pictures)
            logger.folder.write_table(name, ({"text": t, "png": png} for t, png in zip(texts, files, strict=True)))
            write_grid(logger.folder.path / "images" / f"{name}.png", pictures)
    for logger in loggers_for_texts(trainer):
        if hasattr(logger, "log_image"):
            logger.log_image(key=name, images=list(pictures), caption=list(texts))


def log_at_once(trainer: L.Trainer, metrics: Mapping[str, float]) -> None:
    """For a hook in which Lightning forbids `log`, or would drop what falls between two of its logging steps."""
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
    for logger in trainer.loggers:
        logger.log_metrics(dict(metrics), trainer.global_step)
