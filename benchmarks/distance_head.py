"""Ten epochs of a probe from saved hidden states, against recomputing both heads' logits and the target in each."""

import math
import pickle
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional as F

from benchmarks import harness
from benchmarks.flops import counted_flops
from lightning_lm import DistanceHeadDataModule, DistanceHeadModule, import_shards
from lightning_lm.data.builtin.catalog import python_docs
from lightning_lm.data.sampler import BatchPlan
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.workflows.distance_head.lm_head import CachedHead

MODELS = {"small": "distilbert/distilgpt2", "large": "openai-community/gpt2"}
VOCABULARY, LENGTH, EPOCHS, BATCH, RATE = 50257, 1024, 10, 256, 1e-3


def save_states(folder, documents):
    """As the original tools would."""
    for role, name in MODELS.items():
        model = Pretrained(name)
        tokens = model.tokenizer()("\n".join(python_docs()), return_tensors="pt", verbose=False).input_ids[0]
        body = model.load().base_model
        with torch.no_grad():
            rows = tokens.split(LENGTH)[:documents]
            shard = {str(at): body(row[None])[0][0].bfloat16() for at, row in enumerate(rows)}
        (folder / role).mkdir()
        (folder / role / "docs_gpt2_0m_emb_0.pickle").write_bytes(pickle.dumps(shard))
        CachedHead(model, VOCABULARY)


def ours(folder, options):
    def work():
        store = Path(tempfile.mkdtemp(dir=folder))
        import_shards(folder / "small", folder / "large", store, *MODELS.values(), device=options.device)
        module = DistanceHeadModule(learning_rate=RATE)
        data = DistanceHeadDataModule(store, *MODELS.values(), val_share=0, batch_size=BATCH)
        harness.trainer(options, max_epochs=EPOCHS).fit(module, data)
        return module.model.probes["final"].network[0].weight.flatten().tolist()

    return work


def plain(folder, options):
    device = options.device
    heads = [CachedHead(Pretrained(name), VOCABULARY).head(device).weight for name in MODELS.values()]

    @torch.no_grad()
    def log_jsd(*states):
        log_p, log_q = (F.linear(own, head).log_softmax(-1) for own, head in zip(states, heads, strict=True))
        log_m = torch.logaddexp(log_p, log_q) - math.log(2)
        halves = [F.kl_div(log_m, own, reduction="none", log_target=True).sum(-1) for own in (log_p, log_q)]
        return (sum(halves) / 2).clamp(min=1e-7).log()

    def work():
        small, large = (
            [
                states.float().to(device)
                for states in pickle.loads(next((folder / role).iterdir()).read_bytes()).values()
            ]
            for role in MODELS
        )
        inputs = torch.cat(small)
        inputs = (inputs - inputs.mean(0)) / inputs.std(0, correction=0)
        probe = torch.nn.Linear(inputs.shape[1], 1, device=device)
        for parameter in probe.parameters():
            torch.nn.init.zeros_(parameter)
        groups = [{"params": [probe.weight]}, {"params": [probe.bias], "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, RATE, betas=(0.9, 0.95))
        for epoch in range(EPOCHS):
            targets = torch.cat([log_jsd(*document) for document in zip(small, large, strict=True)])
            mean, deviation = targets.mean(), targets.std(correction=0)
            for rows in torch.from_numpy(BatchPlan(len(inputs), BATCH, shuffle_seed=0).order(epoch)).split(BATCH):
                optimizer.zero_grad()
                F.mse_loss(mean + deviation * probe(inputs[rows])[:, 0], targets[rows]).backward()
                optimizer.step()
        return probe.weight.flatten().tolist()

    return work


if __name__ == "__main__":
    options = harness.options(harness.parser(__doc__, turns=1), documents=(2, 64))
    with tempfile.TemporaryDirectory() as scratch:
        harness.in_own_process(partial(save_states, Path(scratch), options.documents))
        mine, other = (partial(side, Path(scratch), options) for side in (ours, plain))
        check = partial(torch.testing.assert_close, rtol=0, atol=1e-4)
        baselines = [harness.Baseline("targets recomputed each epoch", other)]
        harness.compare("distance_head", mine, baselines, check, options, partial(counted_flops, mine))
