"""Each private name of Lightning still does what we rely on, for a stock module, and is used in one file only."""

import ast
import importlib
import inspect
import re
from functools import cache
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy

import lightning_lm
from lightning_lm import lightning_internals as internals
from tests import running


def trainer(callbacks=(), **options):
    limits = {"max_epochs": 2, "limit_train_batches": 3, "limit_val_batches": 0, "num_sanity_val_steps": 0}
    return running.trainer(callbacks=list(callbacks), **{**limits, **options})


class Logged(L.pytorch.loggers.Logger):
    name = version = "logged"

    def __init__(self):
        super().__init__()
        self.steps, self.hyperparameters = [], None

    def log_metrics(self, metrics, step=None):
        self.steps.append(step)

    def log_hyperparams(self, params):
        self.hyperparameters = dict(params)


def test_progress():
    seen = []

    def note(trainer, *_):
        seen.append(tuple(internals.progress(trainer)))

    hooks = LambdaCallback(on_train_batch_start=note, on_train_batch_end=note, on_train_end=note)
    trainer([hooks], limit_train_batches=2).fit(BoringModel())
    in_an_epoch = [(1, 0), (1, 1), (2, 1), (2, 2)]
    assert seen == [(epoch + 1, epoch, True, *batches) for epoch in (0, 1) for batches in in_an_epoch] + [
        (2, 2, False, 2, 2)
    ]


class RemainingBatches:
    def __init__(self, trainer):
        self.trainer = trainer

    def __len__(self):
        return 3

    def __iter__(self):
        for _ in range(internals.progress(self.trainer).batches_fetched, 3):
            yield torch.ones(1, 32)


@pytest.mark.parametrize(
    ("step", "epochs", "position", "following"),
    [(2, (1, 0), (0, 1, False), [(0, 1), (0, 2), (1, 0)]), (3, (1, 1), (0, 3, True), [(1, 0), (1, 1), (1, 2)])],
)
def test_saved_epochs_and_continue_from(step, epochs, position, following):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer([saver]).fit(BoringModel())
    checkpoint = torch.load(f"step={step}.ckpt", weights_only=True)
    assert internals.saved_epochs(checkpoint) == epochs

    internals.continue_from(checkpoint, *position)
    torch.save(checkpoint, "rewritten.ckpt")
    seen = []
    hooks = LambdaCallback(on_train_batch_start=lambda trainer, _, __, at: seen.append((trainer.current_epoch, at)))
    resumed = trainer([hooks])
    resumed.fit(BoringModel(), RemainingBatches(resumed), ckpt_path="rewritten.ckpt")
    assert seen[:3] == following


def test_align_logging_step():
    def run_ahead_and_align(trainer, module, *_):
        trainer.fit_loop.epoch_loop._batches_that_stepped += 10
        if trainer.global_step:
            internals.align_logging_step(trainer)
        module.log("value", 1.0)

    logger = Logged()
    hooks = LambdaCallback(on_train_batch_start=run_ahead_and_align)
    trainer([hooks], max_epochs=1, logger=logger, log_every_n_steps=1).fit(BoringModel())
    assert logger.steps == [10, 1, 2]


def test_training_loader():
    class OnlyValidates(BoringModel):
        train_dataloader = L.LightningModule.train_dataloader

    for module, rows in ((BoringModel(), 64), (OnlyValidates(), 0)):
        validating = trainer(limit_val_batches=1)
        validating.validate(module, verbose=False)
        assert validating.train_dataloader is None
        assert len(internals.training_loader(validating) or ()) == rows


def test_validation_batches_and_validate_now():
    seen = []

    def validate(trainer, _):
        internals.validate_now(trainer)
        seen.append(trainer.training)

    hooks = LambdaCallback(
        on_fit_start=lambda trainer, _: seen.append(internals.validation_batches(trainer)),
        on_train_start=validate,
        on_validation_batch_end=lambda trainer, *_: seen.append(f"validated at {trainer.global_step}"),
    )
    trainer([hooks], max_epochs=1, limit_val_batches=2).fit(BoringModel())
    assert seen == [2, *["validated at 0"] * 2, True, *["validated at 3"] * 2]


