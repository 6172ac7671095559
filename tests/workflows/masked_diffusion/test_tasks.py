"""A diffusion model's answers to tasks, against known answers and plain enumerations."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import integrate
from tokenizers import processors

import lightning_lm
from lightning_lm import MaskedDiffusionDataModule, MaskedDiffusionModule, RunFolder, UserError
from lightning_lm.evaluation.tasks.requests import EncodedRequests, Likelihood
from lightning_lm.models.completion import Prompt, completion
from lightning_lm.models.decoding import Sampling
from lightning_lm.models.likelihood import Question
from lightning_lm.workflows.masked_diffusion import conditional_bound
from lightning_lm.workflows.masked_diffusion import scorer as scorer_file
from lightning_lm.workflows.masked_diffusion.framing import RowStyle
from lightning_lm.workflows.masked_diffusion.noise_schedules import NoiseSchedule
from lightning_lm.workflows.masked_diffusion.objective import Levels, Objective
from tests import running
from tests.contracts.discovery import tiny_config
from tests.contracts.test_workflows import STRATEGIES

WIDTH, CONTEXT = 16, (40, 41, 42)
TIMED = {
    "subs": {"time_conditioning": True},
    "sedd": {"time_conditioning": True, "parameterization": "sedd", "noise": "geometric", "sigma_min": 0.1},
    "d3pm": {"parameterization": "d3pm"},
    "steps": {"parameterization": "d3pm", "time_conditioning": True, "diffusion_steps": 5},
}


def random_module(tiny, rows=None, **arguments):
    module = MaskedDiffusionModule(layers=1, width=16, head_size=8, condition_width=8, **arguments)
    data = MaskedDiffusionDataModule(tiny.text, tokenizer=tiny.folder(), block_size=WIDTH, **(rows or {}))
    data.setup("fit")
    module.build_for(data)
    generator = torch.Generator().manual_seed(0)
    for name, weights in module.named_parameters():  # A new DiT's gates and head are zero.
        weights.data = 0.3 * torch.randn(weights.shape, generator=generator) + ("norm" in name)
    return module.eval()


@torch.no_grad()
def plain_logits(module, continuation, hidden, level=0.0):
    """The continuation's logits, the mask's included, in a row that is masked from there to its full width."""
    mask = module.denoiser.mask_id
    row = [*CONTEXT, *(mask if at in hidden else token for at, token in enumerate(continuation))]
    states = module.denoiser.states(torch.tensor([row + [mask] * (WIDTH - len(row))]), torch.tensor([level]).double())
    return module.model.output_layer["linear"](states)[0, len(CONTEXT) : len(row)].double()


def score(module, *continuations):
    return module.task_scorer(None).loglikelihoods([Question(CONTEXT, continuations)], "")[0]


def test_the_bound_of_two_tokens_is_the_known_answer():
    objective = Objective(NoiseSchedule())
    ways = conditional_bound.maskings(objective, 2, seed=0)
    chances = {(True, True): [0.5, 0.25], (True, False): [0.8], (False, True): [0.5]}
    summaries = torch.zeros(4, 4)
    summaries[0] = torch.tensor([p for masked in ways.masked.tolist() for p in chances[tuple(masked)]]).log()
    assert conditional_bound.lower_bound(objective, ways, summaries, 9) == pytest.approx(-1.497866, abs=1e-6)


def test_a_short_continuation_gets_the_mean_over_all_orders_of_unmasking(tiny):
    module, tokens = random_module(tiny), (50, 60, 70, 80)
    totals = [
        sum(
            plain_logits(module, tokens, order[step:])[at, :-1].log_softmax(-1)[tokens[at]]
            for step, at in enumerate(order)
        )
        for order in itertools.permutations(range(4))
    ]
    assert np.std(totals) > 0.01
    assert score(module, tokens).log_p[0] == pytest.approx(np.mean(totals), abs=1e-4)


@pytest.mark.parametrize("kind", TIMED)
def test_a_model_with_time_gets_its_own_loss_integrated_over_time(kind, tiny):
    module, tokens = random_module(tiny, **TIMED[kind]), (50, 60)
    objective, real = module.objective, module.denoiser.real_tokens

    def loss_at(uniform):
        """The training loss at this draw of time, averaged over the masks."""
        levels, total = objective.levels(torch.tensor([uniform], dtype=torch.float64), torch.tensor([2])), 0.0
        level = float(levels.masked)
        for hidden in ([0], [1], [0, 1]):
            logits = plain_logits(module, tokens, hidden, level)[hidden]
            target = logits[range(len(hidden)), [tokens[at] for at in hidden]]
            own = Levels._make(values.expand(len(hidden)) for values in levels)
            costs = objective.costs(own, target, logits[:, :-1].logsumexp(-1), logits[:, -1], real)
            total += level ** len(hidden) * (1 - level) ** (2 - len(hidden)) * float(levels.weight * costs.sum())
        return total

    first = objective.schedule.ends[0]
    borders = [0, *np.linspace(first, 1, 6)][not first :]
    parts = [
        integrate.fixed_quad(np.vectorize(loss_at), low, high, n=12)[0] for low, high in itertools.pairwise(borders)
    ]
    assert score(module, tokens).log_p[0] == pytest.approx(-sum(parts) - 2 * objective.prior_cost(real), rel=1e-3)


@pytest.mark.parametrize("arguments", [{}, *TIMED.values()], ids=["no time", *TIMED])
def test_the_draws_estimate_the_exact_bound(arguments, tiny, monkeypatch):
    module, tokens, seeds = random_module(tiny, **arguments), (50, 60, 70), itertools.count()
    exact = score(module, tokens).log_p[0]

    def always_drawn(objective, length, seed, draws):
        return conditional_bound._drawn(objective.for_evaluation(), length, next(seeds), draws)

    monkeypatch.setattr(scorer_file, "maskings", always_drawn)
    drawn = score(module, *[tokens] * 12).log_p
    assert 0 < drawn.std() < 0.03 * -exact
    assert drawn.mean() == pytest.approx(exact, abs=4 * drawn.std() / math.sqrt(12))


def test_batches_change_nothing_and_no_generator_moves(tiny):
    module, long = random_module(tiny), tuple(range(50, 59))
    scorer, state = module.task_scorer(None), torch.get_rng_state()
    among = scorer.loglikelihoods([Question((7, 8), (long,)), Question(CONTEXT, ((9,), long))], "")
    assert among[1].log_p[1] == pytest.approx(score(module, long).log_p[0], abs=1e-4)
    prompts = [Prompt(CONTEXT, 4, sampling=Sampling(heat), seed=seed) for heat in (0, 1) for seed in (1, 2)]
    written = scorer.complete(prompts, "")
    assert written == [scorer.complete([prompt], "")[0] for prompt in prompts]
    assert written[0] == written[1] and written[2] != written[3]
    assert torch.equal(torch.get_rng_state(), state)


def test_the_most_confident_token_first_is_the_greedy_continuation_and_the_written_answer(tiny):
    module, tokens, hidden = random_module(tiny), [0] * 4, [0, 1, 2, 3]
    while hidden:
        best = plain_logits(module, tokens, hidden)[:, :-1].softmax(-1).max(-1)
        at = max(hidden, key=lambda at: best.values[at])
        tokens[at] = int(best.indices[at])
        hidden.remove(at)
    others = [(*tokens[:at], tokens[at] ^ 1, *tokens[at + 1 :]) for at in range(4)]
    assert score(module, tuple(tokens), *others).is_greedy.tolist() == [True, False, False, False, False]
    prompt = Prompt(CONTEXT, 4)
    expected = completion(prompt, tokens, module.tokenizer, [module.tokenizer.eos_token_id])
    assert module.task_scorer(None).complete([prompt], "") == [expected]


@pytest.mark.parametrize("rows", [{}, {"join": True}, {"padding": "invisible"}, {"pack": True}])
def test_rows_are_framed_as_in_training_also_by_an_export(rows, tiny):
    module = random_module(tiny, rows)
    module.export("export")
    end, mask = module.tokenizer.eos_token_id, module.denoiser.mask_id
    expected = [5, end] if rows.keys() & {"padding", "pack"} else ([end] * len(rows) + [5] + [mask] * WIDTH)[:WIDTH]
    for own in (module, lightning_lm.load("export")):
        scorer = own.task_scorer(None)
        assert scorer.framer.row([end], [5]).tokens.tolist() == expected
        assert len(scorer.framer.row([7] * scorer.max_length, [5]).tokens) == WIDTH
    with pytest.raises(UserError, match="max_length=17 is beyond the model's window"):
        module.task_scorer(WIDTH + 1)


@torch.no_grad()
def test_a_masked_lm_scores_a_word_between_its_own_start_and_end_tokens(tiny):
    module = MaskedDiffusionModule.from_export(tiny.masked_lm_folder())
    tokenizer = module.tokenizer
    tokenizer.cls_token, tokenizer.sep_token = tokenizer.convert_ids_to_tokens(200), tokenizer.eos_token
    frame = [(tokenizer.sep_token, tokenizer.sep_token_id), (tokenizer.cls_token, tokenizer.cls_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.BertProcessing(*frame)
    with pytest.raises(UserError, match="Give a max_length"):
        module.task_scorer(None)
    scorer = module.task_scorer(30)
    assert module.row_style == RowStyle()
    tokens = tokenizer("the a", return_tensors="pt")["input_ids"]
    assert tokens[0, -1] == tokenizer.sep_token_id
    word, tokens[0, -2] = int(tokens[0, -2]), tokenizer.mask_token_id
    logits = module.model(tokens).logits[0, -2, : len(tokenizer)]
    logits[tokenizer.mask_token_id] = -math.inf
    ((found, _),) = EncodedRequests([Likelihood("the", " a")], scorer, "task").answers(scorer)
    assert found == pytest.approx(float(logits.log_softmax(-1)[word]), abs=1e-4)
    with pytest.raises(UserError, match="would take for a token to fill in"):
        EncodedRequests([Likelihood(f"the {tokenizer.mask_token}", " a")], scorer, "task")


def test_the_callback_on_a_sharded_model_answers_as_the_run_and_its_export_do(tiny):
    asked = {"tasks": tiny.questions, "answer_length": 3, "limit": 3}
    config = tiny_config("masked_diffusion", tiny, max_steps=2)
    config["model"]["init_args"] |= {"learning_rate": 0.05}
    arguments = asked | {"before_training": False, "every_n_steps": 2}
    config["trainer"]["callbacks"] = [{"class_path": "lightning_lm.callbacks.Evaluate", "init_args": arguments}]
    running.on_ranks(lambda: running.fit(config, "run", *STRATEGIES["fsdp"]))
    running.command("export", "run", "--to", "export")
    for model in ("run", "export"):
        lightning_lm.evaluate(model, to=f"of_{model}", **asked)
        pairs = list(zip(RunFolder("run").table("answers"), RunFolder(f"of_{model}").table("answers"), strict=True))
        assert len(pairs) == 6
        for during, after in pairs:
            assert during.pop("loglikelihoods", 0) == pytest.approx(after.pop("loglikelihoods", 0), abs=1e-3)
            assert during == after
