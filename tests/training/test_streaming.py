"""Training on a stream: exact resume on any strategy, and what is refused. Its rows are in tests/data."""

import shutil
import signal
from pathlib import Path

import lightning as L
import pytest
import torch

from lightning_lm import BaseDataModule, MemorizationDataModule, MemorizationModule, UserError
from lightning_lm.callbacks import Checkpointer
from lightning_lm.data import sources
from lightning_lm.data.streams import batches, lanes, pieces
from lightning_lm.data.streams.text import TextStream
from lightning_lm.ranks import gathered
from lightning_lm.testing.running import strategy_options
from tests import running
from tests.contracts.discovery import tiny_config
from tests.running import assert_identical, command, dying_at, fit, in_processes, on_ranks, refusal, results

LAST = ("--ckpt_path", "last")


@pytest.fixture(autouse=True)
def _small_pieces_and_windows(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 4000)
    for module in (lanes, batches):
        monkeypatch.setattr(module, "WINDOW_LENGTH", 200)


def streamed(workflow, tiny, **data):
    config = tiny_config(workflow, tiny, dropout=0.1, max_steps=6, accumulate_grad_batches=2, val_check_interval=4)
    config["trainer"]["callbacks"] = [{"class_path": "tests.running.DieAt"}]
    config["model"]["init_args"]["schedule"] = "cosine"
    options = config["data"]["init_args"]
    options.update(streaming=True, max_rows=None, tokenizer="bpe", join=True, **data)
    if workflow == "memorization":
        options["deduplicate"] = False
    return config


def test_a_killed_run_resumes_bit_identically_with_other_workers(tiny, capsys):
    config = streamed("masked_diffusion", tiny, test=tiny.unseen_text)
    whole = fit(config, "whole")
    assert "Streamed 48 rows, and reached pass 1 over train." in capsys.readouterr().out
    assert [row["step"] for row in whole.metrics() if "val/loss" in row] == [2, 4, 6]
    killed = dying_at(3, signal.SIGKILL, lambda: fit(config, "run", "--data.num_workers=3"))
    assert in_processes(killed) == [-signal.SIGKILL]
    fit(config, "run", "--data.num_workers=2", *LAST)
    assert "Resuming from step 2" in capsys.readouterr().out
    assert_identical(results("whole"), results("run"))


class Own(BaseDataModule):
    streaming = True

    def prepare(self):
        stream = TextStream(self)
        self.tokenizer = self.choose_tokenizer(stream)
        return stream.rows(block_size=24, join=True)


