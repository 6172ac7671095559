import math
import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_lm import FSDP2Strategy, MemorizationDataModule, MemorizationModule, RunFolder
from lightning_lm.callbacks import RunRecorder, SampleQuality
from lightning_lm.data.tokenizers import decode, encode
from lightning_lm.errors import UserError
from lightning_lm.metrics.entropy import token_entropy
from tests import running
from tests.contracts.discovery import tiny_config
from tests.foreign import ForeignModule, loader
from tests.tiny_models import tiny_model


def tiny_arguments(tiny):
    return {"count": 5, "length": 6, "batch_size": 2, "judge": tiny.folder(seed=1)}


class Scripted(ForeignModule):
    def __init__(self, tokenizer, samples):
        super().__init__(tokenizer)
        self.samples, self.steps = samples, []

    def sample_tokens(self, count, length, sampling, seed):
        assert not self.model.training
        self.steps.append(self.global_step)
        return self.samples, {"sampler": "script"}


def validated(module, callback, data=None, **options):
    trainer = running.trainer(callbacks=[callback, *options.pop("callbacks", [])], default_root_dir="run", **options)
    metrics = trainer.validate(module, data or loader(), verbose=False)[0]
    return {name.removeprefix("samples/"): value for name, value in metrics.items() if name.startswith("samples/")}


def table():
    return RunFolder(Path("run")).table("samples")


def test_samples_count_up_to_their_first_end_token(tiny, capsys):
    words = encode(tiny.tokenizer, ["the value of a name"])[0]
    module = Scripted(tiny.tokenizer, [[0, *words, 0, 9, 9], words[:3], [0, 0, 5]])
    metrics = validated(module, SampleQuality(3, tiny.folder(seed=1)), callbacks=[RunRecorder(quiet=True)])

    scored = [torch.tensor([row]) for row in ([0, *words, 0], [0, *words[:3]], [0, 0])]
    losses = [tiny_model(seed=1)(input_ids=row, labels=row).loss.item() for row in scored]
    counts = [len(words) + 1, 3, 1]
    mean = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
    assert metrics["generative_perplexity"] == pytest.approx(math.exp(mean), rel=1e-5)
    assert metrics["entropy"] == pytest.approx((token_entropy(words) + token_entropy(words[:3])) / 3)
    assert metrics["empty"] == pytest.approx(1 / 3) and "mauve" not in metrics
    assert [math.log(row["generative_perplexity"]) for row in table()] == pytest.approx(losses, rel=1e-5)
    assert (table()[0]["text"], table()[0]["settings/sampler"]) == ("the value of a name", "script")
    said = capsys.readouterr().out
    assert "1 empty samples" in said and "logs no MAUVE" in said


def test_samples_that_are_the_real_text_score_as_it_does(tiny):
    data = loader(count=25, shuffle=True)
    module = Scripted(tiny.tokenizer, [row["input_ids"][:9].tolist() for row in data.dataset[:20]])
    metrics = validated(module, SampleQuality(20, tiny.folder()), data)
    assert metrics["mauve"] == pytest.approx(1)
    for name in ("entropy", "generative_perplexity", "length", "count"):
        assert metrics[name] == metrics[f"{name}_real"]


def test_real_text_is_taken_without_its_padding_or_as_given(tiny):
    padded = DataLoader([{"input_ids": torch.tensor([7, 7, 3, 4]), "attention_mask": torch.tensor([0, 0, 1, 1])}])
    module = ForeignModule(tiny.tokenizer)
    assert validated(module, SampleQuality(2, None, 4), padded)["entropy_real"] == pytest.approx(math.log(2))
    assert validated(module, SampleQuality(2, None, real_texts=["zzz"]))["length_real"] == 3


def test_a_causal_model_is_sampled_from_its_end_token(tiny):
    module = ForeignModule(tiny.tokenizer, initializer_range=0.5)
    validated(module, SampleQuality(2, None, 6, temperature=0), callbacks=[RunRecorder(quiet=True)])
    expected = module.model.eval().generate(torch.tensor([[0]]), max_new_tokens=6, do_sample=False, pad_token_id=0)
    assert [row["text"] for row in table()] == [decode(tiny.tokenizer, expected[0, 1:].tolist())] * 2


@pytest.mark.parametrize("validates", [True, False])
@pytest.mark.parametrize(("limit", "steps"), [({"max_epochs": 5}, [4, 8, 10]), ({"max_steps": 7}, [4, 7])])
def test_thinning_keeps_the_last_step(tiny, validates, limit, steps):
    module = Scripted(tiny.tokenizer, [[1, 2]])
    callbacks = [SampleQuality(1, None, every_n_steps=4), RunRecorder(quiet=True)]
    trainer = running.trainer(callbacks=callbacks, default_root_dir="run", **limit)
    trainer.fit(module, loader(), loader() if validates else None)
    assert module.steps == steps
    assert [row["step"] for row in RunFolder(Path("run")).metrics() if "samples/entropy" in row] == steps


def test_two_ranks_give_the_numbers_of_one(tiny):
    arguments = {**tiny_arguments(tiny), "count": 20, "batch_size": 8}

    def measured(**options):
        data = MemorizationDataModule(train=tiny.text, val_share=0.3, tokenizer=tiny.folder(), block_size=16)
        module = MemorizationModule(pretrained=tiny.folder())
        return validated(module, SampleQuality(**arguments), data, limit_val_batches=1, **options)

    alone = measured()
    assert 0 < alone["mauve"] <= 1 and alone["count_real"] == 20

    def compare():
        assert measured(devices=2, strategy=FSDP2Strategy()) == alone

    running.on_ranks(compare)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(loader().dataset)


@pytest.mark.parametrize(
    ("arguments", "kind", "data", "message"),
    [
        ({"judge": "./nowhere"}, "gpt2", loader(), "nowhere"),
        ({"length": 128}, "gpt2", loader(), "at most 127"),
        ({}, "bert", loader(), "sample_tokens"),
        ({}, "gpt2", DataLoader(Stream()), "real_texts"),
        ({}, "gpt2", DataLoader([{"text": "a"}]), "input_ids"),
    ],
)
def test_mistakes_are_refused_before_training(tiny, arguments, kind, data, message):
    trainer = running.trainer(max_steps=1, callbacks=[SampleQuality(**{"judge": None, **arguments})])
    with pytest.raises(UserError, match=message):
        trainer.fit(ForeignModule(tiny.tokenizer, kind), data)
    assert trainer.global_step == 0


def test_a_resumed_run_is_the_uninterrupted_one(tiny):
    config = tiny_config("memorization", tiny, max_steps=7, val_check_interval=2, check_val_every_n_epoch=None)
    arguments = {**tiny_arguments(tiny), "every_n_steps": 4}
    config["trainer"]["callbacks"] = [{"class_path": "lightning_lm.callbacks.SampleQuality", "init_args": arguments}]
    config["trainer"]["callbacks"].append({"class_path": "tests.running.DieAt"})
    whole = running.fit(config, "whole")
    assert [row["step"] for row in whole.metrics() if "samples/entropy" in row] == [4, 7]
    assert "Real text" in whole.report_file.read_text(encoding="utf-8")
    killed = running.dying_at(5, signal.SIGKILL, lambda: running.fit(config, "resumed"))
    assert running.in_processes(killed) == [-signal.SIGKILL]
    running.fit(config, "resumed", "--ckpt_path", "last")
    running.assert_identical(running.results("whole"), running.results("resumed"))
