import csv
import io
import json
import math
import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.attention.flex_attention import create_block_mask

from lightning_lm import MaskedDiffusionDataModule, MaskedDiffusionModule, RunFolder, TextImageDataModule, UserError
from lightning_lm.callbacks import SampleQuality
from lightning_lm.cli.generate_images import generate_images
from lightning_lm.data.images import read_image
from lightning_lm.models.decoding import Sampling
from lightning_lm.workflows.masked_diffusion import costs, samplers
from lightning_lm.workflows.masked_diffusion.attention import attend, attention_rule, dense_mask
from lightning_lm.workflows.masked_diffusion.noise_schedules import NoiseSchedule
from lightning_lm.workflows.masked_diffusion.samplers import Sampler
from tests import running
from tests.contracts.discovery import tiny_config

SHAPE = {"layers": 2, "width": 16, "head_size": 8, "condition_width": 8}


def plain_image(name, colour=255, mode="L"):
    Image.new(mode, (8, 8), colour).save(name)
    return name


def built(tiny, source=None, data=None, **options):
    """With every weight random, since a new DiT's blocks do nothing."""
    module = MaskedDiffusionModule(**SHAPE, **options)
    data = TextImageDataModule(
        source or tiny.digits, **{"image_size": 4, "tokenizer": "characters", "val_share": 0, **(data or {})}
    )
    data.setup()
    module.build_for(data)
    torch.manual_seed(0)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return module.eval(), data


