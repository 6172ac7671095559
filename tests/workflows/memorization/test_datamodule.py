import random
import shutil
from collections import Counter
from pathlib import Path

import lightning as L
import pytest

from lightning_lm import MemorizationDataModule, MemorizationModule, UserError
from lightning_lm.callbacks import GenerationMetrics
from lightning_lm.data.tokenizers import decode
from lightning_lm.evaluation.extraction.sequences import Prompter
from tests import running


def prepared(text=None, **settings):
    Path("lines.txt").write_text(text or "\n".join(f"line number {n} of the file" for n in range(200)))
    data = MemorizationDataModule(
        **{"train": "lines.txt", "tokenizer": "characters", "val_share": 0.5, "block_size": 64, **settings}
    )
    data.setup()
    return data


def texts(data, split="train", group=None):
    rows = [row for row in data.sequences if row["split"] == split and group in (None, row["group"])]
    return [decode(data.tokenizer, row["input_ids"]).removesuffix("<|endoftext|>") for row in rows]


def epoch(data):
    return [
        row[mask > 0].tolist()
        for batch in data.train_dataloader()
        for row, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]


def test_a_fraction_is_seeded_nested_and_exact():
    small, large = set(texts(prepared(fraction=0.29))), set(texts(prepared(fraction=0.6)))
    assert (len(small), len(large)) == (29, 60) and small < large
    assert small != set(texts(prepared(fraction=0.29, seed=1)))


def test_duplication_keeps_the_row_budget():
    data = prepared(duplication=[(0.1, 4), (0.02, 16)])
    assert Counter(Counter(map(tuple, epoch(data))).values()) == {4: 10, 16: 2, 1: 28}
    sizes = {name: len(group) for name, group in data.probe_groups(None, Prompter(5, 70), 0).items()}
    assert sizes == {"trained": 40, "held_out": 100, "x1": 28, "x4": 10, "x16": 2}


def test_nothing_held_out_is_trained_on_even_if_the_source_repeats(capsys):
    data = prepared("\n".join(f"line {n % 60}" for n in range(200)))
    assert texts(data, "val", "held_out") and not set(texts(data, "val", "held_out")) & set(texts(data))
    assert len(texts(data)) == len(epoch(data))
    printed = capsys.readouterr().out
    assert "repeat an earlier one" in printed and "Left out 75 of 100 sequences of val" in printed


def test_without_deduplication_a_group_is_the_true_number_of_copies():
    data = prepared("a b\nc d\na b\na b", deduplicate=False, val_share=0)
    assert (texts(data, group="x3"), texts(data, group="x1")) == (["a b"], ["c d"])


