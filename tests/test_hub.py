"""Revisions of data sets, models and tokenizers, through the real libraries and a fake hub."""

import pytest
import torch.distributed as dist

from lightning_lm.data.reader import read_documents
from lightning_lm.data.sources import resolve_source
from lightning_lm.data.tokenizers import load_tokenizer
from lightning_lm.errors import UserError
from lightning_lm.hub import keeping_commits, pinned_commit
from lightning_lm.ranks import gathered
from lightning_lm.runs.pretrained import Pretrained
from tests.running import on_ranks
from tests.tiny_models import tiny_model

CORPUS = "datasets/owner/corpus"


def texts(spec):
    return list(read_documents(resolve_source(spec, "train")).dataset["text"])


def corpus(word):
    return {"README.md": "A corpus.", "train.txt": f"{word} 1\n{word} 2\n", "test.txt": f"{word} 3\n"}


def test_a_source_names_a_branch_a_ref_or_a_commit(hub):
    old = hub.push(CORPUS, corpus("old"))
    before = resolve_source("hf:owner/corpus", "train")
    hub.push(CORPUS, corpus("converted"), "refs/convert/parquet")
    hub.push(CORPUS, corpus("new"))
    assert resolve_source(f"hf:owner/corpus@{old}", "train").fingerprint == before.fingerprint
    assert list(read_documents(before).dataset["text"]) == ["old 1", "old 2"]
    assert texts("hf:owner/corpus") == texts("hf:owner/corpus@main:default") == ["new 1", "new 2"]
    assert texts(f"hf:owner/corpus@{old}::train[:1]") == ["old 1"]
    assert texts("hf:owner/corpus@refs/convert/parquet:default:test") == ["converted 3"]
    with pytest.raises(UserError, match=r"train='hf:owner/corpus@v9'.*Revision 'v9' doesn't exist"):
        resolve_source("hf:owner/corpus@v9", "train")
    with pytest.raises(UserError, match=r"no split 'dev'.*hf:owner/corpus@main::SPLIT"):
        resolve_source("hf:owner/corpus@main::dev", "train")


def test_without_the_hub_no_other_download_stands_in_for_a_revision(hub):
    old, new = hub.push(CORPUS, corpus("old"), "v1"), hub.push(CORPUS, corpus("new"))
    online = resolve_source("hf:owner/corpus", "train")
    read_documents(online)
    hub.set_offline(True)
    for spec in ("hf:owner/corpus", "hf:owner/corpus@main", f"hf:owner/corpus@{new}"):
        assert resolve_source(spec, "train").fingerprint == online.fingerprint
    for revision in (old, "v1"):
        with pytest.raises(UserError, match=f"does not give revision {revision}, and the latest download is of {new}"):
            resolve_source(f"hf:owner/corpus@{revision}", "train")


def test_kept_commits_outlast_a_push(hub, tiny):
    first = {"owner/model": hub.push("owner/model", tiny.folder()), CORPUS: hub.push(CORPUS, corpus("old"))}
    commits = {}
    with keeping_commits(commits):
        resolve_source("hf:owner/corpus", "train")
        tokens = len(load_tokenizer("owner/model"))
    assert commits == first
    hub.push("owner/model", {"config.json": "{}"})
    hub.push(CORPUS, corpus("new"))
    with keeping_commits(commits):
        assert texts("hf:owner/corpus::test") == ["old 3"]
        assert len(load_tokenizer("owner/model")) == tokens
        assert Pretrained("owner/model").commit == first["owner/model"]


def test_a_model_is_loaded_at_the_commit_that_it_reports(hub, tiny):
    first = hub.push("owner/model", tiny.folder())
    model = Pretrained("owner/model")
    assert model.commit == first
    hub.push("owner/model", tiny.folder(seed=1))
    assert model.load().lm_head.weight.equal(tiny_model().lm_head.weight)


def test_ranks_agree_on_a_commit_also_where_only_one_asks():
    def resolve():
        rank = dist.get_rank()
        if rank == 1:
            assert pinned_commit("owner/judge", None, "model", lambda: "a" * 40) == "a" * 40
        commits = gathered(pinned_commit("owner/model", None, "model", lambda: str(rank) * 40))
        assert commits in (["0" * 40] * 2, ["1" * 40] * 2)

    on_ranks(resolve)
