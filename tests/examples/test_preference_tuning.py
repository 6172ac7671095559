"""The DPO example: a workflow outside the package."""

import ast
import importlib
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import lightning_lm
from lightning_lm import RunFolder, load, testing
from tests import running

EXAMPLE = Path(__file__).parents[2] / "examples" / "preference_tuning"
# 23 rows, so that a rank gets no row in an epoch's last batch.
PAIRS = [{"prompt": f"Is {n} a number?", "chosen": "Yes " + "it is " * (n % 3), "rejected": "No."} for n in range(23)]


@pytest.fixture
def dpo(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, PAIRS)))
    return importlib.import_module("preference_tuning")


def test_it_uses_only_public_names():
    imports = [
        node for node in ast.walk(ast.parse((EXAMPLE / "preference_tuning.py").read_text())) if hasattr(node, "module")
    ]
    ours = {
        node.module: {name.name for name in node.names} for node in imports if node.module.startswith("lightning_lm")
    }
    assert ours.pop("lightning_lm.data.reader") == {"read_rows"}
    for module, names in ours.items():
        assert names <= set(importlib.import_module(module).__all__)


def test_it_keeps_the_contracts(dpo, tiny):
    running.import_for_children()
    testing.check_workflow(
        partial(dpo.PreferenceModule, tiny.folder()), partial(dpo.PreferenceDataModule, train="pairs.jsonl")
    )


def test_the_checks_notice_a_mean_for_a_sum_and_state_outside_the_checkpoint(dpo, tiny):
    class Averaging(dpo.PreferenceModule):
        def summed_loss(self, batch):
            total, count = super().summed_loss(batch)
            return total / count, count

    class Counting(dpo.PreferenceModule):
        calls = 0

        def summed_loss(self, batch):
            self.calls += 1
            total, count = super().summed_loss(batch)
            return total * self.calls, count

    make_data = partial(dpo.PreferenceDataModule, train="pairs.jsonl")
    running.import_for_children()
    with pytest.raises(AssertionError, match="a sum and its count"):
        testing.check_ranks(partial(Averaging, tiny.folder()), make_data, "single")
    with pytest.raises(AssertionError, match="ends with other weights"):
        testing.check_resume(partial(Counting, tiny.folder()), make_data)


def test_the_commands_serve_it(dpo, tiny, capsys):
    own = ("--import", EXAMPLE / "preference_tuning.py")
    options = (f"--model.pretrained={tiny.folder()}", "--model.learning_rate=0.003", "--data.train=pairs.jsonl")
    running.command("fit", *own, "-c", EXAMPLE / "recipe.yaml", *options, "--trainer.default_root_dir=run")
    assert RunFolder("run").summary()["val/reward_accuracy"] == 1 and "val/perplexity" not in RunFolder("run").summary()
    capsys.readouterr()
    running.command("report", "run", *own)
    assert "whose chosen answer has the higher reward (0.5 by chance) is 1" in capsys.readouterr().out
    module = load("run")
    running.command("generate", "run", *own, "--prompt=Is 3?", "--length=5")
    assert capsys.readouterr().out == module.generate("Is 3?", length=5)[0] + "\n"
    running.command("export", "run", *own, "--to=exported")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("exported").state_dict(), module.model.state_dict())

    refused = subprocess.run([sys.executable, "-m", lightning_lm.__name__, "report", "run"], capture_output=True)
    assert b"--import preference_tuning" in refused.stderr


def test_its_loss_is_trls(dpo, tiny):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    module = dpo.PreferenceModule(tiny.folder(), learning_rate=0.003)
    data = dpo.PreferenceDataModule(train="pairs.jsonl", val_share=0)
    running.trainer(max_steps=3).fit(module, data)
    chat = lightning_lm.ChatFormat(module.tokenizer)
    # TRL also scores the line break after the last end token, so its template writes none.
    module.tokenizer.chat_template = chat.template.replace(
        "+ '\\n' }}{% endfor", "+ ('' if loop.last and message.role == 'assistant' else '\\n') }}{% endfor"
    )
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{name: [{"role": role, "content": row[name].strip()}] for name, role in roles.items()} for row in PAIRS[:4]]
    settings = trl.DPOConfig("trl", beta=0.1, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[])
    reference = trl.DPOTrainer(
        module.model,
        module.reference,
        args=settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=module.tokenizer,
    )
    expected = reference.compute_loss(module.model, reference.data_collator(list(reference.train_dataset)))
    total, count = module.summed_loss(dpo.collate(data.rows["train"].examples[:4]))
    assert abs(expected.item() - 0.693) > 0.05 and (total / count).item() == pytest.approx(expected.item(), abs=1e-5)