def test_random_rows_replace_a_share_of_every_split():
    Path("test.txt").write_text("\n".join(f"test line {n} of the other file" for n in range(200)))
    data = prepared(random_share=0.2, test="test.txt")
    for split, size in (("train", 100), ("val", 100), ("test", 200)):
        assert len(texts(data, split)) == size
        assert [len(text) for text in texts(data, split) if text.isdigit()] == [64] * (size // 5)


def test_word_shuffle_permutes_inside_each_sequence():
    plain, shuffled = texts(prepared()), texts(prepared(word_shuffle=True))
    assert [sorted(text.split()) for text in shuffled] == [sorted(text.split()) for text in plain]
    assert sum(a == b for a, b in zip(plain, shuffled, strict=True)) < 3


def test_canaries_are_planted_as_often_as_asked_and_controls_never():
    data = prepared(canaries=3, canary_repeats=(1, 5), canary_format="the file ## ##")
    counts = Counter(decode(data.tokenizer, row) for row in epoch(data))
    secrets, candidates = data.canaries.draw()
    assert {repeats: [counts[text] for text in group] for repeats, group in secrets.items()} == {
        n: [n] * 3 for n in (0, 1, 5)
    }
    assert len(set(candidates)) == 4095 and not set(candidates) & set(counts)


def test_ids_depend_on_the_tokens_alone():
    ids = [{row["id"]: row["input_ids"] for row in prepared(**settings).sequences} for settings in ({}, {"seed": 4})]
    assert ids[0] == ids[1]


def test_a_manifest_rebuilds_the_training_set_without_the_source():
    data = prepared(duplication=[(0.1, 3)], random_share=0.1, canaries=2, canary_format="line ###", grouping="fit_max")
    data.save_with_run(Path("run"))
    expected = epoch(data)
    Path("lines.txt").unlink()
    shutil.rmtree(data.sequences.folder)
    rebuilt = MemorizationDataModule(manifest="run/manifest", block_size=64, grouping="fit_max")
    rebuilt.setup()
    assert epoch(rebuilt) == expected and rebuilt.canaries.draw() == data.canaries.draw()
    Path("run/manifest/tokens.bin").write_bytes(Path("run/manifest/tokens.bin").read_bytes()[::-1])
    with pytest.raises(UserError, match="checksum"):
        MemorizationDataModule(manifest="run").setup()


@pytest.mark.parametrize("limit", [1.0, 3])
def test_times_seen_is_what_the_model_was_given(limit):
    data, seen = prepared(duplication=[(0.1, 3)], max_rows=30, batch_size=4), Counter()

    class Count(L.Callback):
        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            seen.update(
                tuple(row[mask > 0].tolist())
                for row, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
            )

    probe = GenerationMetrics(prompt_length=5, text_metrics=False)
    trainer = running.trainer(max_steps=11, limit_train_batches=limit, val_check_interval=1, callbacks=[Count(), probe])
    trainer.fit(MemorizationModule(width=8), data)
    tokens = {row["id"]: tuple(row["input_ids"]) for row in data.sequences}
    last = [row for row in probe.ledger.rows() if row["step"] == 11]
    assert [row["times_seen"] for row in last] == [seen[tokens[row["id"]]] for row in last] and sum(seen.values()) > 40


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fraction": 0.001}, "fraction=0.001 leaves no row of the 100"),
        ({"duplication": [(0.3, 4)]}, "takes 1.2 of the rows"),
        ({"duplication": [(0.001, 4)]}, "no sequence out of 100"),
        ({"grouping": 3, "sequence_length": 30}, "cannot hold 3 × sequence_length=30"),
        ({"block_size": 4, "overlong": "drop"}, "No sequence of up to 4 tokens is left of train"),
        ({"canaries": 1}, "canary_format has characters outside the vocabulary"),
        ({"canaries": 9, "canary_format": "line #"}, "Add a #"),
        ({"tokenizer": "bpe", "vocab_size": 100}, "at least 257"),
        ({"random_kind": "tokens"}, "does nothing with random_share=0"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        prepared(**settings)


@pytest.mark.parametrize(
    "settings", [{"canaries": 1, "canary_format": "line ##"}, {"random_share": 1.0, "random_kind": "tokens"}]
)
def test_metrics_that_need_validation_are_not_silently_lost(settings):
    with pytest.raises(UserError, match="val_share=0 turns off validation"):
        prepared(val_share=0, **settings).setup("fit")
    data = prepared(**settings)
    data.trainer = running.trainer(limit_val_batches=0)
    with pytest.raises(UserError, match="limit_val_batches=0 turns off validation"):
        data.setup("fit")


def test_packed_sequences_are_trained_as_they_are_probed_or_the_run_says_so(capsys):
    batch = next(iter(prepared(grouping=2).train_dataloader()))
    assert batch["position_ids"].equal(batch["offsets"]) and batch["segments"].max() == 2
    prepared(isolate=False)
    assert "isolate" not in capsys.readouterr().out
    prepared(grouping=2, isolate=False)
    assert "prompted alone" in capsys.readouterr().out


def test_rows_that_a_cap_drops_are_counted(capsys):
    prepared(fraction=0.5, max_rows=20, max_eval_rows=7)
    printed = capsys.readouterr().out
    assert "Kept 20 of 100 sequences of train" in printed and "Kept 7 of 100 sequences of val" in printed
    assert "max_rows=20 overrides fraction=0.5, which would keep 50" in printed
    prepared(fraction=0.1, max_rows=20)
    printed = capsys.readouterr().out
    assert "Kept 10 of 100 sequences of train (fraction=0.1)" in printed and "overrides" not in printed


def test_a_repeated_document_is_not_held_out_however_it_is_cut(tiny, capsys):
    lines = Path(tiny.text).read_text().splitlines()[:30]
    data = prepared("\n".join(lines * 2), join=True, document_end="newline", block_size=100)
    trained, held_out = "".join(texts(data)), texts(data, "val", "held_out")
    assert held_out == texts(data, "val") and len(held_out) == len(data.rows["val"]) > 0
    assert not any(text[at : at + 50] in trained for text in held_out for at in range(51))
    assert f"Left out {data.left_out['val']} of {data.left_out['val'] + len(held_out)} seq" in capsys.readouterr().out


@pytest.mark.parametrize("shuffled", [False, True])
def test_joined_lines_that_repeat_are_in_no_group_of_copies(tiny, shuffled):
    rng = random.Random(0)
    refrain = [f"{''.join(rng.choices('QXZJK', k=14))}" for _ in range(12)]
    lines = []
    for paragraph in Path(tiny.text).read_text().splitlines()[:10]:
        lines += [paragraph, *(rng.sample(refrain, len(refrain)) if shuffled else refrain)]
    data = prepared("\n".join(lines), join=True, document_end="newline", val_share=0, duplication=[(0.02, 2)])

    def share_of_refrain(text):
        return sum(character in "QXZJK" for character in text) / len(text)

    assert max(map(share_of_refrain, texts(data, group="x1"))) <= 0.5 < max(map(share_of_refrain, texts(data)))
    groups = data.probe_groups(None, Prompter(30, 70), 0)
    assert len(groups["repeated"]) == len(texts(data, group="repeated")) >= 20 < len(groups["x1"])


def test_a_sequence_length_of_zero_is_no_default():
    with pytest.raises(UserError, match="sequence_length=0"):
        prepared(sequence_length=0)


def test_a_manifest_of_format_1_loses_its_leaks():
    stored = Path(__file__).parents[2] / "stored_runs" / "0.1.0" / "runs" / "memorization"
    data = MemorizationDataModule(manifest=stored, block_size=40)
    data.setup()
    assert (len(data.rows["train"]), len(data.rows["val"]), data.left_out) == (21, 5, {"val": 2})


@pytest.mark.parametrize("document_end", ["eos", "newline"])
def test_what_ends_a_document_is_no_continuation(document_end):
    lines = [f"{number:02d}" + "ab" * 14 + "cdefghijklmn"[: number % 13] for number in range(52)]
    data = prepared("\n".join(lines), val_share=0, document_end=document_end)
    probed = data.probe_groups(None, Prompter(30, 70, data.tokenizer), 0)["trained"]
    assert sorted(decode(data.tokenizer, one.tokens) for one in probed) == [line for line in lines if len(line) >= 40]
