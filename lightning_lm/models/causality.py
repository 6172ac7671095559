"""Refusing a model that can see the token that it is asked to predict."""

from typing import Any

import torch

from lightning_lm.errors import UserError
from lightning_lm.models.modes import device_of, evaluating
from lightning_lm.models.sharding import call_gathered


def require_causal(model: Any) -> None:
    """Changing a later token must leave the earlier logits alone. With several ranks, all call together.

    Neither class nor config tells: `AutoModelForCausalLM` builds a BERT that attends both ways.
    """
    device = device_of(model)
    if device.type == "meta":
        return
    token = model.config.get_text_config().vocab_size // 2

    # In one batch, since an 8-bit layer chooses its scales from all that it is given.
    tokens = torch.tensor([[token, token], [token, token - 1]], device=device)
    with evaluating(model), torch.autocast(device.type, enabled=False):
        before, after = call_gathered(model, lambda: model.forward(input_ids=tokens).logits)[:, -2].float()
    # Experts multiply their tokens together, so rounding does depend on where the other token is sent.
    has_experts = any("expert" in name for name, _ in model.named_modules())
    tolerance = torch.finfo(model.dtype).eps ** 0.5 if has_experts else 1e-5
    if (before - after).abs().max() > tolerance * before.abs().max():
        raise UserError(
            f"The model {model.config.name_or_path or model.config.model_type!r} ({type(model).__name__}) is not "
            "causal: it sees later tokens, so its loss and exact match would be read off the answer. Name a causal "
            "model such as 'distilbert/distilgpt2', or use MaskedDiffusionModule for a masked one."
        )
