"""`torch.compile` for the training steps alone. This is the one file that knows where a module keeps its compiled call.

Dynamo compiles a function for eight kinds of input, and runs every later kind eagerly. Validation, and generation with
its growing cache, would use up all eight before the first step.
"""

from typing import Any

import torch
from torch import nn


def compile_for_training(block: nn.Module) -> None:
    """Compile the block's passes in training mode with gradients, and leave all its other passes eager."""
    block.compile()
    compiled: Any = block._compiled_call_impl

    def call(*arguments: Any, **options: Any) -> Any:
        if block.training and torch.is_grad_enabled():
            return compiled(*arguments, **options)
        return block._call_impl(*arguments, **options)

    block._compiled_call_impl = call
