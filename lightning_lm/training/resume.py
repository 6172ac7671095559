"""Going on from a checkpoint: with the first row that it has not seen, and with today's optimizer settings."""

from typing import Any

import lightning as L

from lightning_lm.console import say
from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.errors import UserError
from lightning_lm.lightning_internals import continue_from
from lightning_lm.runs.checkpoints.choice import left_out_of_val
from lightning_lm.runs.checkpoints.record import CheckpointRecord
from lightning_lm.training.progress import last_stepped_position
from lightning_lm.training.run_end import is_at_end, stopped_early


def data_position(trainer: L.Trainer, data: BaseDataModule) -> dict[str, int]:
    """Return the position in rows, which keeps its meaning when the batch size or the number of ranks changes.

    A stream's position is its data module's own state.
    """
    if data.streaming or "train" not in data.rows or trainer.train_dataloader is None:
        return {}
    epoch, batches = last_stepped_position(trainer)
    complete = batches >= trainer.num_training_batches
    return {"epoch": epoch, "rows": data.rows_seen(epoch, batches), "epoch_complete": complete}


def prepare_resume(trainer: L.Trainer, data: object, today: dict[str, Any], checkpoint: dict[str, Any]) -> None:
    """Rewrite the checkpoint before Lightning loads it. `today` is the state of a new optimizer."""
    if isinstance(data, BaseDataModule):
        _restore_position(trainer, data, checkpoint)
    at_end = is_at_end(trainer, checkpoint)
    rows_differ = isinstance(data, BaseDataModule) and left_out_of_val(checkpoint) != data.left_out.get("val", 0)
    if rows_differ and not at_end and not stopped_early(trainer, checkpoint):
        for callback in (*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks):
            checkpoint.get("callbacks", {}).pop(callback.state_key, None)
        say("The run's earlier validations counted rows that overlap its training set, so its best is chosen anew.")
    if not checkpoint.get("optimizer_states"):
        # A stripped run takes no more steps, but may still owe its summary or its test.
        if "callbacks" not in checkpoint or not (at_end or stopped_early(trainer, checkpoint)):
            raise UserError("The checkpoint holds weights only, so its run cannot go on. Start from it with init_from.")
        checkpoint.update(optimizer_states=[today], lr_schedulers=[])
        trainer.should_stop = not at_end
    # Adam's moments are the checkpoint's; the rate, decay, betas and kernel are today's.
    checkpoint["optimizer_states"][0]["param_groups"] = today["param_groups"]
    say(f"Resuming from step {checkpoint['global_step']}")


def _restore_position(trainer: L.Trainer, data: BaseDataModule, checkpoint: dict[str, Any]) -> None:
    """Make the Trainer and the data module go on with the first row that the checkpoint has not seen."""
    if data.streaming:
        # The run is one epoch of `max_steps`, and its batches are counted in today's accumulation.
        step = checkpoint["global_step"]
        continue_from(checkpoint, 0, step * trainer.accumulate_grad_batches, step >= trainer.max_steps)
        return
    saved = CheckpointRecord.read(checkpoint).position
    if not saved:
        return
    if saved["epoch_complete"]:
        batches = -(-saved["rows"] // data.rows_per_batch)
    else:
        # If a step is larger now, the first one is partial: `resumed_at` keeps out the rows that were seen.
        accumulation = trainer.accumulate_grad_batches
        batches = saved["rows"] // (data.rows_per_batch * accumulation) * accumulation
    data.resumed_at = (saved["epoch"], saved["rows"])
    continue_from(checkpoint, saved["epoch"], batches, bool(saved["epoch_complete"]))
