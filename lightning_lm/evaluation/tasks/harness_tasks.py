"""lm-evaluation-harness's tasks: it makes the prompts and judges the answers, and our scorer gives them."""

import io
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from lm_eval.api.metrics import mean
from lm_eval.models.utils import normalize_gen_kwargs

from lightning_lm.errors import UserError
from lightning_lm.evaluation.tasks.harness_index import task_manager
from lightning_lm.evaluation.tasks.harness_internals import metric_names, safe_templates
from lightning_lm.evaluation.tasks.measures import Measure, Part
from lightning_lm.evaluation.tasks.requests import ChatTemplate, Generation, Likelihood, Request, Rolling
from lightning_lm.evaluation.tasks.task import Judged, TaskSettings
from lightning_lm.models.completion import Completion
from lightning_lm.models.decoding import Sampling
from lightning_lm.randomness import kept_torch_rng

_BY_CHANCE = ("acc", "acc_norm", "acc_bytes", "acc_mutual_info")
# Tasks state these at their neutral values, at which they change nothing.
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "num_return_sequences": 1, "min_p": 0}
# transformers samples from the likeliest 50 tokens unless it is told otherwise, and so does the harness.
_DEFAULT_TOP_K = 50


def load_tasks(names: Sequence[str], settings: TaskSettings) -> tuple[list["HarnessTask"], list["HarnessGroup"]]:
    manager = task_manager(names, settings.include_path, settings.allow_code)
    with _as_the_harness_runs(", ".join(names)):
        try:
            loaded = manager.load(list(names))
        except (OSError, ValueError, KeyError) as error:
            reason = " ".join(str(error).split())[:400]
            raise UserError(f"The harness cannot load {', '.join(names)}: {reason}") from error
    tasks = [HarnessTask(name, task, settings) for name, task in loaded["tasks"].items()]
    return tasks, [HarnessGroup(group) for group in loaded["groups"].values()]


def as_request(instance: Any, task: str, answer_length: int | None = None) -> Request:
    """Return one of the harness's requests as ours."""
    if instance.request_type == "loglikelihood":
        return Likelihood(*instance.args)
    if instance.request_type == "loglikelihood_rolling":
        return Rolling(*instance.args)
    context, options = instance.args[0], dict(normalize_gen_kwargs(instance.args[1]))
    length, until = options.pop("max_gen_toks"), tuple(options.pop("until"))
    temperature, top_k = float(options.pop("temperature", 0)), options.pop("top_k", _DEFAULT_TOP_K)
    sampling = Sampling(temperature if options.pop("do_sample") else 0, top_k or None, options.pop("top_p", 1.0))
    if others := [f"{name}={value}" for name, value in options.items() if _NEUTRAL.get(name) != value]:
        raise UserError(
            f"{task} generates with {others[0]}, and only greedy decoding, temperature, top_k and top_p are offered. "
            "Give a YAML of your own, which includes this task and has other generation_kwargs."
        )
    return Generation(context, answer_length or length, until, sampling=sampling)


