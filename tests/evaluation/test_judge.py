import math

import pytest
import torch

from lightning_lm.data.tokenizers import encode
from lightning_lm.errors import UserError
from lightning_lm.evaluation.judge import Judge, perplexity

TEXT = "The return statement leaves the current function call with the expression list."


@pytest.mark.parametrize("separable", [True, False])
def test_scores_and_features_are_the_models_own(tiny, separable):
    judge = Judge(tiny.folder(), 0, 0)
    judge._split.separable = separable
    texts, ended = [TEXT, "A short one.", ""], [False, True, True]
    verdicts = judge.score(encode(tiny.tokenizer, texts), ended)
    total = 0
    for body, end, verdict in zip(encode(tiny.tokenizer, texts), ended, verdicts, strict=True):
        tokens = torch.tensor([[0, *body, *[0] * end]])
        output = judge.model(input_ids=tokens, labels=tokens, output_hidden_states=True)
        assert verdict.tokens == len(body) + end
        assert perplexity([verdict]) == pytest.approx(output.loss.exp().item(), rel=1e-5)
        torch.testing.assert_close(torch.tensor(verdict.features), output.hidden_states[-1][0, len(body)])
        total += output.loss.item() * verdict.tokens
    assert perplexity(verdicts) == pytest.approx(math.exp(total / sum(v.tokens for v in verdicts)), rel=1e-5)
    assert math.isnan(perplexity(judge.score([[]], [False])))


def test_a_text_beyond_the_context_has_every_token_scored_once(tiny):
    judge = Judge(tiny.folder(n_positions=8), 0, 0)
    tokens = torch.tensor([0, *encode(tiny.tokenizer, [TEXT])[0]])
    expected = 0
    for place in range(1, len(tokens)):
        before = tokens[max(0, place // 4 * 4 - 4) : place]
        expected -= judge.model(input_ids=before[None]).logits[0, -1].log_softmax(-1)[tokens[place]].item()
    long, short = judge.score([tokens[1:].tolist(), [5]], [False, False])
    assert (long.tokens, long.beyond_context, short.beyond_context) == (len(tokens) - 1, True, False)
    assert long.loss == pytest.approx(expected, rel=1e-6)


def test_a_model_that_sees_the_tokens_it_scores_is_refused(tiny):
    with pytest.raises(UserError, match="expected a causal language model"):
        Judge(tiny.folder("bert"), 0, 0)
