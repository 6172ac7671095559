import json
from pathlib import Path

import numpy as np
import pytest

from lightning_lm import MaskedDiffusionDataModule
from lightning_lm.data.disk_list import DiskList
from lightning_lm.workflows.masked_diffusion.images.samples import hold_out


@pytest.mark.parametrize("padding", ["eos", "invisible"])
def test_random_pairs_have_their_prompt_fixed_and_their_filler_marked(padding):
    rng = np.random.default_rng(0)
    pairs = [("p" * prompt, "c" * completion) for prompt, completion in rng.integers((0, 1), 14, (60, 2))]
    Path("pairs.jsonl").write_text("".join(json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in pairs))
    options = {"prompt_column": "prompt", "tokenizer": "characters", "block_size": 12, "val_share": 0}
    data = MaskedDiffusionDataModule("pairs.jsonl", padding=padding, **options)
    data.setup()
    batch = data.rows["train"].batch(np.arange(len(data.rows["train"])))
    real = ~batch["filler"] if padding == "eos" else batch["attention_mask"] > 0
    found = [
        tuple(data.tokenizer.decode(tokens[own & part]).replace("<|endoftext|>", "$") for part in (fixed, ~fixed))
        for tokens, own, fixed in zip(batch["input_ids"], real, batch["fixed"], strict=True)
    ]
    assert found == [(p, f"{c}$"[: 12 - len(p)]) for p, c in pairs if len(p) < 12]


def test_random_samples_that_share_an_image_or_are_one_text_stay_on_one_side():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        units = [rng.integers(60, size=size).tolist() or [f"t{rng.integers(9)}"] for size in rng.integers(3, size=50)]
        samples = [(*own, "caption") if isinstance(own[0], int) else tuple(own) for own in units]
        kept, held = hold_out(DiskList(samples, tuple), 0.1, seed)
        assert len(kept) + len(held) == 50 and len(held) >= 3
        assert {part for one in kept for part in one} & {part for one in held for part in one} <= {"caption"}
