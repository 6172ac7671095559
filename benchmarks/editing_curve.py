"""Each method's scores on CounterFact's first test edits, as their number grows, and all on one page."""

import argparse
import copy
import json
import math
import time
from pathlib import Path
from statistics import fmean

import lightning_lm
from benchmarks.harness import SHARED_DATA
from lightning_lm.api.models import ModelSource
from lightning_lm.report import write_report
from lightning_lm.workflows.editing.cases import Encoder
from lightning_lm.workflows.editing.evaluation import CONTESTS, Assessment
from lightning_lm.workflows.editing.low_rank import EditableModel
from lightning_lm.workflows.editing.mass.corpus import Corpus
from lightning_lm.workflows.editing.mass.edited_model import EditedModel
from lightning_lm.workflows.editing.mass.editing import frozen
from lightning_lm.workflows.editing.methods import choice
from lightning_lm.workflows.editing.records import given_records

CORPUS = SHARED_DATA / "wikitext2_valid.txt"
IN_SMALL_GROUPS = 20


def counterfact(count):
    return json.loads((SHARED_DATA / "counterfact_test.json").read_bytes())[:count]


def under_edit(name, corpus, device="cpu"):
    named = lightning_lm.Pretrained(name)
    model = named.load().requires_grad_(False).to(device)
    encoder = Encoder.of(model.config, named.tokenizer())
    return EditedModel(model, encoder, Corpus(model, encoder, corpus))


def small_groups(name, method, corpus):
    """One edit or ten say little, so the first edits are made in several groups, each on the unedited model."""
    source = ModelSource(name)
    holder, _ = source.load()
    model, tokenizer = source.language_model(holder)
    encoder, records = Encoder.of(model.config, tokenizer), given_records(counterfact(IN_SMALL_GROUPS))
    edited, chosen = (
        EditedModel(model, encoder, Corpus(model, encoder, corpus)),
        choice.method_for(holder, name, method, {}),
    )
    edited.edits = 10  # One edit is made with the same λ as ten.
    with frozen(model):
        prepared = chosen.prepare(edited)
        for size in (1, 10):
            rows = []
            for group in (records[at : at + size] for at in range(0, len(records), size)):
                unused(prepared)(group)
                rows += Assessment(EditableModel(model, {}), [list(map(encoder.case, group))]).scores({})
                edited.undo()
            print(method, size, {score: fmean(row[score] for row in rows) for score in CONTESTS}, flush=True)


def unused(make):
    """Return a copy that has kept no keys, without preparing it again."""
    if not hasattr(make, "solvers"):
        return make
    fresh = copy.copy(make)
    fresh.solvers = copy.deepcopy(make.solvers)
    return fresh


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--methods", nargs="*", default=list(choice.UNTRAINED))
    parser.add_argument("--editor", help="a run of editing/counterfact on the same model, for mend")
    parser.add_argument("--edits", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=100)
    parser.add_argument("--small-groups", action="store_true", help="score groups of 1 and of 10 instead")
    parser.add_argument("--to", type=Path, default=Path("runs/editing-curve"))
    options = parser.parse_args()
    models = dict.fromkeys(options.methods, options.model) | ({"mend": options.editor} if options.editor else {})
    for method, name in models.items():
        if options.small_groups:
            small_groups(name, method, CORPUS)
            continue
        start, settings = time.monotonic(), {"corpus": CORPUS, "batch_size": options.batch_size}
        lightning_lm.edit(
            name, counterfact(options.edits), method, options.to / method, max_loss_rise=math.inf, **settings
        )
        print(f"{method} took {time.monotonic() - start:.0f} s, with its scoring.")
        print(*lightning_lm.RunFolder(options.to / method).table("curve"), sep="\n", flush=True)
    if runs := [lightning_lm.RunFolder(file.parent) for file in sorted(options.to.glob("*/run.json"))]:
        print(write_report(runs, options.to / "comparison.html", lightning_lm.EditingModule.report_sections).path)
