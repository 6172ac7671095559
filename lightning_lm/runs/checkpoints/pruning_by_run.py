"""Prunes a folder run by run, so that no checkpoint goes because another run has a newer one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from lightning_lm.files import finished_name
from lightning_lm.runs.checkpoints.inventory import DELETING_PREFIX, StoredCheckpoint
from lightning_lm.runs.checkpoints.origin import by_run, is_numbered, name_pattern
from lightning_lm.runs.checkpoints.pruning import IsIntact, Policy, Verdict


@dataclass
class RunCheckpoints:
    """The checkpoints that one run's savers left in one folder."""

    complete: list[StoredCheckpoint]  # In the order of writing.
    incomplete: list[StoredCheckpoint] = field(default_factory=list)

    @property
    def id(self) -> str | None:
        return next((each.origin.run for each in self.complete if each.origin.run), None)

    def with_own_rules(self, policy: Policy) -> tuple[Policy, Mapping[int, float]]:
        """Return the policy with what the run's own pruner was keeping, and the values that it ranked by."""
        ruled = [each for each in self.complete if each.origin.keeps]
        if not ruled:
            return policy, {}
        origin = max(reversed(ruled), key=lambda each: each.step).origin
        rules = {**origin.keeps, "milestones": frozenset(origin.keeps.get("milestones", ()))}
        return replace(policy, **rules), origin.measured

    def decide(
        self, policy: Policy, is_intact: IsIntact, now: float, pinned: Mapping[Path, str], measured: Mapping[int, float]
    ) -> list[Verdict]:
        """Return a verdict for each. With no id, a checkpoint goes only for newer ones that are named like it."""
        members = self.complete + self.incomplete
        if self.id:
            return policy.decide(members, is_intact, now, pinned, measured)
        verdicts: list[Verdict] = []
        for pattern in sorted(set(map(_pattern, self.complete))):
            alike = [each for each in members if _pattern(each) == pattern]
            alike += [each for each in members if each.path.name.startswith(DELETING_PREFIX) and not verdicts]
            verdicts += policy.decide(alike, is_intact, now, pinned, measured)
        return verdicts


def runs_in(found: Sequence[StoredCheckpoint]) -> list[RunCheckpoints]:
    """Divide a folder's checkpoints among their runs. What is left out belongs to none for certain."""
    saved = [each for each in found if each.complete and not each.origin.by_hand]
    runs = [
        RunCheckpoints(members)
        for series in sorted({each.series for each in saved})
        for members in by_run([each for each in saved if each.series == series])
    ]
    for each in found:
        if each.complete or each.kind == "unknown":
            continue
        owners = [run for run in runs if _pattern(each) in map(_pattern, run.complete)]
        if each.path.name.startswith(DELETING_PREFIX) and runs:
            runs[0].incomplete.append(each)
        elif len(owners) == 1 and is_numbered(each.path.name):
            owners[0].incomplete.append(each)
    return runs


def decide_folder(
    found: Sequence[StoredCheckpoint], policy: Policy, is_intact: IsIntact, now: float, pinned: Mapping[Path, str]
) -> list[Verdict]:
    """Return a verdict for each checkpoint of a folder. Each run keeps what `policy` and its own rules keep."""
    verdicts = {each: Verdict(each, True, _why_of_no_run(each)) for each in found}
    runs = runs_in(found)
    # A saver may track a checkpoint that could not be told to be of its run, such as a weights-only one.
    newest = [max(run.complete, key=lambda each: each.step) for run in runs]
    tracked = {each.path.with_name(name): f"a saver's {key}" for each in newest for name, key in each.tracked.items()}
    for run in runs:
        own_policy, measured = run.with_own_rules(policy)
        for verdict in run.decide(own_policy, is_intact, now, {**tracked, **pinned}, measured):
            verdicts[verdict.checkpoint] = verdict
    return [verdicts[each] for each in sorted(found, key=lambda each: (each.series, each.step, each.path))]


def _pattern(checkpoint: StoredCheckpoint) -> str:
    return name_pattern(finished_name(checkpoint.path.name))


def _why_of_no_run(checkpoint: StoredCheckpoint) -> str:
    if checkpoint.kind == "unknown":
        return "cannot be told to be a checkpoint"
    if checkpoint.complete:
        return "copied, renamed or saved by hand"
    return "incomplete, and cannot be told to be of a run beside it"
