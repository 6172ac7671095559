"""The commit that a revision on the Hugging Face hub stands for: found once, and the same on all ranks and on resume.

A run keeps its commits under the names that it was given, such as `owner/model@v2` or `datasets/owner/corpus`.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, Protocol, runtime_checkable

Repository = Literal["model", "dataset"]

_kept_commits: ContextVar[dict[str, str] | None] = ContextVar("kept_commits", default=None)


@runtime_checkable
class KeepsCommits(Protocol):
    """A module whose commits serve all that is loaded while a Trainer runs it: by itself, its data or a callback."""

    def commits_to_keep(self, ckpt_path: str | os.PathLike[str] | None) -> dict[str, str]:
        """Return the run's commits, with those of the checkpoint that the Trainer was given. New ones are added."""


def is_commit(revision: str | None) -> bool:
    return re.fullmatch(r"[0-9a-f]{40}", revision or "") is not None


def commit_key(name: str, revision: str | None, kind: Repository = "model") -> str:
    """Return the name under which a run keeps the commit."""
    label = f"{name}@{revision}" if revision else name
    return f"datasets/{label}" if kind == "dataset" else label


@contextmanager
def keeping_commits(commits: dict[str, str]) -> Iterator[None]:
    """Inside this, a revision stands for its entry in `commits`, and one that has none gets one."""
    token = _kept_commits.set(commits)
    try:
        yield
    finally:
        _kept_commits.reset(token)


def model_commit(name: str | os.PathLike[str], revision: str | None = None) -> str | None:
    """Return the revision at which to load a model or a tokenizer. A local one's is left as it is."""
    if os.path.exists(name):  # noqa: PTH110 - Path.exists raises for a name that is too long.
        return revision
    return pinned_commit(str(name), revision, "model", lambda: latest_commit(str(name), revision, "model"))


def pinned_commit(name: str, revision: str | None, kind: Repository, find: Callable[[], str | None]) -> str | None:
    """Return the run's commit for a revision. `find` is asked if it has none, and if that fails the revision stays."""
    if is_commit(revision):
        return revision
    commits, key = _commits_in_force(), commit_key(name, revision, kind)
    if key not in commits:
        if (found := find()) is None:
            return revision
        commits[key] = _first_of_any_rank(key, found)
    return commits[key]


def latest_commit(name: str, revision: str | None, kind: Repository) -> str | None:
    """Return the commit that the hub names now, or without a connection its cache. None if neither knows one."""
    from huggingface_hub import is_offline_mode, resolve_revision
    from huggingface_hub.errors import RevisionResolutionError

    try:
        return resolve_revision(name, repo_type=kind, revision=revision, local_files_only=is_offline_mode()).resolved
    except (OSError, ValueError, RevisionResolutionError):  # The load that follows explains what is wrong.
        return None


def _commits_in_force() -> dict[str, str]:
    from lightning_lm.lightning_internals import call_under_way

    if (commits := _kept_commits.get()) is not None:
        return commits
    if (call := call_under_way()) and isinstance(call.module, KeepsCommits):
        return call.module.commits_to_keep(call.ckpt_path)
    return {}


def _first_of_any_rank(key: str, commit: str) -> str:
    """Agree through the ranks' store. A broadcast would hang on what only one rank loads."""
    import torch.distributed as dist

    if not dist.is_available() or (world := dist.group.WORLD) is None:
        return commit
    return world.get_group_store().compare_set(f"lightning_lm/commit/{key}", "", commit).decode()
