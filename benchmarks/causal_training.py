"""Training a GPT-2 against Hugging Face's Trainer and litgpt: the same weights, kernels, batches and optimizer.

The first step, which allocates and compiles, is not timed.
"""

import json
import tempfile
import time
from functools import partial
from pathlib import Path

import lightning as L
import torch
from datasets import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from benchmarks import harness, litgpt_training
from benchmarks.flops import useful_flops
from lightning_lm import MemorizationDataModule, MemorizationModule

TOKENIZER, VOCABULARY, RATE = "openai-community/gpt2", 50_257, 1e-3


class StepClock(TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *_, **__):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())

    def after_first_step(self, result):
        return harness.Scaled(result, self.ends[-1] - self.ends[0])


def our_run(folder, options, compiled=False):
    module = MemorizationModule(
        options.layers,
        options.width,
        options.width // 64,
        learning_rate=RATE,
        schedule="linear",
        betas=(0.9, 0.999),
        weight_decay=0,
        compile=compiled,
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
    """Write random rows with text's word frequencies, and our first weights. Return the rows in our order."""
    shape = (1 + options.steps) * options.batch, options.length
    rows = (VOCABULARY ** torch.rand(shape, generator=torch.Generator().manual_seed(0))).long() - 1
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows.tolist()))
    module, data = our_run(folder, options)
    torch.save(module.model.state_dict(), folder / "weights.pt")
    return [row for batch in data.train_dataloader() for row in batch["input_ids"].tolist()]


def ours(folder, options, compiled=False):
    (module, data), losses, clock = our_run(folder, options, compiled), [], StepClock()

    def step_ends(*_):
        losses.append(module.step_loss.mean)
        clock.on_step_end()

    watch = L.pytorch.callbacks.LambdaCallback(on_train_batch_end=step_ends)
    trainer = harness.trainer(options, max_epochs=1, gradient_clip_val=1, callbacks=[watch])

    def work():
        trainer.fit(module, data)
        return clock.after_first_step(torch.stack(losses).mean().item())

    return work


def gpt2(folder, options):
    config = GPT2Config(n_layer=options.layers, n_embd=options.width, n_head=options.width // 64)
    config.update({"n_positions": options.length, "activation_function": "gelu_pytorch_tanh", "use_cache": False})
    config.update(dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0.0))
    model = GPT2LMHeadModel(config)
    model.load_state_dict(torch.load(folder / "weights.pt", weights_only=True, mmap=True))
    return model


def hugging_face(folder, options, rows):
    settings = TrainingArguments(
        folder / "hugging_face",
        per_device_train_batch_size=options.batch,
        num_train_epochs=1,
        learning_rate=RATE,
        optim="adamw_torch_fused",
        train_sampling_strategy="sequential",
        use_cpu=options.device == "cpu",
        save_strategy="no",
        disable_tqdm=True,
    )
    # A row's first token is never predicted, but the Trainer would count its label in the mean.
    dataset = Dataset.from_dict({"input_ids": rows, "labels": [[-100, *row[1:]] for row in rows]})
    trainer = Trainer(gpt2(folder, options), settings, train_dataset=dataset, callbacks=[clock := StepClock()])
    return lambda: clock.after_first_step(trainer.train().training_loss)


def litgpt(folder, options, rows, **choices):
    model, clock = litgpt_training.converted(gpt2(folder, options)), StepClock()
    batches = torch.tensor(rows).split(options.batch)
    train = partial(litgpt_training.train, model, batches, RATE, options.device, clock.on_step_end, **choices)
    return lambda: clock.after_first_step(train())


def flops(folder, options):
    rows, predicted = options.steps * options.batch, options.length - 1
    return useful_flops(gpt2(folder, options), [(predicted, 0)] * rows, rows * predicted, training=True)


if __name__ == "__main__":
    sizes = {"layers": (4, 12), "width": (256, 768), "length": (256, 1024), "batch": (16, 8), "steps": (3, 100)}
    options = harness.options(harness.parser(__doc__, turns=2), **sizes)
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch), options
        rows = harness.in_own_process(partial(prepare, *work))
        settings = partial(torch.testing.assert_close, rtol=1e-4, atol=0), options, partial(flops, *work)
        peers = [
            harness.Baseline("Hugging Face's Trainer", partial(hugging_face, *work, rows), "transformers"),
            harness.Baseline("litgpt", partial(litgpt, *work, rows), "litgpt"),
            harness.Baseline("litgpt, with its head in chunks", partial(litgpt, *work, rows, head_chunk=8), "litgpt"),
        ]
        fastest = harness.compare("causal_training", partial(ours, *work), peers, *settings)
        compiled = harness.Baseline("litgpt, compiled", partial(litgpt, *work, rows, compiled=True), "litgpt")
        peers = [compiled, fastest]  # Compiling does not always pay.
        harness.compare("causal_training_compiled", partial(ours, *work, compiled=True), peers, *settings)