def mixed_source(tiny):
    shutil.copytree(tiny.digits, "mixed", ignore=shutil.ignore_patterns("*.csv"))
    rows = [
        {"file_name": "0.png", "text": ["zero", "nil"]},
        {"text": "alone"},
        {"file_name": "1.png"},
        {"file_names": ["2.png", "3.png"], "text": "a <image> b <image>"},
    ]
    Path("mixed/metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "mixed"


def training_batch(module, data):
    rows = np.arange(len(data.rows["train"]))
    module._trainer = running.trainer()
    module.trainer.datamodule = data
    return module.with_noise({**data.rows["train"].batch(rows), "run_positions": torch.from_numpy(rows)}, True)


@pytest.mark.parametrize("packed", [False, True])
def test_each_mask_equals_one_built_by_loops_for_sdpa_and_flex(packed):
    places = torch.tensor([[1, 2, 0, 0, 1, 2, 0, 0]] * 4)
    segments = torch.tensor([[1, 1, 1, 2, 2, 2, 2, 0]] * 4) if packed else None
    isolated = torch.tensor([[False, False], [True, False], [False, True], [True, True]])
    expected = torch.zeros(4, 1, 8, 8, dtype=torch.bool)
    for row, query, key in np.ndindex(4, 8, 8):
        ours, theirs = int(places[row, query] > 0), int(places[row, key] > 0)
        together = not packed or segments[row, query] == segments[row, key]
        expected[row, 0, query, key] = together and (ours == theirs or not isolated[row, ours])
    rule = attention_rule(segments, places, isolated)
    assert torch.equal(dense_mask(rule, 4, 8, torch.device("cpu")), expected)
    query, key, value = torch.randn(3, 4, 2, 8, 16)
    with torch.no_grad():
        flexed = attend(query, key, value, create_block_mask(rule, 4, None, 8, 8, device="cpu"))
    torch.testing.assert_close(flexed, attend(query, key, value, expected))


def test_a_token_changes_exactly_the_logits_that_may_see_it(tiny):
    module, data = built(tiny, mixed_source(tiny), {"block_size": 60})
    batch = data.rows["train"].batch(np.array([0]))
    segments, is_image = batch["segments"][0], batch["places"][0] > 0
    assert segments.max() > 1
    for flags in ([False, False], [True, False], [False, True], [True, True]):
        layout = batch["segments"], batch["position_ids"], batch["places"], torch.tensor([flags])
        before = module.denoiser.head(module.denoiser.states(batch["input_ids"], None, *layout))[0]
        for at in (0, 17):  # An image code and a text token of the first sample.
            tokens = batch["input_ids"].clone()
            tokens[0, at] = module.denoiser.mask_id
            changed = (module.denoiser.head(module.denoiser.states(tokens, None, *layout))[0] != before).any(-1)
            may_see = (is_image == is_image[at]) | ~torch.tensor(flags)[is_image.long()]
            assert torch.equal(changed, may_see & (segments == 1))


@pytest.mark.parametrize("guidance", [0, 3])
@pytest.mark.parametrize("sampler", ["ancestral", "first_hitting", "confidence", "remasking", "analytic"])
def test_no_sample_has_a_token_of_the_wrong_modality(sampler, guidance, tiny):
    sedd = {"parameterization": "sedd", "time_conditioning": True} if sampler == "analytic" else {}
    module, data = built(tiny, modality_dropout=0.1, **sedd)
    batch, codes = data.rows["train"].batch(np.arange(30)), module.denoiser.image_ids
    template = batch["input_ids"].masked_fill(torch.rand(30, 22) < 0.8, module.denoiser.mask_id)
    settings = Sampler(sampler, 6, sampling=Sampling(temperature=5), guidance=guidance, guidance_schedule="linear")
    tokens = module.sample(template, settings, places=batch["places"]).tokens
    assert torch.equal(tokens >= codes.start, batch["places"] > 0) and tokens.max() == codes.stop - 1
    assert torch.equal(tokens[template != module.denoiser.mask_id], template[template != module.denoiser.mask_id])


class TwoOpinions:
    mask_id = real_tokens = 2

    def states(self, tokens, masked, segments):
        return torch.tensor([[0.8, 0.2], [0.4, 0.6]]).log()[(tokens[:, :1] == 2).long()].expand(-1, 2, -1)

    def logit_chunks(self, states):
        return [states]


@pytest.mark.parametrize(
    ("schedule", "steps", "expected"), [("constant", 1, 0.96), ("linear", 1, 0.8), ("linear", 2, (0.8 + 0.9074) / 2)]
)
def test_guidance_has_the_known_answer(schedule, steps, expected):
    # At g = ½ the odds are 4 × (4 / ⅔)^½, which is a probability of 0.9074.
    sampler, template = Sampler(steps=steps, guidance=1, guidance_schedule=schedule), torch.tensor([[0, 2]] * 20_000)
    drawn = samplers.sample(TwoOpinions(), NoiseSchedule(), template, sampler, torch.Generator().manual_seed(0))
    assert (drawn.tokens[:, 1] == 0).float().mean() == pytest.approx(expected, abs=0.008)


@pytest.mark.parametrize(
    "options", [{}, {"time_sampling": "count"}, {"parameterization": "sedd", "time_conditioning": True}]
)
def test_a_new_model_costs_the_log_of_each_modalitys_own_size(options, tiny):
    module = MaskedDiffusionModule(**SHAPE, **options, text_weight=8, modality_dropout=0.5, eval_draws=64)
    Path("same.csv").write_text("file_name,text\n" + "".join(f"{tiny.digits}/{n}.png,ab\n" for n in range(40)))
    Path("one.csv").write_text(f"file_name,text\n{plain_image('one.png')},ab\n")
    data = TextImageDataModule("one.csv", val="same.csv", image_size=2, tokenizer="characters", batch_size=40)
    found = running.trainer().validate(module, data, verbose=False)[0]
    assert found["val/text_loss"] == pytest.approx(math.log(len(data.tokenizer)), rel=0.05)
    assert found["val/image_loss"] == pytest.approx(math.log(5), rel=0.05)
    assert found["val/loss"] == pytest.approx((3 * found["val/text_loss"] + 4 * found["val/image_loss"]) / 7)


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_a_precision_with_another_default_type_rounds_no_loss(precision, tiny):
    trainer = running.trainer(precision=precision, max_steps=1, limit_val_batches=1)
    text = MaskedDiffusionDataModule(tiny.text, tokenizer="characters", join=True, block_size=2)
    found = trainer.validate(MaskedDiffusionModule(**SHAPE), text, verbose=False)[0]
    by_time = [loss for name, loss in found.items() if "by_time" in name]
    assert by_time == pytest.approx([math.log(len(text.tokenizer))] * len(by_time), rel=1e-5)
    module, data = MaskedDiffusionModule(**SHAPE), TextImageDataModule(tiny.digits, image_size=2, batch_size=40)
    trainer.fit(module, data)
    assert len(trainer.predict(module, data)[0]) == 36


def test_the_training_loss_is_the_plain_one_with_weights_and_dropouts(tiny):
    module, data = built(
        tiny, text_weight=8, image_weight=0.5, modality_dropout=0.5, modality_isolation=0.2, time_sampling="count"
    )
    batch = training_batch(module, data)
    (levels, masked, *_), dropped, is_image = batch["noise"][0], batch["dropped"], batch["places"] > 0
    kinds = [(dropped.withheld == whole).all(1) for whole in (is_image, ~is_image, torch.tensor(False))]
    assert all(kind.any() for kind in kinds) and sum(kinds).all() and not (masked & dropped.withheld).any()
    tokens = batch["input_ids"].masked_fill(masked | dropped.withheld, module.denoiser.mask_id)
    logits = module.denoiser.head(
        module.denoiser.states(tokens, None, places=batch["places"], isolated=dropped.isolated)
    )
    logits = logits.masked_fill(
        is_image[..., None] != (torch.arange(logits.shape[-1]) >= len(data.tokenizer)), -torch.inf
    )
    each = (
        torch.nn.functional.cross_entropy(logits.mT, batch["input_ids"], reduction="none")
        * masked
        * levels.weight[:, None]
    )
    expected, loss = (each * torch.where(is_image, 0.5, 8)).sum(), module.summed_loss(batch)[0]
    torch.testing.assert_close(
        *(torch.autograd.grad(one, module.model.place_embed) for one in (loss, expected)), rtol=1e-3, atol=1e-3
    )
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    rows = kinds[2] & ~dropped.isolated.any(1)
    logged = module.training_losses.take_named("train")
    assert logged["train/image_loss"] == pytest.approx(each[rows][is_image[rows]].mean().item(), rel=1e-5)
    assert costs.image_positions(batch).sum() == 40 * 16


def test_a_given_modality_is_never_masked_and_a_row_has_one_fate(tiny):
    module, data = built(tiny, modality_dropout=0.2, text_given=0.5, image_given=0.3)
    batch = training_batch(module, data)
    dropped, is_image = batch["dropped"], batch["places"] > 0
    fates = [(dropped.given == ~is_image).all(1), (dropped.given == is_image).all(1), dropped.withheld.any(1)]
    assert (sum(fates) == 1).all() and fates[0].sum() > fates[1].sum() > 0 and not dropped.untouched.any()
    assert not (dropped.given & (batch["noise"][0].masked | batch["counted"])).any()


def test_every_kind_of_row_and_packing_changes_no_logit(tiny):
    module, data = built(tiny, mixed_source(tiny))
    alone = [data.rows["train"].batch(np.array([row])) for row in range(5)]
    shapes = [
        "".join("i" if place == 1 else "t" * (place == 0) for place in one["places"][0].tolist()) for one in alone
    ]
    assert shapes == ["itttttt", "itttttt", "tttttt", "i", "ttttttitttttti"]
    packed = TextImageDataModule("mixed", image_size=4, tokenizer="characters", val_share=0, block_size=200)
    packed.setup()
    one = packed.rows["train"].batch(np.array([0]))
    states = module.denoiser.states(one["input_ids"], None, one["segments"], one["position_ids"], one["places"])
    apart = [module.denoiser.states(each["input_ids"], None, places=each["places"]) for each in alone]
    torch.testing.assert_close(states, torch.cat(apart, dim=1), rtol=0, atol=1e-4)


def test_an_image_is_on_one_side_with_all_its_captions_and_is_encoded_once(tiny, monkeypatch):
    shutil.copytree(tiny.digits, "set")
    with Path("set/metadata.csv").open("a") as file:
        for number in range(40):
            shutil.copy(f"set/{number}.png", f"set/copy{number}.PNG")
            file.write(f"copy{number}.PNG,NA\n")
    data = TextImageDataModule("set", val_share=0.25, image_tokenizer="kmeans", codebook_size=20)
    data.setup()
    assert (len(data.rows["train"]), len(data.rows["val"]), data.image_tokenizer.codebook_size) == (60, 20, 20)
    assert [own[1] for _, own in data.captioned_images(99)] == ["NA"] * 10
    monkeypatch.setattr(Image, "open", lambda *_: pytest.fail("decoded again"))
    again = TextImageDataModule("set", val_share=0.25, image_tokenizer="kmeans", codebook_size=20)
    again.setup()
    assert again.fingerprint() == data.fingerprint()


def test_a_data_set_with_image_and_label_columns(tiny):
    import datasets

    images = [f"{tiny.digits}/{n}.png" for n in range(10)]
    table = datasets.Dataset.from_dict(
        {"image": [{"bytes": Path(one).read_bytes()} for one in images], "label": range(10)}
    )
    table.cast_column("image", datasets.Image()).to_parquet("hub/train.parquet")
    names = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    expected = built(tiny)[1].rows["train"].batch(np.arange(10))["input_ids"]
    for source in ("hf:hub", "hub"):
        data = built(tiny, source, {"column": "label", "class_names": names})[1]
        assert torch.equal(data.rows["train"].batch(np.arange(10))["input_ids"], expected)
    with pytest.raises(UserError, match=r"no column 'text'.*Set column to"):
        built(tiny, "hub")


def test_lists_in_a_table_as_json_pandas_and_numpy_write_them(tiny):
    captions = ["a dog's toy", 'the "other"']
    cells = [json.dumps(captions), str(captions), str(np.array(captions)), "[blurred] 'dog'", "['odd' one]"]
    with Path("lists.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("photos", "text"), *((f"{tiny.digits}/{n}.png", c) for n, c in enumerate(cells))])
    Path("one.csv").write_text(f"photos,text\n{plain_image('one.png')},ab\n")
    data = TextImageDataModule("one.csv", val="lists.csv", image_column="photos")
    data.setup()
    assert [own for _, own in data.captioned_images(9)] == [captions] * 3 + [cells[3:4], cells[4:]]


def test_an_image_in_a_table_comes_before_the_name_of_its_file(tiny):
    import datasets

    image = {"bytes": Path(tiny.digits, "0.png").read_bytes()}
    datasets.Dataset.from_dict({"file_name": ["gone.jpg"], "image": [image], "text": ["a"]}).to_parquet("own.parquet")
    assert len(built(tiny, "own.parquet")[1].rows["train"]) == 1
    Path("ids.jsonl").write_text('{"image": 7, "text": "a"}')
    with pytest.raises(UserError, match="line 1 has 7 as its image"):
        built(tiny, "ids.jsonl")


def test_predict_names_every_copy_and_needs_no_captions(tiny, monkeypatch):
    shutil.copytree(tiny.digits, "new")
    shutil.copy("new/0.png", "new/copy.png")
    Path("new/metadata.csv").write_text("file_name,camera\n0.png,a\n1.png,b\ncopy.png,c\n")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    module, data = built(tiny, data={"predict": "~/new", "column": "text"})
    rows = running.trainer().predict(module, data)[0]
    assert [row["image"] for row in rows] == ["0.png", "1.png", "copy.png"]


def test_a_training_image_in_another_file_format_is_not_held_out_but_its_caption_may_be(tiny):
    Image.open(f"{tiny.digits}/3.png").convert("RGB").save("copy.bmp")
    Path("val.csv").write_text(f"file_name,text\ncopy.bmp,other\n{plain_image('new.png')},three\n,three\n,novel\n")
    _, data = built(tiny, data={"val": "val.csv"})
    assert data.left_out == {"val": 2} and len(data.rows["val"]) == 2
    assert [captions for _, captions in data.captioned_images(9)] == [["three"]]


def test_colour_is_kept_unless_grey_is_asked_for(tiny, capsys):
    images = [plain_image(f"{colour}.png", colour, "RGB") for colour in ("red", "blue")]
    Path("colours.csv").write_text("file_name,text\n" + "".join(f"{name},a\n" for name in images))
    _, data = built(tiny, "colours.csv")
    assert [decoded.getpixel((0, 0)) for _, decoded in data.reconstructions(2)] == [(255, 0, 0), (0, 0, 255)]
    assert built(tiny)[1].image_tokenizer.channels == 1
    built(tiny, "colours.csv", {"channels": 1})
    assert "2 colour images of train='colours.csv' are read as grey" in capsys.readouterr().out


def test_a_12_bit_scan_is_not_read_as_black(tiny):
    Image.fromarray(np.linspace(0, 4095, 64).reshape(8, 8).astype(np.uint16)).save("scan.png")
    Path("scans.csv").write_text("file_name,text\nscan.png,a\n")
    with pytest.raises(UserError, match=r"line 2: scan\.png has values from 0 to 4,095"):
        built(tiny, "scans.csv")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"path": "a.png", "text": "b"}, "line 2 has no image .* column 'path'"),
        ({"file_name": "a.png", "description": "b"}, "line 2 has no caption .* column 'description'"),
        ({"file_name": "a.png", "camera": "b"}, None),
    ],
)
def test_an_image_or_caption_under_another_key_is_named(row, message, tiny):
    pair = {"file_name": plain_image("a.png"), "text": "a", "camera": "c"}
    Path("rows.jsonl").write_text(f"{json.dumps(pair)}\n{json.dumps(row)}\n")
    if message is None:
        assert len(built(tiny, "rows.jsonl")[1].rows["train"]) == 2
        return
    with pytest.raises(UserError, match=message):
        built(tiny, "rows.jsonl")


