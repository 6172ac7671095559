"""Fashion-MNIST from Debian's `dataset-fashion-mnist`: its tables, a judge of a run, and a pretrained start's worth.

python -m benchmarks.fashion_mnist tables DIR         # then fit with --data.train DIR/train.parquet
python -m benchmarks.fashion_mnist judge RUN [--grid fashion.png]
python -m benchmarks.fashion_mnist random MODEL DIR   # a model of the same shape with random weights, to start from
python -m benchmarks.fashion_mnist skill RUN          # what a pretrained start has kept of its skill with text
"""

import argparse
import gzip
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from sklearn.neural_network import MLPClassifier
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import lightning_lm
from benchmarks.harness import SHARED_DATA
from lightning_lm.data.images import as_picture, png_bytes, write_grid

FILES = Path("/usr/share/datasets/fashion-mnist")
NAMES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]


def read(part):
    images = gzip.decompress((FILES / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((FILES / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)


def tables(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in {"train": "train", "test": "t10k"}.items():
        images, labels = read(part)
        columns = {"image": [png_bytes(as_picture(image)) for image in images], "label": labels.tolist()}
        pq.write_table(pa.table(columns), folder / f"{name}.parquet")


def skill(run):
    """Print a causal start's next-token loss on 4,096 tokens of WikiText's test file, before and after its run."""
    module, text = lightning_lm.load(run), (SHARED_DATA / "wikitext2_test.txt").read_text("utf-8")[:40_000]
    rows = torch.tensor(module.tokenizer(text)["input_ids"][:4096]).view(-1, 128)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        module.export(Path(scratch, "export"))
        for label, name in {"Before": module.hparams["pretrained"], "After": Path(scratch, "export")}.items():
            model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            print(f"{label}: {np.mean([model(batch, labels=batch).loss for batch in rows.split(8)]):.2f} nats a token")


def judge(run, captions, drawings, grid):
    """Caption the official test images, and let a classifier that was trained apart name the drawings."""
    module, (images, labels), (unseen, truth) = lightning_lm.load(run), read("train"), read("t10k")
    right = np.array(module.caption(list(unseen[:captions]))) == np.array(NAMES)[truth[:captions]]
    print(f"Captioned right: {right.mean():.1%} of {captions:,} test images")
    classifier = MLPClassifier(256, max_iter=10, random_state=0).fit(images.reshape(-1, 784) / 255, labels)
    pictures = [picture.image for picture in module.draw(NAMES * (drawings // 10))]
    named = classifier.predict(np.array(pictures).reshape(-1, 784) / 255) == np.arange(len(pictures)) % 10
    of_real = classifier.score(unseen.reshape(-1, 784) / 255, truth)
    print(f"Named as asked: {named.mean():.1%} of {len(pictures)} drawings, and {of_real:.1%} of the real test images")
    if grid:
        write_grid(grid, pictures[:40], least_side=56)


def random(model, folder):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model), dtype=torch.float32).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    jobs = parser.add_subparsers(required=True)
    (own := jobs.add_parser("tables")).set_defaults(job=tables)
    own.add_argument("folder", type=Path)
    (own := jobs.add_parser("skill")).set_defaults(job=skill)
    own.add_argument("run", type=Path)
    (own := jobs.add_parser("judge")).set_defaults(job=judge)
    own.add_argument("run", type=Path)
    own.add_argument("--captions", type=int, default=2000)
    own.add_argument("--drawings", type=int, default=300)
    own.add_argument("--grid", type=Path)
    (own := jobs.add_parser("random")).set_defaults(job=random)
    own.add_argument("model")
    own.add_argument("folder", type=Path)
    options = vars(parser.parse_args())
    options.pop("job")(**options)
