"""Which runs are replicates of each other, and what to call them."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_lm.report.estimates import Estimate
from lightning_lm.report.runs import LoadedRun
from lightning_lm.report.wording import ABSENT, Format, natural_order, number

_BOOKKEEPING = ("trainer.default_root_dir", "trainer.logger", "config")
_MOST_SETTINGS_IN_LABEL = 3
_LONGEST_VALUE_IN_LABEL = 40
# Shares of trials that are each right or wrong, and the metric of the same group that counts those trials.
_TRIALS = {
    "exact_match": "sequences",
    "exact_match_first10": "sequences",
    "max_exact_match": "sequences",
    "forgotten_share": "sequences",
    "caption_exact_match": "count",
    "empty": "count",
    "empty_real": "count_real",
    "accuracy": "questions",
    "accuracy_before": "questions",
}


@dataclass(frozen=True)
class Condition:
    """One run, or several finished ones that have the same settings and data, and a seed each."""

    label: str
    runs: Sequence[LoadedRun]
    distinguishing: Mapping[str, str]  # of the settings that differ between the page's conditions, those it sets

    def values(self, metric: str) -> list[float]:
        return [run.final[metric] for run in self.runs if metric in run.final]

    def estimate(self, metric: str, trials: str | None = None) -> Estimate | None:
        """None unless every run has the metric: a mean of only the seeds that reached a threshold would flatter.

        `trials` names the count that `metric` is a share of. Where seeds give no interval, it gives the binomial one.
        """
        values = self.values(metric)
        if len(values) < len(self.runs):
            return None
        estimate = Estimate.of(values, metric)
        if trials is None and estimate.mean in (0, 1):  # None or all of a few is no certainty, wherever it is shown.
            trials = _trials_of(metric)
        if estimate.interval is None and trials and (counts := self.values(trials)):
            # Seeds may be measured on the same rows, so their trials do not add up.
            return Estimate.of_share(estimate.mean, min(counts), estimate.n)
        return estimate

    def text(self, metric: str, form: Format = number, trials: str | None = None) -> str:
        """The final value, for a table."""
        if estimate := self.estimate(metric, trials):
            return estimate.text(form)
        if values := self.values(metric):
            return f"{len(values)} of {len(self.runs)} runs: {'; '.join(map(form, values))}"
        return ABSENT

    @property
    def parameters(self) -> float | None:
        counts = [run.parameters for run in self.runs if run.parameters]
        return sum(counts) / len(counts) if counts else None


def group_conditions(runs: Sequence[LoadedRun]) -> list[Condition]:
    """Pool the runs that differ only in seed, and order the pools by their settings."""
    pools: list[list[LoadedRun]] = []
    for run in sorted(runs, key=lambda run: natural_order(run.name)):
        pool = next((pool for pool in pools if all(_are_replicates(run, other) for other in pool)), None)
        if pool is None:
            pools.append([run])
        else:
            pool.append(run)
    treated = [(pool, _treatment(pool[0])) for pool in pools]
    keys = _differing_keys([treatment for _, treatment in treated])
    treated.sort(key=lambda pair: [_value_order(pair[1].get(key)) for key in keys])
    names = _short_names(keys)
    settings = [{names[key]: setting_text(treatment.get(key)) for key in keys} for _, treatment in treated]
    labels = _labels([pool for pool, _ in treated], settings)
    return [
        Condition(label, pool, {names[key]: setting_text(treatment[key]) for key in keys if key in treatment})
        for label, (pool, treatment) in zip(labels, treated, strict=True)
    ]


def data_differs(runs: Iterable[LoadedRun]) -> bool:
    fingerprints = [run.record["data"] for run in runs if "data" in run.record]
    return any(fingerprint != fingerprints[0] for fingerprint in fingerprints)


def changed_contents(run: LoadedRun, other: LoadedRun) -> list[str]:
    """The data's content hashes that both runs recorded, and that differ."""
    ours, theirs = _content_hashes(run), _content_hashes(other)
    return [name for name in ours if name in theirs and ours[name] != theirs[name]]


def seeds_of_other_data(runs: Sequence[LoadedRun]) -> list[tuple[LoadedRun, LoadedRun]]:
    """Each run that has the settings of an earlier one but not its data, after that one."""
    pairs = []
    for index, run in enumerate(runs):
        alike = (other for other in runs[:index] if changed_contents(other, run))
        if earlier := next((other for other in alike if _treatment(other) == _treatment(run)), None):
            pairs.append((earlier, run))
    return pairs


def metric_names(runs: Iterable[LoadedRun]) -> list[str]:
    return sorted({metric for run in runs for metric in run.final}, key=natural_order)


