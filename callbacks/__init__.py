"""Callbacks for any Lightning project. Each is imported on first use, so one does not pay for the others."""

from typing import TYPE_CHECKING

from lightning_lm.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_lm.callbacks.checkpoint_pruner import CheckpointPruner
    from lightning_lm.callbacks.checkpointer import Checkpointer
    from lightning_lm.callbacks.ema import EMA
    from lightning_lm.callbacks.evaluate import Evaluate
    from lightning_lm.callbacks.generation_metrics import GenerationMetrics
    from lightning_lm.callbacks.log_texts import LogTexts
    from lightning_lm.callbacks.mmlu import MMLU
    from lightning_lm.callbacks.run_recorder import RunRecorder
    from lightning_lm.callbacks.sample_quality import SampleQuality

__all__ = [
    "EMA",
    "MMLU",
    "CheckpointPruner",
    "Checkpointer",
    "Evaluate",
    "GenerationMetrics",
    "LogTexts",
    "RunRecorder",
    "SampleQuality",
]
__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "EMA": "ema",
        "MMLU": "mmlu",
        "CheckpointPruner": "checkpoint_pruner",
        "Checkpointer": "checkpointer",
        "Evaluate": "evaluate",
        "GenerationMetrics": "generation_metrics",
        "LogTexts": "log_texts",
        "RunRecorder": "run_recorder",
        "SampleQuality": "sample_quality",
    },
)