class HarnessTask:
    def __init__(self, name: str, task: Any, settings: TaskSettings) -> None:
        self.name, self.notes = name, []
        self._task, self._settings = task, settings
        if getattr(task, "MULTIMODAL", False):
            raise UserError(f"{name} has images or sound, and only tasks of text are offered.")
        own_shots = task.get_config("num_fewshot")
        if own_shots == 0 and settings.shots:
            self.notes.append(f"{name} is asked without examples, because its YAML says num_fewshot: 0.")
        task.set_config("num_fewshot", (own_shots or 0) if settings.shots is None or own_shots == 0 else settings.shots)

    def requests(self, chat: ChatTemplate | None) -> list[Request]:
        task = self._task
        task.set_fewshot_seed(self._settings.seed)
        chatting = {"apply_chat_template": bool(chat), "fewshot_as_multiturn": bool(chat), "chat_template": chat}
        with _as_the_harness_runs(self.name), redirect_stderr(io.StringIO()):  # It has a progress bar for each task.
            try:
                task.build_all_requests(limit=self._settings.limit, **chatting)
            except (ValueError, AssertionError, IndexError) as error:
                raise UserError(f"The harness cannot make the prompts of {self.name}: {error}") from error
            self._references = [self._reference(asked[0]) for asked in self._questions()]
        length = self._settings.answer_length
        return [as_request(one, self.name, length) for one in task.instances for _ in range(one.repeats)]

    def judge(self, answers: Sequence[Any]) -> Judged:
        task, remaining = self._task, iter(answers)
        stopped = {}
        for instance in task.instances:
            own = [next(remaining) for _ in range(instance.repeats)]
            instance.resps = [one.text if isinstance(one, Completion) else one for one in own]
            if isinstance(own[0], Completion):
                stopped[instance.doc_id] = float(np.mean([one.stopped for one in own]))
        rows, items = [], defaultdict(list)
        with _as_the_harness_runs(self.name):
            task.apply_filters()
            filters = list(task.instances[0].filtered_resps)
            for asked, reference in zip(self._questions(), self._references, strict=True):
                rows.append(self._row(asked, reference))
                for name in filters:
                    given = [instance.filtered_resps[name] for instance in asked]
                    for metric, item in task.process_results(asked[0].doc, given).items():
                        items[metric, name].append(item)
                        if isinstance(item, int | float | np.number | np.bool_) and self._is_mean(metric):
                            rows[-1][_label(metric, name, filters)] = float(item)
                if stopped:
                    rows[-1]["stopped"] = stopped.get(asked[0].doc_id)
        measures = {_label(metric, name, filters): self._measure(metric, own) for (metric, name), own in items.items()}
        if stopped:
            measures["stopped"] = Measure([Part(list(stopped.values()))])
        return Judged(rows, measures)

    def _questions(self) -> list[list[Any]]:
        by_document = defaultdict(list)
        for instance in self._task.instances:
            by_document[instance.doc_id].append(instance)
        return [sorted(asked, key=lambda instance: instance.idx) for asked in by_document.values()]

    def _choices(self, document: Any) -> list[str]:
        has_choices = self._task.OUTPUT_TYPE == "multiple_choice" and self._task.get_config("doc_to_choice") is not None
        return self._task.doc_to_choice(document) if has_choices else []

    def _reference(self, instance: Any) -> Any:
        """Return the right answer. The harness only warns of one that is not a choice, and counts it as missed."""
        task, choices = self._task, self._choices(instance.doc)
        is_context = choices and task.multiple_input  # As in WinoGrande, where the choices are the contexts.
        target = task.doc_to_text(instance.doc) if is_context else task.doc_to_target(instance.doc)
        if not choices or task.get_config("process_results") is not None:
            return target if isinstance(target, str | int | float | list) else str(target)
        right = []
        for one in target if isinstance(target, list) else [target]:
            if one not in choices and not (isinstance(one, int) and 0 <= one < len(choices)):
                raise UserError(
                    f"{self.name}, question {instance.doc_id}: the answer {one!r:.60} is not among the choices "
                    f"{choices!r:.200}. Fix that row of its data, or the task's doc_to_target."
                )
            right.append(choices[one] if isinstance(one, int) else one)
        return right if isinstance(target, list) else right[0]

    def _row(self, asked: Sequence[Any], reference: Any) -> dict[str, Any]:
        first = asked[0]
        row = {"id": first.doc_id, "prompt": first.args[0], "answer": None, "reference": reference}
        if first.request_type == "generate_until":
            return row | {"answer": first.resps[0] if len(first.resps) == 1 else first.resps}
        if first.request_type == "loglikelihood_rolling":
            return row | {"reference": None, "loglikelihoods": first.resps[:1]}
        log_p = [one.resps[0][0] for one in asked if one.request_type == "loglikelihood"]
        if choices := self._choices(first.doc):
            row |= {"answer": choices[int(np.argmax(log_p[: len(choices)]))], "choices": choices}
        return row | {"loglikelihoods": log_p}

    def _is_mean(self, metric: str) -> bool:
        return self._task.aggregation().get(metric, mean) is mean

    def _measure(self, metric: str, items: list[Any]) -> Measure:
        task, chance = self._task, None
        if (
            metric in _BY_CHANCE
            and task.OUTPUT_TYPE == "multiple_choice"
            and task.get_config("process_results") is None
        ):
            asked_each = 2 if "acc_mutual_info" in metric_names(task) else 1  # It also asks with no context.
            rights = [len(set(right)) if isinstance(right, list) else 1 for right in self._references]
            chance = float(np.mean(np.divide(rights, [len(asked) / asked_each for asked in self._questions()])))
        aggregate = None if self._is_mean(metric) else task.aggregation()[metric]
        return Measure([Part(items, aggregate)], task.higher_is_better().get(metric), chance)


class HarnessGroup:
    def __init__(self, group: Any) -> None:
        self.name, self._group = group.name, group

    def measures(self, of_tasks: Mapping[str, Mapping[str, Measure]]) -> dict[str, Measure]:
        members = [of_tasks[task.task_name] for task in self._group.get_all_tasks()]
        measures = {}
        for wanted in self._group.aggregate_metric_list or ():
            labels = (label for own in members for label in own if label.partition(":")[0] == wanted.metric)
            for label in dict.fromkeys(labels):
                if wanted.filter_list is None or label.partition(":")[2] in ("", *wanted.filter_list):
                    measures[label] = _joined([own[label] for own in members if label in own], wanted.weight_by_size)
        return measures


def _joined(measures: Sequence[Measure], by_size: bool) -> Measure:
    parts = [one.parts[0]._replace(weight=one.questions if by_size else 1) for one in measures]
    chances = [one.chance for one in measures if one.chance is not None]
    has_chance = len(chances) == len(measures)
    chance = float(np.average(chances, weights=[part.weight for part in parts])) if has_chance else None
    return Measure(parts, measures[0].higher_is_better, chance)


def _label(metric: str, answer_filter: str, filters: Sequence[str]) -> str:
    """A task may read answers in several ways, such as GSM8K's strict-match and flexible-extract."""
    return metric if len(filters) == 1 or answer_filter == "none" else f"{metric}:{answer_filter}"


@contextmanager
def _as_the_harness_runs(name: str) -> Iterator[None]:
    """Some tasks draw from the global generators. They get the harness's seeds, and training gets its states back."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with kept_torch_rng(torch.device("cpu")), safe_templates():
            random.seed(0)
            np.random.seed(1234)
            torch.default_generator.manual_seed(1234)
            yield
    except TemplateError as error:
        raise UserError(f"A template of {name} cannot be rendered: {error}. Fix the task's YAML.") from error
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
