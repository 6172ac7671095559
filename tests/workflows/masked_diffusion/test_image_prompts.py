import json
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import lightning_lm
from lightning_lm import (
    ImageGap,
    MaskedDiffusionDataModule,
    MaskedDiffusionModule,
    TextGap,
    TextImageDataModule,
    UserError,
)
from lightning_lm.cli.generate_images import generate_images
from lightning_lm.data.tokenizers import decode, encode
from lightning_lm.workflows.masked_diffusion.blocks.layout import Blocks
from lightning_lm.workflows.masked_diffusion.images.prompts import filled_text, template_of
from tests import running
from tests.workflows.masked_diffusion.test_images import SHAPE, built, mixed_source, plain_image, training_batch


def questions():
    rows = [
        {"image": plain_image(f"{name}.png", grey), "text": f"so {name}", "question": "hue?", "answer": name}
        for name, grey in (("dark", 0), ("pale", 255))
    ]
    Path("asked.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "asked.jsonl"


def command(module, prompt="", image=None, output=None):
    options = Namespace(prompt=prompt, image=image, mask=None, output=output, count=1, length=None, stride=None, seed=0)
    generate_images(module, options, {})


def test_only_an_answer_is_noised_and_its_prompt_is_the_training_row(tiny):
    module, data = built(tiny, questions(), modality_dropout=0.5, text_given=0.5)
    batch = training_batch(module, data)
    row, maskable = batch["input_ids"][1], batch["maskable"][1]
    assert decode(data.tokenizer, row[batch["counted"][1]].tolist()[:-1]) == " dark"
    assert not batch["dropped"].withheld[1].any() and not (batch["noise"][0].masked[1] & ~maskable).any()
    mask_id = module.denoiser.mask_id
    template = template_of([Path("dark.png"), "hue?", TextGap()], module.images, module.tokenizer, mask_id)
    assert template.tokens == row.masked_fill(maskable, mask_id).tolist()


def test_a_mask_in_a_caption_stands_for_a_word_with_its_space_and_keeps_the_words_after_it():
    data = TextImageDataModule(questions(), image_size=1, vocab_size=300, val_share=0)
    module = MaskedDiffusionModule(**SHAPE)
    running.trainer(max_steps=1).fit(module, data)
    so, dark = encode(data.tokenizer, ["so dark"])[0]
    mask_id, end = module.denoiser.mask_id, data.layout.end
    assert template_of([ImageGap(), "so [MASK]"], module.images, data.tokenizer, mask_id).tokens[1:4] == [
        so,
        mask_id,
        end,
    ]
    assert filled_text("so [MASK] dark", [so, end, dark, end], module.images, data.tokenizer) == "so dark"


def test_a_trained_model_answers_captions_and_goes_on_with_a_caption(capsys):
    module = MaskedDiffusionModule(**{**SHAPE, "width": 32}, learning_rate=0.01, time_sampling="count")
    data = TextImageDataModule(questions(), image_size=1, vocab_size=300, val_share=0, batch_size=4)
    running.trainer(max_steps=200, max_epochs=-1).fit(module, data)
    for name in ("dark", "pale"):
        image = Path(f"{name}.png")
        assert module.fill([image, "hue?", TextGap()]) == [[image, "hue?", name]]
        assert module.fill(["so", TextGap(), image])[0][1] == name and module.caption([image]) == [f"so {name}"]
    capsys.readouterr()
    command(module, "hue?", [Path("pale.png")])
    assert capsys.readouterr().out == "pale\n"


def test_the_short_forms_are_prompts_and_order_means_nothing_to_a_model_of_pairs(tiny):
    module, digit = built(tiny, sampling_steps=2)[0], Path(tiny.digits, "0.png")
    drawn = [picture.image for picture in module.draw("six", 2, seed=3)]
    assert [image for image, _ in module.fill([ImageGap(), "six"], 2, seed=3)] == drawn
    assert [image for _, image in module.fill(["six", ImageGap()], 2, seed=3)] == drawn
    assert module.fill([ImageGap()])[0] == [module.draw()[0].image]
    assert module.fill([digit, TextGap()])[0][1] == module.caption([str(digit)])[0]
    for prompt, message in (
        ([digit, ImageGap()], "has 2 images, gaps included, and this model's rows held at most 1"),
        (["0.png", "what?", TextGap()], "give an image's file as a pathlib.Path"),
        ([digit, "six"], "nothing to fill in"),
        ([digit, "sixsix", TextGap()], "with what it is to write"),
        ("six", "expected a list"),
        ([digit, TextGap], "needs its brackets"),
    ):
        with pytest.raises(UserError, match=message):
            module.fill(prompt)


def test_an_interleaved_sample_is_written_as_a_source(tiny):
    module = built(tiny, mixed_source(tiny), sampling_steps=2)[0]
    command(module, "a <image> <text> <image>", [Path("mixed/2.png")], Path("story"))
    (row,) = map(json.loads, Path("story/metadata.jsonl").read_text().splitlines())
    assert row["text"].startswith("a <image>") and row["text"].count("<image>") == 2
    assert [Image.open(Path("story", name)).size for name in row["file_names"]] == [(8, 8), (4, 4)]
    assert built(tiny, "story")[1].kinds.most_images == 2


def test_a_mask_on_a_wide_image_repaints_its_own_cells(tiny):
    module, hole = built(tiny, data={"image_size": [2, 4]})[0], np.zeros((20, 40), np.uint8)
    hole[15, 39] = 255
    assert module.images.repainted(hole * 0, hole).nonzero().tolist() == [[7]]


def images(tiny, **options):
    return TextImageDataModule(tiny.digits, **{"image_size": 2, "val_share": 0, **options})


def test_a_text_run_takes_image_codes_and_reads_text_as_before(tiny):
    first = MaskedDiffusionModule(**SHAPE, learning_rate=0.05)
    trainer = running.trainer(max_steps=4, limit_val_batches=0)
    trainer.fit(first, MaskedDiffusionDataModule(tiny.text, tokenizer="characters", join=True, block_size=8))
    trainer.save_checkpoint("text.ckpt")
    first.export("export")
    tokens, hidden = torch.arange(3, 11)[None], torch.arange(8) % 3 == 0
    expected = first.denoiser.head(first.denoiser.states(tokens.masked_fill(hidden, first.denoiser.mask_id), None))
    for start in ({"init_from": "text.ckpt"}, {"mdlm_checkpoint": "export"}):
        module = MaskedDiffusionModule(**SHAPE, **start, learning_rate=1e-12)
        running.trainer(max_steps=1).fit(module, images(tiny))
        denoiser, ids = module.denoiser, len(module.tokenizer)
        states = denoiser.states(tokens.masked_fill(hidden, denoiser.mask_id), None, places=0 * tokens)
        torch.testing.assert_close(denoiser.head(states)[..., :ids], expected[..., :ids])
        assert len(denoiser.image_ids) == 5 and expected[..., :ids].std() > 0.01


@pytest.mark.parametrize(("kind", "method"), [("causal", "full"), ("causal", "lora"), ("masked", "full")])
def test_a_pretrained_model_takes_image_codes_and_its_export_draws_the_same(kind, method, tiny):
    options = {"pretrained": tiny.masked_lm_folder(), "modality_isolation": 0.5}
    if kind == "causal":
        options = {"pretrained": tiny.folder(initializer_range=0.1), "diffusion_block": 4}
    module = MaskedDiffusionModule(**options, method=method, modality_dropout=0.2, guidance=1, learning_rate=0.01)
    running.trainer(max_steps=3).fit(module, images(tiny))
    assert module.model.code_head.abs().max() > 0
    module.export("export")
    again, batch = lightning_lm.load("export"), module.data.rows["train"].batch(np.arange(2))
    found = [one.eval().denoiser.states(batch["input_ids"], None, places=batch["places"]) for one in (module, again)]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
    assert module.draw("one", 2) == again.draw("one", 2) and len(again.caption([f"{tiny.digits}/0.png"])) == 1


def test_a_converted_causal_model_is_the_same_on_text_once_it_takes_images(tiny):
    options = {"pretrained": tiny.folder(initializer_range=0.1), "diffusion_block": 4}
    first, trainer = MaskedDiffusionModule(**options), running.trainer(max_steps=2, limit_val_batches=0)
    trainer.fit(first, MaskedDiffusionDataModule(tiny.text, join=True, block_size=9))
    trainer.save_checkpoint("blocks.ckpt")
    module = MaskedDiffusionModule(
        **options, init_from="blocks.ckpt", learning_rate=1e-14, modality_dropout=0.1, guidance=2
    )
    running.trainer(max_steps=1).fit(module, images(tiny))
    assert module.generate("the", 2, length=6) == first.generate("the", 2, length=6)

    # A text in a row of samples is read as one block after the anchor.
    tokens, hidden, denoiser = [5, 6, 7, 8], torch.tensor([[False, True, False, True]]), module.eval().denoiser
    anchor, zero = torch.tensor([[denoiser.anchor]]), torch.zeros(1, 1, dtype=torch.long)
    expected = first.eval().denoiser.block_states(anchor, zero + 1, zero, Blocks.of([[(1, tokens)]], 4), hidden)
    noised = torch.tensor([tokens]).masked_fill(hidden, denoiser.mask_id)
    torch.testing.assert_close(denoiser.states(noised, None, places=0 * noised), expected)
    with pytest.raises(UserError, match="one sample with images in each row"):
        running.trainer(max_steps=1).fit(MaskedDiffusionModule(**options), images(tiny, block_size=30))