class Plain(L.LightningModule):
    """Someone's own module, which knows nothing of ours."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        return (self.weight - batch["input_ids"].float().mean()) ** 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Seen(L.Callback):
    def __init__(self):
        self.rows = []

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.rows += zip(batch["run_positions"].tolist(), batch["input_ids"].tolist(), strict=True)


def train(tiny, folder, steps, start=None, batch_size=3, num_workers=0, module=None, **options):
    """Return the rows of all ranks, with their positions."""
    data = Own(tiny.text, tokenizer=tiny.folder(), val_share=0, batch_size=batch_size, num_workers=num_workers)
    module = module or MemorizationModule(layers=1, width=16, heads=2, dropout=0.1)
    callbacks = [seen := Seen(), Checkpointer(every_n_steps=2, dirpath=folder)]
    trainer = running.trainer(max_steps=steps, callbacks=callbacks, **{"devices": 1, **options})
    trainer.fit(module, datamodule=data, ckpt_path=start)
    return sorted(row for own in gathered(seen.rows) for row in own)


def test_any_ranks_that_divide_the_lanes_go_on_with_the_next_row(tiny):
    expected = train(tiny, "whole", 1, batch_size=60)
    assert [position for position, _ in expected] == list(range(60))
    assert train(tiny, "first", 3) == expected[:9]

    def on_two():
        for name in ("ddp", "fsdp"):
            rows = train(tiny, name, 6, "first/step-000003.ckpt", num_workers=2, **strategy_options(name))
            assert rows == expected[9:27]
            assert train(tiny, f"{name}-again", 6, f"{name}/step-000004.ckpt", **strategy_options(name)) == rows[6:]

    on_ranks(on_two)
    for name in ("ddp", "fsdp"):
        first, again = (running.final_state(folder)["state_dict"] for folder in (name, f"{name}-again"))
        torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert train(tiny, "last", 9, "fsdp/step-000006.ckpt", 5, accumulate_grad_batches=2) == expected[27:57]

    def on_three():
        with pytest.raises(UserError, match=r"8 lanes, which 3 ranks cannot share.*: 1, 2, 4, 8\."):
            train(tiny, "three", 6, "first/step-000003.ckpt", devices=3, strategy="ddp")

    on_ranks(on_three, 3)


def test_a_plain_module_resumes_from_the_last_step_and_not_the_last_batch(tiny):
    class SaveWithinStep(Plain):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx in (3, 4) and self.trainer.ckpt_path is None:
                self.trainer.save_checkpoint(f"batch-{batch_idx}.ckpt")

    whole = train(tiny, "whole", 4, module=SaveWithinStep(), accumulate_grad_batches=2, num_workers=1)
    for start in ("whole/step-000002.ckpt", "batch-3.ckpt", "batch-4.ckpt"):
        rows = train(tiny, f"from-{Path(start).stem}", 4, start, module=Plain(), accumulate_grad_batches=2)
        assert rows == whole[12 : 12 + len(rows)] and len(rows) >= 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_steps": -1, "max_epochs": 1}, "Set max_steps"),
        ({"max_epochs": 1}, "max_epochs=1 needs epochs"),
        ({"min_epochs": 2}, "min_epochs=2 needs epochs"),
        ({"check_val_every_n_epoch": 3}, "check_val_every_n_epoch=3 needs epochs"),
        ({"limit_train_batches": 1}, "limit_train_batches=1 needs epochs"),
        ({"callbacks": [Checkpointer(every_n_epochs=2)]}, "every_n_epochs=2 needs epochs"),
    ],
)
def test_epochs_are_refused_before_the_source_is_opened(options, message):
    with pytest.raises(UserError, match=message):
        running.trainer(**{"max_steps": 5, **options}).fit(Plain(), datamodule=Own("missing.txt"))


@pytest.mark.parametrize("option", [{"schedule": "exponential"}, {"drop_at_epoch": 1}])
def test_a_schedule_by_epochs_is_refused(tiny, option):
    with pytest.raises(UserError, match=f"{next(iter(option))}=.* needs epochs"):
        train(tiny, "run", 1, module=MemorizationModule(layers=1, width=16, heads=2, **option))


def test_only_the_rows_that_were_kept_from_the_stream_count_as_held_out(tiny, capsys, monkeypatch):
    monkeypatch.setattr(sources, "MOST_BYTES_HASHED_WHOLE", 1000)
    config = streamed("memorization", tiny, train=shutil.copy(tiny.text, "mine.txt"))
    config["trainer"]["callbacks"] = []
    run = fit(config, "run")
    command("validate", "--ckpt_path=run", "--trainer.default_root_dir=again")
    assert running.RunFolder(Path("again")).summary()["val/loss"] == run.summary()["val/loss"]

    other = f"--data.val={tiny.unseen_text}"
    for words, message in [
        (("validate", other), "the rows of val were not kept from them"),
        (("validate", "--data.seed=5"), "data.seed was 0 and is now 5"),
        (("test", f"--data.test={tiny.unseen_text}"), "the rows of test were not kept from them"),
        (("predict",), "Give predict, or test"),
        (("validate", "--trainer.callbacks+=lightning_lm.callbacks.GenerationMetrics"), "may not have been seen"),
        (("fit", "--trainer.max_steps=8", f"--data.test={tiny.unseen_text}"), "kept out of the stream) was None"),
    ]:
        assert message in refusal(capsys, *words, "--ckpt_path=run")
    command("validate", "--ckpt_path=run", other, "--data.streaming=false", "--trainer.default_root_dir=compared")

    with pytest.raises(UserError, match="the rows of val were not kept"):
        stored = MemorizationDataModule("mine.txt", block_size=40, join=True, document_end="newline")
        module = MemorizationModule(layers=2, width=16, heads=2, init_from="run")
        running.trainer(max_steps=1).fit(module, datamodule=stored)

    Path("mine.txt").write_text(Path("mine.txt").read_text().replace("the", "teh", 1))
    again = ("fit", "--trainer.default_root_dir=run", "--trainer.max_steps=8", *LAST)
    assert "data.train (content hash) was" in refusal(capsys, *again, config=config)
