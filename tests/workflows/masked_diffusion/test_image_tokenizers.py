import numpy as np
import pytest
import torch
from transformers import ChameleonConfig, ChameleonForConditionalGeneration

from lightning_lm import UserError
from lightning_lm.workflows.masked_diffusion.images.image_tokenizers import (
    KMeansPatches,
    PixelLevels,
    PretrainedVQ,
    restore_image_tokenizer,
)

IMAGES = np.random.default_rng(0).integers(0, 256, (5, 8, 8, 3), np.uint8)
SCALED = torch.tensor(IMAGES).permute(0, 3, 1, 2) / 127.5 - 1


def round_trip(tokenizer, images=IMAGES):
    codes, restored = tokenizer.encode(images), restore_image_tokenizer(tokenizer.state())
    assert (
        codes.shape == (len(images), np.prod(tokenizer.grid))
        and 0 <= codes.min() < codes.max() < tokenizer.codebook_size
    )
    assert (restored.encode(images) == codes).all() and restored.fingerprint == tokenizer.fingerprint
    return codes, restored.decode(codes)


def test_pixels_are_rounded_to_the_nearest_level():
    assert (round_trip(PixelLevels(8, 3, 4))[1] == np.rint(IMAGES / 85) * 85).all()


def test_kmeans_finds_the_patches_that_images_are_made_of():
    rng = np.random.default_rng(0)
    tiles = rng.integers(20, 236, (3, 2, 2, 3))
    clean = tiles[rng.integers(0, 3, (30, 4, 4))].transpose(0, 1, 3, 2, 4, 5).reshape(30, 8, 8, 3)
    noisy = (clean + rng.integers(-9, 10, clean.shape)).astype(np.uint8)
    assert np.abs(round_trip(KMeansPatches.fit(noisy, 2, 3), noisy)[1] - clean).max() <= 2


@torch.no_grad()
def test_a_diffusers_model_gives_its_own_reconstruction(tiny):
    from diffusers import VQModel

    expected = VQModel.from_pretrained(tiny.vq, subfolder="vqvae")(SCALED).sample
    decoded = round_trip(PretrainedVQ.fit(tiny.vq, 8, 3, ()))[1]
    np.testing.assert_allclose(decoded, ((expected + 1) * 127.5).clamp(0, 255).permute(0, 2, 3, 1), atol=0.51)
    for name, size, message in ((tiny.vq, 7, "that 2 divides"), (tiny.folder(), 8, "expected 'pixels', 'kmeans'")):
        with pytest.raises(UserError, match=message):
            PretrainedVQ.fit(name, size, 3, ())


@torch.no_grad()
def test_chameleon_gives_its_own_codes_and_their_mean_patches():
    vq = {
        "embed_dim": 4,
        "num_embeddings": 16,
        "latent_channels": 4,
        "resolution": 8,
        "base_channels": 32,
        "channel_multiplier": [1, 1],
        "num_res_blocks": 1,
    }
    shape = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
    }
    torch.manual_seed(0)
    model = ChameleonForConditionalGeneration(
        ChameleonConfig(vocab_size=20, vq_config=vq, vocabulary_map={"<image>": 3}, **shape)
    )
    torch.nn.init.normal_(model.model.vqmodel.quantize.embedding.weight, std=1e-3)
    model.eval().save_pretrained("chameleon")
    codes, decoded = round_trip(PretrainedVQ.fit("chameleon", 8, 3, IMAGES))
    assert codes.ravel().tolist() == model.model.vqmodel.encode(SCALED).image_tokens.flatten().tolist()
    patches = IMAGES.reshape(5, 4, 2, 4, 2, 3).transpose(0, 1, 3, 2, 4, 5).reshape(5, 16, 2, 2, 3)
    np.testing.assert_allclose(decoded[0, :2, :2], patches[codes == codes[0, 0]].mean(0), atol=0.51)
