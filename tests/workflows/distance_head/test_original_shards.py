import io
import json
import lzma
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.distance import jensenshannon

from lightning_lm import DistanceHeadModule, UserError, import_shards, load_model
from lightning_lm.models.foreign_pickles import load_plain_pickle
from lightning_lm.workflows.distance_head.store import Store, TokenTable
from tests import running
from tests.workflows.distance_head.tiny import models


def write_shards(tiny, small_logits=False, large_logits=False):
    """The two models' documents are divided and ordered differently. Returns each document's divergences."""
    texts = {f"id{at}": text[:90] for at, text in enumerate(Path(tiny.text).read_text().splitlines()[:12])}
    Path("prompts.json").write_text(json.dumps({**texts, "empty": ""}))
    probabilities = {}
    for (role, folder), as_logits, size in zip(models(tiny).items(), (small_logits, large_logits), (5, 4), strict=True):
        model, saved = load_model(folder).requires_grad_(False), {"empty": torch.zeros(0)}
        for name, text in texts.items():
            output = model(torch.tensor([tiny.tokenizer(text)["input_ids"]]), output_hidden_states=True)
            saved[name] = (output.logits if as_logits else output.hidden_states[-1])[0].bfloat16()
            logits = saved[name] if as_logits else model.lm_head(saved[name].float())
            probabilities.setdefault(name, []).append(logits.double().softmax(-1).numpy())
        Path(role).mkdir()
        names = list(saved)[:: 1 if size == 5 else -1]
        for index, first in enumerate(range(0, len(names), size)):
            content = pickle.dumps({name: saved[name] for name in names[first : first + size]}, pickle.HIGHEST_PROTOCOL)
            file = f"{role}/wiki_val_pythia_70m{'' if as_logits else '_emb'}_{index * 5}.pickle"
            Path(file + ".xz" * (index % 2)).write_bytes(lzma.compress(content) if index % 2 else content)
    return {name: jensenshannon(*pair, axis=1) ** 2 for name, pair in probabilities.items()}


def imported(tiny, **options):
    import_shards("small_model", "large_model", "store", **{**models(tiny), **options})
    table = TokenTable([Store(Path("store"))])
    return table.take(table.rows_of(0), "jsd", "token", "position", "small_nll")


@pytest.mark.parametrize("logits", [(False, False), (False, True), (True, True)])
def test_imported_shards_are_paired_by_id_and_train_a_probe_that_scores_text(logits, tiny, make_data):
    expected = write_shards(tiny, *logits)
    np.testing.assert_allclose(imported(tiny)["jsd"], np.concatenate(list(expected.values())), atol=1e-5)
    module, trainer = DistanceHeadModule(append_entropy=True), running.trainer(max_epochs=2)
    trainer.fit(module, make_data("store"))
    assert "val/r2_entropy_only" in trainer.callback_metrics and "val/r2_token_identity" not in trainer.callback_metrics
    assert np.std([row["score"] for row in module.score("Some new text")]) > 0


def test_imported_logits_do_not_mix_with_text(tiny, make_data):
    write_shards(tiny, small_logits=True)
    imported(tiny)
    with pytest.raises(UserError, match="The probe reads logits"):
        running.trainer(max_steps=1).fit(DistanceHeadModule(), make_data("store", val=tiny.text))


def test_a_filter_and_the_prompts(tiny, capsys):
    expected = write_shards(tiny)
    masks = {name: torch.arange(len(values)) % 3 == 1 for name, values in expected.items()}
    Path("filter.pickle").write_bytes(pickle.dumps(masks))
    names = [word for role, folder in models(tiny).items() for word in (f"--{role.replace('_', '-')}", folder)]
    running.command("import-shards", "small_model", "large_model", "--to=by_command", *names, "--filter=filter.pickle")
    assert f"--data.train by_command --data.small_model {names[1]}" in capsys.readouterr().out
    found = imported(tiny, filter_file="filter.pickle", prompts="prompts.json")
    np.testing.assert_allclose(found["jsd"], np.concatenate([values[1::3] for values in expected.values()]), atol=1e-5)
    texts = json.loads(Path("prompts.json").read_text()).values()
    assert found["token"].tolist() == [token for text in texts for token in tiny.tokenizer(text)["input_ids"][1::3]]
    assert len(Store(Path("by_command"))) == len(found["jsd"]) and np.isfinite(found["small_nll"][:5]).all()


@pytest.mark.parametrize("role", ["small_model", "large_model"])
def test_a_missing_shard_is_named_and_leaves_no_store(role, tiny):
    write_shards(tiny)
    next(Path(role).glob("*_5.pickle.xz")).unlink()
    with pytest.raises(UserError, match=r"Document 'id\d+' is in .* Add its shard"):
        imported(tiny)
    assert not list(Path().glob("store*"))


class LeavesAFile:
    def __reduce__(self):
        return open, ("ran", "w")


class InsideAStorage:
    def __reduce__(self):
        torch.save(LeavesAFile(), hidden := io.BytesIO(), _use_new_zipfile_serialization=False)
        return torch.storage._load_from_bytes, (hidden.getvalue(),)


@pytest.mark.parametrize("content", [LeavesAFile(), InsideAStorage(), np.zeros(2)], ids=type)
def test_a_pickle_of_anything_else_is_refused_unread(content):
    Path("shard.pickle").write_bytes(pickle.dumps({"id": content}))
    with pytest.raises(UserError, match="tensors and containers only"):
        load_plain_pickle(Path("shard.pickle"))
    assert not Path("ran").exists()
