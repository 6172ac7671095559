"""How far `lightning-lm export` raises anonymous memory (Linux's RssAnon), for a Llama of 100M parameters."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

ONE_STEP = [
    "--trainer.accelerator=cpu",
    "--trainer.max_steps=1",
    "--trainer.limit_val_batches=0",
    "--data.batch_size=1",
]
FULL = ["-c", "memorization/finetune", "--data.train=text.txt", "--data.block_size=16", "--trainer.callbacks=[]"]
LORA = ["-c", "instruction_tuning/quickstart", "--data.train=pairs.jsonl"]
EVERY_LAYER = "--model.target_modules=[q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj]"
RUNS = {
    "sharded": [*FULL, "-c", "trainer/fsdp", "--trainer.devices=2"],
    "lora": [*LORA, EVERY_LAYER],
    "lora-bfloat16": [*LORA, EVERY_LAYER, "--model.dtype=bfloat16"],
}
# The libraries' own memory is not counted.
EXPORT = """
import sys, peft, torch.distributed.checkpoint, transformers.models.llama.modeling_llama
from lightning_lm import InstructionTuningModule, MemorizationModule
from lightning_lm.cli.main import main
print(open("/proc/self/status").read().replace("\\n", " "), flush=True)
sys.exit(main(sys.argv[1:]))
"""


def save_base(scratch):
    """Return the model's bytes in float32."""
    lines = [f"Line {number} holds the square {number**2}." for number in range(200)]
    (scratch / "text.txt").write_text("\n".join(lines))
    pairs = [{"instruction": line[:-8], "output": line[-8:]} for line in lines]
    (scratch / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(lines, vocab_size=400, special_tokens=["</s>"], show_progress=False)
    tokenizer.save(str(scratch / "tokenizer.json"))
    fast = PreTrainedTokenizerFast(tokenizer_file=str(scratch / "tokenizer.json"), eos_token="</s>")
    fast.save_pretrained(scratch / "base")
    sizes = {"hidden_size": 768, "intermediate_size": 2304, "num_hidden_layers": 12, "num_attention_heads": 12}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=5000, **sizes))
    model.save_pretrained(scratch / "base")
    return 4 * model.num_parameters()


def anonymous_bytes(status):
    found = re.search(r"RssAnon:\s+(\d+) kB", status)
    return 1024 * int(found[1]) if found else 0


def growth_in_export(run, scratch):
    command = [sys.executable, "-c", EXPORT, "export", run, "--merge", "--to", f"{run}-export"]
    with subprocess.Popen(command, cwd=scratch, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as export:
        start = peak = anonymous_bytes(export.stdout.readline())
        while export.poll() is None:
            peak = max(peak, anonymous_bytes(Path(f"/proc/{export.pid}/status").read_text()))
            time.sleep(0.005)
    assert export.returncode == 0
    return peak - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        size = save_base(Path(folder))
        for name, words in RUNS.items():
            fit = ["fit", *words, *ONE_STEP, "--model.pretrained=base", f"--trainer.default_root_dir={name}"]
            subprocess.run(
                [sys.executable, "-m", "lightning_lm", *fit], cwd=folder, check=True, stdout=subprocess.DEVNULL
            )
            print(
                f"{name}: {growth_in_export(name, folder) / size:.2f} times the model's {size / 1e6:.0f} MB", flush=True
            )
