"""PyTorch Lightning workflows and callbacks for language-model research."""

from typing import TYPE_CHECKING

from lightning_lm.errors import UserError
from lightning_lm.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_lm.api.answers import calibrate, score_answers
    from lightning_lm.api.audit import audit
    from lightning_lm.api.edit import edit
    from lightning_lm.api.estimate import Estimate, estimate
    from lightning_lm.api.evaluate import evaluate, harness_model
    from lightning_lm.api.load import load
    from lightning_lm.api.results import results
    from lightning_lm.api.sweep import sweep
    from lightning_lm.data.conversations.chat_format import ChatFormat
    from lightning_lm.data.datamodule import BaseDataModule
    from lightning_lm.data.listed import CollatedRows
    from lightning_lm.data.sampler import Rows
    from lightning_lm.evaluation.next_token import next_token_probabilities
    from lightning_lm.models.answering import sample_continuations
    from lightning_lm.models.decoding import Sampling
    from lightning_lm.models.loading import load_model
    from lightning_lm.runs.checkpoints.choice import best_checkpoint, last_checkpoint
    from lightning_lm.runs.checkpoints.record import CheckpointRecord
    from lightning_lm.runs.folder import RunFolder
    from lightning_lm.runs.pretrained import Pretrained
    from lightning_lm.training.module import BaseModule
    from lightning_lm.training.strategy import FSDP2Strategy
    from lightning_lm.workflows.distance_head.datamodule import DistanceHeadDataModule
    from lightning_lm.workflows.distance_head.in_context import in_context_test
    from lightning_lm.workflows.distance_head.in_context_module import InContextTestModule
    from lightning_lm.workflows.distance_head.module import DistanceHeadModule
    from lightning_lm.workflows.distance_head.original_shards import import_shards
    from lightning_lm.workflows.editing.datamodule import EditingDataModule
    from lightning_lm.workflows.editing.module import EditingModule
    from lightning_lm.workflows.instruction_tuning.datamodule import InstructionDataModule
    from lightning_lm.workflows.instruction_tuning.module import InstructionTuningModule
    from lightning_lm.workflows.masked_diffusion.datamodule import MaskedDiffusionDataModule
    from lightning_lm.workflows.masked_diffusion.images.datamodule import TextImageDataModule
    from lightning_lm.workflows.masked_diffusion.images.prompts import ImageGap, TextGap
    from lightning_lm.workflows.masked_diffusion.module import MaskedDiffusionModule
    from lightning_lm.workflows.memorization.datamodule import MemorizationDataModule
    from lightning_lm.workflows.memorization.module import MemorizationModule

__version__ = "0.2.0"
__all__ = [
    "BaseDataModule",
    "BaseModule",
    "ChatFormat",
    "CheckpointRecord",
    "CollatedRows",
    "DistanceHeadDataModule",
    "DistanceHeadModule",
    "EditingDataModule",
    "EditingModule",
    "Estimate",
    "FSDP2Strategy",
    "ImageGap",
    "InContextTestModule",
    "InstructionDataModule",
    "InstructionTuningModule",
    "MaskedDiffusionDataModule",
    "MaskedDiffusionModule",
    "MemorizationDataModule",
    "MemorizationModule",
    "Pretrained",
    "Rows",
    "RunFolder",
    "Sampling",
    "TextGap",
    "TextImageDataModule",
    "UserError",
    "audit",
    "best_checkpoint",
    "calibrate",
    "edit",
    "estimate",
    "evaluate",
    "harness_model",
    "import_shards",
    "in_context_test",
    "last_checkpoint",
    "load",
    "load_model",
    "next_token_probabilities",
    "results",
    "sample_continuations",
    "score_answers",
    "sweep",
]
__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "BaseDataModule": "data.datamodule",
        "BaseModule": "training.module",
        "ChatFormat": "data.conversations.chat_format",
        "CheckpointRecord": "runs.checkpoints.record",
        "CollatedRows": "data.listed",
        "DistanceHeadDataModule": "workflows.distance_head.datamodule",
        "DistanceHeadModule": "workflows.distance_head.module",
        "EditingDataModule": "workflows.editing.datamodule",
        "EditingModule": "workflows.editing.module",
        "Estimate": "api.estimate",
        "FSDP2Strategy": "training.strategy",
        "ImageGap": "workflows.masked_diffusion.images.prompts",
        "InContextTestModule": "workflows.distance_head.in_context_module",
        "InstructionDataModule": "workflows.instruction_tuning.datamodule",
        "InstructionTuningModule": "workflows.instruction_tuning.module",
        "MaskedDiffusionDataModule": "workflows.masked_diffusion.datamodule",
        "MaskedDiffusionModule": "workflows.masked_diffusion.module",
        "MemorizationDataModule": "workflows.memorization.datamodule",
        "MemorizationModule": "workflows.memorization.module",
        "Pretrained": "runs.pretrained",
        "Rows": "data.sampler",
        "RunFolder": "runs.folder",
        "Sampling": "models.decoding",
        "TextGap": "workflows.masked_diffusion.images.prompts",
        "TextImageDataModule": "workflows.masked_diffusion.images.datamodule",
        "audit": "api.audit",
        "best_checkpoint": "runs.checkpoints.choice",
        "calibrate": "api.answers",
        "edit": "api.edit",
        "estimate": "api.estimate",
        "evaluate": "api.evaluate",
        "harness_model": "api.evaluate",
        "import_shards": "workflows.distance_head.original_shards",
        "in_context_test": "workflows.distance_head.in_context",
        "last_checkpoint": "runs.checkpoints.choice",
        "load": "api.load",
        "load_model": "models.loading",
        "next_token_probabilities": "evaluation.next_token",
        "results": "api.results",
        "sample_continuations": "models.answering",
        "score_answers": "api.answers",
        "sweep": "api.sweep",
    },
)
