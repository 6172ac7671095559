"""What a workflow promises on a GPU, as far as a machine without one can tell."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import lightning as L
from lightning.pytorch.callbacks import LambdaCallback

from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.testing.running import in_processes, trainer
from lightning_lm.testing.simulated_device import SimulatedDevice
from lightning_lm.training.module import BaseModule

_STEPS = 3


def check_device(
    make_module: Callable[..., BaseModule],
    make_data: Callable[..., BaseDataModule],
    make_callbacks: Callable[[], list[L.Callback]] = list,
) -> None:
    """Check on a simulated GPU that training and validation mix no devices, and that an ordinary step never waits.

    An ordinary step is one after the first that neither logs nor saves. A wait, such as `item()` or indexing by a
    mask, leaves a GPU idle until the CPU has caught up. A module that has to wait says why in `WAITS_BECAUSE`.

    Args:
        make_module: Returns a new module, as in `check_workflow`.
        make_data: Returns a new data module, as in `check_workflow`.
        make_callbacks: Returns new callbacks to train with.
    """
    with tempfile.TemporaryDirectory() as scratch:
        verdict = Path(scratch, "verdict.txt")

        def check() -> None:
            os.environ["USE_HUB_KERNELS"] = "0"  # transformers would look for kernels for this device.
            try:
                module = make_module()
                _require_no_waits(
                    module, _waits_in_training(module, make_data(batch_size=2), make_callbacks(), scratch)
                )
            except AssertionError as error:
                verdict.write_text(str(error))

        if any(in_processes(check)):
            raise AssertionError("The workflow failed on the simulated device. Its traceback is printed above.")
        if verdict.exists():
            raise AssertionError(verdict.read_text())


def _waits_in_training(module: BaseModule, data: BaseDataModule, callbacks: list[L.Callback], folder: str) -> list[str]:
    device = SimulatedDevice()

    def watch(fitting: L.Trainer, *_: object) -> None:
        device.watches = fitting.global_step > 0

    def pause(*_: object) -> None:
        device.watches = False

    watcher = LambdaCallback(on_train_batch_start=watch, on_train_epoch_end=pause, on_validation_start=pause)
    fitting = trainer(
        accelerator="auto",
        strategy=device.strategy(),
        callbacks=[watcher, *callbacks],
        max_steps=_STEPS,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        limit_val_batches=1,
        num_sanity_val_steps=1,
        default_root_dir=folder,
    )
    with device:
        fitting.fit(module, data)
    return list(dict.fromkeys(device.waits))


def _require_no_waits(module: BaseModule, waits: list[str]) -> None:
    name = type(module).__name__
    if waits and not module.WAITS_BECAUSE:
        places = "".join(f"\n  {wait}" for wait in waits)
        raise AssertionError(
            f"An ordinary training step of {name} waits for the device:{places}\nDo such work on the CPU, in "
            "on_before_batch_transfer. If the step has to wait, say why in the class's WAITS_BECAUSE."
        )
