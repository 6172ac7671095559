"""Training a GPT-2 against Hugging Face's Trainer: the same first weights, batches, optimizer and clipping."""

import json
import tempfile
from functools import partial
from pathlib import Path

import lightning as L
import torch
from datasets import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

from benchmarks import harness
from lightning_lm import MemorizationDataModule, MemorizationModule

TOKENIZER, VOCABULARY, RATE = "openai-community/gpt2", 50_257, 1e-3


def our_run(folder, options):
    module = MemorizationModule(
        options.layers,
        options.width,
        options.width // 64,
        learning_rate=RATE,
        schedule="linear",
        betas=(0.9, 0.999),
        weight_decay=0,
    )
    data = MemorizationDataModule(
        folder / "rows.jsonl",
        tokenizer=TOKENIZER,
        block_size=options.length,
        document_end="nothing",
        val_share=0,
        batch_size=options.batch,
    )
    data.setup()
    module.build_for(data)
    return module, data


def prepare(folder, options):
    """Random rows with text's word frequencies; and for the baseline, our first weights and our order of the rows."""
    shape = options.steps * options.batch, options.length
    rows = (VOCABULARY ** torch.rand(shape, generator=torch.Generator().manual_seed(0))).long() - 1
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))
    module, data = our_run(folder, options)
    torch.save(module.model.state_dict(), folder / "weights.pt")
    return [row for batch in data.train_dataloader() for row in batch["input_ids"].tolist()]


def ours(folder, options):
    (module, data), losses = our_run(folder, options), []
    watch = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *_: losses.append(module.step_loss.mean))
    trainer = harness.trainer(options, max_epochs=1, gradient_clip_val=1, callbacks=[watch])

    def work():
        trainer.fit(module, data)
        return torch.stack(losses).mean().item()

    return work


def hugging_face(folder, options, rows):
    shape = {"n_layer": options.layers, "n_embd": options.width, "n_head": options.width // 64}
    model = GPT2LMHeadModel(GPT2Config(**shape, n_positions=options.length, embd_pdrop=0, attn_pdrop=0, resid_pdrop=0))
    model.load_state_dict(torch.load(folder / "weights.pt", weights_only=True, mmap=True))
    settings = TrainingArguments(
        folder / "hugging_face",
        per_device_train_batch_size=options.batch,
        num_train_epochs=1,
        learning_rate=RATE,
        train_sampling_strategy="sequential",
        use_cpu=options.device == "cpu",
        save_strategy="no",
        disable_tqdm=True,
    )
    # A row's first token is never predicted, but the Trainer would count its label in the mean.
    dataset = Dataset.from_dict({"input_ids": rows, "labels": [[-100, *row[1:]] for row in rows]})
    trainer = Trainer(model, settings, train_dataset=dataset)
    return lambda: trainer.train().training_loss


if __name__ == "__main__":
    sizes = {"layers": (4, 12), "width": (256, 768), "length": (256, 1024), "batch": (16, 8), "steps": (5, 100)}
    options = harness.options(harness.parser(__doc__, turns=2), **sizes)
    with tempfile.TemporaryDirectory() as scratch:
        rows = harness.in_own_process(partial(prepare, folder := Path(scratch), options))
        sides = partial(ours, folder, options), partial(hugging_face, folder, options, rows)
        check = partial(torch.testing.assert_close, rtol=1e-4, atol=0)
        harness.compare("causal_training", "Hugging Face's Trainer", *sides, check, options.turns)
