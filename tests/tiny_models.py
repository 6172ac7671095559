"""Small random models of the real classes, saved as folders that stand in for hub names."""

import copy
import json
import string
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

from lightning_lm.data.builtin.catalog import BUILTINS, digits
from lightning_lm.data.tokenizers import learn_bpe

VOCABULARY = 320
_COMMON = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 128}
_ROTARY = {**_COMMON, "intermediate_size": 48, "num_key_value_heads": 1}
_SHAPES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 128},
    "llama": _ROTARY,
    "qwen2": _ROTARY,
    "gemma2": {**_ROTARY, "head_dim": 16},
    "mixtral": {**_ROTARY, "num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "cohere": _ROTARY,
    "granite": {**_ROTARY, "logits_scaling": 4.0},
    "gpt_neox": {**_COMMON, "intermediate_size": 48},
    "opt": {**_COMMON, "ffn_dim": 48, "word_embed_proj_dim": 16},
    "bert": {**_COMMON, "intermediate_size": 48},
    "roberta": {**_COMMON, "intermediate_size": 48, "pad_token_id": 1},
    "modernbert": {**_COMMON, "intermediate_size": 48},
    "t5": {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0},
}
_TOWER = {**_COMMON, "hidden_size": 16, "intermediate_size": 16, "image_size": 16, "patch_size": 4}
_CLASSES = {**dict.fromkeys(("bert", "roberta", "modernbert"), AutoModelForMaskedLM), "t5": AutoModelForSeq2SeqLM}


def tiny_model(kind="gpt2", seed=0, **changes):
    special = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    if kind == "gemma3":  # With its vision tower.
        text = {**special, **_SHAPES["gemma2"], "pad_token_id": 0, **changes}
        config = AutoConfig.for_model(kind, text_config=text, vision_config=_TOWER, mm_tokens_per_image=4)
    else:
        config = AutoConfig.for_model(kind, **{**special, **_SHAPES[kind], **changes})
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return _CLASSES.get(kind, AutoModelForCausalLM).from_config(config).eval()


class TinyModels:
    def __init__(self, root):
        self.root = root

    @cached_property
    def tokenizer(self):
        return learn_bpe(BUILTINS["python-docs"](), VOCABULARY)

    def folder(self, kind="gpt2", seed=0, **changes):
        folder = self.root / "-".join(map(str, [kind, seed, *changes.keys(), *changes.values()]))
        if not folder.exists():
            tiny_model(kind, seed, **changes).save_pretrained(folder)
            self.tokenizer.save_pretrained(folder)
        return str(folder)

    def masked_lm_folder(self, kind="bert", **changes):
        """With a mask token in the middle of its vocabulary."""
        folder = self.folder(kind, **changes)
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.mask_token = tokenizer.convert_ids_to_tokens(200)
        tokenizer.save_pretrained(folder)
        return folder

    @cached_property
    def text(self):
        """A file of 150 paragraphs of real prose."""
        file = self.root / "prose.txt"
        file.write_text("\n".join([text for text in BUILTINS["python-docs"]() if len(text) > 150][:150]))
        return str(file)

    @cached_property
    def unseen_text(self):
        """A file of 60 other paragraphs."""
        file = self.root / "unseen.txt"
        file.write_text("\n".join([text for text in BUILTINS["python-docs"]() if len(text) > 150][-60:]))
        return str(file)

    @cached_property
    def distinct_texts(self):
        """40 rows of random letters, each of under 40 tokens."""
        letters = np.random.default_rng(0).choice(list(string.ascii_lowercase), (40, 30))
        return [{"text": "".join(row)} for row in letters]

    @cached_property
    def mmlu(self):
        """MMLU's layout, with sums for questions: two subjects of 7 and 4, and 2 examples each."""
        for split, sizes in {"dev": (2, 2), "val": (2, 2), "test": (7, 4)}.items():
            (self.root / "mmlu" / split).mkdir(parents=True)
            for subject, size in zip(("anatomy", "astronomy"), sizes, strict=True):
                rows = [f'"{n}+{"1+" * (n % 3)}{size}=",{n},None,3,"4,5",{"ABCD"[n % 4]}\n' for n in range(size)]
                (self.root / "mmlu" / split / f"{subject}_{split}.csv").write_text("".join(rows))
        return str(self.root / "mmlu")

    @cached_property
    def questions(self):
        """A file of 7 questions with choices, and one of 5 with references."""
        words = ["the list", "a tuple", "the string value", "the string object", "None"]
        asked = [f"What is {'the type of ' * (number % 3)}item {number}?" for number in range(7)]
        files = {
            "choose": [{"question": q, "choices": words[n % 3 :], "answer": n % 2} for n, q in enumerate(asked)],
            "write": [{"prompt": prompt, "reference": word} for prompt, word in zip(asked, words, strict=False)],
        }
        for name, rows in files.items():
            (self.root / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return [str(self.root / f"{name}.jsonl") for name in files]

    @cached_property
    def digits(self):
        """A folder of 40 of the built-in digits."""
        (folder := self.root / "digits").mkdir()
        rows = digits()[:40]
        for number, row in enumerate(rows):
            Image.fromarray(np.array(row["image"], np.uint8)).save(folder / f"{number}.png")
        (folder / "metadata.csv").write_text(
            "file_name,text\n" + "".join(f"{n}.png,{row['text']}\n" for n, row in enumerate(rows))
        )
        return str(folder)

    @cached_property
    def vq(self):
        from diffusers import VQModel

        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            model = VQModel(block_out_channels=[8, 8], norm_num_groups=4, num_vq_embeddings=16, **blocks)
            torch.nn.init.normal_(model.quantize.embedding.weight, std=0.3)
        model.save_pretrained(self.root / "pipeline" / "vqvae")
        return str(self.root / "pipeline")

    @cached_property
    def clip(self):
        from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPProcessor, CLIPTokenizer

        tokens = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
        vocabulary = {token: at for at, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        text = {**shape, "vocab_size": 54, "max_position_embeddings": 12, "bos_token_id": 52, "eos_token_id": 53}
        config = CLIPConfig(
            text_config=text, vision_config={**shape, "image_size": 16, "patch_size": 4}, projection_dim=4
        )
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            CLIPModel(config).save_pretrained(self.root / "clip")
        images = CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
        CLIPProcessor(images, CLIPTokenizer(vocabulary, [])).save_pretrained(self.root / "clip")
        return str(self.root / "clip")
