"""Block diffusion: its bound, its sampler, and what it refuses."""

import itertools
import json
import math
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import lightning_lm
from lightning_lm import (
    InstructionDataModule,
    InstructionTuningModule,
    MaskedDiffusionDataModule,
    MaskedDiffusionModule,
    Sampling,
    UserError,
)
from lightning_lm.callbacks import SampleQuality
from lightning_lm.models.completion import Prompt
from lightning_lm.models.likelihood import Question
from lightning_lm.workflows.masked_diffusion.blocks.layout import Blocks, divided
from lightning_lm.workflows.masked_diffusion.blocks.trade_off import trade_off
from lightning_lm.workflows.masked_diffusion.samplers import Sampler
from tests.contracts import test_workflows as contracts
from tests.contracts.discovery import tiny_config
from tests.running import command, fit, on_ranks, trainer
from tests.tiny_models import VOCABULARY, tiny_model

GREEDY = Sampler("confidence", sampling=Sampling(temperature=0))
STRONG = {"initializer_range": 0.3}  # So that a token matters to the others.
NETWORKS = ["gpt2", "llama", "dit"]


def data(tiny, **settings):
    settings = {"block_size": 22, "max_rows": 8, "max_eval_rows": 6, "batch_size": 4, "val_share": 0.1, **settings}
    return MaskedDiffusionDataModule(tiny.text, tokenizer=settings.pop("tokenizer", tiny.folder()), **settings)


def randomized(module):
    """A new DiT's gates are all zero."""
    generator = torch.Generator().manual_seed(0)
    for weights in module.parameters() if module.base is None else ():
        weights.data += 0.05 * torch.randn(weights.shape, generator=generator)
    return module.eval()


def built(tiny, kind, size, own=None, **settings):
    network = {"layers": 2, "width": 32} if kind == "dit" else {"pretrained": tiny.folder(kind, **STRONG)}
    module, own = MaskedDiffusionModule(diffusion_block=size, **network | settings), own or data(tiny, join=True)
    own.setup("fit")
    module.build_for(own)
    return randomized(module)


def validated(module, own):
    return trainer().validate(module, own, verbose=False)[0]["val/loss"]


@torch.no_grad()
def log_probabilities(module, row, start, masked):
    """Return [N, vocabulary] for the one block of a row that begins at `start`."""
    tokens, blocks = (
        torch.tensor([row]),
        Blocks.of([[(start, row[start : start + len(masked)])]], module.diffusion_block),
    )
    hidden = torch.tensor([masked + [False] * (module.diffusion_block - len(masked))])
    states = module.denoiser.block_states(tokens, torch.ones_like(tokens), torch.arange(len(row))[None], blocks, hidden)
    return module.denoiser.head(states[0]).log_softmax(-1)


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        ("gpt2", {"join": True}),
        ("llama", {}),
        ("opt", {"pack": True, "block_size": 120}),
        ("gpt_neox", {"padding": "invisible"}),
        ("mixtral", {"join": True}),
        ("gemma2", {"join": True}),
    ],
)
def test_with_blocks_of_one_the_bound_is_the_causal_loss(kind, rows, tiny):
    folder, own = tiny.folder(kind, vocab_size=VOCABULARY + 8, **STRONG), data(tiny, **rows)
    found = validated(MaskedDiffusionModule(pretrained=folder, diffusion_block=1), own)
    model, losses = AutoModelForCausalLM.from_pretrained(folder), []
    for batch in own.val_dataloader():
        real = batch["segments"] * ~batch.get("filler", torch.tensor(False))
        for tokens, segments in zip(batch["input_ids"], real, strict=True):
            for text in (tokens[segments == number] for number in segments.unique().tolist() if number):
                logits = model(text[None]).logits[0, :-1]
                losses += torch.nn.functional.cross_entropy(logits, text[1:], reduction="none").tolist()
    assert found == pytest.approx(sum(losses) / len(losses), abs=1e-5)


