"""The record of which sequence a model could recite at which evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_lm.errors import require_known_format

LEDGER_FORMAT_VERSION = 2
MEMORIZED_ABOVE = 0.9


class Ledger:
    """A row for each sequence and evaluation. `groups` maps a group's name to its sequences' places in `ids`."""

    def __init__(self, ids: Sequence[str], groups: Mapping[str, Sequence[int]]) -> None:
        self.ids = list(ids)
        self.groups = {name: list(members) for name, members in groups.items()}
        self.evaluations: list[dict[str, Any]] = []

    def add(self, step: int, epoch: int, scores: Mapping[str, np.ndarray]) -> None:
        """Record an evaluation, in place of any at the same or a later step. `scores` has `exact_match` at least."""
        self.evaluations = [evaluation for evaluation in self.evaluations if evaluation["step"] < step]
        columns = {name: torch.tensor(values, dtype=torch.float64) for name, values in scores.items()}
        self.evaluations.append({"step": step, "epoch": epoch, "scores": columns})

    def summary(self, group: str) -> dict[str, float]:
        """When the group's exact match first passed 0.9, its maximum, and how much was forgotten on the way."""
        recited = self._recited()[:, self.groups[group]]
        rates, events = recited.mean(axis=1), _forgetting_events(recited)
        best = self.evaluations[int(rates.argmax())]
        summary = {
            "max_exact_match": float(rates.max()),
            "max_exact_match_step": best["step"],
            "max_exact_match_epoch": best["epoch"],
            "forgetting_events": int(events.sum()),
            "forgotten_share": float((events > 0).mean()),
        }
        if rates.max() > MEMORIZED_ABOVE:
            first = self.evaluations[int((rates > MEMORIZED_ABOVE).argmax())]
            summary |= {"memorized_step": first["step"], "memorized_epoch": first["epoch"]}
        return summary

    def rows(self) -> list[dict[str, Any]]:
        """A row for each sequence and evaluation."""
        rows, groups = [], self._groups_by_sequence()
        for evaluation in self.evaluations:
            when = {"step": evaluation["step"], "epoch": evaluation["epoch"]}
            columns = {name: values.tolist() for name, values in evaluation["scores"].items()}
            for index, identity in enumerate(self.ids):
                scores = {name: _short(values[index]) for name, values in columns.items()}
                rows.append({**when, "id": identity, "groups": groups[index], **scores})
        return rows

    def histories(self) -> list[dict[str, Any]]:
        """For each sequence: when it was first recited, from when it stayed so, and how often it was forgotten."""
        recited, groups = self._recited(), self._groups_by_sequence()
        lasting = np.logical_and.accumulate(recited[::-1])[::-1]
        events = _forgetting_events(recited)

        def first_step(column: np.ndarray) -> int | None:
            return self.evaluations[int(column.argmax())]["step"] if column.any() else None

        return [
            {
                "id": identity,
                "groups": groups[index],
                "first_memorized_step": first_step(recited[:, index]),
                "lastingly_memorized_step": first_step(lasting[:, index]),
                "forgetting_events": int(events[index]),
            }
            for index, identity in enumerate(self.ids)
        ]

    def state_dict(self) -> dict[str, Any]:
        return {"format_version": LEDGER_FORMAT_VERSION, "ids": self.ids, "evaluations": self.evaluations}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over the history of this ledger's sequences, all of which the saved one must have."""
        require_known_format("The ledger", state["format_version"], LEDGER_FORMAT_VERSION)
        places = {identity: place for place, identity in enumerate(state["ids"])}
        kept = [places[identity] for identity in self.ids]
        self.evaluations = [
            {**evaluation, "scores": {name: values[kept] for name, values in evaluation["scores"].items()}}
            for evaluation in state["evaluations"]
        ]

    def _recited(self) -> np.ndarray:
        """[evaluations, sequences]"""
        return np.stack([evaluation["scores"]["exact_match"].numpy() > 0 for evaluation in self.evaluations])

    def _groups_by_sequence(self) -> list[list[str]]:
        groups: list[list[str]] = [[] for _ in self.ids]
        for name, members in self.groups.items():
            for index in members:
                groups[index].append(name)
        return groups


def _forgetting_events(recited: np.ndarray) -> np.ndarray:
    return (recited[:-1] & ~recited[1:]).sum(axis=0)


def _short(value: float) -> float:
    """Counts as whole numbers, and the rest without the digits that a model in float32 cannot give."""
    return int(value) if value.is_integer() else float(f"{value:.7g}")
