"""A stream's memory, disk, tokens a second and time to resume, on a made-up corpus and on ten copies of it."""

import itertools
import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks import harness
from lightning_lm import MaskedDiffusionDataModule
from lightning_lm.data.builtin.catalog import BUILTINS
from lightning_lm.data.streams.batches import FEWEST_LANES
from lightning_lm.data.streams.lanes import Place
from lightning_lm.data.tokenizers import learn_bpe

BLOCK_SIZE, BATCH_SIZE = 1024, 32


def write_corpus(file, megabytes, seed):
    """Write documents of about 4 KB, of the built-in text's words in a random order."""
    words, rng = np.array(" ".join(BUILTINS["python-docs"]()).split(), object), np.random.default_rng(seed)
    with file.open("w") as stream:
        while stream.tell() < megabytes * 1e6:
            stream.write(json.dumps({"text": " ".join(rng.choice(words, rng.integers(100, 1200)))}) + "\n")


def measure(file, tokenizer, million_tokens):
    """Times are this process's seconds of CPU, which other programs disturb less than the clock's."""
    cache = file.with_suffix(".cache")
    os.environ["LIGHTNING_LM_CACHE"] = str(cache)
    process = psutil.Process()

    def own_memory():
        return (process.memory_info().rss - getattr(process.memory_info(), "shared", 0)) / 1e6

    before = own_memory()
    options = {"join": True, "block_size": BLOCK_SIZE, "batch_size": BATCH_SIZE, "val_share": 0.01, "seed": 0}
    data = MaskedDiffusionDataModule(file, tokenizer=tokenizer, streaming=True, **options)
    data.setup("fit")
    count, memory, start = int(million_tokens * 1e6 / BLOCK_SIZE / BATCH_SIZE), [], time.process_time()
    for _ in itertools.islice(data.train_dataloader(), count):
        memory.append(own_memory() - before)
    seconds, start = time.process_time() - start, time.process_time()

    lanes = data.rows["train"].lanes
    last_slot = Place(passes=1000, slot=len(lanes.pieces) // FEWEST_LANES - 1, document=100, rows_taken=1)
    for lane in range(FEWEST_LANES):
        next(lanes.rows(lane, FEWEST_LANES, last_slot))
    return {
        "peak MB in each quarter": [round(max(quarter)) for quarter in np.array_split(memory, 4)],
        "cache MB": round(sum(path.stat().st_size for path in cache.rglob("*")) / 1e6, 1),
        "tokens a second": round(count * BLOCK_SIZE * BATCH_SIZE / seconds, -3),
        "seconds to resume": round(time.process_time() - start, 1),
    }


def main():
    options = harness.options(harness.parser(__doc__), megabytes=(30, 300), million_tokens=(8, 80))
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with tempfile.TemporaryDirectory() as scratch:
        learn_bpe(BUILTINS["python-docs"](), 8192).save_pretrained(tokenizer := f"{scratch}/tokenizer")
        small, large = Path(scratch) / "small.jsonl", Path(scratch) / "large.jsonl"
        write_corpus(small, options.megabytes, seed=options.megabytes)
        with large.open("wb") as stream:
            stream.writelines(small.read_bytes() for _ in range(10))
        for megabytes, file in ((options.megabytes, small), (10 * options.megabytes, large)):
            figures = harness.in_own_process(partial(measure, file, tokenizer, options.million_tokens))
            print(f"{megabytes} MB: {figures}", flush=True)


if __name__ == "__main__":
    main()
