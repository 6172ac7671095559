"""Folders with the published configs of the models that the recipes for GPUs name, and no weights."""

import functools
import json

from transformers import AutoConfig

from lightning_lm.data.tokenizers import learn_characters

_PYTHIA = {"model_type": "gpt_neox", "max_position_embeddings": 2048, "tie_word_embeddings": False}
# By hub name: the settings that decide the shape, the number of parameters, and the tokenizer's size.
MODELS = {
    "allenai/OLMo-2-1124-7B": (
        {
            "model_type": "olmo2",
            "vocab_size": 100_352,
            "hidden_size": 4096,
            "intermediate_size": 11_008,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 32,
            "max_position_embeddings": 4096,
        },
        7_298_617_344,
        100_278,
    ),
    "openai-community/gpt2-xl": (
        {"model_type": "gpt2", "n_embd": 1600, "n_layer": 48, "n_head": 25},
        1_557_611_200,
        50_257,
    ),
    "EleutherAI/pythia-1.4b": (
        {
            **_PYTHIA,
            "vocab_size": 50_304,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_hidden_layers": 24,
            "num_attention_heads": 16,
        },
        1_414_647_808,
        50_277,
    ),
    "EleutherAI/pythia-12b": (
        {
            **_PYTHIA,
            "vocab_size": 50_688,
            "hidden_size": 5120,
            "intermediate_size": 20_480,
            "num_hidden_layers": 36,
            "num_attention_heads": 40,
        },
        11_846_072_320,
        50_277,
    ),
}
TOKENIZERS = {"openai-community/gpt2": 50_257, "google-bert/bert-base-uncased": 30_522}
# aMUSEd's VQ model has 8,192 codes, each for a square of 16 pixels.
VQ_MODELS = {
    "amused/amused-256": {
        "_class_name": "VQModel",
        "block_out_channels": [128, 256, 256, 512, 768],
        "num_vq_embeddings": 8192,
    }
}


@functools.cache
def _tokenizer(size):
    characters = [chr(code) for code in (10, *range(32, 127), *range(0x10000, 0x10000 + size))]
    return learn_characters(characters[: size - 2])


def write_folders(root):
    """Write what an estimate reads of each model to `root/<its hub name>`. A tokenizer has only the right size."""
    for name, (settings, _, tokens) in MODELS.items():
        AutoConfig.for_model(**settings).save_pretrained(root / name)
        _tokenizer(tokens).save_pretrained(root / name)
    for name, tokens in TOKENIZERS.items():
        _tokenizer(tokens).save_pretrained(root / name)
    for name, settings in VQ_MODELS.items():
        (root / name).mkdir(parents=True)
        (root / name / "config.json").write_text(json.dumps(settings))
