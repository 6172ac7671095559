"""What writing a text costs: each model's calls and positions, the FLOPs, and the time."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_lm.models.decoding import Sampling
from lightning_lm.models.flops import body_flops, forward_flops
from lightning_lm.models.modes import device_of
from lightning_lm.randomness import kept_torch_rng
from lightning_lm.report import Table


@dataclass
class Cost:
    """`calls` and `positions` are by the model's role. FLOPs are those of the linear layers alone."""

    tokens: int = 0
    calls: Counter[str] = field(default_factory=Counter)
    positions: Counter[str] = field(default_factory=Counter)
    flops: int = 0
    seconds: float = 0.0


@contextmanager
def metered(models: Mapping[str, Any], cost: Cost) -> Iterator[None]:
    """Add all that these Hugging Face models read to `cost`, whoever calls them."""
    each = {role: sum(one.forward for one in (body_flops(model) or {}).values()) for role, model in models.items()}

    def read(role: str, _: Any, arguments: tuple[Tensor, ...]) -> None:
        cost.calls[role] += 1
        cost.positions[role] += arguments[0].numel()
        cost.flops += each[role] * arguments[0].numel()

    def predicted(head: Any, _: Any, output: Tensor) -> None:
        cost.flops += forward_flops([head]) * output.shape[:-1].numel()

    with ExitStack() as hooks:
        for role, model in models.items():
            hooks.enter_context(model.get_input_embeddings().register_forward_pre_hook(partial(read, role)))
            hooks.enter_context(model.get_output_embeddings().register_forward_hook(predicted))
        start = time.perf_counter()
        yield
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        cost.seconds += time.perf_counter() - start


def cost_of_transformers(
    models: Mapping[str, Any],
    tokenizer: Any,
    texts: Sequence[tuple[list[int], int]],
    sampling: Sampling,
    is_assisted: bool,
) -> Cost:
    """Return the cost of the large model's own `generate`, for each prompt and as many tokens as were written."""
    large, small, cost = models["large"], models["small"], Cost()
    options: dict[str, Any] = {"do_sample": sampling.temperature > 0, "pad_token_id": tokenizer.eos_token_id}
    if options["do_sample"]:
        options |= {"temperature": sampling.temperature, "top_k": sampling.top_k or 0, "top_p": sampling.top_p}
    if is_assisted:
        options["assistant_model"] = small
        if small.config.get_text_config().vocab_size != large.config.get_text_config().vocab_size:
            options |= {"tokenizer": tokenizer, "assistant_tokenizer": tokenizer}

    def generate(prompt: list[int], length: int) -> int:
        tokens = torch.tensor([prompt], device=device_of(large))
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        return large.generate(**inputs, max_new_tokens=length, min_new_tokens=length, **options).shape[1] - len(prompt)

    with kept_torch_rng(device_of(large)), _without_warnings():
        torch.manual_seed(0)
        generate(texts[0][0][:1], 1)  # A first call is slow.
        with metered(models, cost):
            cost.tokens = sum(generate(prompt, length) for prompt, length in texts if length)
    return cost


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Assisted generation warns of the arguments that it passes to itself."""
    from transformers.utils import logging

    earlier = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        logging.set_verbosity(earlier)


def cost_table(costs: Mapping[str, Cost]) -> Table:
    header = ["Way", "Tokens", "Small calls", "Large calls", "Large positions", "GFLOPs", "Seconds"]
    rows = []
    for name, cost in costs.items():
        counts = cost.tokens, cost.calls["small"], cost.calls["large"], cost.positions["large"]
        rows.append([name, *map("{:,}".format, counts), f"{cost.flops / 1e9:,.1f}", f"{cost.seconds:.2f}"])
    return Table(header, rows, "Assisted generation writes the large model's own text, and deferral does not.")
