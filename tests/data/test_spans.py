import numpy as np
import pytest

from lightning_lm import UserError
from lightning_lm.data.corpus import Corpus
from lightning_lm.data.spans import Cutter, Spans
from lightning_lm.data.store import TokenStore, write_store


def corpus(folder, lengths, start=()):
    """Documents whose tokens count up from 1, so that a token tells its place."""
    write_store(folder, np.split(np.arange(1, sum(lengths) + 1), np.cumsum(lengths)[:-1]))
    return Corpus(TokenStore(folder), list(start), [])


def listed(spans):
    return [spans[index].tolist() for index in range(len(spans))]


@pytest.mark.parametrize(
    ("join", "overlong", "expected", "note"),
    [
        (False, "split", [[1, 2], [3, 4, 5], [6, 7, 8]], "2 sequences of train have under two tokens"),
        (False, "cut", [[1, 2], [3, 4, 5]], "1 documents of train are longer than 3 tokens and were cut short"),
        (False, "drop", [[1, 2]], "1 documents of train are longer than 3 tokens and were dropped"),
        (True, "drop", [[1, 2, 3], [4, 5, 6], [7, 8, 9]], "1 tokens of train that do not fill a block"),
    ],
)
def test_documents_are_cut_as_asked_and_losses_are_counted(tmp_path, join, overlong, expected, note):
    cutter = Cutter(3, join, overlong, [])
    assert listed(cutter.cut(Spans.documents(corpus(tmp_path, [2, 7, 1])), "train")) == expected
    assert note in " ".join(cutter.notes)


def test_each_window_has_exactly_one_start_token(tmp_path):
    sequences = Cutter(3, False, "split", []).cut(Spans.documents(corpus(tmp_path, [5], start=[0])), "train")
    assert listed(sequences) == [[0, 1, 2], [0, 3, 4], [0, 5]]


@pytest.mark.parametrize("join", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_whole_documents_are_held_out_and_none_is_lost(tmp_path, join, seed):
    documents = corpus(tmp_path, np.random.default_rng(seed).integers(1, 30, 400))
    kept, held_out = (
        set(np.concatenate(listed(part))) for part in Cutter(10, join, "split", []).hold_out(documents, 0.2, seed)
    )
    assert len(kept) + len(held_out) == len(kept | held_out) == len(documents.store.tokens)
    assert len(held_out) / len(documents.store.tokens) == pytest.approx(0.2, abs=0.05)
    assert all(set(document) <= kept or set(document) <= held_out for document in listed(Spans.documents(documents)))


def test_a_single_document_is_divided_only_when_it_is_joined(tmp_path):
    single = corpus(tmp_path, [4000])
    with pytest.raises(UserError, match="train has 1 document"):
        Cutter(10, False, "split", []).hold_out(single, 0.1, 0)
    cutter = Cutter(10, True, "split", [])
    assert cutter.hold_out(single, 0.1, 0)[1].lengths.sum() == 400
    assert "too few documents" in cutter.notes[0]


@pytest.mark.parametrize("start", [[], [0]])
@pytest.mark.parametrize("manner", ["join", "split", "cut", "drop"])
def test_random_documents_are_cut_as_a_plain_loop_does(tmp_path, manner, start):
    rng = np.random.default_rng(0)
    documents = Spans.documents(corpus(tmp_path, rng.integers(1, 20, 60), start))
    for length in range(2, 12):
        kept = documents.select(rng.random(60) < 0.8)
        texts, room = [tokens[len(start) :] for tokens in listed(kept)], length - len(start)
        if manner == "join":
            runs = [texts[0]]
            for text in texts[1:]:
                runs += [runs.pop() + text] if text[0] == runs[-1][-1] + 1 else [text]
            pieces = [run[at : at + room] for run in runs for at in range(0, len(run) - room + 1, room)]
        elif manner == "split":
            pieces = [text[at : at + room] for text in texts for at in range(0, len(text), room)]
        else:
            pieces = [text[:room] for text in texts if manner == "cut" or len(text) <= room]
        cutter = Cutter(length, manner == "join", manner.replace("join", "split"), [])
        assert listed(cutter.cut(kept, "train")) == [start + piece for piece in pieces if len(start + piece) >= 2]
