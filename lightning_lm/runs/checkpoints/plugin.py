"""Lightning's plugin for saving and loading these checkpoints."""

from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.io import CheckpointIO
from torch.distributed.device_mesh import DeviceMesh

from lightning_lm.files import remove
from lightning_lm.runs.checkpoints.choice import verified
from lightning_lm.runs.checkpoints.files import Content, read_checkpoint
from lightning_lm.runs.checkpoints.writing import BackgroundSave, write_file


class SafeCheckpointIO(CheckpointIO):
    """Lightning's own plugin can leave a file of 0 bytes, hides a refused write, and opens no sharded checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        self.resumes = True  # A plugin cannot see the Trainer, so `Checkpointer` says when it only evaluates.

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if isinstance(storage_options, BackgroundSave):
            storage_options.start(partial(write_file, path=Path(path)), checkpoint)
        else:
            write_file(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return load_together(Path(path), self.resumes)

    def remove_checkpoint(self, path: Any) -> None:
        remove(Path(path))


def load_together(path: Path, resumes: bool, mesh: DeviceMesh | None = None) -> dict[str, Any]:
    """Check and read a Trainer's checkpoint, on all its ranks. Only a run that resumes reads the optimizer's state."""
    content: Content = "all" if resumes else "all_but_optimizer"
    return read_checkpoint(verified(path, content, together=True), mesh, content)
