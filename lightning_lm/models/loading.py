"""The one way that Hugging Face models and their configs are loaded."""

from __future__ import annotations

import importlib.util
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast, get_args
from unittest import mock

import torch
from torch import nn

from lightning_lm.errors import UserError, require_choice, suggest
from lightning_lm.hub import model_commit
from lightning_lm.models.anatomy import virtual_tokens
from lightning_lm.models.deferred import is_deferred, is_deferring, replace_tensors
from lightning_lm.torch_internals import is_faking

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

DType = Literal["float32", "bfloat16", "float16"]
Quantization = Literal["8bit", "4bit"]
ModelKind = Literal["causal", "masked", "seq2seq"]

_AUTO_CLASSES = {"causal": "AutoModelForCausalLM", "masked": "AutoModelForMaskedLM", "seq2seq": "AutoModelForSeq2SeqLM"}


def load_model(
    name: str | Path,
    *,
    kind: ModelKind = "causal",
    revision: str | None = None,
    dtype: DType = "float32",
    quantization: Quantization | None = None,
    device_map: str | dict[str, Any] | None = None,
    trust_remote_code: bool = False,
    config_overrides: Mapping[str, Any] | None = None,
) -> PreTrainedModel:
    """Return a pretrained Hugging Face model, in evaluation mode.

    Args:
        name: A hub name or a model's folder.
        kind: The kind of language model: "causal", "masked" or "seq2seq".
        revision: The branch, tag or commit.
        dtype: The type of the weights. By default float32 whatever the stored type, because 16-bit arithmetic is many
            times slower on most CPUs.
        quantization: Load the weights in "8bit" or "4bit".
        device_map: Spread the model over devices, as in transformers: "auto", or a map.
        trust_remote_code: Let a hub model run its own code.
        config_overrides: Settings to change in the model's config.
    """
    require_choice("dtype", dtype, get_args(DType))
    revision = model_commit(name, revision)
    config = load_config(name, revision, trust_remote_code, config_overrides)
    _require_kind(config, kind)
    if is_faking():  # Fake tensors have no values, so no weights are fetched.
        return model_from_config(config, kind, dtype, trust_remote_code).eval()
    options = {} if quantization is None else {"quantization_config": _quantization_config(quantization, dtype)}
    changed = f"The weights of {str(name)!r} cannot be loaded with the settings {config_overrides}"
    with (
        _explained(name, revision),
        _settings_explained(changed) if config_overrides else nullcontext(),
        _loading_in_this_thread() if is_deferring() else nullcontext(),
    ):
        model, loaded = _auto_class(kind).from_pretrained(
            name,
            config=config,
            revision=revision,
            dtype=getattr(torch, dtype),
            device_map=device_map,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(loaded["missing_keys"]):
        raise UserError(
            f"{str(name)!r} has no weights for {missing[0]} ({len(missing)} in all), which would stay random: "
            f"expected a {kind} language model. Name one that was trained as such."
        )
    _keep_4bit_layers_exact(model)
    if is_deferring() and quantization is None:
        # Weights that needed no cast are still the mapped file, whose pages a write would copy into memory.
        replace_tensors(model, lambda tensor: tensor if is_deferred(tensor) else tensor.detach().clone())
    return model


def _loading_in_this_thread() -> AbstractContextManager[Any]:
    """transformers casts weights in threads of its own, where nothing is deferred."""
    return mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1")


def load_config(
    name: str | Path,
    revision: str | None = None,
    trust_remote_code: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> PreTrainedConfig:
    """The config of a hub name, folder or JSON file, or the defaults of a model type such as "llama"."""
    from transformers import CONFIG_MAPPING, AutoConfig

    overrides = dict(overrides or {})
    by_type = name in CONFIG_MAPPING and overrides and not Path(name).exists()
    with _explained(name, revision):
        if by_type:
            config = AutoConfig.for_model(str(name))
        else:
            commit = model_commit(name, revision)
            config = AutoConfig.from_pretrained(name, revision=commit, trust_remote_code=trust_remote_code)
    if unknown := [key for key in overrides if not hasattr(config, key)]:
        raise UserError(
            f"A {config.model_type} config has no setting {unknown[0]!r}.{suggest(unknown[0], config.to_dict())}"
        )
    with _settings_explained(f"The {config.model_type} config does not take config_overrides={overrides}"):
        if by_type:  # Built anew, so that settings derived from others, such as a head's size, follow.
            return AutoConfig.for_model(str(name), **overrides)
        config.update(overrides)
    return config


def dropout_settings(config: PreTrainedConfig, dropout: float | None) -> dict[str, Any]:
    """The overrides that set each of a config's dropout rates, or none for None."""
    numbers = [name for name, value in config.to_dict().items() if type(value) in (int, float)]
    return {name: float(dropout) for name in numbers if dropout is not None and ("dropout" in name or "pdrop" in name)}


def model_from_config(
    config: PreTrainedConfig | str,
    kind: ModelKind = "causal",
    dtype: DType = "float32",
    trust_remote_code: bool = False,
) -> PreTrainedModel:
    """A model with random weights. `config` may be the JSON text that a checkpoint carries."""
    from transformers import AutoConfig

    if isinstance(config, str):
        settings = json.loads(config)
        if "auto_map" in settings and trust_remote_code:
            config = load_config(settings["_name_or_path"], None, True).from_dict(settings)
        else:
            config = AutoConfig.for_model(**settings)
    _require_kind(config, kind)
    with _settings_explained(f"No {config.model_type} model can be built with these settings"):
        return _auto_class(kind).from_config(config, dtype=getattr(torch, dtype), trust_remote_code=trust_remote_code)


def context_length(model: nn.Module) -> int | None:
    """The most positions that a Hugging Face model takes, where its config says."""
    config: Any = model.config
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def prompt_limit(model: Any, tokenizer: Any, wanted: int | None = None) -> int:
    """The most tokens of a prompt: `wanted`, or else the length that the model was made for."""
    context, added = context_length(model), virtual_tokens(model)
    if wanted and context and wanted > context - added:
        raise UserError(f"max_length={wanted} is beyond the model's context: expected at most {context - added}.")
    # T5 has no table of positions, and a tokenizer without a limit states a huge one.
    stated = tokenizer.model_max_length if tokenizer.model_max_length < 1e9 else 2048
    return wanted or (context or getattr(model.config, "n_positions", None) or stated) - added


def grow_vocabulary(model: Any, size: int) -> None:
    """Give new tokens the mean embedding, and the mean row of the head."""
    head, known = model.get_output_embeddings().weight, len(model.get_input_embeddings().weight)
    if size <= known:
        return
    was_tied = head is model.get_input_embeddings().weight
    head = head.detach().clone()
    model.resize_token_embeddings(size, mean_resizing=False)
    with torch.no_grad():
        table = model.get_input_embeddings().weight
        table[known:] = table[:known].mean(0)
        if not was_tied:  # Resizing ties whatever the config says is tied, and Flan-T5's says so wrongly.
            model.get_output_embeddings().weight = nn.Parameter(
                torch.cat([head, head.mean(0).expand(size - known, -1)])
            )


def transformer_blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers, in order: the unit that is sharded, compiled and recomputed."""
    blocks: list[nn.Module] = []
    for child in model.children():
        is_stack = isinstance(child, nn.ModuleList) and all(any(layer.children()) for layer in child)
        blocks += child.children() if is_stack else transformer_blocks(child)
    return blocks


def _quantization_config(quantization: Quantization, dtype: DType) -> Any:
    from transformers import BitsAndBytesConfig

    require_choice("quantization", quantization, get_args(Quantization))
    if importlib.util.find_spec("bitsandbytes") is None:
        raise UserError(f"quantization={quantization!r} needs bitsandbytes: pip install 'lightning_lm[quantization]'")
    if quantization == "8bit":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def _keep_4bit_layers_exact(model: nn.Module) -> None:
    """On CPUs with AVX512-BF16, bitsandbytes would repack 4-bit weights at the first evaluation.

    The kernel for that layout rounds to bfloat16 and has no backward pass, so later training loses gradients silently.
    """
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            cast(Any, layer).support_avx512bf16_for_cpu = False


def _auto_class(kind: ModelKind) -> Any:
    import transformers

    return getattr(transformers, _AUTO_CLASSES[kind])


def _require_kind(config: PreTrainedConfig, kind: ModelKind) -> None:
    if type(config) not in _auto_class(kind)._model_mapping and not hasattr(config, "auto_map"):
        raise UserError(
            f"{config.name_or_path or config.model_type!r} is a {config.model_type} model, of which there is no {kind} "
            "language model. Name another."
        )


@contextmanager
def _settings_explained(problem: str) -> Iterator[None]:
    """For a config that was found, so that neither its name nor the connection is at fault."""
    from huggingface_hub.errors import StrictDataclassError

    try:
        yield
    except (StrictDataclassError, ValueError, TypeError, KeyError, RuntimeError, ZeroDivisionError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        reason = f"{reason} is unknown" if isinstance(error, KeyError) else reason
        way_out = (
            "Read its code, then set trust_remote_code" if "trust_remote_code" in reason else "Change config_overrides"
        )
        raise UserError(f"{problem}: {reason}. {way_out}.") from error


@contextmanager
def _explained(name: str | Path, revision: str | None) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError) as error:
        at = f" at revision {revision!r}" if revision else ""
        way_out = "Check its spelling, your connection and your access to it"
        if "trust_remote_code" in str(error):
            way_out = "It runs code of its own: read that, then set trust_remote_code"
        raise UserError(
            f"The model {str(name)!r}{at} cannot be loaded: expected a Hugging Face name such as "
            f"'distilbert/distilgpt2', or a folder with a config.json. {way_out}. ({str(error).splitlines()[0]})"
        ) from error
