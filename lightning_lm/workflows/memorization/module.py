"""A causal language model, trained so that what it memorizes can be measured."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from lightning_lm.data import tokenizers
from lightning_lm.data.packed_batch import CausalBatch
from lightning_lm.data.packing import IGNORED, PackedRows
from lightning_lm.data.store import sequence_hash
from lightning_lm.data.streams.batches import StreamedRows
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.evaluation.extraction.scoring import Recitation
from lightning_lm.evaluation.extraction.sequences import sequence_id, unpadded_rows
from lightning_lm.metrics.memorization import memorized_bits
from lightning_lm.models.answering import seeded_choice
from lightning_lm.models.causality import require_causal
from lightning_lm.models.decoding import Sampling, as_prompts, continue_prompts
from lightning_lm.models.learned_tokens import learned_tokens, next_tokens, with_learned_tokens
from lightning_lm.models.loading import DType, Quantization, context_length, model_from_config
from lightning_lm.models.modes import evaluating, in_float32
from lightning_lm.models.saving import save_model
from lightning_lm.models.scoring import rows_per_pass, score_tokens
from lightning_lm.models.shapes import BudgetCounts
from lightning_lm.models.sharding import call_gathered
from lightning_lm.models.split_model import SplitModel, causal_inputs, require_isolation
from lightning_lm.models.towers import freeze_towers
from lightning_lm.models.tuning.exports import whole_model_kind
from lightning_lm.models.tuning.lora import (
    FullOrLora,
    chosen_lora,
    lora_changes,
    lora_run_name,
    merged_copy,
    require_same_lora,
)
from lightning_lm.ranks import gathered, map_in_batches
from lightning_lm.runs.checkpoints.files import read_outline
from lightning_lm.runs.checkpoints.record import CheckpointRecord
from lightning_lm.runs.lookup import find_checkpoint
from lightning_lm.runs.pretrained import Pretrained, moved_model
from lightning_lm.training.module import BaseModule
from lightning_lm.training.strategy import require_shardable
from lightning_lm.workflows.memorization.architecture import Architecture
from lightning_lm.workflows.memorization.canaries import exposure_metrics
from lightning_lm.workflows.memorization.datamodule import MemorizationDataModule
from lightning_lm.workflows.memorization.embeddings import copy_principal_components, embedding_tables
from lightning_lm.workflows.memorization.goldfish import goldfish_dropped

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def _needs_isolation(rows: object) -> bool:
    if isinstance(rows, PackedRows):
        return rows.padding_side == "left" or (rows.isolate and len(rows) < len(rows.order))
    return isinstance(rows, StreamedRows) and rows.needs_isolation


class MemorizationModule(BaseModule):
    """A causal language model, trained so that what it memorizes can be measured.

    By default it is a GPT-2 of 2 layers and width 64, built for the data module's tokenizer when the Trainer starts.

    Args:
        layers: The number of layers of a GPT-2 that is made from a shape or a budget.
        width: The hidden width.
        heads: The number of attention heads. By default one for each 32 of the width, or one in all with a budget.
        parameter_budget: A number of parameters, from which the width follows.
        budget_counts: Whether the budget counts the embeddings.
        embedding_width: A width for the token embeddings and the head, apart from the hidden width.
        context: The number of positions. By default the data's `block_size`.
        tied: Whether the head shares the token embeddings. By default it does, or as the config says.
        dropout: Every dropout rate. By default 0, or as the config says.
        config: A Hugging Face name, folder or model type, for an architecture with random weights.
        config_overrides: Settings to change in the config of `config` or `pretrained`.
        pretrained: A Hugging Face name or folder, or a tuning's export, for a model with its weights and tokenizer.
        revision: The branch, tag or commit of `pretrained` or `config`.
        dtype: The type of the weights.
        quantization: Load `pretrained` in "8bit" or "4bit", to measure it. Such a model cannot be trained.
        freeze_embeddings: Leave the token and position embeddings untrained. By default only with `pca_from`.
        pca_from: A pretrained model whose embeddings, reduced by PCA, become this one's. Its tokenizer is used.
        pca_std: The deviation to rescale those to. Raw components have 0.2 to 0.4, against the usual 0.02.
        goldfish_k: Leave one token in k out of the training loss.
        goldfish_context: How many tokens before a token decide whether it is left out.
        predict_prompt_length: The tokens of each sequence that `predict` gives the model, to continue to its end.
        method: What is trained: every weight, or LoRA on a frozen `pretrained`.
        target_modules: The ends of the names of LoRA's layers, where * stands for anything. By default the query and
            value matrices.
        rank: LoRA's rank.
        alpha: LoRA's term is scaled by alpha / rank.
        lora_dropout: The dropout rate on LoRA's input.
    """

    RESUMABLE = BaseModule.RESUMABLE | {"predict_prompt_length", "revision"}

    def __init__(
        self,
        layers: int | None = None,
        width: int | None = None,
        heads: int | None = None,
        parameter_budget: float | None = None,
        budget_counts: BudgetCounts = "non_embedding",
        embedding_width: int | None = None,
        context: int | None = None,
        tied: bool | None = None,
        dropout: float | None = None,
        config: str | Path | None = None,
        config_overrides: dict[str, Any] | None = None,
        pretrained: str | Path | None = None,
        revision: str | None = None,
        dtype: DType = "float32",
        quantization: Quantization | None = None,
        freeze_embeddings: bool | None = None,
        pca_from: str | Path | None = None,
        pca_std: float | None = None,
        goldfish_k: int | None = None,
        goldfish_context: int = 13,
        predict_prompt_length: int = 30,
        method: FullOrLora = "full",
        target_modules: list[str] | None = None,
        rank: int = 8,
        alpha: float = 16,
        lora_dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_at_least(2, goldfish_k=goldfish_k)
        require_at_least(1, goldfish_context=goldfish_context, predict_prompt_length=predict_prompt_length)
        require_at_least(1e-8, pca_std=pca_std)
        if pca_from is not None and pretrained is not None:
            raise UserError("pca_from would replace the embeddings of the pretrained model. Set one of them to null.")
        if quantization and self.hparams["init_from"] is not None:
            raise UserError("quantization cannot take init_from's weights. Export that run and name it as pretrained.")
        self.design = Architecture(**{field.name: self.hparams[field.name] for field in fields(Architecture)})
        self.lora = chosen_lora(self.hparams)
        self.freeze_embeddings = pca_from is not None if freeze_embeddings is None else freeze_embeddings
        trusted = self.trust_remote_code
        self.base = Pretrained(str(pretrained), revision, dtype, quantization, trusted) if pretrained else None
        self.pca_source = Pretrained(str(pca_from), trust_remote_code=trusted) if pca_from else None
        self.split: SplitModel

    @classmethod
    def run_name(cls, arguments: Mapping[str, Any], rows_per_step: int) -> str:
        """Return what the command line adds to a run's default name."""
        return lora_run_name(arguments)

    # Building.

    def setup(self, stage: str) -> None:
        if self.design.quantization and stage == "fit":
            raise UserError(
                f"A model with quantization={self.design.quantization!r} cannot be trained. Use `validate` or `test`, "
                "or set quantization to null."
            )
        if self.base and stage == "fit" and self._adopted is None:
            self.base.require_whole()
        require_shardable(self.trainer.strategy, self.design.quantization)

    def pretrained_tokenizer(self) -> PreTrainedTokenizerBase | None:
        source = self.base or self.pca_source
        return source.tokenizer() if source else None

    def build_model(self, saved: CheckpointRecord | None) -> nn.Module:
        design = self.design
        if saved is not None and design.quantization:
            raise UserError(
                "quantization cannot take a checkpoint's weights. Export its run and name it as pretrained."
            )
        if saved is None and (run := self.hparams["init_from"]) is not None:
            require_same_lora(run, read_outline(find_checkpoint(run))["hyper_parameters"], self.hparams)
        if saved is not None and not saved.omitted:
            model = model_from_config(saved.architecture["config"], "causal", design.dtype, self.trust_remote_code)
            if generation := saved.architecture.get("generation_config"):
                model.generation_config = type(model.generation_config).from_dict(json.loads(generation))
        elif self.base:
            if saved is not None and "base" in saved.architecture:
                self.base = self.base.as_in(saved.architecture["base"])
            elif saved is not None and Path(self.base.name).is_absolute() and not Path(self.base.name).is_dir():
                raise moved_model(self.base.name, "pretrained")
            model = self.base.load("causal", design.dropout, design.config_overrides, for_evaluation=True)
            self.revisions[self.hparams["pretrained"]] = self.base.commit
        else:
            model = design.build(self.tokenizer, getattr(self.data, "block_size", 1024), self.trust_remote_code)
            if source := self.pca_source:
                copy_principal_components(model, source.load("causal"), self.seed, self.hparams["pca_std"])
                self.revisions[source.name] = source.commit
        for table in embedding_tables(model).values() if self.freeze_embeddings else ():
            table.requires_grad_(False)
        freeze_towers(model)
        require_causal(model)
        if any(map(_needs_isolation, getattr(self.data, "rows", {}).values())):
            require_isolation(model, "Use padding_side='right' and isolate=False")
        if self.lora:
            model = self.lora.apply(model, [])
        self.split = SplitModel(model)
        return model

    def configure_model(self) -> None:
        super().configure_model()
        block_size = getattr(self.data, "block_size", 0)
        if block_size and block_size > (context := context_length(self.model) or block_size):
            raise UserError(
                f"block_size={block_size} is beyond the model's context: expected at most {context}. Lower block_size."
            )

    def has_given_weights(self) -> bool:
        return self.base is not None  # `pca_from` gives embeddings to a random model.

    def architecture(self) -> dict[str, Any]:
        model = self.split.model
        architecture = {
            "config": model.config.to_json_string(use_diff=False),
            "generation_config": model.generation_config.to_json_string(),
        }
        if self.lora and self.base:
            architecture["base"] = self.base.pinned()
        return architecture

    def changes_since(self, checkpoint: dict[str, Any], resuming: bool) -> list[str]:
        changed = super().changes_since(checkpoint, resuming)
        return changed or lora_changes(checkpoint["hyper_parameters"], self.hparams)

    def frozen_pretrained_names(self) -> list[str]:
        frozen = [name for name, p in self.named_parameters(remove_duplicate=False) if not p.requires_grad]
        return frozen if self.design.pretrained else []

    # Losses and metrics.

    def language_model(self) -> nn.Module:
        return self.model

    def forward(self, input_ids: Tensor, **inputs: Any) -> Any:
        return self.model(input_ids=input_ids, **inputs)

    def on_before_batch_transfer(self, batch: CausalBatch, dataloader_idx: int) -> Mapping[str, Any]:
        return with_learned_tokens(batch, self._targets)

    def _targets(self, batch: CausalBatch) -> Tensor:
        labels = batch["labels"]
        if self.training and (k := self.hparams["goldfish_k"]):
            dropped = goldfish_dropped(batch["input_ids"], batch["offsets"], k, self.hparams["goldfish_context"])
            labels = labels.masked_fill(dropped, IGNORED)
        return next_tokens(labels)

    def summed_loss(self, batch: CausalBatch) -> tuple[Tensor, Tensor]:
        return self.split.summed_loss(causal_inputs(self.model, batch), learned_tokens(batch, self._targets))

    def evaluation_metrics(self, split: str) -> dict[str, Any]:
        metrics = super().evaluation_metrics(split)
        metrics[f"{split}/perplexity"] = metrics[f"{split}/loss"].exp()
        if split == "val" and isinstance(self.data, MemorizationDataModule) and not self.trainer.sanity_checking:
            metrics |= self._canary_metrics(self.data) | self._capacity_metrics(self.data)
        return metrics

    def _canary_metrics(self, data: MemorizationDataModule) -> dict[str, float]:
        if not data.canaries.count:
            return {}
        secrets, candidates = data.canaries.draw()

        def losses(texts: list[str]) -> list[float]:
            return self.sequence_losses(data.canaries.encode(self.tokenizer, texts))

        return exposure_metrics({repeats: losses(texts) for repeats, texts in secrets.items()}, losses(candidates))

    def _capacity_metrics(self, data: MemorizationDataModule) -> dict[str, float]:
        alphabet_size = data.sequences.details["alphabet_size"]
        rows = [data.sequences.store[index] for index in data.sequences.members("train", "random")]
        if not alphabet_size or not rows:
            return {}
        predicted = sum(len(row) - 1 for row in rows)
        bits = memorized_bits(predicted, alphabet_size, sum(self.sequence_losses(rows)))
        return {
            "capacity/data_bits": memorized_bits(predicted, alphabet_size, 0),
            "capacity/memorized_bits": bits,
            "capacity/bits_per_parameter": bits / sum(p.numel() for p in self.parameters()),
        }

    def sequence_losses(self, sequences: Sequence[Any]) -> list[float]:
        """Return each sequence's −ln p after its first token, in float32. All ranks call with the same sequences."""

        def losses(batch: Sequence[Any]) -> list[float]:
            scored = call_gathered(self.model, lambda: score_tokens(self.split, batch))
            return [-float(scores["log_p"].sum(dtype=float)) for scores in scored]

        with evaluating(self.model), in_float32(self.model):
            return map_in_batches(losses, sequences, rows_per_pass(self.model, max(map(len, sequences))))

    # Output.

    def predict_step(self, batch: CausalBatch, batch_idx: int) -> list[dict[str, Any]]:
        """Return each sequence's greedy continuation beside its source. One too short to prompt has only an id."""
        cut = self.hparams["predict_prompt_length"]
        if cut >= (length := self.data.sequence_length):
            raise UserError(f"predict_prompt_length={cut} leaves nothing of {length} tokens to continue. Lower it.")
        rows = unpadded_rows(batch)
        prompts = torch.tensor([(row + [0] * cut)[:cut] for row in rows], device=self.device)
        steps = max(gathered(max(map(len, rows)))) - cut  # The same on all ranks, or a sharded model hangs.
        with in_float32(self.model):
            generated = call_gathered(self.model, lambda: continue_prompts(self.split, prompts, steps)).tolist()
        results = []
        for place, row, tokens in zip(batch["run_positions"].tolist(), rows, generated, strict=False):
            extraction = Recitation(row[:cut], row[cut:], tokens[: len(row) - cut])
            example = extraction.example(self.tokenizer) if len(row) > cut else {}
            results.append({"row": place, "id": sequence_id(sequence_hash(row)), **example})
        return results

    def generate(
        self,
        prompt: str | Sequence[str] = "",
        count: int = 1,
        length: int | None = None,
        sampling: Sampling | None = None,
        seed: int = 0,
        **settings: Any,
    ) -> list[str]:
        """Return `count` texts for each prompt, which begin with it and stop at the end token or after `length` more.

        `settings` are fields of `Sampling`, such as `temperature`.
        """
        require_at_least(1, count=count, length=length)
        sampling = Sampling.changed(sampling, settings)
        return [text for one in as_prompts(prompt) for text in self._continuations(one, count, length, sampling, seed)]

    def _continuations(self, prompt: str, count: int, length: int | None, sampling: Sampling, seed: int) -> list[str]:
        start = tokenizers.start_tokens(self.tokenizer)
        end: Any = tokenizers.end_token(self.tokenizer)
        tokens = start + tokenizers.encode_prompt(self.tokenizer, prompt)
        if not tokens:
            start = tokens = [end]
        room = (context_length(self.model) or 2**31) - len(tokens)
        if room < (length or 1):
            raise UserError(
                f"The prompt's {len(tokens)} tokens and {length or 1} more are beyond the model's context of "
                f"{context_length(self.model)}. Shorten the prompt or the length."
            )
        choose = seeded_choice(sampling, len(self.tokenizer), seed)
        prompts = torch.tensor([tokens] * count, device=self.device)
        with evaluating(self.model):
            rows = call_gathered(
                self.model, lambda: continue_prompts(self.split, prompts, length or min(room, 100), choose)
            )
        continuations = [row[: row.index(end)] if end in row else row for row in rows.tolist()]
        return [tokenizers.decode(self.tokenizer, tokens[len(start) :] + row) for row in continuations]

    def export(self, folder: str | Path, merge: bool = False) -> None:
        """Write a whole Hugging Face model with its tokenizer. LoRA is merged into it, with or without `merge`."""
        with self.exporting(folder) as target:
            save_model(merged_copy(self.model, target) if self.lora else self.model, target)
            self.tokenizer.save_pretrained(target)

    @staticmethod
    def is_export(folder: str | Path) -> bool:
        """Return whether the folder holds a whole causal model, from this workflow or from anywhere else."""
        return whole_model_kind(Path(folder)) == "causal"

    @classmethod
    def from_export(cls, folder: str | Path, trust_remote_code: bool = False, **changes: Any) -> Self:
        """Return the module of a whole causal model: on the CPU, ready to evaluate.

        `changes` are the constructor's arguments, such as `dtype`, which is float32 whatever the stored type.
        """
        if not cls.is_export(folder):
            raise UserError(
                f"{folder} holds no causal language model: expected its config.json, weights and tokenizer."
            )
        if "pretrained" in changes:
            raise UserError(f"{folder} is a whole model, which needs no base. Leave pretrained out.")
        module = cls(pretrained=folder, trust_remote_code=trust_remote_code, **changes)
        module.required_tokenizer()
        module._build()
        return module.eval()