def test_with_one_block_the_bound_is_plain_diffusions(tiny):
    plain, blocked = (built(tiny, "dit", size) for size in (None, 22))
    assert validated(blocked, data(tiny, join=True)) == pytest.approx(validated(plain, data(tiny, join=True)), rel=1e-6)


@pytest.mark.parametrize("kind", NETWORKS)
def test_the_likelihood_sums_to_one_and_the_bound_is_no_lower_than_its_loss(kind, tiny):
    module, context = built(tiny, kind, 2), [5, 9, 14]

    def in_order(first, a, b):
        """Return ln p(a, b), for every b or every a, when the token at `first` is revealed first."""
        row = [*context, a, b]
        return (
            log_probabilities(module, row, 3, [True, True])[first, row[3 + first]]
            + log_probabilities(module, row, 3, [first == 1, first == 0])[1 - first]
        )

    left_first = torch.stack([in_order(0, a, 0) for a in range(VOCABULARY)])[:, :VOCABULARY].double()
    right_first = torch.stack([in_order(1, 0, b) for b in range(VOCABULARY)])[:, :VOCABULARY].double().T
    likelihood = (left_first.exp() + right_first.exp()) / 2
    assert likelihood.sum() == pytest.approx(1, abs=1e-4)
    pairs = [(3, 4), (100, 7), (250, 250)]
    [(bounds, _)] = module.task_scorer().loglikelihoods([Question(tuple(context), tuple(pairs))], "pairs")
    assert bounds.tolist() == pytest.approx([float(left_first[at] + right_first[at]) / 2 for at in pairs], abs=1e-4)
    assert all(bound < likelihood[at].log() for bound, at in zip(bounds, pairs, strict=True))


@pytest.mark.parametrize("kind", NETWORKS)
def test_the_validation_bound_is_the_mean_over_all_orders(kind, tiny):
    own = data(tiny, join=True, block_size=8, max_eval_rows=2)
    module = built(tiny, kind, 3, own, eval_draws=300)
    first, losses = int(kind != "dit"), []
    for row in next(iter(own.val_dataloader()))["input_ids"].tolist():
        for start in range(first, 8, 3):
            size = min(3, 8 - start)
            for order in itertools.permutations(range(size)):
                for done, place in enumerate(order):
                    masked = [at not in order[:done] for at in range(size)]
                    loss = -log_probabilities(module, row, start, masked)[place, row[start + place]]
                    losses.append(loss.item() / math.factorial(size))
    assert validated(module, own) == pytest.approx(sum(losses) / (2 * (8 - first)), rel=0.015)


@pytest.mark.parametrize("kind", NETWORKS)
def test_no_token_sees_its_own_answer_and_each_sees_its_block(kind, tiny):
    denoiser = built(tiny, kind, 4).denoiser
    tokens, positions = torch.arange(20, 33)[None], torch.arange(13)[None]
    masked = torch.tensor([[1, 0, 1, 1], [1, 1, 0, 1], [0, 1, 1, 0]]).bool()

    @torch.no_grad()
    def states(changed):
        own = tokens + 50 * (positions == changed)
        blocks = divided(own, positions > 0, positions, 4, 13, 0)
        return denoiser.block_states(own, torch.ones_like(own), positions, blocks, masked)

    for place in range(1, 13):
        block, slot = divmod(place - 1, 4)
        moved = (states(place) != states(-1)).any(-1)
        assert not moved[:block].any() and moved[block + 1 :].all()
        assert moved[block].tolist() == [not masked[block, slot]] * 4


