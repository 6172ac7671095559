"""A stream's rows, against the text that was written. Training on them is in tests/training/test_streaming.py."""

import gzip
import itertools
import json
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_lm import MaskedDiffusionDataModule, MemorizationDataModule, UserError
from lightning_lm.data import sources, tokenizers
from lightning_lm.data.cache import cache_root
from lightning_lm.data.corpus import TextReader
from lightning_lm.data.overlap import HeldOutRows, Passages, overlapping
from lightning_lm.data.sources import resolve_source
from lightning_lm.data.streams import batches, lanes, pieces, text
from lightning_lm.data.streams.lanes import Place
from lightning_lm.data.streams.pieces import pieces_of

LANES = 4


@pytest.fixture(autouse=True)
def _small_pieces_and_windows(monkeypatch, tmp_path):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1000)
    monkeypatch.setattr(pieces, "HUB_PIECE_BYTES", 1000)
    for module in (lanes, batches):
        monkeypatch.setattr(module, "WINDOW_LENGTH", 500)
    monkeypatch.setenv("LIGHTNING_LM_CACHE", str(tmp_path / "cache"))


def made_up(count, seed=0, longest=60):
    rng = np.random.default_rng(seed)
    return ["".join(rng.choice(list("abcdefghijklmnopqrstuvwxyé"), rng.integers(12, longest))) for _ in range(count)]


def write(name, texts, row_group_size=10):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".parquet"):
        pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), path, row_group_size=row_group_size)
        return name
    lines = "\n".join(json.dumps({"text": one}) if ".jsonl" in name else one for one in texts)
    path.write_bytes(gzip.compress(lines.encode()) if name.endswith(".gz") else lines.encode())
    return name


def write_uneven(folder, texts, suffix):
    for number, (start, end) in enumerate(itertools.pairwise([0, 1, 8, 40, len(texts)])):
        write(f"{folder}/train-{number}{suffix}", texts[start:end])


@pytest.fixture
def stream(tiny):
    def make(train, kind=MaskedDiffusionDataModule, **options):
        data = kind(train, **{"streaming": True, "tokenizer": tiny.folder(), "val_share": 0, "seed": 0, **options})
        data.setup("fit")
        return data

    return make


def rows_of_pass(data, number=0):
    """Return each row of one pass as a list of its sequences, lane after lane."""
    found = []
    for lane in range(LANES):
        rows = data.rows["train"].lanes.rows(lane, LANES, Place())
        so_far = itertools.takewhile(lambda item: item[1].passes <= number, rows)
        found += [[one.tolist() for one in row] for row, place in so_far if place.passes == number]
    return found


def texts_of(data, rows):
    return [tokenizers.decode(data.tokenizer, sequence[:-1]) for row in rows for sequence in row]


def held_out_rows(data, split="val"):
    batch = data.rows[split].batch(np.arange(len(data.rows[split])))
    return [row[mask > 0].tolist() for row, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]


@pytest.mark.parametrize("suffix", [".txt", ".jsonl", ".jsonl.gz", ".parquet", "hub.parquet", "hub.jsonl"])
def test_each_pass_has_every_document_once_in_another_order(stream, suffix):
    texts = made_up(120)
    write_uneven("corpus", texts, suffix.removeprefix("hub"))
    data = stream("hf:corpus" if "hub" in suffix else "corpus", pack=True)
    first, second = (texts_of(data, rows_of_pass(data, number)) for number in (0, 1))
    assert sorted(first) == sorted(second) == sorted(texts)
    assert texts != first != second
    assert not [file for file in cache_root().rglob("*") if file.is_file()]


