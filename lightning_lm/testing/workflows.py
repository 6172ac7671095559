"""What every workflow promises.

Each check takes two functions that make a new module and a new data module, and pass keyword arguments on to their
constructors, as `functools.partial` does. Give them a tiny model and a few dozen rows.
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor

from lightning_lm.api.load import load
from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.runs.checkpoints.files import read_checkpoint
from lightning_lm.runs.checkpoints.record import evaluation_weights
from lightning_lm.testing.devices import check_device
from lightning_lm.testing.running import STRATEGIES, StrategyName, run_as, strategy_options, trainer
from lightning_lm.training.module import BaseModule

MakeModule = Callable[..., BaseModule]
MakeData = Callable[..., BaseDataModule]
MakeCallbacks = Callable[[], list[L.Callback]]

_STEPS = 6


def check_workflow(
    make_module: MakeModule,
    make_data: MakeData,
    strategies: Sequence[StrategyName] = STRATEGIES,
    sgd_rate: float = 0.05,
) -> None:
    """Check a workflow with `check_device`, `check_ranks`, `check_resume`, `check_learns` and `check_checkpoint`.

    Give it a tiny model and a few dozen rows. Turn dropout off, since ranks cannot draw what one process draws.

    Args:
        make_module: Returns a new module, and passes keyword arguments on to its constructor, as `partial` does.
        make_data: Returns a new data module, and passes keyword arguments on too.
        strategies: The strategies for `check_ranks` and `check_resume`, of "single", "ddp" and "fsdp".
        sgd_rate: The learning rate of `check_ranks`.
    """
    check_device(make_module, make_data)
    for strategy in reversed(strategies):  # Ranks are forked before this process has trained.
        check_ranks(make_module, make_data, strategy, sgd_rate)
        check_resume(make_module, make_data, strategy)
    check_learns(make_module, make_data)
    check_checkpoint(make_module, make_data)


def check_learns(make_module: MakeModule, make_data: MakeData, steps: int = 30, margin: float = 0.0) -> None:
    """Check that a stock Trainer lowers `val/loss`.

    Args:
        make_module: Returns a new module, as in `check_workflow`.
        make_data: Returns a new data module, as in `check_workflow`.
        steps: The optimizer steps to train for.
        margin: The loss must fall by more than this.
    """
    module, data = make_module(), make_data()
    before = _validation(module, data)["val/loss"]
    trainer(max_steps=steps).fit(module, data)
    after = _validation(module, data)["val/loss"]
    if not after < before - margin:
        raise AssertionError(f"After {steps} steps val/loss is {after:.4g}, and it was {before:.4g} before.")


def check_resume(
    make_module: MakeModule,
    make_data: MakeData,
    strategy: StrategyName = "single",
    make_callbacks: MakeCallbacks = list,
) -> None:
    """Check that a run that resumes within an epoch, or at its end, ends with the very weights of an unbroken one.

    Args:
        make_module: Returns a new module, as in `check_workflow`.
        make_data: Returns a new data module, as in `check_workflow`.
        strategy: "single" for one process, or "ddp" or "fsdp" for two ranks.
        make_callbacks: Returns new callbacks to train with.
    """

    def fit(folder: Path, ckpt_path: Path | None = None) -> None:
        saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
        options = {"max_steps": 4, "limit_train_batches": 4, "accumulate_grad_batches": 2, "limit_val_batches": 0}
        fitting = trainer(callbacks=[*make_callbacks(), saver], **options, **strategy_options(strategy))
        fitting.fit(make_module(), make_data(batch_size=2), ckpt_path=ckpt_path)

    with tempfile.TemporaryDirectory() as scratch:
        whole, steps = Path(scratch, "whole"), (1, 2)

        def fit_all() -> None:
            fit(whole)
            for step in steps:
                fit(Path(scratch, f"from-{step}"), whole / f"step={step}.ckpt")

        run_as(strategy, fit_all)
        expected = _weights(whole / "step=4.ckpt")
        for step in steps:
            message = (
                f"With strategy={strategy!r}, a run that resumes from step {step} ends with other weights. Does the "
                "workflow keep state outside its checkpoint, or draw from another generator than torch's?"
            )
            found = _weights(Path(scratch, f"from-{step}", "step=4.ckpt"))
            torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=message)


def check_ranks(
    make_module: MakeModule,
    make_data: MakeData,
    strategy: StrategyName = "ddp",
    sgd_rate: float = 0.05,
    make_callbacks: MakeCallbacks = list,
) -> None:
    """Check that two ranks with half the batch each train and validate as one process does.

    Args:
        make_module: Returns a new module, as in `check_workflow`.
        make_data: Returns a new data module, as in `check_workflow`.
        strategy: "ddp" or "fsdp". With "single", two accumulated batches stand for the two ranks.
        sgd_rate: The learning rate. The check uses SGD, since Adam would turn the rounding noise in a gradient that
            should be 0 into a full step.
        make_callbacks: Returns new callbacks to train with.
    """
    with tempfile.TemporaryDirectory() as scratch:

        def fit(name: str, batch_size: int, **options: Any) -> None:
            saver = ModelCheckpoint(Path(scratch, name), "{step}", every_n_train_steps=1, save_top_k=-1)
            module, data = make_module(optimizer="sgd", learning_rate=sgd_rate), make_data(batch_size=batch_size)
            fitting = trainer(max_steps=_STEPS, callbacks=[*make_callbacks(), saver], **options)
            fitting.fit(module, data)
            (metrics,) = fitting.validate(module, data, verbose=False)
            if fitting.is_global_zero:
                torch.save(dict(metrics), Path(scratch, name, "metrics.pt"))

        accumulation = 2 if strategy == "single" else 1
        run_as(strategy, lambda: fit("ranks", 2, accumulate_grad_batches=accumulation, **strategy_options(strategy)))
        fit("alone", 4)
        first = _flat(Path(scratch, "alone", "step=1.ckpt"))
        found, expected = (_flat(Path(scratch, name, f"step={_STEPS}.ckpt")) for name in ("ranks", "alone"))
        metrics = [torch.load(Path(scratch, name, "metrics.pt"), weights_only=True) for name in ("ranks", "alone")]
    moved, apart = float((expected - first).norm()), float((found - expected).norm())
    if not moved:
        raise AssertionError(f"SGD at the rate {sgd_rate} moves no weight, so there is nothing to compare.")
    if not apart <= 1e-3 * moved:
        raise AssertionError(
            f"Under {strategy} the weights end {apart:.3g} from those of whole batches, which moved by {moved:.3g}. "
            "summed_loss must return a sum and its count, and not a mean, and dropout must be off."
        )
    _require_same_metrics(
        metrics[0], metrics[1], what=f"Validation under {strategy} differs from that of whole batches"
    )


def check_checkpoint(make_module: MakeModule, make_data: MakeData) -> None:
    """Check that a checkpoint is plain data, from which `load` rebuilds a module that validates the same.

    Args:
        make_module: Returns a new module, as in `check_workflow`.
        make_data: Returns a new data module, as in `check_workflow`.
    """
    module, data, fitting = make_module(), make_data(), trainer(max_steps=2)
    fitting.fit(module, data)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "last.ckpt")
        fitting.save_checkpoint(path)
        torch.load(path, weights_only=True)
        loaded = load(path)
    if type(loaded) is not type(module):
        raise AssertionError(f"The checkpoint of a {type(module).__name__} opens as a {type(loaded).__name__}.")
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)
    found, expected = _validation(loaded, make_data()), _validation(module, data)
    _require_same_metrics(found, expected, what="The loaded module validates otherwise than the trained one")


def _validation(module: BaseModule, data: BaseDataModule) -> dict[str, float]:
    return dict(trainer().validate(module, data, verbose=False)[0])


def _require_same_metrics(found: dict[str, float], expected: dict[str, float], what: str) -> None:
    timeless = [
        {name: value for name, value in one.items() if not name.startswith("perf/")} for one in (found, expected)
    ]
    torch.testing.assert_close(*timeless, rtol=1e-4, atol=1e-5, equal_nan=True, msg=lambda why: f"{what}. {why}")


def _weights(path: Path) -> dict[str, dict[str, Tensor]]:
    checkpoint = read_checkpoint(path)
    return {"training": dict(checkpoint["state_dict"]), "evaluation": evaluation_weights(checkpoint)}


def _flat(path: Path) -> Tensor:
    return torch.cat([weights.double().flatten() for own in _weights(path).values() for weights in own.values()])
