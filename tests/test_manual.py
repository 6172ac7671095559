"""The examples in the README and the manual run, and their links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest

import lightning_lm as lm
from lightning_lm.callbacks import Checkpointer
from tests.running import trainer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
STOOD_IN_FOR = re.compile(r'"(distilbert/distilgpt2|path/to/mmlu|runs/\w+-(?:quickstart|digits|deferral)[^"]*)"')
ANY_BLOCK = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)
WORKFLOW_PAGES = [
    "memorization",
    "masked-diffusion",
    "text-and-images",
    "distance-head",
    "instruction-tuning",
    "editing",
]


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return ANY_BLOCK.sub("", read(page))


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def stand_in(name, tiny):
    """Make something tiny at a path that the examples name. A folder is found before a hub model of its name."""
    if name == "runs/editing-quickstart":
        module = lm.EditingModule(tiny.folder(), rank=2)
        data = lm.EditingDataModule("builtin:facts", max_rows=21, batch_size=2)
    elif name == "runs/masked_diffusion-digits":
        module = lm.MaskedDiffusionModule(layers=1, width=16, head_size=8, sampling_steps=2)
        data = lm.TextImageDataModule(tiny.digits, image_size=2, val_share=0)
    elif name.startswith("runs/distance_head-"):
        module = lm.DistanceHeadModule()
        models = {"small_model": tiny.folder(), "large_model": tiny.folder("llama")}
        data = lm.DistanceHeadDataModule(tiny.text, block_size=40, max_tokens=900, val_share=0.4, **models)
    else:
        shutil.copytree({"distilbert/distilgpt2": tiny.folder(), "path/to/mmlu": tiny.mmlu}[name], name)
        return
    trainer(max_steps=1, limit_val_batches=0, default_root_dir=name, callbacks=[Checkpointer()]).fit(module, data)


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in read(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tiny):
    text, namespace = read(page), {"__name__": "manual"}
    blocks = list(PYTHON_BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "a block is indented or not closed"
    for name in set(STOOD_IN_FOR.findall("".join(block[1] for block in blocks))):
        stand_in(name, tiny)
    for block in blocks:
        # Padded, so that a traceback gives the line in the page.
        padding = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(padding + block[1], str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_example_escapes_being_run(page):
    assert set(re.findall(r"(?:```|~~~) *py\w*", read(page), re.IGNORECASE)) <= {"```python"}


def test_the_site_lists_every_page():
    listed = re.findall(r"[\w/-]+\.md$", read(ROOT / "mkdocs.yml"), re.MULTILINE)
    assert sorted(ROOT / "docs" / name for name in listed) == PAGES[1:]


@pytest.mark.parametrize("name", WORKFLOW_PAGES)
def test_a_workflows_page_has_a_question_a_command_a_picture_and_the_usual_sections(name):
    page = ROOT / "docs" / f"{name}.md"
    assert re.match(r"# .+\n\n[^?#]+\?[^#]*?\n```\nlightning-lm fit .+\n```\n\n!\[", read(page))
    sections = ["Recipes", "Options", "Reading the numbers", "Using the result", "Limits"]
    assert re.findall(r"^## (.+)$", prose(page), re.MULTILINE) == sections