def test_guidance_needs_a_model_that_was_trained_for_it(tiny):
    with pytest.raises(UserError, match="guidance=2 needs a model that was trained with modality_dropout"):
        built(tiny)[0].draw("one", guidance=2)
    with pytest.raises(UserError, match="modality_dropout"):
        running.trainer(max_steps=1).fit(*built(tiny, guidance=2))
    Path("pairs.csv").write_text("prompt,completion\nab,cd\n")
    module = MaskedDiffusionModule(**SHAPE)
    pairs = MaskedDiffusionDataModule("pairs.csv", prompt_column="prompt", tokenizer="characters", val_share=0)
    running.trainer(max_steps=1).fit(module, pairs)
    with pytest.raises(UserError, match="trained with prompt_column"):
        module.generate("ab", guidance=2)


def test_sample_quality_takes_any_held_out_caption_and_misses_none_late(tiny):
    Path("val.csv").write_text(f"file_name,text\n{plain_image('new.png')},Longer than any & unspellable\n")
    module, data = built(tiny, data={"val": "val.csv"}, sampling_steps=2)
    assert running.trainer(callbacks=[SampleQuality()]).validate(module, data, verbose=False)[0]["samples/count"] == 1
    trainer = running.trainer(callbacks=[SampleQuality()], max_steps=2)
    with pytest.raises(UserError, match="no held-out image"):
        trainer.fit(*built(tiny))
    assert trainer.global_step == 0


