"""Trains an editor for a frozen model, and scores it beside no edit and two kinds of fine-tuning."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from lightning_lm.console import say
from lightning_lm.data import tokenizers
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.models.anatomy import linear_shape
from lightning_lm.models.causality import require_causal
from lightning_lm.models.loading import DType, Quantization
from lightning_lm.ranks import gathered, map_in_batches
from lightning_lm.runs.checkpoints.files import read_outline
from lightning_lm.runs.checkpoints.record import CheckpointRecord
from lightning_lm.runs.lookup import find_checkpoint
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.training.divergence import diverged, require_finite_results
from lightning_lm.training.metrics_log import log_table
from lightning_lm.training.module import BaseModule
from lightning_lm.training.part_export import PartExport
from lightning_lm.training.strategy import FSDP2Strategy
from lightning_lm.workflows.editing import evaluation, report
from lightning_lm.workflows.editing.application import Application
from lightning_lm.workflows.editing.baselines import FineTuning
from lightning_lm.workflows.editing.cases import EditBatch, Encoder
from lightning_lm.workflows.editing.evaluation import Assessment, LowRankMethod, Scores
from lightning_lm.workflows.editing.low_rank import EditableModel, edited_layers, is_sound_edit
from lightning_lm.workflows.editing.methods.mend import Editor
from lightning_lm.workflows.editing.objective import (
    CHANGED,
    KEPT,
    Grouped,
    Items,
    edit_factors,
    editor_loss,
    loss_flops,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

EXPORT = PartExport("editor", attribute="editor", workflow="EditingModule", format_version=2)
_FIRST_STATISTICS_FROM = 32  # Training rows.
_EDITS_SCORED_TOGETHER = 64
_TRIED_ON = 2  # Training rows, before each save.


class EditingModule(Application, BaseModule):
    """A module that trains a MEND editor for a frozen model, and makes edits with it.

    The loss is `edit_weight` × the NLL of the target after the edit, plus KL(unedited ‖ edited) on other prompts.

    Args:
        pretrained: A Hugging Face name or folder of a causal or encoder-decoder model.
        target_modules: The ends of the edited linear layers' names, where * stands for anything. By default the
            feed-forward matrices of the last three blocks, or of the last two of encoder and decoder.
        rank: The rank of the editor's matrices.
        edit_weight: The weight on the NLL, beside 1 on the KL.
        step_rate_share: The rate of each layer's step size, as a share of `learning_rate`.
        many_edits: `test` and `validate` also score groups of these sizes, made at once and one after another.
        finetune_nats: The baselines lower the edit's loss by about this much in a step.
        finetune_steps: The most steps that they take.
        finetune_up_to: Run them only for groups of up to this many edits. By default for all.
        max_skipped_steps: Stop after this many steps in a row with a gradient that is not finite.
        revision: The branch, tag or commit of `pretrained`.
        dtype: The type of the frozen weights.
        quantization: Load them in "8bit" or "4bit".
        learning_rate: The peak learning rate.
        weight_decay: The weight decay of the editor's matrices.
    """

    RESUMABLE = BaseModule.RESUMABLE | {"revision", "step_rate_share", "many_edits", "max_skipped_steps"}
    RESUMABLE |= {"finetune_nats", "finetune_steps", "finetune_up_to"}
    WAITS_BECAUSE = (
        "An edit has a term for each token whose gradient is not 0, so its shape depends on values. And a step whose "
        "gradient is not finite is skipped, which only its values tell."
    )
    report_sections = report.SECTIONS
    skipped: Tensor  # Steps in all, and in a row.

    def __init__(
        self,
        pretrained: str | Path = "distilbert/distilgpt2",
        target_modules: list[str] | None = None,
        rank: int = 256,
        edit_weight: float = 0.1,
        step_rate_share: float = 0.1,
        many_edits: tuple[int, ...] = (5, 25, 125),
        finetune_nats: float = 2.0,
        finetune_steps: int = 30,
        finetune_up_to: int | None = None,
        max_skipped_steps: int = 20,
        revision: str | None = None,
        dtype: DType = "float32",
        quantization: Quantization | None = None,
        learning_rate: float = 1e-4,
        weight_decay: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, weight_decay=weight_decay, **kwargs)
        require_at_least(1, rank=rank, finetune_steps=finetune_steps, max_skipped_steps=max_skipped_steps)
        require_at_least(1e-6, edit_weight=edit_weight, finetune_nats=finetune_nats)
        require_at_least(0, step_rate_share=step_rate_share)
        require_at_least(2, many_edits=min(many_edits, default=None))
        if self.hparams["compile"]:
            raise UserError("compile does not go with editing, whose hooks change with every batch. Leave it out.")
        self.base = Pretrained(str(pretrained), revision, dtype, quantization, self.trust_remote_code)
        self.register_buffer("skipped", torch.zeros(2, dtype=torch.long))
        self._results: list[dict[str, Any]] = []
        # The baselines do not depend on the editor, so each batch's are computed once for a Trainer's call.
        self._baselines: dict[Any, dict[str, list[Scores]]] = {}

    # Building.

    def adopt(self, checkpoint: dict[str, Any]) -> None:
        self.base = self.base.as_in_checkpoint(checkpoint)
        super().adopt(checkpoint)

    def pretrained_tokenizer(self) -> PreTrainedTokenizerBase:
        return self.base.tokenizer()

    @property
    def encoder(self) -> Encoder:
        return Encoder.of(self.base.config, self.required_tokenizer())

    def setup(self, stage: str) -> None:
        self._baselines, self._results = {}, []
        if isinstance(self.trainer.strategy, FSDP2Strategy):
            raise UserError(
                "FSDP2 cannot serve editing: each step takes a gradient inside the forward pass, and ranks run unequal "
                "numbers of passes. Use DDP, with dtype or quantization to shrink the frozen model."
            )
        if (precision := self.trainer.precision) in ("16-true", "bf16-true", "64-true"):
            raise UserError(
                f"precision={precision!r} does not go with editing, whose editor is kept in float32. Use 'bf16-mixed', "
                "or dtype to shrink the frozen model."
            )

    def build_model(self, saved: CheckpointRecord | None) -> nn.Module:
        if saved is None and (run := self.hparams["init_from"]) is not None:
            self.base.as_in_checkpoint(read_outline(find_checkpoint(run)))
        model = self.base.load().requires_grad_(False)
        self.revisions[self.hparams["pretrained"]] = self.base.commit
        if self.base.kind == "causal":
            require_causal(model)
        layers = edited_layers(model, self.hparams["target_modules"])
        self.editable = EditableModel(model, layers)
        self.editor = Editor(
            {name: linear_shape(layer) or (0, 0) for name, layer in layers.items()}, self.hparams["rank"]
        )
        return model

    def architecture(self) -> dict[str, Any]:
        return {"base": self.base.pinned()}

    def frozen_pretrained_names(self) -> list[str]:
        return [name for name in self.state_dict() if name.startswith("model.")]

    def changes_since(self, checkpoint: dict[str, Any], resuming: bool) -> list[str]:
        self.base.as_in_checkpoint(checkpoint)
        return super().changes_since(checkpoint, resuming)

    def parameter_groups(self) -> list[dict[str, Any]]:
        steps = self.editor.steps
        groups = self.optimizer_settings.groups(
            p for p in self.editor.parameters() if all(p is not step for step in steps)
        )
        rate = self.optimizer_settings.learning_rate * self.hparams["step_rate_share"]
        return [*groups, {"params": steps, "lr": rate, "weight_decay": 0.0}]

    # Training.

    def on_train_start(self) -> None:
        super().on_train_start()
        if not self.editor.has_statistics:  # Or the first step would train on inputs of quite another scale.
            self.editor.observe(edit_factors(self.editable, self._first_groups(_FIRST_STATISTICS_FROM), {}))
            self.editor.update_statistics(across_ranks=False)

    def _first_groups(self, count: int) -> Grouped:
        rows = self.data.rows["train"]
        return rows.batch(np.arange(min(len(rows), count)))["groups"].cases

    def require_not_diverged(self) -> None:
        """Try the editor on its first training rows: since bad steps are skipped, a blown-up one stays finite."""
        super().require_not_diverged()
        if self.trainer.state.fn != "fit":
            return
        groups = self._first_groups(_TRIED_ON)
        with torch.inference_mode(False), torch.enable_grad(), self.trainer.precision_plugin.forward_context():
            edit = self.editor(edit_factors(self.editable, groups, {}), len(groups))
            loss = editor_loss(self.editable, groups, edit, self.hparams["edit_weight"]) / sum(map(len, groups))
            gradients = torch.autograd.grad(loss, list(self.editor.parameters()), materialize_grads=True)
        can_learn = bool(torch.nn.utils.get_total_norm(gradients).isfinite())
        is_sound = can_learn and self.loss_watch.is_ordinary(loss.detach()) and is_sound_edit(edit)
        if not self.trainer.strategy.reduce_boolean_decision(is_sound):
            raise diverged("The editor's edits have blown up", self.global_step, self.loss_watch.sound_step)

    def summed_loss(self, batch: EditBatch) -> tuple[Tensor, Tensor]:
        groups = batch["groups"].cases
        count = torch.full((), sum(map(len, groups)), device=self.device)  # Copying it there would wait.
        if not groups:  # DDP waits for a gradient of every parameter from every rank.
            # Each has its own product, or the scalars' gradients would be views of one 0 and overwrite each other.
            return torch.stack([(0 * parameter).sum() for parameter in self.editor.parameters()]).sum(), count
        factors = edit_factors(self.editable, groups, {})
        if self.training:
            self.editor.observe(factors)
        return editor_loss(self.editable, groups, self.editor(factors, len(groups)), self.hparams["edit_weight"]), count

    def tokens_in_loss(self, batch: EditBatch, count: Tensor) -> int:
        return sum(Items.of(batch["groups"].cases, *CHANGED, *KEPT).sizes)

    def training_flops(self, batch: EditBatch, tokens: Tensor | int) -> int:
        return loss_flops(self.editable, self.editor, batch["groups"].cases)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # By now all ranks have the same gradients and loss, so they decide alike.
        gradients = [parameter.grad for parameter in self.editor.parameters() if parameter.grad is not None]
        skips = not (torch.nn.utils.get_total_norm(gradients).isfinite() and self.step_loss.all_finite)
        if skips:
            self.skipped += 1
        else:
            self.skipped[1].zero_()
        self.editor.update_statistics(discard=skips)
        self.log("train/skipped_steps", self.skipped[0].float(), batch_size=1)
        if not skips:
            super().on_before_optimizer_step(optimizer)
            return
        optimizer.zero_grad()
        self.step_loss.all_finite = torch.tensor(True)
        if self.skipped[1] >= self.hparams["max_skipped_steps"]:
            problem = f"Non-finite gradients in {int(self.skipped[1])} steps in a row"
            raise diverged(problem, self.global_step + 1, self.loss_watch.sound_step)

    # Evaluation.

    def on_validation_start(self) -> None:
        super().on_validation_start()
        if self.trainer.state.fn != "fit" and not self.editor.has_statistics:
            say("Warning: the editor is untrained. To measure a run, name it with --ckpt_path RUN.")

    on_test_start = on_predict_start = on_validation_start

    def _methods(self, together: int) -> dict[str, LowRankMethod]:
        options = self.hparams
        tuned = partial(FineTuning, self.editable, options["finetune_nats"], options["finetune_steps"])
        methods: dict[str, LowRankMethod] = {"editor": self._by_editor, "no_edit": lambda _, earlier: earlier}
        if together <= (options["finetune_up_to"] or together):
            methods |= {"finetune": tuned(0), "finetune_kl": tuned(1 / options["edit_weight"])}
        return methods

    def _scored(
        self, groups: Grouped, methods: Mapping[str, LowRankMethod], sequential: bool = False
    ) -> dict[str, list[Scores]]:
        with torch.inference_mode(False), torch.no_grad():
            assessment = Assessment(self.editable, groups, self.hparams["edit_weight"])
            return {
                name: assessment.scores(evaluation.in_sequence(method, groups) if sequential else method(groups, {}))
                for name, method in methods.items()
            }

    def validation_step(self, batch: EditBatch, batch_idx: int) -> None:
        if not (groups := batch["groups"].cases):
            return
        key, methods = (self.trainer.testing, batch_idx), self._methods(1)
        if key in self._baselines or self.trainer.sanity_checking:
            methods = {"editor": self._by_editor}
        found = self._baselines.get(key, {}) | self._scored(groups, methods)
        if self.trainer.sanity_checking:
            return
        self._baselines[key] = found
        for at, (place, (case,)) in enumerate(zip(batch["run_positions"].tolist(), groups, strict=True)):
            self._results.append(
                {"place": place, "record": case.record, **{name: own[at] for name, own in found.items()}}
            )

    def evaluation_metrics(self, split: str) -> dict[str, Any]:
        results = sorted((row for rows in gathered(self._results) for row in rows), key=lambda row: row["place"])
        self._results = []
        if not results:
            return {}
        metrics = evaluation.summary(split, {name: [row[name] for row in results] for name in self._methods(1)})
        decode = partial(tokenizers.decode, self.tokenizer)
        require_finite_results(self.trainer, metrics)
        log_table(self.trainer, f"{split}_edits", [report.example_row(row, decode) for row in results])
        with self.trainer.precision_plugin.forward_context():  # Lightning enters it for steps alone.
            return metrics if self.trainer.state.fn == "fit" else metrics | self._many_edits(split)

    def _many_edits(self, split: str) -> dict[str, float]:
        """Return the metrics of `many_edits`. Every size is scored on the same edits: as many as the largest takes."""
        rows = self.data.rows[split]
        metrics: dict[str, float] = {}
        sizes = sorted({size for size in self.hparams["many_edits"] if rows.can_group(size)})
        for size in sizes:
            groups = [rows.group(rows.compatible[at : at + size], at) for at in range(0, sizes[-1] - size + 1, size)]
            groups_in_a_part = math.ceil(_EDITS_SCORED_TOGETHER / size)
            for manner in ("at_once", "in_sequence"):
                score = partial(self._scored, methods=self._methods(size), sequential=manner == "in_sequence")
                parts = [groups[at : at + groups_in_a_part] for at in range(0, len(groups), groups_in_a_part)]
                label = f"{size} edits {manner.replace('_', ' ')}"
                found = map_in_batches(lambda own, score=score: [score(own[0])], parts, 1, label)  # type: ignore[misc]
                by_method = {name: [scores for part in found for scores in part[name]] for name in found[0]}
                metrics |= evaluation.summary(f"{split}_{manner}_{size}", by_method)
        # Many edits may break the model. That is a result: those edits fail, and there is no mean loss or KL.
        return {name: value for name, value in metrics.items() if math.isfinite(value)}

    # Output.

    def predict_step(self, batch: EditBatch, batch_idx: int) -> list[dict[str, Any]]:
        """Make each edit by itself, and return the continuation and the target's probability before and after."""
        rows = []
        for number, (case,) in zip(batch["run_positions"].tolist(), batch["groups"].cases, strict=True):
            prompt, target = case.record.prompt, case.record.target
            before = {f"{name}_before": value for name, value in self.ask(prompt, target).items()}
            with self.edit(prompt, target):
                rows.append({"row": number, "prompt": prompt, "target": target, **before, **self.ask(prompt, target)})
        return rows

    def export(self, folder: str | Path) -> None:
        """Write the editor as `editor.safetensors`, what it edits as `editor.json`, and the tokenizer."""
        description = {"base": self.base.pinned(), "layers": self.editor.shapes, "rank": self.hparams["rank"]}
        EXPORT.write(self, folder, description)

    @classmethod
    def is_export(cls, folder: str | Path) -> bool:
        """Return whether the folder holds an editor that `export` wrote."""
        return EXPORT.is_in(folder)

    @classmethod
    def from_export(cls, folder: str | Path, trust_remote_code: bool = False, **changes: Any) -> Self:
        """Return the module of an exported editor: on the CPU, ready to make edits.

        `changes` replace the run's arguments, as `pretrained=FOLDER` does for a model that has moved.
        """
        description = EXPORT.description(folder)
        is_first_format = description["format_version"] == 1
        arguments = _arguments_of_first_format(description) if is_first_format else description["arguments"]
        kind = cls._class_for(description["module"], Path(folder))
        module = kind.from_arguments({**arguments, **changes, "trust_remote_code": trust_remote_code})
        module.base = module.base.as_in(description["base"])
        EXPORT.restore(module, folder, module.base)
        return module.eval()


def _arguments_of_first_format(description: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that decide the edits of an editor that release 0.1.0 exported."""
    base = description["base"]
    return {
        "pretrained": base["given_as"],
        "dtype": base["dtype"],
        "quantization": base["quantization"],
        "target_modules": list(description["layers"]),
        "rank": description["rank"],
    }
