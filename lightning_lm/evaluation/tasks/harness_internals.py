"""Every use of lm-evaluation-harness's private names. Each has a test that fails if the harness changes it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import lm_eval.tasks
from jinja2.sandbox import SandboxedEnvironment
from lm_eval import utils
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Entry, Kind
from lm_eval.tasks._yaml_loader import load_yaml

from lightning_lm.data.cache import cached_folder
from lightning_lm.files import write_json

BUNDLED = Path(lm_eval.tasks.__file__).resolve().parent


def add_bundled_tasks(manager: TaskManager) -> None:
    """Add the harness's own tasks, from a cached index. It would otherwise parse 14,000 files at each start."""

    def build(folder: Path) -> None:
        entries = TaskManager().task_index.values()
        rows = [[one.name, one.kind.name, one.yaml_path and str(one.yaml_path), sorted(one.tags)] for one in entries]
        write_json(folder / "index.json", rows)

    folder = cached_folder("harness_tasks", [metadata.version("lm_eval"), str(BUNDLED)], build)
    for name, kind, path, tags in json.loads((folder / "index.json").read_bytes()):
        manager.task_index.setdefault(name, Entry(name, Kind[kind], path and Path(path), tags=set(tags)))


def tagged_tasks(entry: Entry) -> list[str]:
    return sorted(entry.tags) if entry.kind is Kind.TAG else []


def read_config(file: Path, with_includes: bool = True) -> dict[str, Any]:
    """Return a task's YAML without importing the functions that it names."""
    return load_yaml(file, resolve_func=False, recursive=with_includes)


def metric_names(task: Any) -> list[str]:
    return list(getattr(task, "_metric_fn_list", ()))


@contextmanager
def safe_templates() -> Iterator[None]:
    """Render prompts in Jinja's sandbox, and compile each template once. The harness does neither."""
    with mock.patch.object(utils, "apply_template", lambda template, doc: _compiled(template).render(**doc)):
        yield


@cache
def _compiled(template: str) -> Any:
    sandbox = SandboxedEnvironment(undefined=utils.env.undefined, keep_trailing_newline=utils.env.keep_trailing_newline)
    sandbox.filters = utils.env.filters
    return sandbox.from_string(template)
