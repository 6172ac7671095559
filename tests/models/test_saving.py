"""An export keeps all that its base model had."""

import json
import os
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer, GenerationConfig

from tests.contracts.discovery import tiny_config
from tests.running import command, fit

TEMPLATES = {
    name: "{% for m in messages %}" + mark + "{{ m.role + m.content + eos_token }}{% endfor %}"
    "{{ '" + mark + "assistant' if add_generation_prompt else '' }}"
    for name, mark in (("default", "A"), ("rag", "B"))
}
GENERATION = {"temperature": 0.6, "repetition_penalty": 1.1, "eos_token_id": [0, 7]}


@pytest.fixture
def base(tiny):
    shutil.copytree(tiny.folder(initializer_range=0.2), "base")
    Path("base/generation_config.json").write_text(json.dumps(GENERATION))
    Path("base/LICENSE.txt").write_text("terms")
    Path("base/preprocessor_config.json").write_text("{}")
    tokenizer = AutoTokenizer.from_pretrained("base")
    tokenizer.chat_template = TEMPLATES
    tokenizer.save_pretrained("base")
    previous = os.umask(0o027)
    yield "base"
    os.umask(previous)


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ("memorization/finetune", ["export"]),
        ("instruction_tuning", ["export", "--merge"]),
        ("instruction_tuning", ["export"]),
        ("editing", ["edit", "--prompt=Oslo is in", "--target=Peru"]),
    ],
)
def test_an_export_keeps_what_its_base_had(recipe, words, base, tiny):
    fit(tiny_config(recipe, tiny, max_steps=1), "run", f"--model.pretrained={base}")
    command(words[0], "run", "--to=exported", *words[1:])
    generation = GenerationConfig.from_pretrained("exported")
    assert {name: getattr(generation, name) for name in GENERATION} == GENERATION
    assert AutoTokenizer.from_pretrained("exported").chat_template == TEMPLATES
    assert {file.stat().st_mode & 0o777 for file in Path("exported").rglob("*") if file.is_file()} == {0o640}
    if Path("exported/config.json").exists():
        assert (
            Path("exported/LICENSE.txt").read_text() == "terms" and Path("exported/preprocessor_config.json").exists()
        )