def test_a_texts_last_block_is_filled_up_to_the_window():
    tokens, positions = torch.tensor([[9, 1, 2, 3, 4, 8, 8, 5, 6]]), torch.arange(9)[None]
    blocks = divided(tokens, (tokens < 8), positions, 3, 9, 0)
    assert blocks.starts.tolist() == [[1, 4, 7]]
    assert [own[used].tolist() for own, used in zip(blocks.tokens[0], blocks.used[0], strict=True)] == [
        [1, 2, 3],
        [4, 0, 0],
        [5, 6],
    ]


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize(
    "sampler",
    [
        GREEDY,
        Sampler("first_hitting"),
        Sampler("ancestral", 2),
        Sampler("remasking", 5, remask=0.3),
        Sampler("confidence", threshold=0.2),
    ],
    ids=lambda one: one.name,
)
def test_cached_sampling_equals_uncached_also_beyond_the_context(kind, sampler, tiny):
    module, starts = built(tiny, kind, 4), [[5, 6, 7], [9], list(range(30, 41))]
    lengths = [130, 9, 20] if sampler is GREEDY else [30, 9, 20]
    cached, plain = (module.continue_tokens(starts, lengths, sampler, cache=cache) for cache in (True, False))
    assert torch.equal(cached.tokens, plain.tokens) and cached.network_calls == plain.network_calls
    assert (cached.tokens != module.denoiser.mask_id).sum(1).tolist() == lengths
    if sampler is GREEDY:
        for start, length, row in zip(starts, lengths, cached.tokens, strict=True):
            assert torch.equal(module.continue_tokens([start], length, GREEDY).tokens[0], row[:length])


@pytest.mark.parametrize("kind", NETWORKS)
def test_the_sampler_reads_what_training_does(kind, tiny):
    module, start = built(tiny, kind, 3), [5, 6, 7, 8]
    found = module.continue_tokens([start], 9, GREEDY, trajectory=True)
    row = start + found.tokens[0].tolist()
    for before, after in itertools.pairwise(torch.cat(found.trajectory)):
        place = int((before != after).nonzero())
        first = place // 3 * 3
        masked = (before[first : first + 3] == module.denoiser.mask_id).tolist()
        sureness, tokens = log_probabilities(module, row, 4 + first, masked).max(-1)
        assert (
            sureness.masked_fill(~torch.tensor(masked), -99).argmax() == place % 3 and tokens[place % 3] == after[place]
        )
    scorer, written = module.task_scorer(), tuple(module.continue_tokens([start], 7, GREEDY).tokens[0].tolist())
    [(_, are_greedy)] = scorer.loglikelihoods(
        [Question(tuple(start), (written, (*written[:-1], written[-1] + 1)))], "two"
    )
    assert are_greedy.tolist() == [True, False] and scorer.filled([Prompt(tuple(start), 7)], "one") == [list(written)]


def test_a_long_text_keeps_its_start_token_and_no_prompt_is_dropped(tiny):
    module = built(tiny, "dit", 4, data(tiny, join=True, framed=True))
    row = [0, 9, *module.continue_tokens([[0, 9]], 24, GREEDY).tokens[0].tolist()]
    assert module.continue_tokens([[0, *row[11:22]]], 4, GREEDY).tokens[0].tolist() == row[22:]
    with pytest.raises(UserError, match="a length of at most 3"):
        module.continue_tokens([row[:19]], 4)
    assert built(tiny, "dit", 22).generate("The class")[0].startswith("The class")


@pytest.mark.parametrize(("document_end", "given"), [("eos", 0), ("nothing", 1)])
def test_a_text_with_no_end_token_is_told_its_length(document_end, given, tiny):
    own = data(tiny, padding="invisible", document_end=document_end)
    assert trainer().validate(built(tiny, "dit", 2, own), own, verbose=False)[0]["val/lengths_given"] == given


def test_the_mask_starts_as_the_mean_embedding(tiny):
    model = built(tiny, "gemma2", 2).model
    torch.testing.assert_close(model.mask_embedding, model.get_input_embeddings()(torch.arange(VOCABULARY)).mean(0))


def test_with_blocks_of_one_it_writes_as_the_causal_model_does(tiny):
    module, model = built(tiny, "llama", 1), tiny_model("llama", **STRONG)
    prompts = ["The class", "a"]
    for prompt, text in zip(prompts, module.generate(prompts, length=40, temperature=0), strict=True):
        expected = model.generate(**tiny.tokenizer(prompt, return_tensors="pt"), max_new_tokens=40, do_sample=False)
        assert text == tiny.tokenizer.decode(expected[0], skip_special_tokens=True)


