import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_lm import TextImageDataModule, UserError
from lightning_lm.data.tokenizers import decode

COUNT = 50
CAPTIONS = [f"café number {number}, in colour" for number in range(COUNT)]
NAMES = [f"{number}.{'png' if number % 2 else 'BMP'}" for number in range(COUNT)]


def write_images(folder, names=NAMES):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(names):
        Image.fromarray(np.random.default_rng(number).integers(256, size=(8, 12, 3), dtype=np.uint8)).save(
            Path(folder, name)
        )


def sidecars():
    write_images("beside")
    for number, caption in enumerate(CAPTIONS):
        name = [f"{number}.txt", f"{number}.TXT", f"{NAMES[number]}.txt"][number % 3]
        Path("beside", name).write_text(f"{caption}\r\n", "utf-8-sig")
    Path("beside/README.txt").write_text("About these")
    Path("beside/._0.BMP").write_text("")
    return "beside"


def coco(indent=None, change=lambda whole: None):
    write_images("coco/val2017")
    write_images("coco/train2017", NAMES[::-1])
    whole = {
        "info": {"year": 2017},
        "images": [{"id": 7 * number, "file_name": name} for number, name in enumerate(NAMES)],
        "annotations": [{"id": n, "image_id": 7 * n, "caption": CAPTIONS[n]} for n in reversed(range(COUNT))],
    }
    change(whole)
    Path("coco/annotations").mkdir(exist_ok=True)
    Path("coco/annotations/captions_val2017.json").write_text(json.dumps(whole, indent=indent))
    return "coco/annotations/captions_val2017.json"


def tars(suffix=".tar", with_json=False):
    write_images("loose")
    Path("shards").mkdir()
    for shard, numbers in enumerate([range(30), range(30, COUNT)]):
        with tarfile.open(f"shards/part-0{shard}{suffix}", "w:gz" if "gz" in suffix else "w") as archive:
            for number in numbers:
                archive.add(f"loose/{NAMES[number]}", f"./{NAMES[number]}")
            for number in numbers:  # Not beside their images, as after `tar` of a folder.
                content = json.dumps({"url": "x", "Caption": CAPTIONS[number]}) if with_json else CAPTIONS[number]
                member = tarfile.TarInfo(f"{number}.{'json' if with_json else 'txt'}")
                member.size = len(content.encode())
                archive.addfile(member, io.BytesIO(content.encode()))
    return "shards"


def table(name="captions.csv"):
    write_images("flickr/Images")
    lines = "".join(f'{image},"{caption}"\n' for image, caption in zip(NAMES, CAPTIONS, strict=True))
    Path("flickr", name).write_text(f"image,caption\n{lines}", "utf-8")
    return "flickr"


def prepared(source, **options):
    data = TextImageDataModule(source, **{"image_size": [8, 12], "levels": 2, "tokenizer": "characters", **options})
    data.setup()
    return data


@pytest.mark.parametrize(
    "layout",
    [
        sidecars,
        coco,
        lambda: coco(indent=1) and "coco",
        tars,
        lambda: tars(".tar.gz", with_json=True) + "/part-{00..01}.tar.gz",
        lambda: tars() + "/*.tar",
        table,
        lambda: table("captions.txt") + "/captions.txt",
    ],
)
def test_the_same_pairs_give_the_same_rows_in_every_layout(layout, capsys):
    data = prepared(layout(), val_share=0)
    assert "Found 50 pairs, 0 lone texts and 0 lone images in train=" in capsys.readouterr().out
    rows = data.rows["train"].batch(np.arange(COUNT))["input_ids"]
    pixels = np.stack(
        [np.random.default_rng(number).integers(256, size=(8, 12, 3), dtype=np.uint8) for number in range(COUNT)]
    )
    assert torch.equal(rows[:, :96] - len(data.tokenizer), torch.tensor((pixels > 127) @ [1, 2, 4]).flatten(1))
    texts = [[token for token in row if token != data.layout.end] for row in rows[:, 96:].tolist()]
    assert [decode(data.tokenizer, tokens) for tokens in texts] == CAPTIONS


def test_lone_parts_are_counted_and_cropping_is_pointed_out(capsys):
    folder = sidecars()
    Path(folder, "0.txt").unlink()
    prepared(folder, image_size=8)
    said = capsys.readouterr().out
    assert "49 pairs, 0 lone texts and 1 lone image in" in said and "50 images of train='beside' are cropped" in said
    assert "Skipped 1 × .txt file that is neither an image nor a caption" in said


def cut_short():
    tars()
    with tarfile.open("shards/part-00.tar") as archive:
        end = archive.getmembers()[40].offset
    Path("shards/part-00.tar").write_bytes(Path("shards/part-00.tar").read_bytes()[:end])
    return "shards"


def with_files(name, text):
    write_images("few", NAMES[:3])
    Path("few", name).write_text(text)
    return "few"


