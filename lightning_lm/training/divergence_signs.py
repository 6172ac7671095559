"""Which logged numbers show a run to be broken, in a module that does not stop by itself."""

import math
from collections.abc import Mapping


def not_finite(metrics: Mapping[str, float]) -> list[str]:
    """Return the names of the evaluation's losses that are not finite, and of its other metrics that are NaN."""
    names = []
    for name, value in metrics.items():
        evaluates = name.startswith(("val", "test")) or ("/" not in name and not name.startswith("train"))
        if evaluates and (math.isnan(value) or ("loss" in name and math.isinf(value))):
            names.append(name)
    return names
