"""Training an editor, against the plain method: one edit at a time, with edited copies of the weights.

Both sides have the same editor, edits and steps, and accumulate 16 edits for a step.
"""

from functools import partial

import numpy as np
import torch
from torch.func import functional_call
from torch.nn import functional as F

from benchmarks import harness
from benchmarks.flops import counted_flops
from lightning_lm import EditingDataModule, EditingModule
from lightning_lm.models.batching import right_padded
from lightning_lm.workflows.editing.low_rank import Factors
from lightning_lm.workflows.editing.objective import edit_factors

BATCH = 16


def training(options, backward):
    module, data = EditingModule(options.model), EditingDataModule(options.edits, tokenizer=options.model)
    data.setup()
    module.build_for(data)
    module.to(options.device).eval()
    batches = [
        data.rows["train"].batch(np.arange(step * BATCH, (step + 1) * BATCH)) for step in range(options.steps + 1)
    ]
    module.editor.observe(edit_factors(module.editable, batches[0]["groups"].cases, {}))
    module.editor.update_statistics()
    optimizer = torch.optim.Adam(module.parameter_groups(), fused=True)

    def step(batch):
        optimizer.zero_grad()
        loss = backward(module, batch)
        optimizer.step()
        return loss

    step(batches[0])
    return lambda: [step(batch) for batch in batches[1:]]


def ours(module, batch):
    loss = module.summed_loss(batch)[0] / BATCH
    loss.backward()
    return loss.item()


def plain(module, batch):
    return sum(plain_edit(module, case) for (case,) in batch["groups"].cases)


def plain_edit(module, case):
    def answers(items, weights):
        tokens = right_padded([item.prompt + item.answer[:-1] for item in items])[0].to(module.device)
        logits = functional_call(module.model, weights, kwargs={"input_ids": tokens, "use_cache": False}).logits
        return [row[len(item.prompt) - 1 :][: len(item.answer)] for row, item in zip(logits, items, strict=True)]

    def nll(items, weights):
        pairs = zip(answers(items, weights), items, strict=True)
        return sum(F.cross_entropy(logits, logits.new_tensor(item.answer).long()) for logits, item in pairs) / len(
            items
        )

    seen = {name: [] for name in module.editable.layers}
    with module.editable.applied({}, seen=seen):
        gradients = torch.autograd.grad(nll([case.edit], {}), [calls[0][1] for calls in seen.values()])
    factors = {}
    for (name, calls), d in zip(seen.items(), gradients, strict=True):
        kept = d[0].any(1)
        factors[name] = Factors(calls[0][0][0, kept].detach(), d[0, kept], kept[kept].long() * 0)
    weights, others = module.editable.edited_weights(module.editor(factors, 1)), [*case.neighbours, *case.unrelated]
    with torch.no_grad():
        before = answers(others, {})
    pairs = zip(answers(others, weights), before, strict=True)
    kl = sum(F.kl_div(a.log_softmax(-1), b.log_softmax(-1), reduction="batchmean", log_target=True) for a, b in pairs)
    loss = (0.1 * nll([case.edit, *case.rephrasings], weights) + kl / len(others)) / BATCH
    loss.backward()
    return loss.item()


if __name__ == "__main__":
    arguments = harness.parser(__doc__, turns=1)
    arguments.add_argument("--edits", default="builtin:facts", help="any source of edits")
    options = harness.options(arguments, model=("distilbert/distilgpt2", "openai-community/gpt2-large"), steps=(2, 20))
    mine, other = (partial(training, options, backward) for backward in (ours, plain))
    check = partial(torch.testing.assert_close, rtol=1e-3, atol=0)
    baselines = [harness.Baseline("one edit at a time", other)]
    harness.compare("editing", mine, baselines, check, options, partial(counted_flops, mine))
