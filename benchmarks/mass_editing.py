"""MEMIT in batches against MEMIT as its paper runs it: five prefixes, 20 steps, and one edit at a time."""

from functools import partial
from statistics import fmean

import torch

from benchmarks import harness, paper_editing
from benchmarks.editing_curve import CORPUS, counterfact, under_edit
from lightning_lm.workflows.editing.evaluation import CONTESTS, Assessment
from lightning_lm.workflows.editing.locating import statistics
from lightning_lm.workflows.editing.locating.facts import encoded_fact, written_prefixes
from lightning_lm.workflows.editing.low_rank import EditableModel
from lightning_lm.workflows.editing.methods.memit import Memit
from lightning_lm.workflows.editing.records import given_records

PAPER = Memit(steps=20, prefixes=5)


def ours(edited, records, method):
    method.prepare(edited)(records)


def theirs(edited, records, method):
    blocks, layers = edited.blocks, edited.layers()
    moments = [statistics.regularized(own, blocks.device) for own in edited.second_moments(layers).values()]
    prefixes = written_prefixes(blocks, edited.encoder, method.prefixes, 0)
    facts = [encoded_fact(record, edited.encoder, prefixes) for record in records]
    matrices = [blocks.matrices[layer] for layer in layers]
    paper_editing.memit(edited.model, blocks.blocks[layers[-1]], matrices, facts, method, moments)


@torch.no_grad()
def measured(options, side, method):
    """Return the seconds of the edits alone, with the statistics in the cache, and their scores."""
    edited, records = under_edit(options.model, CORPUS, options.device), given_records(counterfact(options.edits))
    edited.second_moments(edited.layers())
    assessment = Assessment(EditableModel(edited.model, {}), [list(map(edited.encoder.case, records))])
    seconds = harness.measure(lambda: partial(side, edited, records, method)).seconds
    rows = assessment.scores_of_weights()
    return seconds, {name: round(fmean(row[name] for row in rows), 3) for name in CONTESTS}


if __name__ == "__main__":
    sizes = {"model": ("distilbert/distilgpt2", "openai-community/gpt2-xl"), "edits": (20, 200)}
    options = harness.options(harness.parser(__doc__, turns=1), **sizes)
    baseline, expected = harness.in_own_process(partial(measured, options, theirs, PAPER))
    print(f"As in the paper: {baseline:.1f} s, {expected}", flush=True)
    for name, method, tolerance in (("memit", Memit(), 0.1), ("memit_same_settings", PAPER, 0.03)):
        seconds, scores = harness.in_own_process(partial(measured, options, ours, method))
        print(f"{name}: {baseline / seconds:.1f}× as fast ({seconds:.1f} s), {scores}", flush=True)
        assert all(scores[score] >= expected[score] - tolerance for score in CONTESTS)
        mine, other = (harness.Measurement(own, 0, None) for own in (seconds, baseline))
        harness.record(name, mine, other, "MEMIT as its paper runs it", None)
