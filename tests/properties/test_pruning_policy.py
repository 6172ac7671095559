"""Pruning keeps what the manual says, and pruning after each save keeps what pruning once at the end does."""

from pathlib import Path
from typing import NamedTuple

from hypothesis import given
from hypothesis import strategies as st

from lightning_lm.runs.checkpoints.inventory import Footprint, StoredCheckpoint
from lightning_lm.runs.checkpoints.pruning import Policy
from tests.properties.seeded import seeded


class Save(NamedTuple):
    score: int | None
    is_sound: bool
    is_resumable: bool


STEPS = st.integers(0, 20)
SAVES = st.builds(Save, st.none() | st.integers(0, 3), st.sampled_from([True, True, True, False]), st.booleans())
RUNS = st.dictionaries(STEPS, SAVES, min_size=3, max_size=10)
POLICIES = st.builds(
    Policy,
    keep_last=st.integers(1, 3),
    keep_best=st.integers(0, 3),
    monitor=st.just("loss"),
    mode=st.sampled_from(["min", "max"]),
    keep_every_n_steps=st.none() | st.integers(3, 9),
    milestones=st.frozensets(STEPS, max_size=3),
    keep_damaged=st.booleans(),
)


def sound_ones_kept(policy, saves):
    checkpoints = [
        StoredCheckpoint(
            Path(f"{step}.ckpt"),
            "file",
            Footprint(1, 0),
            step,
            complete=True,
            plain=True,
            resumable=save.is_resumable,
            scores={} if save.score is None else {("loss", policy.mode): save.score},
        )
        for step, save in saves.items()
    ]
    verdicts = policy.decide(checkpoints, lambda checkpoint: saves[checkpoint.step].is_sound, now=10_000)
    kept = {verdict.checkpoint.step for verdict in verdicts if verdict.keep}
    damaged = {step for step, save in saves.items() if not save.is_sound}
    assert damaged <= kept or not policy.keep_damaged
    return kept - damaged


@seeded(100)
@given(POLICIES, RUNS)
def test_the_newest_the_best_the_milestones_and_one_to_resume_from_stay(policy, saves):
    newest_first = [step for step in sorted(saves, reverse=True) if saves[step].is_sound]
    scored = [step for step in newest_first if saves[step].score is not None]
    best_first = sorted(scored, key=lambda step: saves[step].score, reverse=policy.mode == "max")
    resumable = [step for step in newest_first if saves[step].is_resumable]
    expected = {*newest_first[: policy.keep_last], *best_first[: max(policy.keep_best, 1)], *resumable[:1]}
    expected |= policy.milestones & set(newest_first)
    if policy.keep_every_n_steps:
        expected |= {step for step in newest_first if step % policy.keep_every_n_steps == 0}
    assert sound_ones_kept(policy, saves) == expected

    folder = {}
    for step in sorted(saves):
        folder[step] = saves[step]
        folder = {kept: saves[kept] for kept in sound_ones_kept(policy, folder)}
    assert set(folder) == expected
