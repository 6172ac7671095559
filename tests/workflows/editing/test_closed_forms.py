"""ROME, MEMIT and AlphaEdit against known answers, and against the papers' plain procedures."""

import copy

import pytest
import torch

from benchmarks import paper_editing
from lightning_lm import UserError
from lightning_lm.workflows.editing.cases import Encoder
from lightning_lm.workflows.editing.locating import statistics, targets, tracing
from lightning_lm.workflows.editing.locating.facts import encoded_fact, written_prefixes
from lightning_lm.workflows.editing.locating.least_squares import LeastSquares
from lightning_lm.workflows.editing.mass import corpus
from lightning_lm.workflows.editing.mass.corpus import Corpus
from lightning_lm.workflows.editing.mass.edited_model import EditedModel
from lightning_lm.workflows.editing.mass.editing import frozen
from lightning_lm.workflows.editing.methods.alphaedit import AlphaEdit, null_space_solver
from lightning_lm.workflows.editing.methods.memit import Memit
from lightning_lm.workflows.editing.methods.rome import Rome, rank_one_change
from lightning_lm.workflows.editing.records import given_records
from tests.tiny_models import tiny_model

RECORDS = given_records(
    [
        ("The capital of Peru is", "Rome", "Peru"),
        ("Old York lies in the", "sea of the", "Old York"),
        ("a is the", "a", "a"),  # The subject is the text's first token.
        ("They all know Zoë", "the", "Zoë"),  # It ends the prompt, with a letter of two tokens.
    ]
)


def under_edit(tiny, kind="gpt2", **changes):
    layers = {"n_layer" if kind == "gpt2" else "num_hidden_layers": 3}
    spread = {"init_std" if kind == "opt" else "initializer_range": 0.2}
    model = tiny_model(kind, **layers, **spread, **changes)
    encoder = Encoder.of(model.config, tiny.tokenizer)
    return EditedModel(model, encoder, Corpus(model, encoder, tiny.text))


def plain_side(edited, settings, layers):
    """Return a copy of the model, its last edited block and edited matrices, the facts, and each layer's C."""
    model, blocks = copy.deepcopy(edited.model).requires_grad_(False), edited.blocks
    prefixes = written_prefixes(blocks, edited.encoder, settings.prefixes, 0)
    facts = [encoded_fact(record, edited.encoder, prefixes) for record in RECORDS]
    moments = [statistics.regularized(own, blocks.device) for own in edited.second_moments(layers).values()]
    block = next(name for name, module in edited.model.named_modules() if module is blocks.blocks[layers[-1]])
    return model, model.get_submodule(block), [model.get_submodule(blocks.names[at]) for at in layers], facts, moments


def assert_same_changes(edited, plain):
    found = copy.deepcopy(edited.model.state_dict())
    edited.undo()
    changed = 0
    for name, original in edited.model.state_dict().items():
        change = plain.state_dict()[name] - original
        assert (found[name] - original - change).norm() <= 2e-3 * change.norm()
        changed += bool(change.any())
    return changed


def test_the_known_answers():
    key, wanted, moment = torch.ones(1, 2).double(), torch.ones(1, 1), torch.diag(torch.tensor([1.0, 4.0])).double()
    assert rank_one_change(key[0], wanted[0], statistics.inverse(moment))[0].tolist() == pytest.approx([0.8, 0.2])
    assert Memit(preserve=1 / 2).solver(moment).change(key, wanted)[0].tolist() == pytest.approx([4 / 9, 1 / 9])
    assert null_space_solver(torch.tensor([[0.0], [1.0]]), 1).change(key, wanted)[0].tolist() == pytest.approx([0, 0.5])


def test_more_keys_than_one_part_holds_give_the_direct_solution():
    keys, residuals = torch.randn(1500, 9, generator=torch.Generator().manual_seed(0)).double().split(6, 1)
    expected = residuals.T @ keys @ torch.linalg.inv(5 * torch.eye(6) + keys.T @ keys)
    torch.testing.assert_close(LeastSquares(torch.eye(6).double() / 5).change(keys, residuals), expected)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "llama", "qwen2", "opt"])
def test_batched_memit_is_the_papers(kind, tiny):
    edited, method = under_edit(tiny, kind), Memit(steps=5)
    plain, *arguments, moments = plain_side(edited, method, [0, 1])
    paper_editing.memit(plain, *arguments, method, moments)
    with frozen(edited.model):
        method.check(edited, RECORDS)
        method.prepare(edited)(RECORDS)
    assert assert_same_changes(edited, plain) == 2


def test_alphaedit_in_two_batches_is_the_papers(tiny):
    edited, method, earlier = under_edit(tiny), AlphaEdit(steps=3), [0, 0]
    plain, block, matrices, facts, moments = plain_side(edited, method, [0, 1])
    with frozen(edited.model):
        make = method.prepare(edited)
        for batch in (slice(0, 2), slice(2, 4)):
            paper_editing.alphaedit(plain, block, matrices, facts[batch], method, moments, earlier)
            make(RECORDS[batch])
    assert assert_same_changes(edited, plain) == 2
    assert "In layer 0, P has rank" in edited.notes[0]


def test_rome_is_the_papers_with_one_key(tiny):
    edited, method = under_edit(tiny, "llama"), Rome(steps=3)
    plain, _, [matrix], facts, [moment] = plain_side(edited, method, [1])
    paper_editing.rome(plain, matrix, facts, method, moment)
    with frozen(edited.model):
        method.prepare(edited)(RECORDS)
    assert assert_same_changes(edited, plain) == 1


