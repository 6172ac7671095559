"""LoRA on a Llama of 400M parameters under FSDP2, on four CPU ranks: how much each rank's anonymous memory grows.

The growth is the peak of Linux's `RssAnon` during `Trainer.fit`, over its value before. The model has random weights,
stored in bfloat16 as most on the hub are, and is trained in float32.
"""

import json
import re
import tempfile
import threading
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks import harness
from lightning_lm import FSDP2Strategy, InstructionDataModule, InstructionTuningModule
from lightning_lm.data.builtin.catalog import BUILTINS
from lightning_lm.data.tokenizers import learn_bpe
from lightning_lm.testing import running

RANKS, STEPS = 4, 2
SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 20, "num_attention_heads": 16}


def anonymous_memory():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def write_model(folder):
    """Return the model's size in float32."""
    tokenizer = learn_bpe(BUILTINS["python-docs"](), 1000)
    config = transformers.LlamaConfig(vocab_size=32_000, eos_token_id=tokenizer.eos_token_id, **SHAPE)
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return 4 * model.num_parameters()


def tune(scratch, size):
    module = InstructionTuningModule(scratch / "model", method="lora")
    data = InstructionDataModule(str(scratch / "chats.jsonl"), batch_size=1, block_size=32, val_share=0.1)
    strategy = FSDP2Strategy(activation_checkpointing=True)
    trainer = running.trainer(devices=RANKS, strategy=strategy, max_steps=STEPS, limit_val_batches=0)
    before = peak = anonymous_memory()
    done = threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, anonymous_memory())

    threading.Thread(target=watch, daemon=True).start()
    trainer.fit(module, data)
    done.set()
    print(f"Rank {trainer.global_rank} grew by {(peak - before) / size:.2f} of the model's {size / 1e9:.2f} GB.")


if __name__ == "__main__":
    running.TIMEOUT_SECONDS = 900
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        size = harness.in_own_process(partial(write_model, scratch / "model"))
        rows = [{"instruction": f"What follows {number}?", "output": f"{number + 1}."} for number in range(200)]
        (scratch / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
        raise SystemExit(any(running.in_processes(partial(tune, scratch, size), RANKS)))
