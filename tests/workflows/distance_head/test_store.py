import ctypes
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy
from tokenizers import processors

from lightning_lm import DistanceHeadModule, UserError, load_model
from lightning_lm.data.builtin.catalog import python_docs
from lightning_lm.data.tokenizers import learn_bpe, load_tokenizer
from lightning_lm.workflows.distance_head import model_pass
from lightning_lm.workflows.distance_head.store import SCORES, Store, TokenTable, written_records
from tests import running
from tests.tiny_models import tiny_model

TEXTS = [text[:size] for text, size in zip([t for t in python_docs() if len(t) > 200], (20, 25, 190, 60), strict=False)]


def prepared(data):
    data.setup()
    return data


def everything(store):
    table = TokenTable([store])
    return table.take(table.rows_of(0), *(name for kind in store.parts.values() for name in kind.names))


def files(folder):
    return {file.name: file.read_bytes() for file in Path(folder).glob("train/*") if file.suffix != ".lock"}


def with_start_token(folder, to):
    tokenizer = load_tokenizer(shutil.copytree(folder, to))
    tokenizer.bos_token = tokenizer.eos_token
    marker = tokenizer.eos_token
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        f"{marker} $A", special_tokens=[(marker, 0)]
    )
    tokenizer.save_pretrained(to)
    return to


@pytest.mark.parametrize(("kind", "starts"), [("gpt2", False), ("gemma2", True), ("opt", False), ("gpt_neox", True)])
def test_every_row_is_what_the_models_say_of_its_window(kind, starts, tiny, make_data):
    # The large model's vocabulary is padded.
    folders = [tiny.folder(kind), tiny.folder("llama", vocab_size=384, initializer_range=0.3), tiny.folder(seed=3)]
    folders = [with_start_token(folder, f"model{at}") if starts else folder for at, folder in enumerate(folders)]
    Path("text.txt").write_text("\n\n".join(TEXTS))
    names = dict(zip(("small_model", "large_model", "third_model"), folders, strict=True))
    data = prepared(make_data("text.txt", **names, layers=[0, 1, 2], top_k=3, max_document_tokens=None))
    stored, (small, large, third) = everything(data.stores["train"]), map(load_model, folders)

    expected_places, room = [], 40 - starts
    for number, text in enumerate(TEXTS):
        tokens = data.tokenizer(text)["input_ids"]
        expected_places += [(number, at - starts, tokens[at - 1], tokens[at]) for at in range(1, len(tokens))]
        for first in range(0, len(tokens) - 1, room):
            opening = [0] * (starts and first > 0)
            window = torch.tensor([opening + tokens[:-1][first : first + room]])
            with torch.no_grad():
                outputs = [model(window, output_hidden_states=True) for model in (small, large, third)]
            p, q = (out.logits[0, len(opening) :, :320].double().softmax(-1).numpy() for out in outputs[:2])
            rows = np.flatnonzero(stored["document"] == number)[first : first + room]
            at = np.arange(len(rows)), stored["next_token"][rows]
            expected = {
                "small_entropy": entropy(p, axis=1),
                "large_entropy": entropy(q, axis=1),
                "jsd": jensenshannon(p, q, axis=1) ** 2,
                "small_nll": -np.log(p[at]),
                "large_nll": -np.log(q[at]),
                "small_top": p.argmax(1),
                "large_top": q.argmax(1),
                "top_tokens": np.argsort(-q)[:, :3],
                "top_log_p": np.log(-np.sort(-q)[:, :3]),
                "third": outputs[2].hidden_states[-1][0, len(opening) :],
                **{
                    name: outputs[0].hidden_states[depth][0, len(opening) :]
                    for name, depth in (("layer_0", 0), ("layer_1", 1), ("final", -1))
                },
            }
            for name, values in expected.items():
                np.testing.assert_allclose(stored[name][rows], values, atol=1e-4, err_msg=name)
    found = zip(*(stored[name].tolist() for name in ("document", "position", "token", "next_token")), strict=True)
    assert list(found) == expected_places
    if kind == "gpt2":  # The last block's output is taken before the last norm.
        normed = small.transformer.ln_f(torch.from_numpy(stored["layer_2"])).detach()
        np.testing.assert_allclose(normed, stored["final"], atol=1e-5)
        assert not np.allclose(stored["layer_2"], stored["final"], atol=0.1)