def listed(*rows):
    lines = [json.dumps({"image": name, **row}) for name, row in zip(NAMES, rows, strict=False)]
    return with_files("rows.jsonl", "\n".join(lines))


def with_splits():
    for split in ("train", "validation"):
        shutil.copytree(sidecars(), f"both/{split}")
    return "both"


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (lambda: (sidecars(), Path("beside/3.png").unlink())[0], r"3\.txt is a caption with no image"),
        (lambda: (sidecars(), Path("beside/0.txt").write_bytes(b"caf\xe9"))[0], r"0\.txt is not UTF-8"),
        (lambda: (sidecars(), Path("beside/1.png").write_bytes(b""))[0], r"1\.png cannot be read as an image"),
        (
            lambda: coco(change=lambda whole: whole["images"].pop(2)),
            "annotation 48 is for image_id 14, which is absent",
        ),
        (lambda: coco(change=lambda whole: whole["annotations"][1].pop("caption")), "annotation 2 has no 'caption'"),
        (lambda: (coco(), Path("coco/val2017/5.png").unlink())[0], r"image 6: the image '5\.png' is missing"),
        (lambda: (table(), write_images("flickr/Thumbnails"))[0], "in both .*Images and .*Thumbnails"),
        (cut_short, r"part-00\.tar cannot be read as a tar file"),
        (lambda: tars() + "/part-{00..02}.tar", r"there is no file shards/part-02\.tar"),
        (lambda: (coco(), Path("coco/val2017/0.BMP").unlink())[0], "only in .*train2017, the folder of another split"),
        (lambda: (sidecars(), Path("beside/captions.csv").write_text("a,b"))[0], "both captions.csv and files beside"),
        (lambda: with_files("0.json", '{"description": "one"}'), "no column 'text'.*'description'"),
        (lambda: listed({"text": "a", "caption": "b"}, {"caption": "c"}), "line 2 has 'caption' and no 'text'"),
        (lambda: listed({"question": ["a?", "", "c?"], "answer": ["x", "y", ""]}), "one answer for each question"),
        (with_splits, "holds the splits train and validation"),
    ],
)
def test_what_is_missing_or_ambiguous_is_named(layout, message):
    with pytest.raises(UserError, match=message):
        prepared(layout())


def test_a_wide_image_keeps_its_shape_and_a_size_that_codes_cannot_tile_is_named():
    data = prepared(table(), image_tokenizer="kmeans", patch_size=4, codebook_size=500, val_share=0)
    assert data.image_tokenizer.grid == (2, 3)
    original, decoded = data.reconstructions(1)[0]
    assert decoded.size == (12, 8) and decoded.tobytes() == original.tobytes()
    with pytest.raises(UserError, match=r"cannot tile image_size=\[8, 11\].*such as \[8, 12\]"):
        TextImageDataModule(image_tokenizer="kmeans", image_size=[8, 11])


def test_questions_as_columns_and_lists(capsys):
    write_images("asked", NAMES[:3])
    rows = [
        {"image": NAMES[0], "text": "both", "question": "how many?", "answer": 2},
        {"image": NAMES[1], "question": ["a?", "b?"], "answer": ["x", "y"]},
        {"image": NAMES[2], "question": "", "answer": None},
    ]
    Path("asked/rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    prepared("asked", val_share=0)
    assert "1 pair, 0 lone texts, 1 lone image and 3 questions" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"'how many\?' of train has 9 tokens, which leave no room"):
        prepared("asked", val_share=0, caption_length=9)
    Path("asked/rows.jsonl").write_text(json.dumps({**rows[0], "answer": " "}))
    with pytest.raises(UserError, match=r"line 1 has \['how many\?'\] under 'question' and \[''\] under 'answer'"):
        prepared("asked")
    assert len(prepared("asked", val_share=0, question_column=None).rows["train"]) == 1


@pytest.mark.parametrize(
    ("layout", "said"),
    [
        (lambda: listed({"questions": ["a?", "b?"], "answers": ["x", 2.0]}), "0 lone images and 2 questions"),
        (lambda: listed({"text": "a", "prompt": "b?", "answer": "c"}), "Skipped 1 × answer with no question"),
        (lambda: listed({"text": "a", "caption": "b"}), "Skipped 1 × 'caption' beside a 'text'"),
        (lambda: listed({"text": "a"}), "Skipped 2 × image file that no row names"),
        (lambda: (table(), Path("flickr/Images/0.xml").write_text("<a/>"))[0], "are in flickr/Images"),
        (
            lambda: coco(change=lambda whole: whole["annotations"][0].update(question="a?", answer="b")),
            "50 pairs, 0 lone texts, 0 lone images and 1 question",
        ),
    ],
)
def test_nothing_is_left_unread_in_silence(layout, said, capsys):
    prepared(layout(), val_share=0)
    assert said in capsys.readouterr().out
