"""The groups of sequences that a probe scored."""

from collections.abc import Iterable

from lightning_lm.report.wording import natural_order


def is_held_out(group: str) -> bool:
    return group.startswith(("held_out", "canary_held_out"))


def in_display_order(groups: Iterable[str]) -> list[str]:
    """`trained` first, and the held-out ones last."""
    return sorted(set(groups), key=lambda group: (is_held_out(group), group != "trained", natural_order(group)))


def groups_with(measure: str, metrics: Iterable[str]) -> list[str]:
    """The groups for which `<group>/<measure>` is among `metrics`. A task, which counts `questions`, is no group."""
    names = set(metrics)
    groups = (name.removesuffix(f"/{measure}") for name in names if name.endswith(f"/{measure}"))
    return in_display_order(group for group in groups if f"{group}/questions" not in names)