def test_it_stops_at_an_end_token_and_reveals_several_tokens_where_it_is_sure(tiny):
    module = built(tiny, "gpt2", 4)
    whole = module.continue_tokens([[5]], 40, GREEDY)
    stop = int(whole.tokens[0, 9])
    first = whole.tokens[0].tolist().index(stop)
    stopped = module.continue_tokens([[5]], 40, GREEDY, stops=[stop])
    assert torch.equal(stopped.tokens[0, : first + 1], whole.tokens[0, : first + 1])
    assert first < stopped.network_calls <= first // 4 * 4 + 4 and whole.network_calls == 40
    assert module.continue_tokens([[5]], 40, Sampler("confidence", threshold=0.0)).network_calls == 10


def test_the_trade_off_ends_at_one_token_a_call_and_at_a_whole_block(tiny):
    own = data(tiny, join=True, block_size=9, max_eval_rows=1)
    module = built(tiny, "llama", 2, own)
    batch = module.with_noise(next(iter(own.val_dataloader())), training=False)
    with torch.no_grad():
        one, *_, whole = trade_off(module.denoiser, batch)
    row, in_turn, at_once = batch["input_ids"][0].tolist(), 0, 0
    for start in range(1, 9, 2):
        blank = log_probabilities(module, row, start, [True, True])
        first = int(blank.amax(-1).argmax())
        second = log_probabilities(module, row, start, [first == 1, first == 0])[1 - first, row[start + 1 - first]]
        in_turn -= (blank[first, row[start + first]] + second).item() / 8
        at_once -= (blank[0, row[start]] + blank[1, row[start + 1]]).item() / 8
    assert (one["tokens_per_call"], one["loss"]) == (1, pytest.approx(in_turn, rel=1e-4))
    assert (whole["tokens_per_call"], whole["loss"]) == (2, pytest.approx(at_once, rel=1e-4))


def conversations(**settings):
    turns = [[f"Say {n}.", f"It is {n}.", "Again?", "No" + "o" * (n % 5)] for n in range(20)]
    rows = [
        [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), own)]
        for own in turns
    ]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    return InstructionDataModule("chats.jsonl", val_share=0.2, block_size=120, batch_size=8, **settings)


def test_only_answers_are_noised_and_each_starts_a_block(tiny):
    folder = tiny.folder("llama", **STRONG)
    expected = validated(InstructionTuningModule(folder, method="full"), conversations())
    assert validated(MaskedDiffusionModule(pretrained=folder, diffusion_block=1), conversations()) == pytest.approx(
        expected, abs=1e-5
    )
    module, own = MaskedDiffusionModule(pretrained=folder, diffusion_block=4), conversations()
    validated(module, own)
    batch = module.with_noise(next(iter(own.val_dataloader())), training=False)
    blocks = batch["blocks"]
    text = tiny.tokenizer.decode(blocks.tokens[0][blocks.used[0]])
    assert blocks.used[0].all(1).equal(blocks.used[0].any(1))
    assert [part.strip("o")[:5] for part in text.split("<|endoftext|>") if part] == ["It is", "N"]


@pytest.mark.parametrize("network", ["pretrained", "dit"])
def test_a_chat_model_answers_and_so_does_its_export(network, tiny):
    is_new = network == "dit"
    settings = {"layers": 1, "width": 32} if is_new else {"pretrained": tiny.folder("llama"), "method": "lora"}
    module = MaskedDiffusionModule(diffusion_block=2, **settings)
    trainer(max_steps=3).fit(module, conversations(**{"tokenizer": tiny.folder()} if is_new else {}))
    asked = [{"role": "user", "content": "Say 3."}]
    tokens = module.continue_tokens([module.chat_format().prompt(asked)], 6, GREEDY).tokens[0].tolist()
    expected = tiny.tokenizer.decode(tokens[: (*tokens, 0).index(0)]).strip()
    module.export("export")
    for one in (module, lightning_lm.load("export")):
        for prompt, count in ((asked, 1), ("Say 3.", 1), ([asked, "Say 3."], 2)):
            assert one.generate(prompt, length=6, sampler="confidence", temperature=0) == [expected] * count
    if not is_new:
        Path("export/mask_embedding.safetensors").unlink()
        with pytest.raises(UserError, match="lacks mask_embedding"):
            lightning_lm.load("export")


