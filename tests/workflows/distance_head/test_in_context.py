import numpy as np
import pytest
import torch
from scipy.stats import entropy

from lightning_lm import InContextTestModule, UserError, in_context_test
from lightning_lm.workflows.distance_head.in_context import InContextTest
from tests import running
from tests.tiny_models import tiny_model


@torch.no_grad()
def plain_scores(model, tokenizer, prefix, k, longest, separator):
    def next_probabilities(tokens):
        return model(torch.tensor([tokens])).logits[0, -1].double().softmax(-1).numpy()

    first = next_probabilities(prefix)
    hints, after = np.argsort(-first)[:k], []
    for hint in hints.tolist():
        continuation = [hint]
        while len(continuation) < longest and "." not in tokenizer.decode(continuation) and hint != 0:
            if (token := int(next_probabilities(prefix + continuation).argmax())) == 0:
                break
            continuation.append(token)
        after.append(next_probabilities(prefix + continuation + separator + prefix))
    joint = first[hints, None] / first[hints].sum() * [row[hints] / row[hints].sum() for row in after]
    return min(map(entropy, after)), entropy(joint.ravel(), np.outer(joint.sum(1), joint.sum(0)).ravel())


@pytest.mark.parametrize(("kind", "separator"), [("gpt2", None), ("llama", "\n"), ("gemma2", None)])
def test_the_shared_cache_gives_what_separate_passes_give(kind, separator, tiny):
    model = tiny_model(kind, initializer_range=0.3, **({"sliding_window": 16} if kind == "gemma2" else {}))
    with torch.no_grad():  # So that continuations end at different lengths.
        model.get_output_embeddings().weight[[0, tiny.tokenizer.convert_tokens_to_ids(".")]] *= 2.5
    prefixes = ["The statement is", "A name " * 60]
    between = [0] if separator is None else tiny.tokenizer(separator)["input_ids"]
    for found, text in zip(in_context_test(model, tiny.tokenizer, prefixes, 5, 21, separator), prefixes, strict=True):
        fitting = tiny.tokenizer(text)["input_ids"][-53:]
        assert found == pytest.approx(plain_scores(model, tiny.tokenizer, fitting, 5, 21, between), abs=1e-4)


def test_the_module_tests_the_prefix_that_was_labelled(tiny, make_data, monkeypatch):
    asked, scores = [], InContextTest.scores
    monkeypatch.setattr(InContextTest, "scores", lambda test, prefix: asked.append(prefix) or scores(test, prefix))
    module = InContextTestModule("gapless", (0, None), 2.5, top_k=3, continuation_length=3)
    data = make_data(large_model=tiny.folder("llama", initializer_range=0.5), max_eval_rows=20)
    found = running.trainer().validate(module, data, verbose=False)[0]
    names = ("", "_mutual_information", "_entropy_only", "_token_identity", "_shuffled_labels", "_margin")
    assert {f"val/auroc{name}" for name in names} <= found.keys()
    entropies = [entropy(module.model.eval()(torch.tensor([prefix])).logits[0, -1].softmax(-1)) for prefix in asked]
    assert entropies == pytest.approx(data.rows["val"].take(np.arange(20), "small_entropy")["small_entropy"], abs=1e-4)
    with pytest.raises(UserError, match="top_k"):
        InContextTestModule(top_k=1)
    with pytest.raises(UserError, match="trains nothing"):
        running.trainer().fit(InContextTestModule(), make_data())
