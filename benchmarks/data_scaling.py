"""Each data module on made-up data and on ten times as much: from an empty cache, through one epoch of batches."""

import gc
import json
import os
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import numpy as np
import torch

import lightning_lm
from benchmarks import harness
from lightning_lm.data.tokenizers import learn_bpe
from lightning_lm.workflows.distance_head.targets import Target
from tests.tiny_models import VOCABULARY, TinyModels

# Rows at 1×. Those of text fill the tokenizer's buffer, whose size is fixed.
ROWS = {
    "Memorization": 2000,
    "MaskedDiffusion": 2000,
    "TextImage": 600,
    "DistanceHead": 200,
    "Instruction": 300,
    "Editing": 300,
}
# Few and long, so that the tokenizer knows them whole and the run is short.
WORDS = [letter * 10 for letter in "abcdefghijkl"]


def write_rows(file, name, count):
    rng = np.random.default_rng(0)

    def text(length):
        return " ".join(WORDS[at] for at in rng.integers(len(WORDS), size=length))

    row = {
        "TextImage": lambda: {"image": rng.integers(256, size=(8, 8)).tolist(), "text": text(10)},
        "Instruction": lambda: {"prompt": text(10), "completion": text(rng.integers(5, 40))},
        "Editing": lambda: {"subject": text(4), "prompt": text(6), "target": text(1), "rephrase": text(8)},
    }.get(name, lambda: {"text": text(rng.integers(10, 90))})
    with file.open("w") as stream:
        stream.writelines(json.dumps(row()) + "\n" for _ in range(count))


def one_epoch(name, file, small, large):
    """Returns this thread's seconds of CPU, which other programs disturb less than the clock's."""
    os.environ["LIGHTNING_LM_CACHE"] = str(file.with_suffix(".cache"))
    options = {"tokenizer": small, "batch_size": 32}
    if name == "DistanceHead":
        options = {"small_model": small, "large_model": large}
    start = time.thread_time()
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        data = getattr(lightning_lm, f"{name}DataModule")(file, seed=0, **options)
        data.setup()
        if name == "DistanceHead":
            data.select(Target("jsd"), ("final",))
        for _ in data.train_dataloader():
            pass
    return time.thread_time() - start


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--modules", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--scale", type=int, default=1, help="multiplies the rows at both sizes")
    options, _ = parser.parse_known_args()
    # No thread pool, so that this process can warm up before it forks.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        tiny = TinyModels(Path(folder))
        tiny.tokenizer = learn_bpe([" ".join(WORDS * 2)], VOCABULARY)
        models = tiny.folder(n_layer=1), tiny.folder(seed=1, n_layer=1)
        for name in options.modules:
            rows, epochs = ROWS[name] * options.scale, []
            for count in (50, rows, 10 * rows):
                write_rows(file := Path(folder, f"{name}-{count}.jsonl"), name, count)
                epochs.append(partial(one_epoch, name, file, *models))
            epochs[0]()  # Imports are no part of the figures, nor is the collector's walk over their objects.
            gc.freeze()
            one, ten = (harness.in_own_process(partial(harness.measure, partial(partial, e))) for e in epochs[1:])
            print(
                f"{name}DataModule: {ten.result / one.result:.1f}× the time for {10 * rows:,} rows as for "
                f"{rows:,} ({ten.result:.1f} s against {one.result:.2f} s), in {ten.memory / 1e6:.0f} MB against "
                f"{one.memory / 1e6:.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
