"""Each tuning method: what it adds to a pretrained model, and what it leaves trainable."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import nn

from lightning_lm.errors import UserError, require_at_least, require_choice, require_share
from lightning_lm.models.anatomy import Role, is_transposed, linear_shape, matching_in_text, parts
from lightning_lm.models.loading import transformer_blocks
from lightning_lm.models.towers import freeze_towers, of_text, text_modules, tower_names
from lightning_lm.models.tuning import adapters, gated_prefix

MethodName = Literal[
    "lora", "ia3", "prompt_tuning", "prefix_tuning", "houlsby", "pfeiffer", "parallel_adapter", "compacter", "unipelt",
    "bitfit", "layer_tuning", "full", "none",
]  # fmt: skip

PEFT_METHODS = ("lora", "ia3", "prompt_tuning", "prefix_tuning")
MERGEABLE = ("lora", "ia3", "layer_tuning", "full", "none")
PROMPT_METHODS = ("prompt_tuning", "prefix_tuning")
WITHOUT_TOKEN_ROWS = (*PROMPT_METHODS, "ia3")  # These cannot train a token's embedding.
# The query and value matrices of BERT and its kin.
_ENCODER_QUERY_VALUE = re.compile(r"\.(attention(\.self)?\.((query|value)(_proj)?|[qv]_lin)|attn\.Wqkv)$")
_LORA = {"rank": "r", "alpha": "a", "lora_dropout": "drop", "target_modules": "on"}
_ADAPTER = {"adapter_size": "size", "reduction_factor": "rf"}
# The arguments that each method reads, with their short forms for a run's name.
SETTINGS: dict[str, dict[str, str]] = {
    "lora": _LORA,
    "ia3": {"target_modules": "on"},
    "prompt_tuning": {"virtual_tokens": "v"},
    "prefix_tuning": {"virtual_tokens": "v", "prefix_bottleneck": "b"},
    "houlsby": _ADAPTER,
    "pfeiffer": _ADAPTER,
    "parallel_adapter": {**_ADAPTER, "adapter_scale": "s"},
    "compacter": {**_ADAPTER, "kronecker_dimension": "n", "kronecker_rank": "r"},
    "unipelt": {**_LORA, "virtual_tokens": "v", **_ADAPTER},
    "layer_tuning": {"target_modules": "on"},
}


@dataclass(frozen=True)
class Method:
    """A tuning method with its settings, which are a module's arguments of the same names."""

    method: MethodName = "full"
    target_modules: list[str] | None = None
    rank: int = 8
    alpha: float = 16
    lora_dropout: float = 0.0
    virtual_tokens: int = 20
    prefix_bottleneck: int | None = None
    adapter_size: int | None = None
    reduction_factor: float = 16
    adapter_scale: float = 4.0
    kronecker_dimension: int = 4
    kronecker_rank: int = 1

    def __post_init__(self) -> None:
        require_choice("method", self.method, get_args(MethodName))
        sizes = ("rank", "virtual_tokens", "prefix_bottleneck", "adapter_size", "kronecker_dimension", "kronecker_rank")
        require_at_least(1, **{name: getattr(self, name) for name in sizes})
        require_at_least(1e-6, reduction_factor=self.reduction_factor, alpha=self.alpha)
        require_share(lora_dropout=self.lora_dropout)
        if self.target_modules is not None and "target_modules" not in SETTINGS.get(self.method, ()):
            raise UserError(f"target_modules has no meaning for method={self.method!r}. Set it to null.")

    @property
    def label(self) -> str:
        """The method and its settings in short, such as "lora-r8-a16"."""
        words: list[str] = [self.method]
        for name, short in SETTINGS.get(self.method, {}).items():
            if (value := getattr(self, name)) and not (name == "reduction_factor" and self.adapter_size):
                words.append(short + (f"_{'+'.join(value)}" if name == "target_modules" else f"{value:g}"))
        return "-".join(words)

    @property
    def added_positions(self) -> int:
        return self.virtual_tokens if self.method in PROMPT_METHODS else 0

    def apply(self, model: Any, new_tokens: list[int], is_masked_lm: bool = False) -> Any:
        """Return the model to train: `model` itself, changed, or peft's wrapper round it.

        The embeddings of `new_tokens` are trained too, by each method that can. No method touches a vision tower.
        """
        new_tokens = [] if self.method in WITHOUT_TOKEN_ROWS else new_tokens
        model.requires_grad_(False)
        if self.method in PEFT_METHODS:
            from peft import get_peft_model

            task: str | None = "CAUSAL_LM"
            if is_masked_lm:
                task = None  # peft's plain wrapper, which passes its arguments on.
            elif model.config.is_encoder_decoder:
                task = "SEQ_2_SEQ_LM"
            return get_peft_model(model, self._peft_config(model, new_tokens, task_type=task))
        if self.method == "bitfit":
            _train_biases(model)
        elif self.method == "full":
            model.requires_grad_(True)
        elif self.method == "layer_tuning":
            modules = dict(model.named_modules())
            named = self._named(model, modules).values() if self.target_modules else ()
            for layer in named or of_text(model, transformer_blocks(model))[-1:]:
                layer.requires_grad_(True)
        elif self.method != "none":
            self._add_adapters(model)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()) if new_tokens else ():
            table.requires_grad_(self.method != "none")
        freeze_towers(model)
        return model

    def reason_to_wait(self, new_tokens: list[int]) -> str | None:
        """Return why a pass of the model that `apply` gives waits for the device, if it does."""
        if self.method in PROMPT_METHODS:
            return "peft copies the ids of its virtual tokens to the device in each pass."
        if self.method == "lora" and new_tokens:
            return "peft copies the ids of the tokens whose rows it trains to the device in each pass."
        return None

    def can_merge(self, model: Any) -> bool:
        return self.method in MERGEABLE and not getattr(model, "is_quantized", False)

    @contextmanager
    def switched_off(self, model: Any) -> Iterator[None]:
        """Switch off prompts and prefixes, the only methods that do not start as the identity."""
        with model.disable_adapter() if self.method in PROMPT_METHODS else gated_prefix.without_prefixes(model):
            yield

    def _peft_config(self, model: Any, new_tokens: list[int], **common: Any) -> Any:
        import peft

        if self.method == "prompt_tuning":
            init = peft.PromptTuningInit.SAMPLE_VOCAB
            # An encoder-decoder would otherwise get a second prompt, which its decoder never reads.
            return peft.PromptTuningConfig(
                num_virtual_tokens=self.virtual_tokens, prompt_tuning_init=init, num_transformer_submodules=1, **common
            )
        if self.method == "prefix_tuning":
            size, config = self.prefix_bottleneck, model.config
            if hasattr(config, "d_kv"):  # peft takes the model's width, and flan-t5-small's heads add up to less.
                common |= {"token_dim": config.num_heads * config.d_kv, "num_layers": config.num_decoder_layers}
            common |= {"prefix_projection": bool(size), "encoder_hidden_size": size}
            return peft.PrefixTuningConfig(num_virtual_tokens=self.virtual_tokens, **common)
        if self.method == "ia3" and self.target_modules is None:
            from peft.utils import TRANSFORMERS_MODELS_TO_IA3_TARGET_MODULES_MAPPING as KNOWN

            if model.config.model_type not in KNOWN:
                raise self._misfit(model, "keys, values and feed-forward layers")
            if towers := "|".join(map(re.escape, tower_names(model))):
                common["exclude_modules"] = rf"({towers})\..*"
            return peft.IA3Config(fan_in_fan_out=any(map(is_transposed, model.modules())), **common)
        layers = self._linear_targets(model)
        common |= {"target_modules": list(layers), "fan_in_fan_out": any(map(is_transposed, layers.values()))}
        if self.method == "ia3":
            scaled_inputs = [name for name in layers if name in parts(model, "feed_forward_output")]
            return peft.IA3Config(feedforward_modules=scaled_inputs, **common)
        if new_tokens:
            tables = {
                id(table.weight): table for table in (model.get_output_embeddings(), model.get_input_embeddings())
            }
            if len(tables) > 1 and getattr(model.config, "tie_word_embeddings", False):  # As Flan-T5's does.
                raise UserError(
                    "This model's config says wrongly that its head is tied, so peft would put the embeddings of "
                    "added_tokens into the head. Leave added_tokens out, or use an adapter or method='full'."
                )
            names = [name for name, part in model.named_modules() if any(part is table for table in tables.values())]
            common["trainable_token_indices"] = dict.fromkeys(names, new_tokens)
        common |= {"r": self.rank, "lora_alpha": self.alpha, "lora_dropout": self.lora_dropout}
        return peft.LoraConfig(**common)

    def _linear_targets(self, model: Any) -> dict[str, nn.Module]:
        if self.target_modules is None:
            of_encoder = {name: part for name, part in text_modules(model).items() if _ENCODER_QUERY_VALUE.search(name)}
            return of_encoder or self._parts(model, "query_value")
        head = model.get_output_embeddings()
        linear = {name: part for name, part in model.named_modules() if linear_shape(part) and part is not head}
        return self._named(model, linear)

    def _named(self, model: Any, layers: dict[str, nn.Module]) -> dict[str, nn.Module]:
        return {name: layers[name] for name in matching_in_text(model, layers, self.target_modules or ())}

    def _add_adapters(self, model: Any) -> None:
        width = model.config.get_text_config().hidden_size
        size = self.adapter_size or max(1, int(width / self.reduction_factor))
        make = partial(adapters.bottleneck, width, size)
        places: dict[str, nn.Module] = {}
        if self.method == "parallel_adapter":
            for part in self._parts(model, "feed_forward").values():
                adapters.attach(part, make(self.adapter_scale), beside=True)
            return
        if self.method in ("houlsby", "compacter"):
            places = self._parts(model, "attention_output")
        places |= self._parts(model, "feed_forward_output")
        if self.method == "compacter":
            make = self._compacter_maker(model, width, size)
        if self.method == "unipelt":
            make, layers = partial(make, gated=True), self._linear_targets(model)
            if shared := layers.keys() & places.keys():
                raise UserError(f"target_modules has {min(shared)}, where UniPELT puts its adapter. Name others.")
            for layer in layers.values():
                inputs, outputs = linear_shape(layer) or (0, 0)
                adapters.attach(
                    layer, adapters.gated_lora(inputs, outputs, self.rank, self.alpha, self.lora_dropout), beside=True
                )
            if not model._supports_attention_backend and not model.config.is_encoder_decoder:
                raise self._misfit(model, "attention function")
            gated_prefix.add_prefixes(model, self._parts(model, "attention"), self.virtual_tokens)
        for part in places.values():
            adapters.attach(part, make(), beside=False)

    def _compacter_maker(self, model: Any, width: int, size: int) -> Any:
        dimension = self.kronecker_dimension
        size = size if self.adapter_size else -(-size // dimension) * dimension
        if width % dimension or size % dimension:
            raise UserError(
                f"kronecker_dimension={dimension} must divide the model's width, {width}, and the adapter's, {size}."
            )
        rule = torch.randn(dimension, dimension, dimension) / dimension**0.5
        model.kronecker_rule = nn.Parameter(rule.to(model.device))
        return partial(adapters.compacter, width, size, partial(getattr, model, "kronecker_rule"), self.kronecker_rank)

    def _parts(self, model: Any, role: Role) -> dict[str, nn.Module]:
        if not (found := parts(model, role)):
            raise self._misfit(model, f"{role.replace('_', ' ')} layers")
        return found

    def _misfit(self, model: Any, what: str) -> UserError:
        way_out = "Name the layers in target_modules, or choose" if self.method in ("lora", "ia3") else "Choose"
        return UserError(
            f"method={self.method!r} does not fit a {model.config.model_type} model: its {what} cannot be found. "
            f"{way_out} another method."
        )


def _train_biases(model: Any) -> None:
    """Train each bias, found by its kind of parameter. By name, "bias" would also match T5's table of positions."""
    for block in of_text(model, transformer_blocks(model)):
        for part in block.modules():
            if isinstance(part, nn.Linear) and part.bias is None:
                part.bias = nn.Parameter(torch.zeros(part.out_features, dtype=model.dtype, device=part.weight.device))
    for part in model.modules():
        if isinstance(bias := getattr(part, "bias", None), nn.Parameter):
            bias.requires_grad_(True)
