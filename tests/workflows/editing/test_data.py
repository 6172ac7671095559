import json
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lightning_lm import EditingDataModule, EditingModule, UserError
from lightning_lm.data.builtin.facts import facts
from lightning_lm.data.cache import digest
from lightning_lm.data.sources import resolve_source
from lightning_lm.metrics.words import space_between
from lightning_lm.runs.migrations import migrated_fingerprint
from lightning_lm.settings import TRAIN_HASH
from lightning_lm.workflows.editing.cases import Encoder
from lightning_lm.workflows.editing.records import Record, read_records
from tests import running


def write(rows, name="edits.json"):
    Path(name).write_text(json.dumps(rows))
    return name


def prepared(tiny, train="builtin:facts", **options):
    data = EditingDataModule(train, **options)
    data.trainer = running.trainer()
    data.trainer.strategy.connect(EditingModule(tiny.folder(n_positions=256)))
    data.setup()
    return data


def cases(rows, epoch=0):
    places = np.arange(len(rows))
    return rows.batch_at(places, places + epoch * len(rows))["groups"].cases


def test_the_four_formats_give_one_record():
    rewrite = {
        "prompt": "{} is in",
        "subject": "Oslo",
        "target_new": {"str": "Peru", "id": "Q1"},
        "target_true": {"str": "Norway"},
    }
    rows = [
        {
            "prompt": "Oslo is in",
            "target_new": " Peru",
            "ground_truth": "Norway",
            "rephrase_prompt": "R",
            "locality_prompt": "L",
            "locality_ground_truth": "Norway",
        },
        {"case_id": 1, "requested_rewrite": rewrite, "paraphrase_prompts": ["R"], "neighborhood_prompts": ["L"]},
        {
            "src": "Oslo is in",
            "alt": "Peru",
            "answers": ["Norway"],
            "rephrase": "R",
            "loc": "L",
            "loc_ans": "Norway",
            "pred": "x",
        },
        {
            "input": "Oslo is in",
            "alternatives": ["Peru", "x"],
            "output": [{"answer": "Norway"}],
            "filtered_rephrases": ["Oslo is in", "R"],
        },
    ]
    found = [replace(record, place="") for record in read_records(resolve_source(write(rows), "train"), Counter())]
    expected = Record("", "Oslo is in", "Peru", "Norway", "", ("R",), (("L", "Norway"),))
    assert found == [expected, replace(expected, subject="Oslo"), expected, replace(expected, neighbours=())]


def test_a_target_follows_a_space_and_held_out_subjects_are_in_no_training_row(tiny):
    data = prepared(tiny, test_share=0.2)
    read = {
        split: [
            data.tokenizer.decode(item.prompt)
            for (case,) in cases(rows)
            for item in [case.edit, *case.rephrasings, *case.neighbours, *case.unrelated]
        ]
        for split, rows in data.rows.items()
    }
    subjects = {split: {record.subject for record in rows.records} for split, rows in data.rows.items()}
    assert not subjects["val"] & subjects["test"] and len(subjects["test"]) == 17
    assert not any(subject in text for subject in subjects["val"] | subjects["test"] for text in read["train"])
    (case,) = cases(data.rows["val"])[0]
    assert data.tokenizer.decode(case.edit.prompt + case.edit.answer) == f"{case.record.prompt} {case.record.target}"


@pytest.mark.parametrize("together", [1, 3])
def test_each_epoch_has_every_edit_once_with_unrelated_rows_of_other_subjects(together, tiny):
    source = write([{"subject": f"s{n % 5}", "prompt": f"{n % 5} {n}", "target": "x"} for n in range(20)])
    rows, drawn = prepared(tiny, source, val_share=0, edits_at_once=together).rows["train"], set()
    for epoch in range(12):
        groups = cases(rows, epoch)
        assert len({case.record.prompt for group in groups for case in group}) == sum(map(len, groups)) == 20
        for group in groups:
            others = {rows.encoder.tokenizer.decode(case.unrelated[0].prompt) for case in group}
            assert not {f"s{text[0]}" for text in others} & {case.record.subject for case in group}
            drawn |= others
    assert len(drawn) == 20 and cases(rows, 3) == cases(rows, 3) != cases(rows, 4)


def test_zsres_empty_targets_and_tests_that_rephrase_training_are_left_out(tiny, capsys):
    rows = [{"src": f"q{n}", "subject": f"s{n}", "alt": "x", "rephrase": f"r{n}"} for n in range(5)]
    train = write([*rows[:2], {"src": "a", "alt": ""}, {"input": "b", "alternatives": []}])
    data = prepared(tiny, train, test=write([*rows[2:], {"src": "r0", "alt": "x"}], "test.json"), val_share=0)
    assert [len(data.rows[split]) for split in ("train", "test")] == [2, 3]
    assert re.search("Left out 2 records with an empty alt.*item 3", capsys.readouterr().out)