@pytest.mark.parametrize("start", ["init_from", "mdlm_checkpoint"])
def test_trained_weights_keep_their_own_patches(start, tiny, capsys):
    def data(**changes):
        settings = {"image_tokenizer": "kmeans", "codebook_size": 6, "tokenizer": "characters", **changes}
        return TextImageDataModule(tiny.digits, **settings)

    first, trainer = MaskedDiffusionModule(**SHAPE), running.trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(first, data())
    trainer.save_checkpoint("first.ckpt")
    first.export("export")
    options = {**SHAPE, start: "first.ckpt" if start == "init_from" else "export"}
    running.trainer(max_steps=1, limit_val_batches=0).fit(
        second := MaskedDiffusionModule(**options), data(patch_size=2)
    )
    assert second.images.state() == first.images.state()
    assert "come with their own image tokenizer" in capsys.readouterr().out
    (early := data(val_share=0.5)).setup()  # With no Trainer to ask, it fits patches of its own.
    with pytest.raises(UserError, match="image tokenizer or caption_length is not the one"):
        running.trainer(max_steps=1).fit(MaskedDiffusionModule(**options), early)


def test_a_prompt_with_tokens_that_the_model_never_writes_is_pointed_out(tiny, capsys):
    module = built(tiny, data={"tokenizer": "bpe"}, sampling_steps=1)[0]
    module.model.output_layer["linear"].bias.data[module.tokenizer.convert_tokens_to_ids("7")] = -30
    for prompt, warns in (("7", True), ("six", False), ("", False)):
        options = Namespace(prompt=prompt, count=1, length=None, stride=None, image=None, mask=None, seed=0)
        generate_images(module, Namespace(**vars(options), output=Path(f"of{prompt}")), {})
        assert ("little or nothing of '7'" in capsys.readouterr().err) == warns