def test_attached_trainer():
    module = BoringModel()
    assert internals.attached_trainer(module) is None
    (fitting := trainer()).fit(module)
    assert internals.attached_trainer(module) is fitting


def test_set_logged_hyperparameters():
    module, logger = BoringModel(), Logged()
    module.save_hyperparameters({"rate": 1, "text": "private"})
    internals.set_logged_hyperparameters(module, {"rate": 1})
    trainer(logger=logger).fit(module)
    assert logger.hyperparameters == {"rate": 1} and module.hparams["text"] == "private"


def test_last_saved_step():
    saver = ModelCheckpoint(".", every_n_train_steps=4, save_weights_only=True)
    trainer([saver]).fit(BoringModel())
    assert internals.last_saved_step(saver) == 4


def test_finds_last_checkpoint():
    class Saver(internals.FindsLastCheckpoint, ModelCheckpoint):
        def last_checkpoints(self, trainer):
            return {"chosen.ckpt"}

    (first := trainer()).fit(BoringModel())
    first.save_checkpoint("chosen.ckpt")
    (second := trainer([Saver(save_top_k=0)])).fit(BoringModel(), ckpt_path="last")
    assert Path(second.ckpt_path).name == "chosen.ckpt"


def test_cluster_environment():
    cluster = SLURMEnvironment(auto_requeue=False)
    assert internals.cluster_environment(trainer(plugins=[cluster])) is cluster


def test_set_data_parallel_size(monkeypatch):
    sizes = []
    monkeypatch.setattr(ModelParallelStrategy, "_setup_distributed", lambda _: None)
    monkeypatch.setattr(
        "lightning.pytorch.strategies.model_parallel._setup_device_mesh", lambda size, *_: sizes.append(size)
    )
    strategy = trainer(strategy=ModelParallelStrategy(tensor_parallel_size=1)).strategy
    strategy.connect(BoringModel())
    internals.set_data_parallel_size(strategy, 3)
    strategy.setup_environment()
    assert sizes == [3]


LOOPS = re.compile(r"\b(fit|epoch|val|validate|test|predict)_loop\b|\b(batch|epoch)_progress\b")


@cache
def private_names(kind):
    """Return the underscored attributes and methods that a class has from Lightning."""
    sources = [inspect.getsource(base) for base in kind.__mro__ if base.__module__.startswith("lightning.")]
    return set(re.findall(r"(?:self\.|def )(_[a-z]\w*)", "".join(sources)))


def uses_of_internals(source, namespace):
    of_others = private_names(L.Trainer) | private_names(L.LightningModule) | private_names(ModelCheckpoint)
    found = {match[0] for match in LOOPS.finditer(source)}
    for statement in ast.parse(source).body:
        kind = namespace.get(statement.name) if isinstance(statement, ast.ClassDef) else None
        inherited = private_names(kind) if kind else set()
        for node in ast.walk(statement):
            if isinstance(node, ast.Attribute):
                found |= {node.attr} & (inherited if ast.unparse(node.value) == "self" else of_others)
            elif isinstance(node, ast.FunctionDef):
                found |= {node.name} & inherited
            elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("lightning."):
                found |= {alias.name for alias in node.names if alias.name.startswith("_")}
    return found


def test_the_search_finds_each_kind_of_use():
    source = """
from lightning.pytorch.trainer.call import _call_callback_hooks
class Saver(ModelCheckpoint):
    def _save_checkpoint(self, trainer):
        self._own = self._every_n_epochs, trainer._data_connector, trainer.fit_loop
"""
    found = uses_of_internals(source, {"Saver": ModelCheckpoint})
    assert found == {"_call_callback_hooks", "_save_checkpoint", "_every_n_epochs", "_data_connector", "fit_loop"}


def test_no_other_file_uses_them():
    package = Path(lightning_lm.__file__).parent
    found = {}
    for file in {*package.rglob("*.py"), *(package / "callbacks").glob("*.py")}:
        parts = file.relative_to(package).with_suffix("").parts
        if parts[0] in ("cli", "lightning_internals", "__main__"):
            continue
        module = importlib.import_module(".".join(["lightning_lm", *parts]).removesuffix(".__init__"))
        if uses := uses_of_internals(file.read_text(encoding="utf-8"), vars(module)):
            found["/".join(parts)] = uses
    assert found == {}
