"""A mixture of experts trains as under transformers' own `labels=` loss."""

import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from lightning_lm import FSDP2Strategy, InstructionDataModule, InstructionTuningModule, MemorizationModule
from lightning_lm.models.experts import AuxiliaryLoss
from lightning_lm.models.sharding import laid_out_like
from tests import running
from tests.contracts.discovery import instance, tiny_config
from tests.tiny_models import tiny_model

COEFFICIENT = 0.5


def conversations(batch_size=4, pack=False):
    if not Path("rows.jsonl").exists():
        for name, verb in (("rows.jsonl", "Say"), ("val.jsonl", "Sing")):
            rows = [{"prompt": f"{verb} {'it ' * n**2}", "completion": "yes " * (1 + 2 * n)} for n in range(4)]
            Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return InstructionDataModule("rows.jsonl", val="val.jsonl", batch_size=batch_size, pack=pack)


def first_step(module, data, **options):
    """The batches, the gradients and the logged values of one step."""
    batches, gradients = [], {}

    def keep(*_):
        trained = [(name, p) for name, p in module.model.named_parameters() if p.requires_grad]
        gradients.update({name: laid_out_like(p.grad, torch.empty(0)).clone() for name, p in trained})

    watch = LambdaCallback(
        on_train_batch_start=lambda _, __, batch, ___: batches.append(batch), on_before_optimizer_step=keep
    )
    trainer = running.trainer(max_steps=1, limit_val_batches=0, callbacks=[watch], **options)
    trainer.fit(module, data)
    return batches, gradients, {name: float(value) for name, value in trainer.callback_metrics.items()}


def unpacked(batch):
    """The same sequences, each in a row of its own."""
    rows = [(row, own == number) for row, own in enumerate(batch["segments"]) for number in range(1, own.max() + 1)]
    fillers = {"input_ids": 0, "attention_mask": 0, "labels": -100}
    return {
        name: torch.nn.utils.rnn.pad_sequence([batch[name][row, own] for row, own in rows], True, filler)
        for name, filler in fillers.items()
    }


def assert_as_in_transformers(batches, gradients, logged):
    model, batches = tiny_model("mixtral"), [unpacked(batch) for batch in batches]
    tokens = torch.stack([(batch["labels"][:, 1:] >= 0).sum() for batch in batches])
    outputs = [model(**batch, output_router_logits=True) for batch in batches]
    loss, balance = (
        torch.stack([one[name] for one in outputs]) @ (tokens / tokens.sum()) for name in ("loss", "aux_loss")
    )
    loss.backward()
    torch.testing.assert_close(gradients, {name: p.grad for name, p in model.named_parameters()}, rtol=1e-4, atol=1e-6)
    assert logged["train/aux_loss"] == pytest.approx(balance.item(), rel=1e-5)
    assert logged["train/loss"] == pytest.approx((loss - COEFFICIENT * balance).item(), rel=1e-5)


def tuning(tiny, **options):
    return InstructionTuningModule(tiny.folder("mixtral"), method="full", **options)


def test_ranks_weigh_it_by_their_tokens(tiny):
    tiny.folder("mixtral"), conversations()

    def check():
        for strategy in ("ddp", FSDP2Strategy(activation_checkpointing=True)):
            batches, *found = first_step(tuning(tiny), conversations(2), devices=2, strategy=strategy)
            of_ranks = [None, None]
            torch.distributed.all_gather_object(of_ranks, batches[0])
            assert_as_in_transformers(of_ranks, *found)

    running.on_ranks(check)


@pytest.mark.parametrize(
    ("pack", "accumulation", "recomputes"), [(False, 1, False), (True, 1, True), (False, 2, False)]
)
def test_tuning_has_the_gradient_of_transformers_loss(pack, accumulation, recomputes, tiny):
    module, data = tuning(tiny, activation_checkpointing=recomputes), conversations(4 // accumulation, pack)
    batches, *found = first_step(module, data, accumulate_grad_batches=accumulation)
    assert batches[0]["padded"] and batches[0]["needs_mask"] == pack
    assert_as_in_transformers(batches, *found)


class OwnLoss(MemorizationModule):
    def summed_loss(self, batch):
        logits, targets = self.model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
        return F.cross_entropy(logits.mT, targets, reduction="sum"), (targets >= 0).sum()


@pytest.mark.parametrize("kind", [MemorizationModule, OwnLoss])
def test_any_module_gets_it(kind, tiny):
    data = instance(tiny_config("memorization", tiny)["data"], tokenizer=None, batch_size=21)
    batches, *found = first_step(kind(pretrained=tiny.folder("mixtral")), data)
    assert batches[0]["padded"]
    assert_as_in_transformers(batches, *found)


def test_validation_leaves_it_out_whatever_the_config_asks_for(tiny):
    folders = tiny.folder("mixtral", router_aux_loss_coef=0.0), tiny.folder("mixtral", output_router_logits=True)
    without, found = (
        running.trainer().validate(InstructionTuningModule(folder), conversations(pack=True), verbose=False)
        for folder in folders
    )
    assert found == without


SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
ROUTED = {**SMALL, "intermediate_size": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2}
SEQ2SEQ = {"vocab_size": 50, "d_model": 16, "num_experts": 4, "decoder_start_token_id": 0, "router_z_loss_coef": 0.1}
FAMILIES = {
    "qwen3_moe": {**ROUTED, "num_experts": 4, "moe_intermediate_size": 8},
    "gpt_oss": {**ROUTED, "num_local_experts": 4, "head_dim": 8},
    "jetmoe": {**ROUTED, "num_attention_heads": 4, "num_local_experts": 4, "kv_channels": 8},
    "doge": {**ROUTED, "is_moe": True, "num_experts": 16},
    "switch_transformers": {
        **SEQ2SEQ, "d_kv": 8, "d_ff": 8, "num_heads": 2, "num_layers": 4, "num_decoder_layers": 4,
        "num_sparse_encoder_layers": 2, "num_sparse_decoder_layers": 2,
    },
    "nllb-moe": {**SEQ2SEQ, "encoder_layers": 4, "decoder_layers": 4, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
}  # fmt: skip


@pytest.mark.parametrize("family", FAMILIES)
def test_each_kind_of_family_gets_its_own_term_without_padding(family):
    config = AutoConfig.for_model(family, **FAMILIES[family])
    torch.manual_seed(0)
    model = (AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM).from_config(config).eval()
    tokens = torch.randint(3, 50, (2, 9))
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    expected = model(**batch, output_router_logits=True).loss - model(**batch).loss
    padded = {name: F.pad(values, (0, 4), value=-100 if name == "labels" else 0) for name, values in batch.items()}
    auxiliary = AuxiliaryLoss(model)
    with auxiliary.collected(padded):
        model(**padded)
    assert expected > 1e-4
    assert auxiliary.take()[1].item() == pytest.approx(expected.item(), abs=2e-6)


def test_a_caller_that_asks_for_the_routers_keeps_them_and_padding_alone_is_finite():
    model, batch = tiny_model("mixtral"), {"attention_mask": torch.zeros(1, 4)}
    auxiliary, tokens = AuxiliaryLoss(model), torch.ones(1, 4, dtype=torch.long)
    with auxiliary.collected(batch):
        assert model(tokens, output_router_logits=True).aux_loss > 0
    assert auxiliary.take() is None
    with auxiliary.collected(batch):
        model(tokens)
    assert auxiliary.take()[1].isfinite()
