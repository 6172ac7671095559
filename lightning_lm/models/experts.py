"""A mixture of experts: the share of its experts that a token passes, and the loss that spreads tokens over them.

transformers adds that auxiliary loss only to a loss of its own (`labels=`), and can leave padding out of it only under
a 2-D mask. So the routers' logits are taken from the model's pass here, and given to its family's own function.
"""

import inspect
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_lm.errors import UserError
from lightning_lm.models.anatomy import stacks
from lightning_lm.models.towers import text_modules

_FLAG = "output_router_logits"
# What the families' configs call these.
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_ACTIVE_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_top_k", "moe_topk")
_ACTIVE_IN_FAMILY = {"switch_transformers": 1, "nllb-moe": 2}
_USUAL_PARAMETERS = ["gate_logits", "num_experts", "top_k", "attention_mask"]


def expert_counts(config: Any) -> tuple[int | None, int | None]:
    """Return a layer's routed experts, and how many of them a token passes. None is for a config that does not say."""
    settings = getattr(config, "ffn_config", config)  # DBRX's.
    active = _first(settings, _ACTIVE_EXPERTS) or _ACTIVE_IN_FAMILY.get(config.model_type)
    return _first(settings, _EXPERTS), active


def _first(owner: Any, names: tuple[str, ...]) -> Any:
    values = (getattr(owner, name, None) for name in names)
    return next((value for value in values if isinstance(value, int | float)), None)


def without_router_logits(model: Any) -> dict[str, bool]:
    """Return the argument that overrides a config which asks for them, since under a 4-D mask the pass would fail."""
    return {_FLAG: False} if getattr(model.config.get_text_config(), _FLAG, False) else {}


class AuxiliaryLoss:
    """Collects the auxiliary loss of a model's training passes, however they are called.

    A dense model has none, nor has one that is frozen, or whose family balances its experts by other means. A pass that
    is given `output_router_logits=True` is left to its caller.
    """

    def __init__(self, model: nn.Module) -> None:
        self._owners: dict[nn.Module, Any] = {}  # For each stack with routers, the model that has its coefficient.
        is_trained = any(parameter.requires_grad for parameter in model.parameters())
        for part in text_modules(model).values() if is_trained else ():
            if _coefficient(part) or _z_coefficient(part):
                self._owners |= dict.fromkeys(stacks(part), part)
        self._batch: Mapping[str, Any] = {}
        self._asks = False
        self._found: dict[nn.Module, list[Tensor]] = {}

    @contextmanager
    def collected(self, batch: Any) -> Iterator[None]:
        """Watch the passes over this batch. Its `attention_mask`, if it has one, tells padding from tokens."""
        self._batch, self._found = batch if isinstance(batch, Mapping) else {}, {}
        with ExitStack() as hooks:
            for stack in self._owners:
                hooks.enter_context(stack.register_forward_pre_hook(self._ask, with_kwargs=True))
                hooks.enter_context(stack.register_forward_hook(self._collect, with_kwargs=True))
            yield

    def take(self) -> tuple[Tensor, Tensor] | None:
        """Return transformers' `aux_loss` and the term that it adds to a mean loss, averaged over the passes."""
        found, self._found, self._batch = self._found, {}, {}
        if not found:
            return None
        balance, term = torch.stack([torch.stack(passes).mean(0) for passes in found.values()]).sum(0)
        return balance.detach(), term

    def _ask(self, stack: nn.Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._asks = torch.is_grad_enabled() and not options.get(_FLAG)
        return arguments, {**options, _FLAG: True} if self._asks else options

    def _collect(self, stack: Any, arguments: Any, options: dict[str, Any], output: Any) -> None:
        logits = getattr(output, "router_logits", None)
        if not self._asks or logits is None:
            return
        output.router_logits = None  # Or the model would compute the loss too.
        if not logits:  # Every block of this model is dense.
            return
        owner, real = self._owners[stack], self._real_tokens(stack, options, output.last_hidden_state)
        if stack.config.model_type == "switch_transformers":
            balance, z_loss = _switch_losses(logits, real)
            term = _coefficient(owner) * balance + _z_coefficient(owner) * z_loss
        else:
            balance = _balancing_loss(owner, stack.config, logits, real)
            term = _coefficient(owner) * balance
        self._found.setdefault(stack, []).append(torch.stack([balance, term]))

    def _real_tokens(self, stack: nn.Module, options: dict[str, Any], states: Tensor) -> Tensor:
        """Return [rows, positions]: false at padding."""
        owner = self._owners[stack]
        of_batch = self._batch.get("attention_mask")
        if owner.config.is_encoder_decoder and stack is owner.get_decoder():
            of_batch = self._batch["labels"] >= 0 if "labels" in self._batch else None
        for mask in (options.get("attention_mask"), of_batch):
            if isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) == len(states):
                # A prompt's virtual tokens come first, and so do a prefix's, which pass no router.
                real = F.pad(mask.long(), (states.shape[1] - mask.shape[1], 0), value=1) > 0
                return real | ~real.any()  # A batch of padding alone has no weight, and must not give NaN.
        return states.new_ones(states.shape[:2], dtype=torch.bool)


def _coefficient(model: nn.Module) -> float:
    return vars(model).get("router_aux_loss_coef") or vars(model).get("aux_loss_coef") or 0.0


def _z_coefficient(model: nn.Module) -> float:
    return vars(model).get("router_z_loss_coef") or 0.0


def _balancing_loss(model: Any, config: Any, logits: tuple[Tensor, ...], real: Tensor) -> Tensor:
    families = (sys.modules[kind.__module__] for kind in type(model).__mro__)  # FSDP2 gives it a class of its own.
    function = next(filter(None, (getattr(family, "load_balancing_loss_func", None) for family in families)), None)
    experts, active = expert_counts(config)
    if function and experts and config.model_type == "doge":
        return function(logits, experts, math.isqrt(experts), active, real)
    if not (function and experts and active and list(inspect.signature(function).parameters) == _USUAL_PARAMETERS):
        raise UserError(
            f"The auxiliary loss of a {config.model_type} model is of an unknown kind. To train without it, set "
            "router_aux_loss_coef to 0 in the model's config."
        )
    return function(logits, experts, active, real)


def _switch_losses(logits: tuple[Tensor, ...], real: Tensor) -> tuple[Tensor, Tensor]:
    """Return the balancing loss and the z-loss of Fedus et al. (2021), whose functions in transformers take no mask."""
    joined = torch.cat(logits, dim=1).float()  # [rows, layers × positions, experts]
    counts = real.repeat(1, len(logits)).float()
    shares = (counts / counts.sum(1, keepdim=True).clamp(min=1))[..., None]
    chosen = torch.zeros_like(joined).scatter(-1, joined.argmax(-1, keepdim=True), 1)
    balance = ((chosen * shares).sum(1) * (joined.softmax(-1) * shares).sum(1)).sum() / real.any(1).sum()
    return balance * joined.shape[-1], (joined.logsumexp(-1).square() * counts).sum() / counts.sum()
