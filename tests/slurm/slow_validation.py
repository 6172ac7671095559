"""A callback for the job, which lets the time limit fall in the middle of a validation."""

import os
import time
from pathlib import Path

import lightning as L

from lightning_lm.ranks import map_in_batches


class SlowValidation(L.Callback):
    """Takes ten minutes over the validation of step `SLOW_STEP`, in the job's first attempt.

    With `SLOW_JOB` set, only the job of that number does.
    """

    def on_validation_epoch_end(self, trainer, pl_module):
        if os.environ.get("SLOW_JOB") not in (None, os.environ.get("SLURM_JOB_ID")):
            return
        if os.environ.get("SLOW_STEP") == str(trainer.global_step) and "SLURM_RESTART_COUNT" not in os.environ:
            Path("validating").touch()
            map_in_batches(lambda items: [time.sleep(0.5)], range(1200 * trainer.world_size), 1)