def saved(picture, kind, **options):
    picture.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def test_photos_as_people_have_them():
    clean = np.kron(np.random.default_rng(0).choice([0, 85, 170, 255], (4, 4)), np.ones((8, 8))).astype(np.uint8)
    grey, exif = Image.fromarray(clean), Image.Exif()
    exif[0x0112] = 6
    clear = Image.fromarray(np.stack([clean * (clean < 255)] * 3 + [(clean < 255) * np.uint8(255)], -1))
    variants = [
        saved(grey.convert("RGB"), "BMP"),
        saved(grey.convert("P"), "GIF"),
        saved(clear, "PNG"),
        saved(clear.convert("LA"), "PNG"),
        saved(grey.convert("CMYK"), "TIFF"),
        saved(Image.fromarray(clean.astype(np.uint16) * 257), "PNG"),
        saved(grey.rotate(90), "PNG", exif=exif),
        saved(Image.fromarray(np.pad(clean, ((0, 0), (6, 6)))), "PNG"),
    ]
    for channels in (1, 3):
        for variant in variants:
            np.testing.assert_array_equal(read_image(variant, 32, channels), np.repeat(clean[..., None], channels, -1))
    for lossy in (saved(grey.convert("CMYK"), "JPEG", quality=98), saved(grey.resize((96, 96), 0), "PNG")):
        assert np.abs(read_image(lossy, 32, 1)[..., 0] - clean.astype(int)).mean() < 4
    np.testing.assert_array_equal(read_image(clean > 99, 32, 1)[..., 0], 255 * (clean > 99))
    with pytest.raises(UserError, match="mode F"):
        read_image(saved(Image.fromarray(clean / np.float32(255)), "TIFF"), 32, 1)


