"""What a later version has written is refused, and not misread."""

import json
from pathlib import Path

import pytest

from lightning_lm import InstructionTuningModule, RunFolder, UserError
from lightning_lm.callbacks import EMA, MMLU
from lightning_lm.metrics.ledger import Ledger
from lightning_lm.runs.checkpoints.record import CheckpointRecord
from lightning_lm.workflows.masked_diffusion.mdlm_import import exported_images

LATER = {"format_version": 99}
READERS = {
    "run": lambda: RunFolder(Path()).record(),
    "checkpoint": lambda: CheckpointRecord.read({"lightning_lm": LATER}),
    "ledger": lambda: Ledger([], {}).load_state_dict(LATER),
    "ema": lambda: EMA().on_load_checkpoint(None, None, {"callbacks": {"EMA": LATER}}),
    "mmlu": lambda: MMLU().load_state_dict(LATER),
    "tuning": lambda: InstructionTuningModule.from_export("."),
    "images": lambda: exported_images("."),
}


@pytest.mark.parametrize("name", READERS)
def test_a_later_format_is_refused(name):
    Path(f"{name}.json").write_text(json.dumps(LATER))
    with pytest.raises(UserError, match=r"has format 99, and this version reads up to \d\. Upgrade"):
        READERS[name]()