@pytest.mark.parametrize("method", ["full", "lora"])
def test_a_run_and_its_export_are_sampled_evaluated_and_audited(method, tiny, capsys):
    config = tiny_config("masked_diffusion/from_causal", tiny)
    config["trainer"]["callbacks"] = [
        {"class_path": "lightning_lm.callbacks.SampleQuality", "init_args": {"count": 3, "judge": tiny.folder()}}
    ]
    run = fit(config, "run", f"--model.method={method}")
    assert run.summary()["samples/generative_perplexity"] > 1 and len(run.table("trade_off")) == 6
    assert {"trade_off.svg", "unmasking.svg"} <= {file.name for file in Path("run/plots").iterdir()}
    command("export", "run", "--to=export")
    module, exported = lightning_lm.load("run"), lightning_lm.load("export")
    base = tiny_model(initializer_range=0.1).get_input_embeddings().weight.mean(0)
    assert type(exported) is MaskedDiffusionModule and not torch.allclose(
        exported.model.mask_embedding, base, atol=1e-3
    )
    assert exported.generate("The", count=2, length=9) == module.generate("The", count=2, length=9)
    _, loading = AutoModelForCausalLM.from_pretrained("export", output_loading_info=True)
    assert not loading["unexpected_keys"] and not loading["missing_keys"]

    texts = [row["text"] for row in tiny.distinct_texts[:2]]
    found = [
        (
            lightning_lm.evaluate(name, [tiny.questions[0]]),
            lightning_lm.audit(name, texts, f"of-{name}", prefix_length=8, suffix_length=10).table("documents")[0][
                "loss"
            ],
        )
        for name in ("run", "export")
    ]
    assert found[0] == (pytest.approx(found[1][0], rel=1e-3), pytest.approx(found[1][1], rel=1e-4))
    assert "lower bounds" in capsys.readouterr().out


def test_with_blocks_of_one_an_audit_is_the_causal_models(tiny):
    texts, window = [row["text"] for row in tiny.distinct_texts[:3]], {"prefix_length": 8, "suffix_length": 10}
    causal = lightning_lm.audit(tiny.folder("llama", **STRONG), texts, "causal", **window).table("documents")
    blocks = lightning_lm.audit(built(tiny, "llama", 1), texts, "blocks", **window).table("documents")
    for name in ("loss", "extraction_log_probability", "near_verbatim"):
        assert [row[name] for row in blocks] == pytest.approx([row[name] for row in causal], rel=1e-4)


def test_it_keeps_the_workflows_promises_under_fsdp(tiny):
    contracts.test_a_killed_run_resumes_as_the_same_run("masked_diffusion/from_causal", "fsdp", tiny)
    contracts.test_ranks_and_accumulation_agree_with_one_process("masked_diffusion/chat", "fsdp", tiny, {})


def test_sharded_ranks_score_and_write_as_one_process(tiny):
    config = tiny_config("masked_diffusion/from_causal", tiny, max_steps=1)
    config["model"]["init_args"]["learning_rate"] = 0.0
    config["trainer"]["callbacks"] = [
        {
            "class_path": "lightning_lm.callbacks.Evaluate",
            "init_args": {"tasks": list(tiny.questions), "answer_length": 5},
        },
        {
            "class_path": "lightning_lm.callbacks.GenerationMetrics",
            "init_args": {"prompt_length": 5, "continuation_length": 10, "sample_size": 3},
        },
    ]
    expected = fit(config, "one").summary()
    on_ranks(lambda: fit(config, "two", *contracts.STRATEGIES["fsdp"], "--data.batch_size=2"))
    found = lightning_lm.RunFolder("two").summary()
    names = [name for name in expected if not name.startswith("perf/")]
    assert [found[name] for name in names] == pytest.approx([expected[name] for name in names], rel=1e-3)


_SMALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
IGNORE_MASKS = {
    "gpt_neo": {**_SMALL, "attention_types": [[["global"], 2]]},
    "mpt": _SMALL,
    "bloom": _SMALL,
    "lfm2": {**_SMALL, "num_key_value_heads": 2, "intermediate_size": 32, "layer_types": ["conv", "full_attention"]},
}


@pytest.mark.parametrize("kind", IGNORE_MASKS)
def test_an_architecture_that_ignores_the_mask_is_refused_whatever_its_config_says(kind, tiny, monkeypatch):
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **IGNORE_MASKS[kind])).save_pretrained(kind)
    tiny.tokenizer.save_pretrained(kind)
    monkeypatch.setattr("lightning_lm.workflows.masked_diffusion.blocks.denoiser.maskable_width", lambda model: 128)
    with pytest.raises(UserError, match=f"This {kind} model ignores an attention mask"):
        built(tiny, "gpt2", 4, pretrained=kind)


def test_what_cannot_work_with_blocks_is_named(tiny):
    with pytest.raises(UserError, match="diffusion_block=23 does not fit a row of block_size=22"):
        validated(MaskedDiffusionModule(diffusion_block=23), data(tiny))
    with pytest.raises(UserError, match="beyond the model's sliding window"):
        built(tiny, "gpt2", 4, pretrained=tiny.folder("gemma2", sliding_window=16))
    with pytest.raises(UserError, match="needs a causal model"):
        built(tiny, "gpt2", 4, pretrained=tiny.masked_lm_folder())
    with pytest.raises(UserError, match="For a causal model, set diffusion_block"):
        built(tiny, "gpt2", None)
    with pytest.raises(UserError, match="needs parameterization='subs'"):
        MaskedDiffusionModule(diffusion_block=4, time_conditioning=True)
    with pytest.raises(UserError, match="Learning answers needs diffusion_block"):
        validated(MaskedDiffusionModule(), conversations(tokenizer=tiny.folder()))
    with pytest.raises(UserError, match="only learns to answer"):
        module = MaskedDiffusionModule(pretrained=tiny.folder(), diffusion_block=2)
        trainer(callbacks=[SampleQuality(count=2, judge=None)]).fit(module, conversations())
    assert module.global_step == 0
    module = built(tiny, "gpt2", 4)
    for settings in ({"sampler": "analytic"}, {"guidance": 1.0}, {"stride": 2}):
        with pytest.raises(UserError, match="cannot work with diffusion_block"):
            module.generate("a", **settings)
    with pytest.raises(UserError, match="cannot fill in"):
        module.generate("a [MASK] b")
    with pytest.raises(UserError, match="expected fewer than 128"):
        module.generate("é" * 100)


@pytest.mark.parametrize("streaming", [False, True])
def test_framed_rows_are_mdlms(streaming, tiny):
    own = data(
        tiny, join=True, framed=True, streaming=streaming, max_rows=None if streaming else 8, val=tiny.unseen_text
    )
    module = MaskedDiffusionModule(layers=1, width=32)
    trainer(max_steps=1, limit_val_batches=0).fit(module, own)
    lines = Path(tiny.unseen_text).read_text().splitlines()
    joined = [token for line in tiny.tokenizer(lines)["input_ids"] for token in (*line, 0)]
    pieces = [[0, *joined[at : at + 20], 0] for at in range(0, len(joined), 20)]
    batch = module.with_noise(next(iter(own.val_dataloader())), training=False)
    assert all(row in pieces for row in batch["input_ids"].tolist()) and batch["counted"].all()
    trained = next(iter(own.train_dataloader()))["input_ids"]
    assert trained.shape[1] == 22 and not trained[:, [0, -1]].any()
    assert module.start_tokens == [0] and module.generate("The", length=2)[0].startswith("The")