def test_a_bad_image_is_named_with_its_row(tiny, monkeypatch):
    shutil.copytree(tiny.digits, "set")
    Image.new("L", (12, 12)).save("set/5.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    for damage, message in (
        (lambda: None, r"line 7: 5.png is beyond Pillow's limit"),
        (lambda: Path("set/3.png").write_bytes(Path("set/3.png").read_bytes()[:60]), r"line 5: 3.png cannot be read"),
        (lambda: Path("set/1.png").rename("set/1.PNG"), r"line 3: the image '1.png' is missing"),
    ):
        damage()
        with pytest.raises(UserError, match=f"metadata.csv, {message}"):
            built(tiny, "set")


def test_the_commands_and_the_page(tiny, capsys):
    config = tiny_config("masked_diffusion/digits", tiny)
    config["data"]["init_args"].update(image_tokenizer="kmeans", patch_size=2, codebook_size=12)
    run = running.fit(config, "run", "-c", "logger/wandb", "-c", "callbacks/log_texts")
    assert {"train/text_loss", "val/image_loss", "samples/cider", "samples/caption_exact_match"} <= run.summary().keys()
    assert {file.stem for file in run.path.glob("images/*")} == {
        "drawn",
        "captioned",
        "nearest",
        "reconstructions",
        "attention",
    }
    assert run.report_file.read_text().count("data:image/png") > 20 and list(run.path.glob("wandb/**/images/drawn*"))

    running.command("generate", "run", "--prompt", "seven", "--count", "3", "--output", "sevens")
    running.command("generate", "run", "--count", "2", "--output", "pairs")
    assert [len(list(Path(name).glob("*.png"))) for name in ("sevens", "pairs")] == [3, 2]
    assert json.loads(Path("sevens/metadata.jsonl").read_text().splitlines()[0])["text"] == "seven"
    module, digit = MaskedDiffusionModule.from_run("run"), f"{tiny.digits}/0.png"
    capsys.readouterr()
    running.command("generate", "run", "--image", digit)
    assert capsys.readouterr().out == module.caption([digit])[0] + "\n"
    running.command(
        "predict",
        "--ckpt_path=run",
        "--trainer.logger=false",
        "--trainer.default_root_dir=out",
        f"--data.predict={tiny.digits}",
    )
    assert RunFolder(Path("out")).table("predictions")[0] == {"image": "0.png", "caption": module.caption([digit])[0]}

    hole = np.zeros((64, 64), np.uint8)
    hole[40:, 3] = 255  # A thin stroke through two cells.
    Image.fromarray(hole).save("hole.png")
    running.command("generate", "run", "--image", digit, "--mask", "hole.png", "--count", "8", "--output", "mended")
    changed = (module.images.codes(sorted(Path("mended").glob("*.png"))) != module.images.codes([digit])).any(0)
    assert changed.nonzero()[:, 0].tolist() == [8, 12]
    for words, message in (
        (("--prompt", "seven"), "--output pictures"),
        (("--stride", "2", "--output", "new"), "for a model of text"),
        (("--output", "sevens"), "never overwritten"),
        (("--image", "absent.png"), "absent.png cannot be read"),
        (("--prompt", "a much longer prompt", "--output", "new"), "captions have at most"),
    ):
        assert message in running.refusal(capsys, "generate", "run", *words)


def test_a_tensor_is_captioned_as_its_file_is(tiny):
    module, file = built(tiny)[0], f"{tiny.digits}/3.png"
    pixels = torch.tensor(np.array(Image.open(file)))
    tensors = [pixels, pixels[None], pixels[None] / 255, pixels.expand(3, -1, -1) / 255]
    assert (module.images.codes(tensors) == module.images.codes([file])).all()
    assert module.caption(tensors[2:3]) == module.caption([file])
    with pytest.raises(UserError, match="floats from 0 to 1"):
        module.caption([pixels.float()])