def test_a_group_has_no_two_edits_of_one_fact_and_its_baseline_sees_nothing_that_judges_it(tiny):
    rows = prepared(tiny, test_share=0.2).rows["test"]
    facts = [(rows.records[index].subject, rows.records[index].truth) for index in rows.compatible]
    assert len(facts) == len(set(facts)) == 17 * 3
    group = rows.group(rows.compatible[:15], 0)
    judged = [item.prompt for case in group for item in (*case.neighbours, *case.unrelated)]
    spares = [item.prompt for case in group for item in case.spare]
    assert len(spares) == 15 and not any(prompt in judged for prompt in spares)


def test_overfitting_repeats_the_first_records(tiny):
    data = prepared(tiny, overfit_rows=3)
    assert [[case.record.place[-5:] for (case,) in cases(data.rows[split])] for split in ("train", "val")] == [
        ["row 1", "row 2", "row 3"]
    ] * 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "b"}, "item 2 has no target"),
        ({"src": "b", "alt": " "}, "item 2 has no target"),
        ({"prompt": "b", "target": 7}, "item 2 has 7 as target"),
        (
            {"prompt": "b", "target": "x", "rephrase_prompt": "a b " * 200},
            "item 2: the prompt .* beyond the model's context",
        ),
        ({"prompt": "a", "target": "y"}, "too few records to draw unrelated ones"),
    ],
)
def test_a_bad_record_is_named(row, message, tiny):
    with pytest.raises(UserError, match=message):
        prepared(tiny, write([{"prompt": "a", "target": "x"}, row]), val_share=0)


def test_counterfacts_shared_prompts_are_left_out_of_the_test(tiny):
    data = EditingDataModule(
        running.shared("counterfact_train.json"), test=running.shared("counterfact_test.json"), val_share=0
    )
    data.sources = data.resolve_sources()
    records = data._read()
    assert len(records["train"]) == 10_000 and 1900 < len(records["test"]) <= 1975
    assert not {record.prompt for record in records["test"]} & {record.prompt for record in records["train"]}


def test_no_held_out_edit_of_the_quickstart_is_judged_on_a_trained_prompt(tiny):
    data = prepared(tiny, val_share=0.1, test_share=0.2)
    trained = {prompt for record in data.rows["train"].records for prompt, _ in record.neighbours}
    for split in ("val", "test"):
        judging = [{prompt for prompt, _ in case.record.neighbours} for (case,) in cases(data.rows[split])]
        assert all(judging) and not trained & set().union(*judging)


def test_trained_rephrasings_and_locality_prompts_judge_no_edit(tiny, capsys):
    train = [{"prompt": f"A{n} is", "target": "x", "rephrase_prompt": f"B{n}", "loc": f"C{n}"} for n in range(3)]
    val = [
        {"prompt": "D is", "target": "x", "rephrase_prompt": ["B0", "E"], "locality_prompt": ["C1", "A2 is", "F"]},
        {"prompt": "G is", "target": "x"},
    ]
    record = prepared(tiny, write(train), val=write(val, "val.json")).rows["val"].records[0]
    assert (record.rephrasings, record.neighbours) == (("E",), (("F", ""),))
    assert "Left out 2 of 3 locality prompts of val" in capsys.readouterr().out


@pytest.mark.parametrize("with_prompts", [0, 2])
def test_locality_is_measured_only_on_locality_prompts(tiny, with_prompts):
    rows = [{"prompt": f"City {n} is in", "target": "Rome"} for n in range(8)]
    for row in rows[4 : 4 + with_prompts]:
        row["locality_prompt"] = row["prompt"].replace("City", "Town")
    data = EditingDataModule(write(rows[:4]), val=write(rows[4:], "val.json"))
    module = EditingModule(tiny.folder(), rank=2, many_edits=(), finetune_steps=1)
    trainer = running.trainer(max_steps=1, val_check_interval=1)
    trainer.fit(module, data)
    found = trainer.callback_metrics
    assert found.get("val/locality_edits", 0) == with_prompts and found["val/unrelated_unchanged_no_edit"] == 1
    assert ("val/locality" in found) == ("val/locality_kl_finetune" in found) == bool(with_prompts)


