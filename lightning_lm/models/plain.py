"""Any module that maps token ids to logits, behind the little of a Hugging Face model that measurements use."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_lm.errors import UserError
from lightning_lm.models.modes import device_of, evaluating
from lightning_lm.models.sharding import call_gathered


class PlainLanguageModel(nn.Module):
    """`network(input_ids)` gives [rows, positions, vocabulary] logits: alone, first in a tuple, or as `logits`.

    It has no cache, so each generated token reads its whole row again.
    """

    def __init__(self, network: nn.Module, name: str) -> None:
        from transformers import PreTrainedConfig

        super().__init__()
        self.network, self.name, self.training = network, name, network.training
        with evaluating(network):
            vocabulary = self._logits(torch.zeros(1, 2, dtype=torch.long, device=device_of(network))).shape[-1]
        self.config = PreTrainedConfig()
        self.config.name_or_path = type(network).__name__
        # For the memory budget. No layer has a cache, and an embedding is the best sign of the network's width.
        widths = [layer.embedding_dim for layer in network.modules() if isinstance(layer, nn.Embedding)]
        width = max(widths, default=vocabulary)
        self.config.update({"vocab_size": vocabulary, "hidden_size": width, "num_hidden_layers": 0})

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def can_generate(self) -> bool:
        return True

    def get_output_embeddings(self) -> None:
        return None

    def forward(self, input_ids: Tensor, use_cache: bool = False) -> Any:
        from transformers.modeling_outputs import CausalLMOutput

        return CausalLMOutput(logits=self._logits(input_ids))

    def _logits(self, input_ids: Tensor) -> Tensor:
        output = call_gathered(self.network, lambda: self.network.forward(input_ids))
        if isinstance(output, Mapping):
            output = output.get("logits")
        elif isinstance(output, tuple | list):
            output = output[0]
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != input_ids.shape:
            found = f"a tensor of shape {list(logits.shape)}" if isinstance(logits, Tensor) else "no logits"
            raise UserError(
                f"{self.name} gives {found} for token ids of shape {list(input_ids.shape)}: expected logits at every "
                "position. Set model_attr to a module that returns those."
            )
        return logits


def as_language_model(model: nn.Module, name: str) -> nn.Module:
    """Return a Hugging Face model as it is, and any other in that interface. `name` is what errors call it."""
    network = getattr(model, "_orig_mod", model)  # Without `torch.compile`'s wrapper, which would recompile for us.
    if lacks_head(network):
        raise UserError(f"{name} has no output head: expected a language model, as from AutoModelForCausalLM.")
    return network if _is_hugging_face(network) else PlainLanguageModel(network, name)


def lacks_head(model: Any) -> bool:
    return _is_hugging_face(model) and model.get_output_embeddings() is None


def _is_hugging_face(model: nn.Module) -> bool:
    return hasattr(model, "get_output_embeddings") and hasattr(model, "config")
