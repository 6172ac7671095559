"""muP's coordinate check: after a few steps, activations must be as large in a wide model as in a narrow one."""

import csv
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from lightning_lm.report import Plot
from lightning_lm.report.style import add_legend, line_style, render_svg
from lightning_lm.workflows.masked_diffusion.costs import masked_states

WIDTHS = (64, 128, 256, 512)
HEAD_SIZE = 16
STEPS = 4
SEEDS = 3
LEARNING_RATE = 1e-3
FLAT = 0.2  # The steepest slope of ln(size) against ln(width) that passes.


@dataclass(frozen=True)
class CoordinateCheck:
    """`sizes[muP or not][layer]` is [widths, steps]: the mean absolute activation after each step, over the seeds."""

    widths: Sequence[int]
    sizes: dict[bool, dict[str, np.ndarray]]

    def slope(self, mup: bool, layer: str, step: int = STEPS) -> float:
        return float(np.polyfit(np.log(self.widths), np.log(self.sizes[mup][layer][:, step - 1]), 1)[0])

    @property
    def passed(self) -> bool:
        return all(abs(self.slope(True, layer)) <= FLAT for layer in self.sizes[True])

    def finding(self) -> str:
        steepest = max(self.sizes[True], key=lambda layer: abs(self.slope(True, layer)))
        return (
            f"{'pass' if self.passed else 'fail'}: after {STEPS} steps the logits' slope against the width is "
            f"{self.slope(True, 'logits'):.2f} with muP and {self.slope(False, 'logits'):.2f} without. With muP the "
            f"steepest is {self.slope(True, steepest):.2f}, of {steepest}; up to ±{FLAT} passes."
        )

    def write(self, folder: Path) -> None:
        """`coord_check.svg`, and its numbers as `coord_check.csv`."""
        plot = Plot("coord_check", "", self._draw, size=(8.0, 3.6))
        (folder / "coord_check.svg").write_text(render_svg(plot), encoding="utf-8")
        with (folder / "coord_check.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["mup", "layer", "step", "slope", *(f"width_{width}" for width in self.widths)])
            for mup, layers in self.sizes.items():
                for layer, step in itertools.product(layers, range(1, STEPS + 1)):
                    table.writerow([mup, layer, step, self.slope(mup, layer, step), *layers[layer][:, step - 1]])

    def _draw(self, figure: Figure) -> None:
        for axes, (mup, layers) in zip(figure.subplots(1, 2, sharey=True), self.sizes.items(), strict=True):
            styled = zip(layers.values(), map(line_style, itertools.count()), strict=False)
            lines = [axes.loglog(self.widths, sizes[:, -1], marker="o", **style)[0] for sizes, style in styled]
            axes.set_xticks(self.widths, map(str, self.widths))
            axes.set_xticks([], minor=True)
            axes.set(title="With muP" if mup else "Without muP", xlabel="Width")
        figure.axes[0].set_ylabel(f"Mean |activation| after {STEPS} steps")
        add_legend(figure, lines, list(layers))


def check_coordinates(build: Callable[..., Any], data: Any, widths: Sequence[int] = WIDTHS) -> CoordinateCheck:
    """`build` makes a module with a model from changed settings. Each trains on the data's first batch."""
    sizes: dict[bool, dict[str, np.ndarray]] = {}
    for mup in (True, False):
        shared: dict[str, Any] = {"head_size": HEAD_SIZE, "mup_base_width": widths[0] if mup else None, "dropout": 0.0}
        shared |= {"optimizer": "adam", "learning_rate": LEARNING_RATE, "weight_decay": 0.0, "betas": (0.9, 0.999)}
        runs = [[_activations(build(width=w, seed=seed, **shared), data) for seed in range(SEEDS)] for w in widths]
        sizes[mup] = {
            layer: np.array([[run[layer] for run in seeds] for seeds in runs]).mean(1) for layer in runs[0][0]
        }
    return CoordinateCheck(widths, sizes)


def _activations(module: Any, data: Any) -> dict[str, list[float]]:
    rows = np.arange(min(8, len(data.rows["train"])))
    batch = module.with_noise({**data.rows["train"].batch(rows), "run_positions": torch.from_numpy(rows)}, False)
    optimizer = module.optimizer_settings.build(module.parameter_groups(), fused=True)
    for group in optimizer.param_groups:  # Behind layers that start at 0, the first gradients are below Adam's 1e-8.
        group["eps"] = 1e-16
    sizes: dict[str, list[float]] = {}

    def record(layer: str, values: torch.Tensor) -> None:
        sizes.setdefault(layer, []).append(float(values.abs().mean()))

    blocks = module.model.blocks
    for _ in range(STEPS):
        loss, count = module.summed_loss(batch)
        (loss / count).backward()
        optimizer.step()
        optimizer.zero_grad()
        with (
            torch.no_grad(),
            blocks[0].register_forward_pre_hook(lambda _, inputs: record("embeddings", inputs[0])),
            # A block's gates are still near 0, so its own output would hide a fault in its matrices.
            blocks[-1].attn_out.register_forward_hook(lambda _, __, output: record("attention", output)),
            blocks[-1].mlp.register_forward_hook(lambda _, __, output: record("feed-forward", output)),
            blocks[-1].register_forward_hook(lambda _, __, output: record("last block", output)),
        ):
            record(
                "logits", module.model.output_layer["linear"](masked_states(module.denoiser, batch, batch["noise"][0]))
            )
    return sizes
