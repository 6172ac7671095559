from pathlib import Path

import lightning as L
import numpy as np
import pytest
import scipy.linalg
import torch
from nltk.translate.bleu_score import corpus_bleu
from PIL import Image

from lightning_lm import UserError
from lightning_lm.callbacks import SampleQuality
from lightning_lm.data.builtin.shapes import SEEN, shape_rows
from lightning_lm.data.images import upright
from lightning_lm.evaluation.drawings.copies import TrainingImages, copying
from lightning_lm.evaluation.drawings.encoder import ImageEncoder
from lightning_lm.metrics.captions import caption_scores
from lightning_lm.metrics.image_distances import frechet_distance, kernel_distance
from lightning_lm.report.pictures import drawing_findings
from tests import running

CPU = torch.device("cpu")


def shapes(count, seed):
    return [upright(row["image"], "") for row in shape_rows(SEEN, count, seed, 1)]


def test_the_distances_equal_their_formulas():
    rng = np.random.default_rng(0)
    real, drawn = rng.normal(size=(40, 6)), rng.normal(0.3, 1.5, size=(40, 6))

    def mean_kernel(left, right):
        return np.mean(
            [
                (a @ b / 6 + 1) ** 3
                for i, a in enumerate(left)
                for j, b in enumerate(right)
                if left is not right or i != j
            ]
        )

    mmd = mean_kernel(real, real) + mean_kernel(drawn, drawn) - 2 * mean_kernel(real, drawn)
    covariances = np.cov(real.T), np.cov(drawn.T)
    root = scipy.linalg.sqrtm(covariances[0] @ covariances[1]).real
    frechet = ((real.mean(0) - drawn.mean(0)) ** 2).sum() + np.trace(sum(covariances) - 2 * root)
    real, drawn = torch.tensor(real), torch.tensor(drawn)
    assert (kernel_distance(real, drawn), frechet_distance(real, drawn)) == pytest.approx((mmd, frechet))
    assert frechet_distance(real[:6], drawn[:6]) is None


def test_the_distances_rise_with_noise(tiny):
    encoder, real, rng = ImageEncoder(tiny.clip), np.array(shapes(100, 1), float), np.random.default_rng(0)
    reference, found = encoder(shapes(100, 2), CPU), []
    for spread in (0, 60, 200):
        noised = (real + rng.normal(0, spread, real.shape)).clip(0, 255).astype(np.uint8)
        features = encoder(list(map(Image.fromarray, noised)), CPU)
        found.append((kernel_distance(reference, features), frechet_distance(reference, features)))
    assert (np.diff(found, axis=0) > 0).all()


def test_a_classifier_is_not_read_through_a_random_pooler(tiny):
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    (model := ViTForImageClassification(ViTConfig(**shape, image_size=24, patch_size=8))).save_pretrained("vit")
    (processor := ViTImageProcessor(size={"height": 24, "width": 24})).save_pretrained("vit")
    pictures = shapes(3, 0)
    expected = model.eval().vit(**processor(pictures, return_tensors="pt")).last_hidden_state[:, 0]
    torch.testing.assert_close(ImageEncoder("vit")(pictures, CPU), expected)
    with pytest.raises(UserError, match="no image processor"):
        ImageEncoder(tiny.folder())


def test_the_nearest_images_equal_a_plain_search(monkeypatch):
    monkeypatch.setattr("lightning_lm.evaluation.drawings.copies._ROWS_AT_ONCE", 7)
    training, asked = shapes(30, 0), shapes(5, 1)
    found = TrainingImages(training + training[:3]).nearest(asked)
    distances = np.linalg.norm(np.array(asked, float).reshape(5, 1, -1) - np.array(training).reshape(30, -1), axis=-1)
    ordered = np.sort(distances)
    assert found.numbers.tolist() == distances.argmin(1).tolist()
    assert found.ratios == pytest.approx(ordered[:, 0] / ordered[:, 1:11].mean(1))


def test_real_images_are_called_copies_no_more_often_than_p_says():
    rng = np.random.default_rng(0)
    found = [copying(rng.random(64), rng.random(64)) for _ in range(400)]
    assert 0.01 < np.mean([one.p_value < 0.1 for one in found]) <= 0.1
    assert np.mean([one.share for one in found]) == pytest.approx(found[0].expected, abs=0.006)


def test_bleu_is_the_corpus_score_and_meteor_takes_the_best_reference():
    captions = ["A red dog runs on the grass.", "two cats sit on a mat"]
    references = [["a red dog runs in a park", "a dog is on the grass"], ["Two cats sit on the mat", "cats"]]
    words = [caption.lower().strip(".").split() for caption in captions]
    scores = caption_scores(captions, references)
    assert scores["bleu_cumulative_4"] == pytest.approx(
        corpus_bleu([[r.lower().split() for r in own] for own in references], words)
    )
    short = caption_scores(["red dog"], [["cat", "Red dog!"]])
    assert "bleu_cumulative_3" not in short and short["bleu_cumulative_2"] == short["caption_exact_match"] == 1
    assert short.get("meteor", short.get("meteor_no_synonyms")) == pytest.approx(1 - 0.5 * (1 / 2) ** 3)


class Painter(L.LightningModule):
    def __init__(self, pictures):
        super().__init__()
        self.pictures, self.brush = pictures, torch.nn.Linear(1, 1)

    def validation_step(self, batch):
        pass

    def draw_for(self, captions, sampling, seed):
        return [(self.pictures[at % len(self.pictures)], caption) for at, caption in enumerate(captions)]


class Pictures(L.LightningDataModule):
    def val_dataloader(self):
        return [0]

    def captioned_images(self, count):
        return [(image, ["a shape"]) for image in shapes(count, 1)]

    def training_images(self):
        return shapes(20, 0)


def test_any_module_that_draws_is_judged_and_one_that_repeats_20_images_is_said_to_copy(tiny):
    found = {}
    for name, pictures in {"copier": shapes(20, 0), "honest": shapes(40, 2)}.items():
        trainer = running.trainer(callbacks=[SampleQuality(40, encoder=tiny.clip)])
        found[name] = trainer.validate(Painter(pictures), Pictures(), verbose=False)[0]
    label = Path(tiny.clip).name
    assert {f"samples/{label}_kernel_distance_real", f"samples/{label}_frechet_distance"} <= found["honest"].keys()
    assert found["copier"]["samples/copy_share"] == 1 and "samples/cider" not in found["copier"]
    said = {name: " ".join(drawing_findings(final)) for name, final in found.items()}
    assert "The model copies: 100%" in said["copier"] and "copies" not in said["honest"]
