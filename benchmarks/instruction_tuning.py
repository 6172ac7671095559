"""One epoch of LoRA on Dolly against TRL's SFTTrainer, with its defaults and tuned, in float32 at the same batch size.

Both learn the answers alone, with the same LoRA. Loading and tokenizing are not timed. The two shuffle differently, so
the check is that they read the same tokens and end at about the same loss on them.
"""

import json
import math
import tempfile
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path

import lightning as L
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from benchmarks import harness
from lightning_lm import InstructionDataModule, InstructionTuningModule
from lightning_lm.data.conversations.layouts import read_conversations
from lightning_lm.data.sources import resolve_source
from lightning_lm.runs.pretrained import Pretrained

RATE, MAX_LENGTH = 2e-5, 1024  # TRL's defaults.
TUNED = {"gradient_checkpointing": False, "train_sampling_strategy": "group_by_length"}


class MeanLoss(L.Callback):
    def __init__(self):
        self.totals = 0

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.totals = self.totals + pl_module.step_loss.totals


def ours(file, options):
    module = InstructionTuningModule(
        options.model, learning_rate=RATE, schedule="linear", betas=(0.9, 0.999), weight_decay=0
    )
    data = InstructionDataModule(file, block_size=MAX_LENGTH, val_share=0, batch_size=options.batch)
    mean = MeanLoss()
    trainer = harness.trainer(options, max_epochs=1, gradient_clip_val=1, callbacks=[mean])
    trainer.strategy.connect(module)
    data.trainer = trainer
    data.setup()
    module.build_for(data)

    def work():
        trainer.fit(module, data)
        return int(data.rows["train"].lengths.sum()), float(mean.totals[0] / mean.totals[1])

    return work


def trl(file, options, **tuning):
    named = Pretrained(options.model)
    settings = SFTConfig(
        file.with_name("trl"),
        per_device_train_batch_size=options.batch,
        num_train_epochs=1,
        bf16=False,
        use_cpu=options.device == "cpu",
        save_strategy="no",
        disable_tqdm=True,
        **tuning,
    )
    rows = Dataset.from_list([json.loads(line) for line in file.read_text().splitlines()])
    lora = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    trainer = SFTTrainer(
        named.load(), settings, train_dataset=rows, processing_class=named.tokenizer(), peft_config=lora
    )

    def work():
        loss = trainer.train().training_loss
        return sum(map(len, trainer.train_dataset["input_ids"])), loss

    return work


def check(mine, theirs):
    print(f"Tokens and mean loss: ours {mine}, TRL's {theirs}")
    # TRL also reads and learns the newline after each end token, and averages its loss by step and not by token.
    assert math.isclose(mine[0], theirs[0], rel_tol=0.01) and math.isclose(mine[1], theirs[1], rel_tol=0.1)


if __name__ == "__main__":
    arguments = harness.parser(__doc__, turns=1)
    dolly = harness.local_or_hub("dolly_train.jsonl", "hf:databricks/databricks-dolly-15k")
    arguments.add_argument("--dolly", default=dolly, help="any source of conversations")
    models = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    options = harness.options(arguments, model=models, rows=(32, 1024), batch=(8, 8))
    conversations = islice(read_conversations(resolve_source(options.dolly, "train"), Counter()), options.rows)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "rows.jsonl"
        rows = [{"prompt": own.messages[:-1], "completion": own.messages[-1:]} for own in conversations]
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        for name, baseline, tuning in (
            ("instruction_tuning", "TRL's SFTTrainer", {}),
            ("instruction_tuning_tuned", "TRL's SFTTrainer, grouped by length and with no recomputation", TUNED),
        ):
            sides = partial(ours, file, options), partial(trl, file, options, **tuning)
            harness.compare(name, baseline, *sides, check, options.turns)
