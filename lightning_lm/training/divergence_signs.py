"""Which logged numbers show a run to be broken, in a module that does not stop by itself."""

import math
from collections.abc import Mapping


def not_finite(metrics: Mapping[str, float], own_module: bool = False) -> list[str]:
    """Return the names of the evaluation's losses that are not finite, and of a foreign module's metrics that are NaN.

    The metrics of our own workflows and callbacks are NaN where they are undefined, as a share of no rows is.
    """
    names = []
    for name, value in metrics.items():
        evaluates = name.startswith(("val", "test")) or ("/" not in name and not name.startswith("train"))
        if own_module:
            broken = name in ("val/loss", "test/loss") and not math.isfinite(value)
        elif "loss" in name:
            broken = evaluates and not math.isfinite(value)
        else:
            broken = evaluates and math.isnan(value)
        if broken:
            names.append(name)
    return names