@pytest.mark.parametrize("part", ["states", "scores"])
def test_a_killed_pass_resumes_to_the_same_bytes(part, make_data, monkeypatch):
    monkeypatch.setattr(model_pass, "LEAST_SHARD_ROWS", 400)
    prepared(make_data(store="whole"))

    def die_while_writing():
        rename = Path.replace

        def replace(path, target):
            if target.name == f"{part}-00002.npy":
                os.kill(os.getpid(), signal.SIGKILL)
            return rename(path, target)

        Path.replace = replace
        prepared(make_data(store="killed"))

    assert running.in_processes(die_while_writing) == [-signal.SIGKILL]
    written = {file: file.stat().st_mtime_ns for file in Path("killed/train").glob(f"{part}-*.npy")}
    prepared(make_data(store="killed"))
    assert files("killed") == files("whole")
    assert len(written) == 2 and written == {file: file.stat().st_mtime_ns for file in written}


def test_ranks_share_the_pass(make_data, monkeypatch):
    monkeypatch.setattr(model_pass, "LEAST_SHARD_ROWS", 200)
    prepared(make_data(store="alone"))

    def build():
        def noting(file, *arguments):
            with Path("written.txt").open("a") as log:
                log.write(f"{file.name}\n")
            return written_records(file, *arguments)

        model_pass.written_records = noting
        prepared(make_data(store="shared"))

    running.on_ranks(build)
    assert files("shared") == files("alone")
    assert sorted(Path("written.txt").read_text().split()) == sorted(f.name for f in Path("alone").glob("train/*.npy"))


def test_a_second_run_loads_no_model_whatever_its_target_and_seed(make_data, no_model_loads):
    prepared(make_data())
    no_model_loads()
    module = DistanceHeadModule("jsd", bins=3, binning="quantile", inputs="logits", append_top_token=True)
    trainer = running.trainer(max_steps=2)
    trainer.fit(module, make_data(seed=5))
    assert trainer.global_step == 2


def test_splits_and_folds_share_no_document(make_data):
    def documents(data, split):
        rows = data.tokens[split]
        return set(rows.take(np.arange(len(rows)), "document")["document"].tolist())

    folds = [prepared(make_data(val_share=0.25, fold=fold)) for fold in range(4)]
    held_out = [documents(data, "val") for data in folds]
    assert sum(map(len, held_out)) == len(set.union(*held_out))
    assert all(
        documents(data, "train") == set.union(*held_out) - own for data, own in zip(folds, held_out, strict=True)
    )
    assert 2400 < len(folds[0].stores["train"]) <= 2500


