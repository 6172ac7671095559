"""Spares a training pass the two questions that transformers asks of its inputs, each of which waits for the device.

The public way round them is a 4-D mask, which would cost plain causal rows the flash kernel. So two names in
`transformers.masking_utils` are replaced during the pass. tests/contracts/test_devices.py fails if they change.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from torch import nn


@contextmanager
def without_packing_checks(stacks: Iterable[nn.Module]) -> Iterator[None]:
    """A stack that is given no position ids counts from 0, so it need not look in them for packed rows."""
    answer = ExitStack()

    def before(_: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        from transformers import masking_utils

        if len(arguments) <= 1 and options.get("position_ids") is None:
            answer.enter_context(patch.object(masking_utils, "find_packed_sequence_indices", lambda positions: None))

    with answer, ExitStack() as hooks:
        for stack in stacks:
            hooks.enter_context(stack.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(stack.register_forward_hook(lambda *_: answer.close()))
        yield


@contextmanager
def without_padding_checks() -> Iterator[None]:
    """Have a mask of padding applied without a look at whether it hides anything, as it is when a model is traced."""
    from transformers import masking_utils

    with patch.object(masking_utils, "is_tracing", lambda tensor=None: True):
        yield