@pytest.mark.parametrize("row_group_size", [7, 1000])
@pytest.mark.parametrize("spec", ["corpus", "hf:corpus"])
def test_the_parts_of_parquet_hold_its_rows_once(spec, row_group_size, monkeypatch):
    texts = made_up(700)
    size = Path(write("corpus/train.parquet", texts, row_group_size)).stat().st_size
    for name in ("PIECE_BYTES", "HUB_PIECE_BYTES"):
        monkeypatch.setattr(pieces, name, size // 2 + 1)
    parts = [
        [cell.value for cell in piece.cells(TextReader())]
        for piece in pieces_of(resolve_source(spec, "train"), TextReader())
    ]
    assert len(parts) == 2 and min(map(len, parts)) > 200
    assert sorted(itertools.chain(*parts)) == sorted(texts)


@pytest.mark.parametrize("piece_bytes", [1, 2, 3, 5, 11])
def test_the_parts_of_a_text_hold_its_lines_once_wherever_they_are_cut(piece_bytes, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", piece_bytes)
    Path("a.txt").write_bytes("\ufeffé1\r\n\n\ufeffa long line of text\nb\n\n \nz\0ero\n日本".encode())
    cells = [
        cell
        for piece in pieces_of(resolve_source("a.txt", "train"), TextReader())
        for cell in piece.cells(TextReader())
    ]
    assert [cell.value for cell in cells if cell.value] == ["é1", "\ufeffa long line of text", "b", "z\0ero", "日本"]
    assert sum(cell.blank_lines + (not cell.value) for cell in cells) == 3


def test_lanes_get_equal_shares_of_uneven_files(stream):
    write_uneven("corpus", made_up(1500), ".jsonl.gz")
    reader = stream("corpus").rows["train"].lanes
    counts = [
        len(list(itertools.takewhile(lambda item: not item[1].passes, reader.rows(lane, LANES, Place()))))
        for lane in range(LANES)
    ]
    assert sum(counts) == 1500 and min(counts) > 0.85 * max(counts)


def test_joined_rows_lose_no_token_between_windows(stream, tiny):
    texts = made_up(200)
    data = stream(write("a.txt", texts), join=True, block_size=16)
    found = Counter(token for (row,) in rows_of_pass(data) for token in row)
    for lane in range(LANES):
        rows = data.rows["train"].lanes.rows(lane, LANES, Place())
        found.update(next(place for _, place in rows if place.passes).remainder)
    assert {len(row) for (row,) in rows_of_pass(data)} == {16}
    assert found == Counter(token for ids in tokenizers.encode(tiny.tokenizer, texts) for token in [*ids, 0])


@pytest.mark.parametrize("options", [{"join": True}, {"pack": True}, {"overlong": "cut"}])
def test_a_lane_goes_on_from_any_place_and_opens_no_earlier_piece(stream, options, monkeypatch):
    reader = stream(write("a.txt", ["", *made_up(150)]), block_size=32, **options).rows["train"].lanes
    reader = pickle.loads(pickle.dumps(reader))  # As a spawned worker gets it.

    def plain(rows, count):
        return [([one.tolist() for one in row], place) for row, place in itertools.islice(rows, count)]

    whole = plain(reader.rows(1, LANES, Place()), 140)
    assert whole[-1][1].passes > 0
    for at in range(0, 120, 7):
        stored = Place(**json.loads(json.dumps(whole[at][1]._asdict())))
        resumed = plain(reader.rows(1, LANES, stored), 20)
        assert json.dumps(resumed) == json.dumps(whole[at + 1 : at + 21])

    opened, read_column = [], pieces.read_column
    monkeypatch.setattr(pieces, "read_column", lambda file, *rest: opened.append(file) or read_column(file, *rest))
    next(reader.rows(1, LANES, Place(passes=10**9, slot=1)))
    assert 1 <= len(opened) <= 3


def test_token_ids_stream_as_they_are(stream):
    rows = np.random.default_rng(0).integers(1, 300, (80, 9)).tolist()
    Path("ids.jsonl").write_text("\n".join(json.dumps({"input_ids": row}) for row in rows))
    assert sorted(row for (row,) in rows_of_pass(stream("ids.jsonl"))) == sorted(rows)


def test_a_held_out_share_and_its_copies_are_never_trained_and_all_else_is(stream, monkeypatch):
    monkeypatch.setattr(text, "SAMPLE_LENGTH", 3000)
    texts = made_up(200)
    data = stream(write("a.txt", texts + texts[:100]), val_share=0.3, padding="invisible")
    held_out = set(texts_of(data, [held_out_rows(data)]))
    assert 15 < len(held_out) < 35  # Of the sample, and not of the corpus.
    for number in (0, 1):
        assert Counter(texts_of(data, rows_of_pass(data, number))) == Counter(
            one for one in texts + texts[:100] if one not in held_out
        )
    fewer = stream("a.txt", val_share=0.3, max_eval_rows=3)
    assert len(fewer.rows["val"]) == 3 and rows_of_pass(fewer) == rows_of_pass(data)


def test_joined_passages_that_are_held_out_are_never_trained(stream):
    texts = made_up(400, longest=20)
    data = stream(write("a.txt", texts), val_share=0.2, join=True, block_size=32)
    trained, held_out = (
        set("|".join(tokenizers.decode(data.tokenizer, row) for row in rows).split(tokenizers.END_TOKEN)) & set(texts)
        for rows in ([row for (row,) in rows_of_pass(data)], held_out_rows(data))
    )
    assert len(held_out) > 20 and len(trained) > 100 and not trained & held_out


@pytest.mark.parametrize(("join", "block_size"), [(False, 128), (True, 64), (True, 24)])
def test_val_and_test_are_kept_out_of_the_stream_by_the_rule_for_stored_text(stream, join, block_size):
    val, test, others = made_up(20, 1, 120), made_up(20, 2, 120), made_up(150, 3, 120)
    train = others[:50] + val + others[50:100] + [f"quoted {one} in full" for one in test] + others[100:]
    options = {"join": join, "block_size": block_size, "padding": "invisible"}
    data = stream(write("a.txt", train), val=write("val.txt", val), test=write("test.txt", test), **options)
    unguarded = stream("a.txt", **options)
    for split in ("val", "test"):
        held_out = Passages.of(held_out_rows(data, split))
        for one, overlaps in ((data, False), (unguarded, True)):
            trained = Passages.of(row for (row,) in rows_of_pass(one))
            assert overlapping(held_out, trained, excerpts=join).any() == overlaps
    assert len(rows_of_pass(data)) > 0.7 * len(rows_of_pass(unguarded))


def test_a_run_is_found_wherever_a_cut_or_the_search_divides_it():
    rng = np.random.default_rng(0)
    held_out, tokens = rng.integers(0, 1000, 80), rng.integers(1000, 2000, 70_000)
    tokens[65_500:65_550], tokens[1000:1049] = held_out[7:57], held_out[:49]
    rows = Passages.of([tokens]).split(40)
    assert np.flatnonzero(HeldOutRows(Passages.of([held_out])).overlapped_by(rows)).tolist() == [1637, 1638]


def test_a_bpe_is_learned_from_the_sample(stream, tiny):
    data = stream(tiny.text, tokenizer=None, vocab_size=300, block_size=2000)
    assert len(data.tokenizer) == 300
    assert sorted(texts_of(data, rows_of_pass(data))) == sorted(Path(tiny.text).read_text().splitlines())


def test_a_hub_data_set_streams_from_its_commit_and_is_never_downloaded(stream, hub):
    texts, val = made_up(90, 1), made_up(9, 2)
    write("first/train.parquet", texts, row_group_size=45)
    write("first/validation.parquet", val)
    commit = hub.push("datasets/owner/corpus", "first")
    data = stream("hf:owner/corpus", val="hf:owner/corpus", padding="invisible")
    write("first/train.parquet", made_up(90, 3))
    hub.push("datasets/owner/corpus", "first")
    assert sorted(texts_of(data, rows_of_pass(data))) == sorted(texts)
    assert texts_of(data, [held_out_rows(data)]) == val
    stored = [file.suffix for folder in ("hub-cache", "datasets-cache") for file in Path(folder).rglob("*")]
    assert not {".parquet", ".arrow"} & set(stored)
    assert stream(f"hf:owner/corpus@{commit}").content_hash("train") == data.content_hash("train")
    assert stream("hf:owner/corpus").content_hash("train") != data.content_hash("train")
    hub.set_offline(True)
    with pytest.raises(UserError, match=r"train='hf:owner/corpus', file 1.* cannot be streamed"):
        rows_of_pass(data)


def test_large_files_are_known_by_their_sizes_and_a_sample(stream, monkeypatch):
    monkeypatch.setattr(sources, "MOST_BYTES_HASHED_WHOLE", 1000)
    monkeypatch.setattr(sources, "_SAMPLE_BYTES", 10)
    monkeypatch.delattr(sources, "hash_file")
    content = b"some text\n" * 200

    def fingerprint(content):
        Path("a.txt").write_bytes(content)
        return stream("a.txt").content_hash("train")

    changed = [content[:at] + b"S" + content[at + 1 :] for at in (0, 1000, 1990)] + [content + content[:10]]
    assert len({fingerprint(content), fingerprint(content), *map(fingerprint, changed)}) == 5


def test_workers_change_no_batch_of_a_hub_data_set(stream):
    """In a worker, `datasets` would share out its shards once more."""
    write_uneven("corpus", made_up(100), ".jsonl")
    alone, shared = (
        [batch["input_ids"].tolist() for batch in itertools.islice(data.train_dataloader(), 15)]
        for data in (stream("hf:corpus"), stream("hf:corpus", num_workers=2))
    )
    assert alone == shared


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_rows": 5}, "max_rows=5 needs all of train"),
        ({"deduplicate": True}, "Set deduplicate=False, or streaming=False"),
        ({"duplication": [[0.1, 2]]}, "duplication=.* needs all of train"),
        ({"canaries": 1}, "canaries=1 needs"),
        ({"fraction": 0.5}, "fraction=0.5 needs"),
        ({"random_share": 0.5}, "random_share=0.5 needs"),
        ({"word_shuffle": True}, "word_shuffle=True needs"),
        ({"manifest": "run"}, "manifest='run' needs"),
        ({"tokenizer": "characters"}, "tokenizer='characters' needs every character"),
        ({"val": "hf:corpus::train[:5]"}, r"val=.* is a slice"),
        ({"column": "body"}, "no column 'body'"),
    ],
)
def test_what_needs_the_whole_corpus_is_refused_by_name(stream, options, message):
    write("corpus/train.jsonl", made_up(40))
    with pytest.raises(UserError, match=message):
        stream("corpus", MemorizationDataModule, **{"deduplicate": False, **options})


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_fault_in_the_text_is_named_when_it_is_reached(stream, num_workers):
    write("a.jsonl", made_up(100))
    Path("a.jsonl").write_text(Path("a.jsonl").read_text() + "\n{broken")
    with pytest.raises(UserError, match=r"^a.jsonl \(in its part (\d+) of \1\), line \d+ is not valid JSON"):
        list(itertools.islice(stream("a.jsonl", num_workers=num_workers).train_dataloader(), 50))


def test_a_stream_with_nothing_to_give_or_whose_file_changes_stops(stream):
    with pytest.raises(UserError, match="one of them finds no row"):
        next(iter(stream(write("few.txt", made_up(2))).train_dataloader()))
    with pytest.raises(UserError, match=r"finds no row.*overlap held-out rows"):
        next(iter(stream(write("a.txt", made_up(99)), val="a.txt").train_dataloader()))
    data = stream("a.txt")
    write("a.txt", made_up(100))
    with pytest.raises(UserError, match=r"a\.txt has changed or gone"):
        next(iter(data.train_dataloader()))
