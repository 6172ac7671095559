import numpy as np
import pytest
import torch
from PIL import Image
from transformers import CLIPModel, CLIPProcessor

from lightning_lm.evaluation.drawings.clip import ClipScore


@torch.no_grad()
def test_it_is_a_hundred_times_the_mean_cosine_and_at_least_zero(tiny):
    rng = np.random.default_rng(0)
    pictures = [
        Image.fromarray(rng.integers(0, 256, shape, np.uint8)) for shape in [(3, 3, 3), (20, 20), (8, 8, 3)] * 4
    ]
    texts = ["a", "a text far beyond the context", "zoo", "qu"] * 3
    inputs = CLIPProcessor.from_pretrained(tiny.clip)(
        pictures, texts, return_tensors="pt", padding=True, truncation=True, max_length=12
    )
    output = CLIPModel.from_pretrained(tiny.clip)(**inputs)
    cosines, score = (output.image_embeds * output.text_embeds).sum(-1), ClipScore(tiny.clip)
    assert cosines.max() > 0
    for rows in ([int(cosines.argmax())], [int(cosines.argmin())], range(12)):
        found = score([pictures[row] for row in rows], [texts[row] for row in rows], torch.device("cpu"))
        assert found == pytest.approx(max(100 * float(cosines[list(rows)].mean()), 0), abs=1e-3)
