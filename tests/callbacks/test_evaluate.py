import signal

import pytest
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

import lightning_lm
from lightning_lm import RunFolder
from lightning_lm.callbacks import Evaluate
from lightning_lm.evaluation.tasks.file_tasks import FileTask
from lightning_lm.models import likelihood
from lightning_lm.ranks import gathered
from tests import running
from tests.contracts.discovery import tiny_config
from tests.contracts.test_workflows import STRATEGIES


def tiny_arguments(tiny):
    return {"tasks": tiny.questions, "answer_length": 3, "max_length": 30}


def config_with(tiny, **arguments):
    config = tiny_config("memorization", tiny, max_steps=4, val_check_interval=2, check_val_every_n_epoch=None)
    callback = {"class_path": "lightning_lm.callbacks.Evaluate", "init_args": tiny_arguments(tiny) | arguments}
    config["trainer"]["callbacks"] = [callback, {"class_path": "tests.running.DieAt"}]
    config["checkpoints"] = {"every_n_steps": 1}
    return config


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_each_question_is_scored_on_one_rank_as_the_command_scores_it(strategy, tiny, monkeypatch):
    scored, score = [], likelihood.LikelihoodReader.score
    monkeypatch.setattr(likelihood, "_BATCHES_IN_JOB", 1)
    monkeypatch.setattr(likelihood, "rows_per_pass", lambda *_: 80)
    config = config_with(tiny, before_training=False, every_n_steps=4)

    def run():
        monkeypatch.setattr(likelihood.LikelihoodReader, "score", lambda *a: scored.extend(a[1].rows) or score(*a))
        running.fit(config, "run", *STRATEGIES[strategy])
        each = gathered([(row.context, tuple(row.members)) for row in scored])
        assert all(each) and len({*each[0], *each[1]}) == len(each[0]) + len(each[1])

    running.on_ranks(run)
    lightning_lm.evaluate("run", to="alone", **tiny_arguments(tiny))
    for during, after in zip(RunFolder("run").table("answers"), RunFolder("alone").table("answers"), strict=True):
        assert during.pop("loglikelihoods", 0) == pytest.approx(after.pop("loglikelihoods", 0), abs=1e-4)
        assert during == after


@pytest.mark.real_plots
def test_a_monitored_run_resumes_with_its_starting_model_and_builds_requests_once(tiny, monkeypatch):
    config = config_with(tiny)
    config["checkpoints"] |= {"monitor": "choose/acc", "mode": "max"}
    built, requests = [], FileTask.requests
    monkeypatch.setattr(FileTask, "requests", lambda task, chat: built.append(task.name) or requests(task, chat))
    whole = running.fit(config, "whole")
    assert built == ["choose", "write"]
    accuracy = {row["step"]: row["choose/acc"] for row in whole.metrics() if "choose/acc" in row}
    assert list(accuracy) == [0, 2, 4] and whole.summary()["choose/acc_change"] == pytest.approx(
        accuracy[4] - accuracy[0]
    )
    assert whole.summary()["best/choose/acc"] == pytest.approx(max(accuracy[2], accuracy[4]))
    assert "the starting model" in (whole.path / "plots" / "tasks.svg").read_text()

    assert running.in_processes(running.dying_at(3, signal.SIGKILL, lambda: running.fit(config, "killed"))) == [-9]
    running.fit(config, "killed", "--ckpt_path=last")
    running.assert_identical(running.results("killed"), running.results("whole"))


@pytest.mark.parametrize("validates", [True, False])
def test_a_checkpoint_is_ranked_by_its_own_weights(validates, tiny):
    measured, seen = {}, {}

    class Stamped(Evaluate):
        def measure(self, trainer, is_start):
            measured[trainer.global_step] = super().measure(trainer, is_start)
            return {"choose/acc": float(trainer.global_step)}

    def look(trainer, *_):
        seen[trainer.global_step] = trainer.callback_metrics.get("choose/acc")

    checkpoint = ModelCheckpoint("saved", monitor="choose/acc", save_top_k=-1)
    callbacks = [Stamped(tiny.questions[0], every_n_steps=3), checkpoint, LambdaCallback(on_train_batch_end=look)]
    data = lightning_lm.MemorizationDataModule(tiny.text, block_size=40, max_rows=4, max_eval_rows=2, batch_size=2)
    trainer = running.trainer(
        max_epochs=2, limit_val_batches=int(validates), callbacks=callbacks, enable_checkpointing=True
    )
    trainer.fit(lightning_lm.MemorizationModule(layers=1, width=32), data)
    assert [float(value) for value in checkpoint.best_k_models.values()] == [2, 4] and list(measured) == [0, 2, 3, 4]
    assert seen[1] is None