def repeated_runs(runs: Sequence[LoadedRun]) -> list[tuple[LoadedRun, LoadedRun]]:
    """Each run that has the settings and seeds of an earlier one, after that one."""
    repeats = []
    for index, run in enumerate(runs):
        same = (other for other in runs[:index] if (_treatment(other), seeds(other)) == (_treatment(run), seeds(run)))
        original = next((other for other in same if not changed_contents(other, run)), None)
        if run.settings and original:
            repeats.append((original, run))
    return repeats


def varied_seeds(runs: Sequence[LoadedRun]) -> list[str]:
    return _differing_keys([seeds(run) for run in runs])


def seeds(run: LoadedRun) -> dict[str, Any]:
    return {key: value for key, value in _experiment_settings(run).items() if _is_seed(key)}


def setting_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _trials_of(metric: str) -> str | None:
    group, _, name = metric.rpartition("/")
    return f"{group}/{_TRIALS[name]}" if name in _TRIALS else None


def _content_hashes(run: LoadedRun) -> dict[str, Any]:
    """Without the tokenizers', since one may be learned from the seed's own split of the same data."""
    hashes = {
        name: value
        for name, value in (run.record.get("data") or {}).items()
        if name == "manifest" or (name.endswith(("(content hash)", "(weights)")) and "tokenizer" not in name)
    }
    if run.record.get("test_data"):
        hashes["test (content hash)"] = run.record["test_data"]
    return hashes


def _is_seed(key: str) -> bool:
    return key.rpartition(".")[2] in ("seed", "seed_everything")


def _experiment_settings(run: LoadedRun) -> dict[str, Any]:
    # In training, ckpt_path is where to resume. Otherwise it is the model under test.
    ignored = _BOOKKEEPING if run.only_measures else (*_BOOKKEEPING, "ckpt_path")
    return {
        key: value
        for key, value in run.settings.items()
        if value is not None and not any(key == name or key.startswith(f"{name}.") for name in ignored)
    }


def _treatment(run: LoadedRun) -> dict[str, Any]:
    return {"stage": run.stage} | {key: value for key, value in _experiment_settings(run).items() if not _is_seed(key)}


def _are_replicates(run: LoadedRun, other: LoadedRun) -> bool:
    return (
        run.finished
        and other.finished
        and seeds(run) != seeds(other)
        and _treatment(run) == _treatment(other)
        and run.record.get("models") == other.record.get("models")
        and not changed_contents(run, other)
    )


def _differing_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for one in settings for key in one)
    differing = [key for key in keys if len({setting_text(one.get(key)) for one in settings}) > 1]
    # The model and the data are what an experiment is usually about; the trainer's settings follow from them.
    return sorted(differing, key=lambda key: not key.startswith(("stage", "model", "data")))


def _value_order(value: Any) -> tuple[int, float, list[tuple[str, int]]]:
    if isinstance(value, int | float):
        return 1, value, []
    return 0 if value is None else 2, 0, natural_order(setting_text(value))


def _short_names(keys: Sequence[str]) -> dict[str, str]:
    """Each key's shortest ending that no other key has."""

    def shortest(key: str) -> str:
        parts = key.split(".")
        for start in reversed(range(len(parts))):
            ending = ".".join(parts[start:])
            if len(ending) > 2 and sum(f".{other}".endswith(f".{ending}") for other in keys) == 1:
                return ending
        return key

    return {key: shortest(key) for key in keys}


def _labels(pools: Sequence[Sequence[LoadedRun]], settings: Sequence[Mapping[str, str]]) -> list[str]:
    shown = _names_for_label(settings)
    more = ", …" if len(shown) < len(settings[0]) else ""
    labels = []
    for pool, own in zip(pools, settings, strict=True):
        label = ", ".join(f"{name}={_shortened(own[name])}" for name in shown) + more if pool[0].settings else ""
        labels.append(label)
    uses = Counter(labels)
    for index, (label, pool) in enumerate(zip(labels, pools, strict=True)):
        name = pool[0].name if len(pool) == 1 else f"{pool[0].name} and {len(pool) - 1} more"
        if not label or uses[label] > 1:
            labels[index] = f"{label} [{name}]" if label else name
        if not pool[0].finished:
            labels[index] += " (unfinished)"
    return labels


def _names_for_label(settings: Sequence[Mapping[str, str]]) -> list[str]:
    """All the settings that differ where they are few, and otherwise enough to tell the conditions apart."""
    if len(settings[0]) <= _MOST_SETTINGS_IN_LABEL:
        return list(settings[0])
    shown: list[str] = []
    told_apart = 1
    for name in settings[0]:
        distinct = len({tuple(own[key] for key in (*shown, name)) for own in settings})
        if distinct > told_apart:
            shown.append(name)
            told_apart = distinct
    return shown


def _shortened(value: str) -> str:
    value = " ".join(value.split()).removeprefix("lightning_lm.")
    # Paths and class names differ at their ends.
    return value if len(value) <= _LONGEST_VALUE_IN_LABEL else "…" + value[1 - _LONGEST_VALUE_IN_LABEL :]
