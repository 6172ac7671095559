"""One epoch of LoRA on Dolly against TRL's SFTTrainer at its best, in float32.

Both learn the answers alone, with the same LoRA and about as many tokens in a step. Loading and tokenizing are not
timed. The two shuffle differently, so the check is that they read the same tokens at about the same loss.

TRL's best way is chosen on all the rows. Grouping and packing gain from many rows, so they are then timed on all. One
conversation a pass does not, so if that wins, both sides are timed on a sample. `--sample-every 1` times them on all.
"""

import json
import math
import tempfile
import time
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path

import lightning as L
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from benchmarks import harness
from benchmarks.flops import useful_flops
from lightning_lm import InstructionDataModule, InstructionTuningModule
from lightning_lm.data.conversations.layouts import read_conversations
from lightning_lm.data.sources import resolve_source
from lightning_lm.models.unpadded import unpadded
from lightning_lm.runs.pretrained import Pretrained

RATE, MAX_LENGTH = 2e-5, 1024  # TRL's defaults.
TRIAL_SHARE = 1 / 24  # Of an epoch's passes.
SINGLY = "one conversation a pass"


class MeanLoss(L.Callback):
    def __init__(self):
        self.totals = 0

    def on_before_optimizer_step(self, trainer, pl_module, _):
        self.totals = self.totals + pl_module.step_loss.totals


def our_run(file, options):
    module = InstructionTuningModule(
        options.model, learning_rate=RATE, schedule="linear", betas=(0.9, 0.999), weight_decay=0
    )
    data = InstructionDataModule(file, block_size=MAX_LENGTH, val_share=0, batch_size=options.rows_a_pass)
    mean = MeanLoss()
    passes = options.batch // options.rows_a_pass
    trainer = harness.trainer(
        options, max_epochs=1, accumulate_grad_batches=passes, gradient_clip_val=1, callbacks=[mean]
    )
    trainer.strategy.connect(module)
    data.trainer = trainer
    data.setup()
    module.build_for(data)
    return module, data, trainer, mean


def ours(file, options):
    module, data, trainer, mean = our_run(file, options)

    def work():
        trainer.fit(module, data)
        return int(data.rows["train"].lengths.sum()), float(mean.totals[0] / mean.totals[1])

    return work


def flops(file, options):
    """Return the useful FLOPs. What a batch's conversations begin with alike counts once, as we read it."""
    module, data, *_ = our_run(file, options)
    reads, learned = [], 0
    for batch in data.train_dataloader():
        reads += [(1, position) for position in unpadded(batch).inputs["position_ids"][0].tolist()]
        learned += int((batch["labels"] >= 0).sum())
    return useful_flops(module.model.get_base_model(), reads, learned, training=True)


def trl_choices(options):
    """Return TRL's ways to spare padding. A packed row holds five of Dolly's conversations, on average."""
    rows = max(1, options.batch // 5)
    return {
        "grouped by length": {
            "per_device_train_batch_size": options.batch,
            "train_sampling_strategy": "group_by_length",
        },
        "packed": {"per_device_train_batch_size": rows, "packing": True},
        SINGLY: {"per_device_train_batch_size": 1, "gradient_accumulation_steps": options.batch},
    }


def trl_trainer(file, options, choice):
    named = Pretrained(options.model)
    settings = SFTConfig(
        file.with_name("trl"),
        num_train_epochs=1,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=options.device == "cpu",
        save_strategy="no",
        disable_tqdm=True,
        **trl_choices(options)[choice],
    )
    rows = Dataset.from_list([json.loads(line) for line in file.read_text().splitlines()])
    lora = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return SFTTrainer(named.load(), settings, train_dataset=rows, processing_class=named.tokenizer(), peft_config=lora)


def trl_trial(file, options, choice):
    """Time a few passes from all over the epoch, and scale them to its positions, padding included."""
    trainer = trl_trainer(file, options, choice)
    batches = sorted(trainer.get_train_dataloader(), key=lambda batch: batch["input_ids"].numel())
    stride = min(round(1 / TRIAL_SHARE), len(batches))
    sample = batches[stride // 2 :: stride]
    positions, sampled = (sum(batch["input_ids"].numel() for batch in own) for own in (batches, sample))

    trainer.compute_loss(trainer.model.train(), batches[0]).backward()  # A first pass is slow.

    def work():
        start = time.perf_counter()
        for batch in sample:
            trainer.compute_loss(trainer.model, batch).backward()
        return harness.Scaled(None, (time.perf_counter() - start) * positions / sampled)

    return work


def trl(file, options, choice):
    trainer = trl_trainer(file, options, choice)

    def work():
        loss = trainer.train().training_loss
        return sum(map(len, trainer.train_dataset["input_ids"])), loss

    return work


def check(mine, theirs):
    print(f"Tokens and mean loss: ours {mine}, TRL's {theirs}")
    # TRL also reads and learns the newline after each end token, and averages its loss by step and not by token.
    assert math.isclose(mine[0], theirs[0], rel_tol=0.01) and math.isclose(mine[1], theirs[1], rel_tol=0.1)


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def sample_by_length(rows, every):
    return sorted(rows, key=lambda row: len(json.dumps(row)))[every // 2 :: every]


if __name__ == "__main__":
    arguments = harness.parser(__doc__, turns=1)
    dolly = harness.local_or_hub("dolly_train.jsonl", "hf:databricks/databricks-dolly-15k")
    arguments.add_argument("--dolly", default=dolly, help="any source of conversations")
    models = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    sizes = {"rows": (512, 2048), "sample_every": (8, 1), "batch": (8, 8), "rows_a_pass": (8, 8)}
    options = harness.options(arguments, model=models, **sizes)
    conversations = islice(read_conversations(resolve_source(options.dolly, "train"), Counter()), options.rows)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "rows.jsonl"
        rows = [{"prompt": own.messages[:-1], "completion": own.messages[-1:]} for own in conversations]
        write(file, rows)
        work = file, options
        best = harness.fastest("TRL's choice", {name: partial(trl_trial, *work, name) for name in trl_choices(options)})
        if best == SINGLY:
            rows = sample_by_length(rows, options.sample_every)
            write(file, rows)
        label = f"TRL's SFTTrainer, {best}; both on {len(rows)} conversations"
        peers = [harness.Baseline(label, partial(trl, *work, best), "trl")]
        harness.compare("instruction_tuning_tuned", partial(ours, *work), peers, check, options, partial(flops, *work))
