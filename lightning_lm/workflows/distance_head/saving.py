"""The loss that is saved by handing some tokens of a given text to the large model, in nats a token."""

import math

import numpy as np

from lightning_lm.metrics import bootstrap
from lightning_lm.randomness import numpy_rng
from lightning_lm.workflows.distance_head.evaluation import LEAST_DOCUMENTS
from lightning_lm.workflows.distance_head.targets import Columns

DEFERRED_SHARES = np.linspace(0, 1, 51)
HEADLINE_SHARE = 0.2


def deferral_curves(priority: np.ndarray, columns: Columns) -> dict[str, np.ndarray]:
    """Return the saving at each of `DEFERRED_SHARES`, for the probe's order and for its rivals'."""
    orders, gain, _ = _orders(priority, columns)
    return {name: _curve(order, gain) for name, order in orders.items()}


def measure(priority: np.ndarray, columns: Columns) -> dict[str, float]:
    """Return each curve's mean height, and its height at a fifth with the probe's margin and ratio."""
    orders, gain, documents = _orders(priority, columns)
    if not orders:
        return {}
    statistics = {name: bootstrap.sum_of_highest(order, gain, HEADLINE_SHARE) for name, order in orders.items()}
    statistics["all"] = bootstrap.mean(gain)
    values = _compared({name: np.array(bootstrap.value_of(own, len(gain))) for name, own in statistics.items()})
    metrics = {_name("saving", name): float(value) for name, value in values.items()}
    if len(np.unique(documents)) >= LEAST_DOCUMENTS:
        for name, found in _compared(bootstrap.resample(statistics, documents, numpy_rng("bootstrap"))).items():
            if ends := bootstrap.interval(found):
                metrics[f"{_name('saving', name)}_low"], metrics[f"{_name('saving', name)}_high"] = ends
    for name, order in orders.items():
        metrics[_name("area", name)] = float(np.trapezoid(_curve(order, gain), DEFERRED_SHARES))
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def _name(metric: str, order: str) -> str:
    return f"deferral_{metric}_{order}".removesuffix("_probe")


def _orders(priority: np.ndarray, columns: Columns) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """Return the priorities, gains and documents of the rows whose next token is known."""
    gain = columns["small_nll"].astype(float) - columns["large_nll"]
    known = np.isfinite(gain)
    orders = {"probe": priority, "entropy_only": columns["small_entropy"], "chance": 0 * gain, "oracle": gain}
    kept = {name: order[known] for name, order in orders.items() if known.any()}
    return kept, gain[known], columns["document"][known]


def _curve(priority: np.ndarray, gain: np.ndarray) -> np.ndarray:
    """The highest priority goes first. Equal ones go in random order, on average."""
    _, group, sizes = np.unique(-priority, return_inverse=True, return_counts=True)
    saved = np.r_[0, np.bincount(group, gain).cumsum()] / len(gain)
    return np.interp(DEFERRED_SHARES, np.r_[0, sizes.cumsum()] / len(gain), saved)


def _compared(savings: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    probe, entropy = savings["probe"], savings["entropy_only"]
    margin = probe - np.maximum(entropy, savings["chance"])
    return {**savings, "margin": margin, "ratio": probe / np.where(entropy > 0, entropy, np.nan)}
