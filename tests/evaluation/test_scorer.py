"""Shared prefixes, trees of choices and padded batches give what one plain pass for each request gives."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM

from lightning_lm.evaluation.scorer import LanguageModelScorer
from lightning_lm.models.completion import Completer, Prompt, completion
from lightning_lm.models.decoding import Sampling
from lightning_lm.models.likelihood import LikelihoodReader, Question
from lightning_lm.models.plain import PlainLanguageModel
from lightning_lm.models.prefix_trees import shared_prefixes
from lightning_lm.models.split_model import SplitModel
from tests.tiny_models import VOCABULARY, tiny_model

SHOTS = tuple(range(20, 90))
CHOICES = ((5,), (5, 6, 7), (5, 6, 8, 9), (10, 11), (5, 6, 7))
QUESTIONS = [
    *(Question((*SHOTS, *range(100, 101 + size)), CHOICES[size % 3 :]) for size in range(6)),
    Question((3,), CHOICES),
    Question((4, 4, 4), ((9,), (10,))),
]


def model_of(kind):
    if kind == "plain":
        return PlainLanguageModel(tiny_model("llama"), "a plain model")
    if kind == "windowed":
        return tiny_model("gemma2", sliding_window=40, initializer_range=0.2)
    if kind in ("bloom", "mamba"):  # Neither goes by position ids.
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=1)
        return AutoModelForCausalLM.from_config(config).eval()
    return tiny_model(kind) if kind == "t5" else tiny_model(kind, initializer_range=0.2)


@torch.no_grad()
def plain_logits(model, context, continuation):
    """One row of logits for each of the continuation's tokens, and one for what follows."""
    if model.config.is_encoder_decoder:
        return model(torch.tensor([context]), decoder_input_ids=torch.tensor([[0, *continuation]])).logits[0]
    return model(torch.tensor([[*context, *continuation]])).logits[0, len(context) - 1 :]


def plain_greedy(model, context, length):
    written = []
    for _ in range(length):
        written.append(int(plain_logits(model, context, written)[-1].argmax()))
    return tuple(written)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "opt", "windowed", "bloom", "mamba", "plain", "t5"])
def test_loglikelihoods(kind, tiny):
    model = model_of(kind)
    likeliest = plain_greedy(model, (7, 8), 3)
    questions = [*QUESTIONS, Question((7, 8), (likeliest, (*likeliest[:2], likeliest[2] ^ 1)))]
    found = LanguageModelScorer(model, tiny.tokenizer).loglikelihoods(questions, "")
    for question, scores in zip(questions, found, strict=True):
        for continuation, log_p in zip(question.continuations, scores.log_p, strict=True):
            plain = plain_logits(model, question.context, continuation).log_softmax(-1)
            assert log_p == pytest.approx(float(plain[range(len(continuation)), continuation].sum()), abs=1e-4)
    assert found[-1].is_greedy.tolist() == [True, False]


@torch.no_grad()
def test_a_shared_token_is_computed_once_and_logits_only_where_they_are_read():
    split = SplitModel(model_of("llama"))
    reader, read, logits = LikelihoodReader(split), [], []
    split.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: read.append(given[0].numel()))
    split.logits = lambda states, head=split.logits: logits.append(len(states)) or head(states)
    for job in reader.plan([Question((*SHOTS, number), CHOICES) for number in range(6)]):
        reader.score(job)
    # The tree's nodes are 5, 6, 8 and 10.
    assert sum(read) == len(SHOTS) + 6 * (1 + 4) and sum(logits) == 6 * (1 + 4)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 1), max_size=4), min_size=1, max_size=12))
def test_each_sequence_is_in_one_group_whose_prefix_it_has(patterns):
    sequences = [tuple(np.repeat(pattern, 100)) for pattern in patterns]
    groups = shared_prefixes(sequences)
    assert sorted(index for group in groups for index in group.members) == list(range(len(sequences)))
    for group in groups:
        (prefix,) = {sequences[index][: group.length] for index in group.members}
        assert len(prefix) == group.length


@pytest.mark.parametrize("kind", ["gpt2", "llama", "windowed", "bloom", "plain", "t5"])
def test_greedy_completions(kind, tiny):
    model = model_of(kind)
    prompts = [Prompt(tuple(range(30, 30 + size)), length) for size, length in ((9, 35), (6, 35), (7, 3), (9, 3))]
    found = LanguageModelScorer(model, tiny.tokenizer).complete(prompts, "")
    ends = [0, tiny.tokenizer.eos_token_id]
    assert found == [completion(p, plain_greedy(model, p.tokens, p.length), tiny.tokenizer, ends) for p in prompts]
    with torch.no_grad():
        assert Completer(SplitModel(model), tiny.tokenizer, []).pads == (kind not in ("bloom", "plain"))


def test_a_text_ends_at_its_first_stop(tiny):
    written = tiny.tokenizer.encode("\n one two\nthree", add_special_tokens=False)

    def cut(ends=(), **options):
        return tuple(completion(Prompt((1,), 99, **options), [*written, 0, 9], tiny.tokenizer, ends))

    assert cut(until=("three", "two")) == ("\n one ", True)
    assert cut(until=("\n",)) == ("", True) and cut(until=("\n",), skips_space=True) == ("one two", True)
    assert cut(ends=[0]) == ("\n one two\nthree", True) and not cut()[1]


def test_a_sample_does_not_depend_on_its_batch(tiny):
    scorer = LanguageModelScorer(model_of("gpt2"), tiny.tokenizer)
    prompts = [Prompt((5, 6, 7), 6, sampling=Sampling(), seed=seed) for seed in range(3)]
    together = scorer.complete(prompts, "")
    assert together == [scorer.complete([prompt], "")[0] for prompt in prompts] and len(set(together)) == 3
