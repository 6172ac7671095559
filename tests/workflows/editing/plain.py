"""Editing as the paper's code does it: one edit at a time, with edited copies of the weights."""

import torch
from torch.func import functional_call
from torch.nn import functional as F


def logits(model, item, weights=None):
    """Of the item's answer."""
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": [item.prompt], "decoder_input_ids": [[0, *item.answer[:-1]]]}
    else:
        inputs = {"input_ids": [item.prompt + item.answer[:-1]]}
    output = functional_call(model, weights or {}, kwargs={name: torch.tensor(value) for name, value in inputs.items()})
    return output.logits[0, -len(item.answer) :]


def nll(model, item, weights=None):
    return F.cross_entropy(logits(model, item, weights), torch.tensor(item.answer))


def kl(model, item, weights):
    before, after = logits(model, item).log_softmax(-1), logits(model, item, weights).log_softmax(-1)
    return (before.exp() * (before - after)).sum(-1).mean()


def gradient(module, loss, weights=None):
    """Autograd's, by name. `loss` is a function of the weights."""
    weights = weights or {f"{name}.weight": layer.weight for name, layer in module.editable.layers.items()}
    copies = {name: weight.detach().clone().requires_grad_() for name, weight in weights.items()}
    return dict(zip(copies, torch.autograd.grad(loss(copies), list(copies.values())), strict=True))
