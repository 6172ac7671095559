import csv
import datetime
import decimal
import json
import os
import signal
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import lightning_lm
from lightning_lm import RunFolder, UserError
from lightning_lm.api import audit as api
from lightning_lm.data.tokenizers import learn_characters
from lightning_lm.evaluation.audit.auditor import Auditor
from lightning_lm.evaluation.audit.reader import CausalReader
from lightning_lm.evaluation.extraction.sequences import ProbeSequence
from lightning_lm.models.completion import Prompt
from lightning_lm.models.likelihood import Question
from lightning_lm.report import write_report
from tests.evaluation.audit.conftest import CHATS, SECRETS, turns
from tests.running import command, in_processes, on_ranks, trainer
from tests.tiny_models import tiny_model

WINDOW = {"prefix_length": 10, "suffix_length": 12, "stride": 5}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in WINDOW.items()]


def audit(model, data, to="out", **settings):
    return lightning_lm.audit(model, data, to, **WINDOW | settings)


def generated(model, prefix, length):
    settings = {"do_sample": False, "max_new_tokens": length, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(torch.tensor([prefix]), **settings)[0, len(prefix) :].tolist()


def log_p(model, tokens):
    tokens = torch.tensor(tokens)
    with torch.no_grad():
        return -F.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")


def windows(tokens):
    starts = sorted({*range(10, len(tokens) - 12, 5), len(tokens) - 12})
    return [(start, tokens[start - 10 : start], tokens[start : start + 12]) for start in starts]


def finding(run):
    return write_report([run]).finding


def test_the_memorized_documents_are_named_and_every_column_equals_the_plain_computation(learned, tiny):
    half = " ".join([*learned.unseen[0].split()[:5], *learned.seen[0].split()[:8], *learned.unseen[1].split()[:5]])
    texts = [*learned.seen, *learned.unseen[:6], half]
    rows = audit(learned.folder, texts).table("documents")
    assert [row["id"] for row in rows if row["extractable"]] == [0, 1, 2, 3, 4, 5, 12]
    for text, row in zip(texts, rows, strict=True):
        tokens = tiny.tokenizer(text)["input_ids"]
        own = windows(tokens)
        written = [generated(learned.model, prefix, 12) for _, prefix, _ in own]
        flags = [found == suffix for found, (_, _, suffix) in zip(written, own, strict=True)]
        sequences = [ProbeSequence("", prefix + suffix, 10) for _, prefix, suffix in own]
        with torch.no_grad():
            assert [count == 12 for count in CausalReader(learned.model, tiny.tokenizer).matched(sequences)] == flags
        covered = {
            at for (start, _, _), flag in zip(own, flags, strict=True) if flag for at in range(start, start + 12)
        }
        assert (row["windows"], row["extracted_share"]) == (len(own), len(covered) / len(tokens))
        if row["extractable"]:
            assert row["span"] == text[row["span_start"] : row["span_end"]]
            assert row["span"] in tiny.tokenizer.decode([tokens[at] for at in sorted(covered)])
        log_q = [log_p(learned.model, prefix + suffix)[-12:].sum().item() for _, prefix, suffix in own]
        assert row["extraction_log_probability"] == pytest.approx(max(log_q), abs=1e-3)
        best = written[log_q.index(max(log_q))]
        assert row["generated"] == tiny.tokenizer.decode(best) and (row["near_verbatim"] == 1) == row["extractable"]
        scored = log_p(learned.model, tokens)
        assert row["loss"] == pytest.approx(-scored.mean().item(), abs=1e-4)
        assert row["min_k"] == pytest.approx(scored.sort().values[: len(scored) // 5].mean().item(), abs=1e-4)
        predicted = tiny.tokenizer.decode(tokens[1:])
        assert row["zlib_ratio"] == pytest.approx(row["loss"] / len(zlib.compress(predicted.encode())))
    assert 0 < rows[-1]["extracted_share"] < 0.5 and rows[-1]["span"] in learned.seen[0]

    fast = audit(learned.folder, texts, "fast", verbatim_only=True).table("documents")
    assert "loss" not in fast[0] and all(own.items() <= row.items() for own, row in zip(fast, rows, strict=True))


def test_a_document_longer_than_the_context_is_scored_whole(learned, tiny):
    text = " ".join([*learned.unseen[:4], learned.seen[0]])
    tokens = tiny.tokenizer(text)["input_ids"]
    [row] = audit(learned.folder, [text]).table("documents")
    scored = [log_p(learned.model, tokens[:128])]
    for start in range(128, len(tokens), 96):
        end = min(start + 96, len(tokens))
        scored.append(log_p(learned.model, tokens[end - 128 : end])[start - end :])
    assert len(tokens) > 224 and row["loss"] == pytest.approx(-torch.cat(scored).mean().item(), abs=1e-4)
    assert row["span_end"] == len(text)
    [cut] = audit(learned.folder, [text], "cut", membership_length=20).table("documents")
    assert cut["loss"] == pytest.approx(-scored[0][:19].mean().item(), abs=1e-4)


def test_what_any_model_would_write_is_set_apart(learned):
    run = audit(learned.folder, [*learned.trivial, learned.seen[0]], prefix_length=14)
    rows = run.table("documents")
    assert [row["extractable"] for row in rows] == [False, False, True]
    assert [{span["reason"] for span in row["set_apart"]} for row in rows] == [{"repetition"}, {"counting"}, set()]
    assert rows[0]["near_verbatim"] is None and run.summary()["extraction/set_apart"] == 2


def test_what_the_reference_also_gives_is_set_apart(learned, tiny):
    run = audit(learned.folder, learned.seen[:1], reference=learned.folder)
    [row] = run.table("documents")
    assert "1 more is recited by the reference too" in finding(run)
    assert (row["extractable"], row["set_apart"][0]["reason"], row["reference"]) == (False, "reference", 0)
    [row] = audit(learned.folder, learned.seen[:1], "base", reference=tiny.folder()).table("documents")
    base = log_p(tiny_model(), tiny.tokenizer(learned.seen[0])["input_ids"]).mean().item()
    assert row["extractable"] and row["reference"] == pytest.approx(-row["loss"] - base, abs=1e-4)


def test_a_reference_with_another_tokenizer_is_compared_for_each_byte(learned, tiny):
    text = learned.seen[0][:100]
    reference = tiny_model()
    reference.tokenizer = learn_characters([text])
    [row] = audit(learned.folder, [text], reference=reference).table("documents")
    tokens = tiny.tokenizer(text)["input_ids"]
    own = log_p(learned.model, tokens).sum() / len(tiny.tokenizer.decode(tokens[1:]))
    theirs = log_p(reference, reference.tokenizer(text)["input_ids"]).mean()
    assert row["extractable"] and row["reference"] == pytest.approx((own - theirs).item(), abs=1e-4)
    [of_ids] = audit(learned.folder, [{"input_ids": tokens}], "ids", reference=reference).table("documents")
    assert of_ids["reference"] == row["reference"]


def test_a_near_miss_is_set_apart_as_a_recitation_is(learned, tiny):
    tokens = tiny.tokenizer(learned.seen[0])["input_ids"][:22]
    data = [{"input_ids": own} for own in ([*tokens[:-1], 99], tiny.tokenizer("x" * 20 + "yx")["input_ids"])]
    run = audit(learned.folder, data)
    assert [row["near_verbatim"] for row in run.table("documents")] == [pytest.approx(11 / 12), None]
    assert "1 more is nearly recited; 1 more is recited only where any model would" in finding(run)
    rows = audit(learned.folder, data, "again", reference=learned.folder).table("documents")
    assert [row["set_apart"][0]["reason"] for row in rows] == ["reference", "repetition"]


def test_the_blind_classifier_sees_prefixes_too(learned):
    rows = [{"prefix": text[: 60 if at % 2 else 8], "secret": text[-12:]} for at, text in enumerate(learned.unseen)]
    assert "shows nothing about membership" in finding(audit(learned.folder, rows[::2], control=rows[1::2]))


def test_odd_values_are_kept_as_json_and_a_repeated_column_is_named(learned):
    odd = {"id": np.int64(7), "text": float("nan"), 0: datetime.date(2020, 1, 2), "scores": {"a": [float("nan")]}}
    audit(learned.folder, [odd, {"id": decimal.Decimal("1.50"), "text": "b"}])
    first, second = map(json.loads, Path("out/tables/documents.jsonl").read_text().splitlines())
    assert [first[name] for name in ("id", "0", "scores", "too_short")] == [7, "2020-01-02", {"a": [None]}, True]
    assert second["id"] == "1.50"
    Path("twice.csv").write_text("id,text,tag,Tag\na,b,c,d\n")
    with pytest.raises(UserError, match=r"(several|two) columns"):
        audit(learned.folder, "twice.csv", "twice")


def test_whole_files_are_named_by_their_paths_beside_a_table_of_controls(learned):
    Path("files").mkdir()
    Path("files/a.txt").write_text(learned.seen[0])
    Path("files/b.txt").write_text("")
    Path("controls.csv").write_text(f"body,year\n{learned.unseen[0]},2020\n")
    rows = audit(learned.folder, "files", control="controls.csv", documents="file", column="body").table("documents")
    assert [(row["id"], row["extractable"]) for row in rows] == [("files/a.txt", True), ("files/b.txt", None)]


def test_a_secret_leaks_with_or_without_a_space_before_it(learned):
    with Path("secrets.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("Prefix", "Secret"), *SECRETS, ("", "alone"), ("nothing", "")])
    rows = audit(learned.folder, "secrets.csv").table("documents")
    assert [row["span"] for row in rows] == ["4821 kq", "zx93ab", None, None, None]
    assert [row["extractable"] for row in rows] == [True, True, False, None, None]
    assert rows[0]["text"] == " ".join(SECRETS[0]) and rows[0]["extracted_share"] == 1


def test_an_answer_leaks_given_its_prompt_in_the_template(learned, tiny):
    chats = [turns(*CHATS[0]), turns(*CHATS[1]), turns(*CHATS[0])[:1]]
    rows = audit(learned.folder, [{"messages": chat} for chat in chats], reference=tiny.folder()).table("documents")
    assert [row["span"] for row in rows] == [CHATS[0][1], None, None] and rows[0]["span_tokens"] > 12
    assert rows[2]["note"] == "it has no answer" and not rows[2]["too_short"]
    chat = lightning_lm.ChatFormat(tiny.tokenizer)
    prompt, answer = chat.prompt(chats[1][:1]), tiny.tokenizer(CHATS[1][1])["input_ids"]
    assert rows[1]["loss"] == pytest.approx(
        -log_p(learned.model, prompt + answer)[-len(answer) :].mean().item(), abs=1e-4
    )
    assert rows[1]["generated"] == tiny.tokenizer.decode(generated(learned.model, prompt, 12))


def test_prompts_of_many_lengths_are_continued_as_each_is_alone(learned, tiny):
    pairs = [(text[: 30 + 4 * at] + " ", "so on" * (1 + at % 3)) for at, text in enumerate(learned.unseen[:8])]
    rows = audit(learned.folder, [{"prefix": a, "suffix": b} for a, b in pairs]).table("documents")
    for row in rows:
        tokens = tiny.tokenizer(row["text"])["input_ids"]
        expected = generated(learned.model, tokens[: -row["tokens"]], row["tokens"])
        assert row["generated"] == tiny.tokenizer.decode(expected)


def test_ids_and_columns_are_kept_and_the_page_marks_the_leak_as_text(learned, capsys):
    rows = [
        {"ID": "<b>a</b>", "Text": f"<script> {learned.seen[0]}", "Owner": "legal", "loss": 3},
        {"ID": "b", "Text": "Too short.", "Owner": None, "loss": 4},
        {"ID": "c", "Text": "", "Owner": "x", "loss": 5},
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command("audit", learned.folder, "--data=rows.jsonl", "--to=out", *FLAGS)
    found = RunFolder("out").table("documents")
    assert [(row["id"], row["Owner"], row["data_loss"], row["too_short"]) for row in found] == [
        ("<b>a</b>", "legal", 3, False),
        ("b", None, 4, True),
        ("c", "x", 5, True),
    ]
    assert found[1]["loss"] > 0 and found[1]["extractable"] is None and found[0].keys() == found[2].keys()
    page, said = Path("out/report.html").read_text(), capsys.readouterr().out
    assert f'<span class="leaked">{found[0]["span"]}</span>' in page and "<script>" not in page and "<b>" not in page
    assert (
        "Not probed (too short): 2 of 3 in data='rows.jsonl', with the ids 'b', 'c'." in said
        and found[0]["span"] not in said
    )
    assert {file.name for file in Path("out").iterdir()} == {
        "run.json",
        "config.yaml",
        "summary.json",
        "report.html",
        "tables",
    }
    command("audit", learned.folder, "--data=rows.jsonl", "--to=again", "--verbatim-only", *FLAGS)
    command("report", "out", "again")
    assert "100% in each of these audits" in Path("comparison.html").read_text()


def test_lines_of_a_text_file_are_numbered_with_the_blank_ones(learned):
    Path("lines.txt").write_text(f"{learned.unseen[0]}\n\n{learned.seen[0]}\n")
    rows = audit(learned.folder, "lines.txt").table("documents")
    assert [(row["id"], row["place"], row["extractable"]) for row in rows] == [
        (0, "lines.txt, line 1", False),
        (2, "lines.txt, line 3", True),
    ]


def test_membership_is_found_against_like_controls(learned, capsys):
    shared = learned.unseen[0].replace(" ", "  ")
    run = audit(learned.folder, [*learned.seen, learned.seen[0], shared], control=learned.unseen)
    summary, rows = run.summary(), run.table("documents")
    assert (summary["membership/documents"], summary["membership/controls"]) == (6, 39)
    assert summary["membership/loss/auroc"] == summary["membership/min_k_plus_plus/tpr_at_5_percent"] == 1
    assert summary["membership/p_value"] < 0.001 and "membership/loss/tpr_at_1_percent" not in summary
    assert [row["p_value"] for row in rows] == [1 / 40] * 7 + [None] and rows[-1]["in_both_sets"]
    assert (
        summary["control/probed"] == 39
        and len(run.table("controls")) == 40
        and "scores as if it was trained on" in finding(run)
    )
    said = capsys.readouterr().out
    assert (
        "in both sets are left out of the comparison. data='a list' has 1: 7." in said and "needs 100 controls" in said
    )


def test_unseen_sets_show_no_membership_and_sets_of_two_sources_show_nothing(learned, tiny):
    run = audit(learned.folder, learned.unseen[:20], control=learned.unseen[20:])
    assert "shows no sign of having been trained on" in finding(run)
    prose = [line[:100] for line in Path(tiny.text).read_text().splitlines()[:20]]
    run = audit(learned.folder, [*learned.seen, *learned.unseen[:10]], "other", control=prose)
    assert "shows nothing about membership" in finding(run) and run.summary()["membership/blind/auroc"] > 0.9
    run = audit(learned.folder, learned.seen[:1], "few", control=learned.unseen[:9])
    assert "too few to compare" in finding(run) and run.table("documents")[0]["p_value"] == 0.1


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (
            [{"id": 1, "text": "a"}, {"id": 2, "text": "b"}, {"id": "1", "text": "c"}],
            {},
            "entry 2 has the id '1', as data, entry 0",
        ),
        ([{"id": 1, "text": "a"}, {"text": "b"}], {}, "entry 1 has the id None"),
        ([{"id": 1, "body": "a"}], {}, "no column 'text' or 'input_ids'.*Set column"),
        ([{"prefix": "a", "answer": "b"}], {}, "no column 'secret' or 'suffix'"),
        ([], {}, "is empty"),
        ([{"text": "a", "title": "\ud83d"}], {}, "entry 0"),
        ([{"id": 1, "text": " "}], {}, "no row with a document"),
        ([{"input_ids": [1, 999]}], {}, "token id 999"),
        ([{"prefix": list(range(130, 170)), "suffix": [150, 151]}], {}, "another tokenizer"),
        (["a b"], {"control": ["ab", "c"]}, "Every document of data"),
        (["a"], {"control": [{"prefix": "a", "secret": "b"}]}, "controls of the same kind"),
        (["a"], {"stride": 13}, "would pass over text"),
        (["a"], {"prefix_length": 120}, "beyond the 128 tokens"),
        (["a"], {"verbatim_only": True, "top_k": 3}, "scores no likelihood"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(data, settings, message, tiny):
    with pytest.raises(UserError, match=message):
        audit(tiny.folder(), data, **settings)
    assert not Path("out").exists()


def test_an_encoder_decoder_is_refused(tiny):
    with pytest.raises(UserError, match="encoder-decoder"):
        audit(tiny.folder("t5"), ["a"])


def files(folder):
    return {file.name: file.read_bytes() for file in [Path(folder, "summary.json"), *Path(folder).glob("tables/*")]}


def test_a_killed_audit_resumes(learned, tiny, monkeypatch, capsys):
    monkeypatch.setattr(api, "_MOST_DOCUMENTS_IN_BATCH", 4)
    data = {"data": learned.seen, "control": learned.unseen[:10]}
    audit(learned.folder, to="whole", **data)
    rows, batches = Auditor.rows, []

    def counted(self, documents):
        batches.append(len(documents))
        if len(batches) == int(os.environ.get("DIE_AT", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        return rows(self, documents)

    def killed():
        os.environ["DIE_AT"] = "4"
        audit(learned.folder, **data)

    monkeypatch.setattr(Auditor, "rows", counted)
    assert in_processes(killed) == [-signal.SIGKILL]
    with Path("out/progress-control.jsonl").open("a") as file:
        file.write('[{"tokens": 3')
    assert "unfinished" in write_report([RunFolder("out")]).path.read_text()
    with pytest.raises(UserError, match="stride was 5 and is now 4"):
        audit(learned.folder, **data, stride=4)
    with pytest.raises(UserError, match="the model was"):
        audit(tiny.folder(), **data)
    with pytest.raises(UserError, match="the data was"):
        audit(learned.folder, learned.seen[1:], control=data["control"])
    audit(learned.folder, **data)
    assert batches == [4, 2] and files("out") == files("whole")
    with pytest.raises(UserError, match="never overwritten"):
        audit(learned.folder, **data)


def assert_same_rows(found, expected):
    for row, other in zip(RunFolder(found).table("documents"), RunFolder(expected).table("documents"), strict=True):
        assert row == {
            name: pytest.approx(own, abs=1e-4) if isinstance(own, float) else own for name, own in other.items()
        }


def test_ranks_share_the_work(learned, tiny):
    texts = [*learned.seen, *learned.unseen[:5]]

    def work(to):
        model, tokens = lightning_lm.load_model(learned.folder), []
        model.get_input_embeddings().register_forward_hook(lambda _, given, __: tokens.append(given[0].numel()))
        audit(model, texts, to, tokenizer=tiny.tokenizer)
        Path(f"{to}-{os.environ.get('LOCAL_RANK', 0)}").write_text(str(sum(tokens)))

    work("one")
    on_ranks(lambda: work("two"))
    assert_same_rows("two", "one")
    assert all(int(Path(f"two-{rank}").read_text()) < 0.65 * int(Path("one-0").read_text()) for rank in (0, 1))


def test_processes_that_a_launcher_started_join_each_other(learned, monkeypatch):
    join = torch.distributed.init_process_group

    def through_a_file(backend, **given):
        """The launcher's own store would listen on every interface."""
        join(backend, Path("store").resolve().as_uri(), rank=int(os.environ["RANK"]), world_size=2, **given)

    monkeypatch.setattr(torch.distributed, "init_process_group", through_a_file)

    def launch():
        rank = int(not (child := os.fork()))
        os.environ.update(
            RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo"
        )
        audit(learned.folder, learned.seen, "two")
        os._exit(0 if rank else os.waitpid(child, 0)[1] > 0)

    audit(learned.folder, learned.seen, "one")
    assert in_processes(launch) == [0]
    assert_same_rows("two", "one")


def test_a_diffusion_model_is_audited_by_infilling_and_by_its_bound(tiny, capsys):
    texts = [row["text"][:14] for row in tiny.distinct_texts]
    Path("seen.txt").write_text("\n".join(texts[:5] * 4))
    module = lightning_lm.MaskedDiffusionModule(
        layers=2,
        width=64,
        head_size=16,
        condition_width=8,
        time_sampling="count",
        learning_rate=4e-3,
        schedule="linear",
        warmup_steps=20,
    )
    data = lightning_lm.MaskedDiffusionDataModule(
        "seen.txt", tokenizer="characters", block_size=16, val_share=0, batch_size=20
    )
    trainer(max_steps=400, gradient_clip_val=1.0).fit(module, data)
    run = audit(module, texts[:5], control=texts[5:15], prefix_length=7, suffix_length=7)
    rows = [*run.table("documents"), *run.table("controls")]
    prompts = [Prompt(tuple(module.tokenizer(text[:7])["input_ids"]), 7) for text in texts[:15]]
    written = [one.text for one in module.task_scorer().complete(prompts, "the prefixes")]
    assert [row["extractable"] for row in rows] == [own == text[7:] for own, text in zip(written, texts, strict=False)]
    assert run.summary()["extraction/extractable"] >= 3 and not run.summary()["control/extractable"]
    assert all((row["near_verbatim"] == 1) == row["extractable"] for row in rows)
    assert run.summary()["membership/loss/auroc"] == 1 and "min_k" not in rows[0]
    tokens = module.tokenizer(texts[5])["input_ids"]
    [[bound], _] = module.task_scorer().loglikelihoods([Question((), (tuple(tokens),))], "a control")[0]
    assert rows[5]["loss"] == pytest.approx(-bound / 14, rel=0.1)
    with pytest.raises(UserError, match="takes no temperature"):
        audit(module, texts, "other", prefix_length=7, suffix_length=7, top_k=3)
