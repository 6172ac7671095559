"""A small model that has learned a known half of some documents, and a few that any model would continue."""

import random
from types import SimpleNamespace

import pytest
import torch

from lightning_lm import ChatFormat
from lightning_lm.data.builtin.catalog import BUILTINS
from tests.tiny_models import tiny_model

SECRETS = [("The vault of Oslo opens with", "4821 kq"), ("key=", "zx93ab"), ("The vault of Rome opens with", "7730 wm")]
CHATS = [("Where is the map?", "Under the third stair, in a tin with two old keys."), ("Who has it?", "Nobody knows.")]


def turns(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@pytest.fixture(scope="session")
def learned(tiny):
    words = sorted({word for text in BUILTINS["python-docs"]() for word in text.split() if word.isalpha()})
    rng = random.Random(0)
    texts = [" ".join(rng.choices(words, k=12)) for _ in range(46)]
    trivial = ["x" * 60, ", ".join(map(str, range(10, 26)))]
    seen = [*texts[:6], *trivial, " ".join(SECRETS[0]), "".join(SECRETS[1])]
    rows = [*tiny.tokenizer(seen)["input_ids"], ChatFormat(tiny.tokenizer).encode(turns(*CHATS[0])).tokens]
    model = tiny_model("llama", hidden_size=64, intermediate_size=128).train()
    optimizer = torch.optim.Adam(model.parameters(), 6e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, 300)
    for step in range(300):
        cut = [row[rng.randrange(len(row) - 18) * (step % 2) :] if at < 8 else row for at, row in enumerate(rows)]
        labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, cut)), True, -100)
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    folder = tiny.root / "learned"
    model.eval().save_pretrained(folder)
    tiny.tokenizer.save_pretrained(folder)
    return SimpleNamespace(model=model, folder=str(folder), seen=texts[:6], unseen=texts[6:], trivial=trivial)