def test_each_edit_of_a_batch_ends_its_search_by_itself(tiny, monkeypatch):
    edited, search = under_edit(tiny), Memit(steps=6)
    _, _, _, facts, _ = plain_side(edited, search, [1])
    with frozen(edited.model):
        sizes = targets.state_sizes(edited.blocks, facts, 1)
        endless = search.deltas(edited.blocks, facts, 1, sizes)
        monkeypatch.setattr(targets, "GOOD_ENOUGH", 5.5)
        together = search.deltas(edited.blocks, facts, 1, sizes)
        alone = [
            search.deltas(edited.blocks, [fact], 1, size[None])[0] for fact, size in zip(facts, sizes, strict=True)
        ]
    torch.testing.assert_close(together, torch.stack(alone), rtol=0, atol=1e-3)
    assert {bool((one - other).norm() > 0.01) for one, other in zip(together, endless, strict=True)} == {True, False}


def test_the_statistics_are_the_mean_over_tokens_and_are_computed_once(tiny, monkeypatch):
    edited, keys = under_edit(tiny, seed=7), []
    passages = edited.corpus.for_statistics(128)
    assert not {tuple(one.prompt + one.answer) for one in edited.corpus.held_out} & set(map(tuple, passages))
    with edited.blocks.matrices[1].register_forward_pre_hook(lambda _, inputs: keys.extend(inputs[0].flatten(0, 1))):
        edited.model(torch.tensor(passages))
    expected = torch.stack([torch.outer(key, key) for key in keys]).mean(0)
    torch.testing.assert_close(edited.second_moments([0, 1])[1], expected)
    monkeypatch.setattr(statistics, "second_moments", lambda *_: pytest.fail("It is in the cache."))
    torch.testing.assert_close(under_edit(tiny, seed=7).second_moments([1])[1], expected)
    with pytest.raises(pytest.fail.Exception):
        under_edit(tiny, seed=8).second_moments([1])


def test_by_default_the_model_writes_the_text_once(tiny, monkeypatch):
    edited = under_edit(tiny, seed=9)
    model, encoder = edited.model, edited.encoder
    with frozen(model):
        own = Corpus(model, encoder)
        passages, held_out = torch.tensor(own.for_statistics(128)), own.held_out
        assert passages.shape == (20, 64) and all(tiny.tokenizer.decode(token).strip() for token in passages.unique())
        assert model(passages, labels=passages).loss < model(passages.flip(1), labels=passages.flip(1)).loss - 0.5
        assert not {tuple(one.prompt + one.answer) for one in held_out} & set(map(tuple, passages.tolist()))
        monkeypatch.setattr(corpus, "written_passages", lambda *_: pytest.fail("It is in the cache."))
        edited.add(edited.blocks.names[0], torch.ones(32, 128))
        assert Corpus(model, encoder, unedited=own.cache.unedited).held_out == held_out


@pytest.mark.parametrize(
    ("prompt", "subject", "head"),
    [
        ("Indiana borders on India or", "India", "Indiana borders on India"),
        ("Who wrote THE HOBBIT? It was", "The Hobbit", "Who wrote THE HOBBIT"),
        ("Zoë's C++ (v2) is", "C++ (v2)", "Zoë's C++ (v2)"),
        ("北京的市长是", "北京", "北京"),
    ],
)
def test_a_prompt_is_cut_after_its_subject(prompt, subject, head, tiny):
    [record], decode = given_records([(prompt, "x", subject)]), tiny.tokenizer.decode
    fact = encoded_fact(record, Encoder(tiny.tokenizer, False, 128), [tiny.tokenizer.encode("So.")])
    assert [decode(context.head) for context in fact.contexts] == [head, f"So. {head}"]
    assert [decode(context.head + context.tail) for context in fact.contexts] == [prompt, f"So. {prompt}"]


def test_a_traced_effect_is_that_of_restoring_one_output_by_hand(tiny):
    edited = under_edit(tiny)
    model, blocks, fact = (
        edited.model.requires_grad_(False),
        edited.blocks,
        tracing.Known([5, 6, 7, 8, 9], range(1, 3), 4),
    )
    noise, clean = torch.randn(2, 2, 32, generator=torch.Generator().manual_seed(0)), []
    with blocks.matrices[1].register_forward_hook(lambda _, __, output: clean.append(output[0, 2])):
        model(torch.tensor([fact.prompt]))
    embeddings = model.get_input_embeddings()(torch.tensor([fact.prompt] * 2))
    embeddings[:, 1:3] += noise

    def probability():
        return model(inputs_embeds=embeddings).logits[:, -1].softmax(-1)[:, 4].mean().item()

    def restore(_, __, output):
        output[:, 2] = clean[0]

    corrupted = probability()
    with blocks.matrices[1].register_forward_hook(restore):
        expected = probability() - corrupted
    assert tracing.fact_effects(blocks, fact, noise)[1, 1].item() == pytest.approx(expected, rel=1e-3)
    effects = torch.tensor([[9.0] * 6, [0, 1, 3, 3, 0, 9], [9] * 6, [9] * 6])
    assert tracing.Trace(effects, 1).best_layers(3) == [1, 2, 3]


@pytest.mark.parametrize(
    ("kind", "message"),
    [("gemma2", "normalizes its MLP's output"), ("mixtral", "one MLP in each block"), ("t5", "no causal model")],
)
def test_other_shapes_are_refused(kind, message, tiny):
    model, encoder = tiny_model(kind), Encoder(tiny.tokenizer, False, 128)
    with pytest.raises(UserError, match=message):
        Memit().check(EditedModel(model, encoder, Corpus(model, encoder)), RECORDS)
