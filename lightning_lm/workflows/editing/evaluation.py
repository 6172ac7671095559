"""What an edit achieved and what it damaged, case by case; and the means that are logged."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from lightning_lm.workflows.editing.cases import Case
from lightning_lm.workflows.editing.low_rank import Edit, EditableModel
from lightning_lm.workflows.editing.objective import Grouped, Items, divergence

# Makes each group's edit, on top of an earlier one.
LowRankMethod = Callable[[Grouped, Edit], Edit]
Scores = dict[str, Any]

CONTESTS = ("efficacy", "paraphrase", "neighbourhood")
_FIELDS = ("edit", "rephrasings", "neighbours", "contestants", "unrelated", "text")
_MEANS = ("edit_success", "unrelated_unchanged", "unrelated_kl")
# Not every edit has rephrasings or locality prompts. Each such mean, with the share that is NaN where it has none.
_OPTIONAL = {"rephrase_success": "rephrase_success", "locality": "locality", "locality_kl": "locality"}
_OPTIONAL |= {name: name for name in CONTESTS}


def in_sequence(method: LowRankMethod, groups: Grouped) -> Edit:
    """Return each group's edit, made one case at a time on the model as the earlier ones left it.

    All groups are of one size.
    """
    edit: Edit = {}
    for cases in zip(*groups, strict=True):
        edit = method([[case] for case in cases], edit)
    return edit


class Assessment:
    """Scores edits of some groups, against the model as it is now. Its states are computed once, for all methods."""

    def __init__(self, model: EditableModel, groups: Grouped, edit_weight: float = 1.0) -> None:
        self.model, self.edit_weight, self.cases = model, edit_weight, [case for group in groups for case in group]
        self.fields = {name: Items.of(groups, name) for name in _FIELDS}
        self._before = self._states({})

    def scores(self, edit: Edit) -> list[Scores]:
        """Return each case's scores with its group's low-rank edit."""
        return self._scores(self._states(edit) if edit else self._before)

    def scores_of_weights(self) -> list[Scores]:
        """Return each case's scores after the model's weights were changed."""
        return self._scores(self._states({}))

    @torch.no_grad()
    def _scores(self, states: Mapping[str, Tensor]) -> list[Scores]:
        by_case: list[dict[str, list[dict[str, Tensor]]]] = [defaultdict(list) for _ in self.cases]
        for name, items in self.fields.items():
            for case, scores in zip(items.cases, self._by_item(name, states[name]), strict=True):
                by_case[case][name].append(scores)
        return [self._of_case(case, own) for case, own in zip(self.cases, by_case, strict=True)]

    @torch.no_grad()
    def _states(self, edit: Edit) -> dict[str, Tensor]:
        every = self.fields.values()
        owned = [pair for own in every for pair in zip(own.items, own.owners, strict=True)]
        # An answer's last token is never read, so a prompt's answers of one token share a row.
        inputs = [(owner, tuple(item.prompt), tuple(item.answer[:-1])) for item, owner in owned]
        distinct = dict(zip(inputs, owned, strict=True))
        items, owners = zip(*distinct.values(), strict=True)
        read = self.model.states(items, owners, edit).split([len(item.answer) for item in items])
        by_input = dict(zip(distinct, read, strict=True))
        states = torch.cat([by_input[one] for one in inputs])
        return dict(zip(self.fields, states.split([sum(own.sizes) for own in every]), strict=True))

    def _by_item(self, name: str, states: Tensor) -> Iterator[dict[str, Tensor]]:
        items, chunks = self.fields[name], []
        targets = items.targets(states.device)
        for part, logits in self.model.split.logit_chunks(states):
            top, log_total = logits.argmax(-1), logits.logsumexp(-1)
            answers = log_total.isfinite()  # The argmax of NaN is a token too, but no answer.
            found = {
                "top": top,
                "hit": answers & (top == targets[part]),
                "nll": log_total - logits.gather(1, targets[part, None])[:, 0],
            }
            if name in ("neighbours", "unrelated"):
                before = logits if states is self._before[name] else self.model.split.logits(self._before[name][part])
                found |= {"same": answers & (top == before.argmax(-1)), "kl": divergence(before, logits)}
            chunks.append(found)
        columns = (
            {key: torch.cat([chunk[key] for chunk in chunks]).cpu().split(items.sizes) for key in chunks[0]}
            if chunks
            else {}
        )
        return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))

    def _of_case(self, case: Case, own: Mapping[str, list[dict[str, Tensor]]]) -> Scores:
        def all_of(items: Sequence[Mapping[str, Tensor]], key: str) -> float:
            return fmean(bool(item[key].all()) for item in items) if items else math.nan

        def mean_of(items: Sequence[Mapping[str, Tensor]], key: str) -> float:
            return fmean(float(item[key].mean()) for item in items) if items else math.nan

        losses = [float(item["nll"].mean()) for item in own["contestants"]]
        won = defaultdict(list)
        for contest, wanted, rival in zip(case.contests, losses[::2], losses[1::2], strict=True):
            won[contest.score].append(wanted < rival)
        changed, kept = own["edit"] + own["rephrasings"], own["neighbours"] + own["unrelated"]
        return {
            "loss": self.edit_weight * mean_of(changed, "nll") + mean_of(kept, "kl"),
            "edit_success": all_of(own["edit"], "hit"),
            "rephrase_success": all_of(own["rephrasings"], "hit"),
            "locality": all_of(own["neighbours"], "same"),
            "locality_kl": mean_of(own["neighbours"], "kl"),
            **{name: fmean(won[name] or [math.nan]) for name in CONTESTS},
            "unrelated_unchanged": all_of(own["unrelated"], "same"),
            "unrelated_kl": mean_of(own["unrelated"], "kl"),
            "text_nll": math.fsum(float(text["nll"].sum()) for text in own["text"]),
            "text_tokens": sum(len(text["nll"]) for text in own["text"]),
            "target_probability": math.exp(-float(own["edit"][0]["nll"].sum())),
            "top": {name: int(own[name][0]["top"][0]) for name in ("edit", "rephrasings", "neighbours") if own[name]},
        }


def summary(group: str, by_method: Mapping[str, Sequence[Scores]]) -> dict[str, float]:
    """Return each method's metrics. The editor's have no suffix. Text is weighted by tokens, and all else by cases."""

    def text_loss(scores: Sequence[Scores]) -> float:
        return math.fsum(one["text_nll"] for one in scores) / sum(one["text_tokens"] for one in scores)

    metrics = {
        f"{group}/edits": float(len(by_method["editor"])),
        f"{group}/loss": fmean(one["loss"] for one in by_method["editor"]),
    }
    for share in dict.fromkeys(_OPTIONAL.values()):
        if judged := sum(not math.isnan(one[share]) for one in by_method["editor"]):
            metrics[f"{group}/{share.removesuffix('_success')}_edits"] = float(judged)
    for method, scores in by_method.items():
        values = {name: [one[name] for one in scores] for name in _MEANS}
        for name, share in _OPTIONAL.items():
            values[name] = [one[name] for one in scores if not math.isnan(one[share])]
        means = {name: fmean(own) for name, own in values.items() if own}
        means["drawdown"] = text_loss(scores) - text_loss(by_method["no_edit"])
        means["unrelated_perplexity"] = math.exp(min(text_loss(scores), 80))
        if broken := fmean(not math.isfinite(one["loss"] + one["text_nll"]) for one in scores):
            means["broken"] = broken
        metrics |= {f"{group}/{name}_{method}".removesuffix("_editor"): value for name, value in means.items()}
    return metrics
