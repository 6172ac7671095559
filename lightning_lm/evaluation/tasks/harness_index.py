"""Finds the harness's tasks by name, and refuses those that would run code, before any of it is imported."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import lm_eval.api.metrics  # noqa: F401  It fills the registry.
import yaml
from lm_eval.api.registry import METRIC_REGISTRY
from lm_eval.tasks import TaskManager

from lightning_lm.errors import UserError, suggest
from lightning_lm.evaluation.tasks.harness_internals import BUNDLED, add_bundled_tasks, read_config, tagged_tasks


def task_manager(names: Sequence[str], include_path: str | None, allow_code: bool) -> TaskManager:
    """Return a manager that knows these tasks, groups, tags or YAML files, each of which is safe to load."""
    if include_path is not None and not Path(include_path).is_dir():
        raise UserError(f"include_path={include_path!r} is no folder: expected one with tasks' YAML files.")
    manager = TaskManager(include_path=include_path, include_defaults=False)
    for name in names:
        if not Path(name).is_file() and not _is_known(name, manager):
            raise _unknown(name, manager, include_path)
        for file in _files_of(name, manager, set()):
            if not allow_code and (reason := _code_in(file)):
                raise UserError(
                    f"The task {name!r} {reason} ({file}). Read it, and if you trust it, pass --allow-code, or in "
                    "Python allow_code=True."
                )
    return manager


def _is_known(name: str, manager: TaskManager) -> bool:
    if name not in manager.task_index:
        add_bundled_tasks(manager)
    return name in manager.task_index


def _files_of(name: str, manager: TaskManager, seen: set[str]) -> Iterator[Path]:
    """Yield each YAML file that loading this name would read."""
    if name in seen:
        return
    seen.add(name)
    file: Path | None = Path(name)
    members: list[str] = []
    if not (name.endswith((".yaml", ".yml")) and Path(name).is_file()):
        if not _is_known(name, manager):  # A group may define a member itself.
            return
        file, members = manager.task_index[name].yaml_path, tagged_tasks(manager.task_index[name])
    if file is not None:
        config = _read(file)
        yield from _with_includes(file)
        members = list(_members(config.get("task")))
    for member in members:
        yield from _files_of(member, manager, seen)


def _members(listed: Any) -> Iterator[str]:
    for member in listed if isinstance(listed, list) else ():
        if isinstance(member, dict):
            yield from (member[key] for key in ("task", "group") if isinstance(member.get(key), str))
            yield from _members(member.get("task"))
        else:
            yield str(member)


def _with_includes(file: Path) -> Iterator[Path]:
    yield file.resolve()
    included = read_config(file, with_includes=False).get("include", [])
    for other in included if isinstance(included, list) else [included]:
        yield from _with_includes(file.resolve().parent / other)


def _code_in(file: Path) -> str | None:
    """The harness's own functions are part of an installed library, and are trusted as it is."""
    mappings = list(_mappings(read_config(file, with_includes=False)))
    if any(mapping.get("unsafe_code") for mapping in mappings):
        return "runs code that the model writes"
    if file.is_relative_to(BUNDLED):
        return None
    if any(getattr(event, "tag", None) == "!function" for event in yaml.parse(file.read_bytes())):
        return "runs Python code of its own"
    if "process_results" in read_config(file):  # Then the metrics' names are only labels.
        return None
    for metric in (mapping for mapping in mappings if "metric" in mapping):
        if metric.get("hf_evaluate") or metric["metric"] not in METRIC_REGISTRY:
            return f"has the metric {metric['metric']!r}, whose code the harness would fetch from the hub and run"
    return None


def _mappings(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = [child for key, child in value.items() if key != "aggregate_metric_list"]
    for child in value if isinstance(value, list) else ():
        yield from _mappings(child)


def _read(file: Path) -> dict[str, Any]:
    try:
        return read_config(file)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{file} cannot be read as a task: {' '.join(str(error).split())}.") from error


def _unknown(name: str, manager: TaskManager, include_path: str | None) -> UserError:
    message = f"There is no task or file {name!r}.{suggest(name, manager.task_index)}"
    # The harness passes over a file that it cannot read, which may be the one that was meant.
    for file in sorted(Path(include_path).rglob("*.yaml")) if include_path else ():
        try:
            _read(file)
        except UserError as error:
            return UserError(f"{message} {error}")
    return UserError(f"{message} `lm-eval ls tasks` lists the harness's, and --include-path adds a folder of your own.")