def memory_in_use():
    """Without the freed blocks that glibc keeps, which depend on what ran before and on the number of steps."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return psutil.Process().memory_info().rss


def test_memory_is_flat_when_the_store_grows_tenfold(make_data):
    small = prepared(make_data()).stores["train"]

    def peak_while_training(shards):
        folder, width = Path(f"store{shards}"), 4096  # 40 MB a shard.
        manifest = {**small.manifest, "widths": {"final": width}, "shard_rows": [len(small)] * shards}
        store = Store.create(folder, **manifest)
        for shard in range(shards):
            np.save(store.file("scores", shard), small.read("scores", 0).astype(SCORES))
            np.save(store.file("states", shard), np.ones(len(small), store.parts["states"]))

        def train():
            sizes, module = [], DistanceHeadModule()
            module.on_train_batch_end = lambda *_: sizes.append(memory_in_use())
            running.trainer(max_epochs=1).fit(module, make_data(str(folder), val_share=0, batch_size=256))
            Path("peak").write_text(str(max(sizes)))

        running.on_ranks(train, 1)
        shutil.rmtree(folder)
        return int(Path("peak").read_text())

    assert peak_while_training(10) - peak_while_training(1) < 40e6  # The store grows by 360 MB.


def test_mistakes_are_named_before_a_model_is_loaded(tiny, make_data, no_model_loads, monkeypatch):
    prepared(make_data(store="made"))
    tiny_model().save_pretrained("other")
    learn_bpe(TEXTS, 300).save_pretrained("other")
    Path("one.txt").write_text(f"\n{TEXTS[2]}\n\n")
    no_model_loads()
    for options, message in (
        ({"large_model": "other"}, "different tokenizers"),
        ({"large_model": make_data().hparams.small_model}, "two different models"),
        ({"store": "made", "large_model": tiny.folder(seed=4)}, "other models or data: large_model"),
        ({"store": "made", "train": "builtin:python-docs"}, "other models or data: data"),
        ({"train": "made/train", "small_model": tiny.folder(seed=4)}, "other models or data: small_model"),
        ({"train": "made/train", "layers": [1]}, "has no layer_1"),
        ({"train": "made/train", "top_k": 3}, "has no top tokens"),
        ({"train": "made"}, "a folder of stores"),
        ({"val": "one.txt", "fold": 1}, "Leave val out"),
        ({"train": "one.txt"}, "too few documents"),
        ({"layers": [3]}, "expected 0 to 2"),
        ({"block_size": 129}, "at most 128"),
        ({"fold": 3}, "fold=3"),
    ):
        with pytest.raises(UserError, match=message):
            prepared(make_data(**options))
    for module, options, message in (
        (DistanceHeadModule(inputs="third"), {}, "third_model"),
        (DistanceHeadModule("large_distribution"), {}, "top_k"),
        (DistanceHeadModule(layers=[1]), {}, "not stored"),
        (DistanceHeadModule(), {"balance": "class"}, "needs classes"),
    ):
        with pytest.raises(UserError, match=message):
            running.trainer().fit(module, make_data(store="unmade", **options))
    with pytest.raises(UserError, match="no text to score"):
        make_data("made/train").setup("predict")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    with pytest.raises(UserError, match="Too little disk"):
        prepared(make_data(store="full"))


def test_a_damaged_or_newer_store_is_named(make_data):
    store = prepared(make_data(store="made")).stores["train"]
    shard = store.file("states", 0)
    shard.write_bytes(shard.read_bytes()[:-8])
    with pytest.raises(UserError, match=r"states-00000\.npy is missing or damaged"):
        prepared(make_data(store="made"))
    shard.unlink()
    assert len(prepared(make_data(store="made")).stores["train"]) == len(store)
    Path("made/train/store.json").write_text(json.dumps({**store.manifest, "format_version": 2}))
    with pytest.raises(UserError, match="Upgrade"):
        prepared(make_data("made/train"))


def test_empty_documents_are_skipped_and_counted(make_data, capsys):
    Path("text.txt").write_text("\n \n".join([*TEXTS, "a"]))
    prepared(make_data("text.txt"))
    said = capsys.readouterr().out
    assert "Skipped 4 empty rows" in said and "Skipped 1 documents" in said and " MB more in " in said


@pytest.mark.parametrize("name", ["states-00000.npy", "store.json"])
def test_a_changed_byte_in_a_users_store_is_an_error_and_the_file_is_kept(name, make_data):
    prepared(make_data(store="made"))
    file = Path("made/train", name)
    changed = file.read_bytes()[:-1] + b" "
    file.write_bytes(changed)
    for options in ({"store": "made"}, {"train": "made/train"}):
        with pytest.raises(UserError, match=f"{name} is missing or damaged.*has changed.*Delete"):
            prepared(make_data(**options))
    assert file.read_bytes() == changed