@pytest.mark.parametrize(
    "judging",
    [
        {
            "rephrase_prompts": ["R", "S"],
            "locality": {
                "Relation_Specificity": [{"prompt": "L", "ground_truth": [["a", "alias"], ["other"]]}],
                "Forgetfulness": [{"prompt": "M", "ground_truth": [["b"]]}],
                "Absent": None,
            },
        },
        {"rephrase": ["R", "S"], "locality": [{"loc": "L", "loc_ans": "a"}, {"loc": "M", "loc_ans": "b"}]},
        {"paraphrases": ["R", "S"], "locality": {"near": {"prompt": ["L", "M"], "ground_truth": ["a", "b"]}}},
        {"rephrase": "R", "paraphrase": "S", "locality_prompts": ["L", "M"], "locality_ans": [["a", "alias"], ["b"]]},
    ],
)
@pytest.mark.parametrize("suffix", ["json", "csv", "parquet"])
def test_every_layout_of_rephrasings_and_locality_is_read(judging, suffix):
    table = pd.DataFrame([{"prompt": "P", "target_new": "T", **judging}])
    {"json": partial(table.to_json, orient="records"), "csv": table.to_csv, "parquet": table.to_parquet}[suffix](
        f"edits.{suffix}"
    )
    (record,) = read_records(resolve_source(f"edits.{suffix}", "train"), Counter())
    assert (record.rephrasings, record.neighbours) == (("R", "S"), (("L", "a"), ("M", "b")))


@pytest.mark.parametrize(("name", "prompts"), [("knowedit_50.json", 396), ("qaedit_1000.json", 5000)])
def test_the_published_files_keep_all_their_locality_prompts(name, prompts):
    records = read_records(resolve_source(running.shared(name), "train"), Counter())
    assert sum(len(record.neighbours) for record in records) == prompts
    assert all(len(record.rephrasings) == 1 for record in records)


def test_a_column_of_judging_prompts_is_never_passed_over():
    with pytest.raises(UserError, match=r"'neighbourhood_prompts', which would not be read.*'neighborhood_prompts'"):
        read_records(resolve_source(write([{"prompt": "P", "target": "T", "neighbourhood_prompts": ["L"]}]), "t"), {})


@pytest.mark.parametrize(
    ("prompt", "target", "written"),
    [
        ("法国的首都是", "罗马", "罗马"),
        ("法国的首都是", "Rome", "Rome"),
        ("法国的首都是?", "罗马", "罗马"),
        ("答案\uff1a", "42", "42"),
        ("เมืองหลวงคือ", "โรม", "โรม"),
        ("프랑스의 수도는", "로마", " 로마"),
        ("In Chinese, Rome is", "罗马", " 罗马"),
        ("The capital (", "Rome", "Rome"),
        ("The capital is", "Rome", " Rome"),
    ],
)
def test_a_target_follows_a_space_only_where_a_writer_puts_one(prompt, target, written, tiny):
    item = Encoder(tiny.tokenizer, False, None).item(prompt, target, "The edit")
    assert tiny.tokenizer.decode(item.answer) == written


def test_a_run_on_the_built_in_facts_of_the_first_release_has_todays_training_data():
    first = [{name: value for name, value in row.items() if "held_out" not in name} for row in facts()]
    migrated = migrated_fingerprint({TRAIN_HASH: digest("builtin", first)})
    assert migrated[TRAIN_HASH] == resolve_source("builtin:facts", "train").fingerprint


@pytest.mark.parametrize(
    ("prompt", "target", "space"),
    [
        ("The English word for 水", "water", " "),
        ("La capitale de l'", "Italie", ""),
        ("It costs $", "5", ""),
        ('He said "', "Rome", ""),
        ("The name of James'", "dog", " "),
    ],
)
def test_a_target_is_spaced_as_a_writer_would(prompt, target, space):
    assert space_between(prompt, target) == space


def test_locality_answers_are_paired_or_refused():
    def neighbours(**columns):
        Path("one.json").write_text(json.dumps([{"prompt": "Oslo is in", "target": "Peru", **columns}]))
        return read_records(resolve_source("one.json", "train"), Counter())[0].neighbours

    for columns in ({"locality_prompt": "A", "locality_ans": "B"}, {"locality": [{"prompt": "A", "answers": ["B"]}]}):
        assert neighbours(**columns) == (("A", "B"),)
    with pytest.raises(UserError, match=r"3 prompts .* 2 answers"):
        neighbours(locality_prompts=["A", "B", "C"], locality_ground_truths=["D", "E"])
    with pytest.raises(UserError, match="'loc_prompt', which would not be read"):
        neighbours(loc_prompt="A")
