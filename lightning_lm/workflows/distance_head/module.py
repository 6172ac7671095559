"""A probe on a small model's hidden state, which predicts for each token what a large model would do.

After Ahdritz et al. (2024), "Distinguishing the Knowable from the Unknowable with Language Models". Unlike there,
targets are computed once, inputs are standardized, and every run is scored beside baselines.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from lightning_lm.console import say
from lightning_lm.data import tokenizers
from lightning_lm.data.cache import digest
from lightning_lm.errors import UserError
from lightning_lm.lightning_internals import attached_trainer
from lightning_lm.metrics.divergence import entropy, log_probabilities
from lightning_lm.metrics.ratio import Ratio
from lightning_lm.models.identity import identity_parts, what_differs
from lightning_lm.models.split_model import SplitModel
from lightning_lm.ranks import summed_over_ranks
from lightning_lm.runs.checkpoints.record import CheckpointRecord
from lightning_lm.runs.pretrained import Pretrained
from lightning_lm.settings import differences, plain
from lightning_lm.training.divergence import require_finite_results
from lightning_lm.training.module import BaseModule
from lightning_lm.training.part_export import PartExport
from lightning_lm.workflows.distance_head import labelled, report, scales, scoring
from lightning_lm.workflows.distance_head.batches import ProbeInputs, TextBatch, TokenBatch, probe_inputs_of
from lightning_lm.workflows.distance_head.datamodule import DistanceHeadDataModule
from lightning_lm.workflows.distance_head.decisions.calibration import folder_of
from lightning_lm.workflows.distance_head.decisions.methods import Decisions
from lightning_lm.workflows.distance_head.lm_head import CachedHead
from lightning_lm.workflows.distance_head.losses import LossName, choose_loss, row_losses, top_k_divergence
from lightning_lm.workflows.distance_head.probe_results import ProbeResults
from lightning_lm.workflows.distance_head.probes import CONTROL, Design, HeadName, Inputs, Probes
from lightning_lm.workflows.distance_head.targets import Binning, Target, TargetName
from lightning_lm.workflows.distance_head.windows import FINAL, layer_column

EXPORT = PartExport("probe", attribute="model", workflow="DistanceHeadModule", format_version=2)
_OUTLINE = ("models", "widths", "block_size", "edges")
_TOP_COLUMNS = ("top_tokens", "top_log_p")
_MOVABLE = {"small_model": "small", "large_model": "large", "third_model": "third"}
_MEANING = ("target", "bins", "binning", "bin_range", "inputs", "layers")  # Of saved weights.


class DistanceHeadModule(Decisions, BaseModule):
    """A probe on a small model's hidden states, which predicts for each token what a large model would do.

    Hs and Hl are the small and the large model's entropies, in nats.

    Args:
        target: What to predict. "gap" and "gapless" tell epistemic tokens from aleatoric ones, and "loss_saved" is
            for deferral.
        bins: Predict which of this many bins the target is in, and not its value.
        binning: Bins of equal width over `bin_range`, or with equally many training rows.
        bin_range: The range that the bins cover, by default the target's own. Values outside go to the end bins.
        band: Keep the tokens with Hs from the first number up to the second. By default [2, null] for gap labels.
        epistemic_below: A token is epistemic if Hl is below this: by default 0.2 for "gap", and 0.5 for "gapless".
        aleatoric_within: For "gap": a token is aleatoric if Hl is this near Hs.
        loss: By default cross-entropy for classes, "kl" for the distribution, and otherwise "mse".
        class_weights: A weight for each class in the training loss, or "balanced".
        head: The kind of probe.
        hidden_layers: The MLP's number of hidden layers.
        hidden_width: The MLP's hidden width.
        dropout: The MLP's dropout rate.
        inputs: The small model's states, a third model's, or what the small model's LM head makes of its states.
        layers: The layers to probe, each by itself. The last is the headline. By default the data module's.
        train_lm_head: Train the probe's copy of the LM head too.
        append_entropy: Also give the probe Hs.
        append_top_token: Also give it the embedding of the small model's most likely token.
        residual: Let the probe learn only what Hs and the input token do not already say, and add it to what they do.
    """

    report_sections = report.SECTIONS
    model: Probes

    def __init__(
        self,
        target: TargetName = "log_jsd",
        bins: int | None = None,
        binning: Binning = "equal",
        bin_range: tuple[float, float] | None = None,
        band: tuple[float, float | None] | None = None,
        epistemic_below: float | None = None,
        aleatoric_within: float = 0.1,
        loss: LossName | None = None,
        class_weights: Literal["balanced"] | list[float] | None = None,
        head: HeadName = "linear",
        hidden_layers: int = 5,
        hidden_width: int = 2048,
        dropout: float = 0.1,
        inputs: Inputs = "states",
        layers: list[int | Literal["final"]] | None = None,
        train_lm_head: bool = False,
        append_entropy: bool = False,
        append_top_token: bool = False,
        residual: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.target = labelled.target_of(self.hparams)
        self.design = Design(**{field.name: self.hparams[field.name] for field in fields(Design)})
        self.loss_name = choose_loss(loss, self.target)
        if residual and self.loss_name == "kl":
            raise UserError("target='large_distribution' already adds to the small model's logits. Leave residual out.")
        if class_weights is not None:
            fits = class_weights == "balanced" or (len(class_weights) == self.target.classes and min(class_weights) > 0)
            if not (self.target.classes and fits):
                raise UserError(
                    f"class_weights={class_weights}: expected 'balanced', or a positive number for each of the "
                    f"target's {self.target.classes or 0} classes."
                )
        self.training_error = Ratio()
        self._collected = labelled.Collected()
        self._outline: dict[str, Any] = {}  # The models and the columns that the probe reads.
        self._exported_outline: dict[str, Any] | None = None
        self._class_weights: Tensor | None = None
        self._training_rows: str | None = None  # The fingerprint of those behind the weights.
        self._readers: dict[str, SplitModel] = {}  # The language models, once `score` has loaded them.
        self._moved: dict[str, str | Path] = {}  # The folders that `from_run` was given, by the model's role.

    # Building.

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> Self:
        """Return the module. `small_model`, `large_model` and `third_model` here name models that have moved."""
        module = cls(**{name: value for name, value in arguments.items() if name not in _MOVABLE})
        module._moved = {role: arguments[name] for name, role in _MOVABLE.items() if name in arguments}
        return module

    def require_fits(self, data: DistanceHeadDataModule) -> None:
        """Refuse a data module that will not store what the probe needs. It asks before it runs the models."""
        data.selection.require_fits(self.target)
        if self.design.inputs == "third" and "third" not in data.models:
            raise UserError("inputs='third' needs a third model's states. Set the data module's third_model.")
        if self.loss_name == "kl" and not data.hparams["top_k"]:
            raise UserError("target='large_distribution' needs the large model's likeliest tokens. Set data.top_k.")
        if lacking := [layer for layer in self.hparams["layers"] or () if layer not in (*data.layers, FINAL)]:
            raise UserError(f"layers has {lacking[0]!r}, which is not stored. Add it to the data module's layers.")

    def adopt(self, checkpoint: dict[str, Any]) -> None:
        # Not only as it is loaded: by then the models have run, and the rows are labelled with its bins.
        if changed := self._changed_meaning(checkpoint["hyper_parameters"]):
            raise UserError(f"The checkpoint belongs to another model: {'; '.join(changed)}. Undo the change.")
        super().adopt(checkpoint)

    def build_model(self, saved: CheckpointRecord | None) -> nn.Module:
        stored_outline = saved.architecture if saved else self._exported_outline
        if stored_outline is None:
            self._outline = self._outline_for(labelled.require_token_data(self))
            probes = self._new_probes()
            self._select(probes)
            scales.fit_scales(probes, self.data.rows["train"], self.target, self._class_weights, self.seed)
            return probes
        self._outline = dict(stored_outline)
        for role, model in self._named_models().items():
            self._repin(role, model)
        self.target = replace(self.target, edges=tuple(self._outline["edges"] or ()) or None)
        return self._new_probes()

    def _new_probes(self) -> Probes:
        widths, design = self._outline["widths"], self.design
        corrects_logits = self.loss_name == "kl"
        head = embeddings = None
        if corrects_logits or (design.reads_logits and "logits" not in widths):
            head = CachedHead(self._pretrained("small"), len(self.tokenizer)).head()
        if design.append_top_token:
            embeddings = CachedHead(self._pretrained("small"), len(self.tokenizer)).embeddings()
        outputs = self.target.classes or 1
        if head and corrects_logits:
            outputs = len(head.weight)
        return Probes(design, widths, outputs, head, embeddings, corrects_logits, len(self.tokenizer))

    def configure_model(self) -> None:
        is_new = not hasattr(self, "model") and self._adopted is None
        if attached_trainer(self) is None:
            return
        data = labelled.require_token_data(self)
        if is_new and not data.tokens:  # For `predict`: the Trainer's checkpoint will build the probe.
            return
        super().configure_model()
        self.trained_on = self._with_current_names(self.trained_on)
        for role, model in self._named_models().items():
            self._repin(role, model)
        if data.tokens and not is_new:
            self._select(self.model)

    def _named_models(self) -> dict[str, Pretrained]:
        """Return the models that the probe reads, as the data module or else `from_run` names them."""
        of_data = {role: model for role, model in getattr(self.data, "models", {}).items() if role != "large"}
        trusted = self.trust_remote_code
        named = of_data or {role: Pretrained(str(to), trust_remote_code=trusted) for role, to in self._moved.items()}
        return {role: model for role, model in named.items() if role in self._outline["models"]}

    def _repin(self, role: str, model: Pretrained) -> None:
        """Refuse another model than the probe's own, and note where that is now."""
        pinned = self._outline["models"][role]
        if part := what_differs(pinned["commit"], model.commit):
            raise UserError(
                f"The probe was made with {pinned['name']} as it was then, and {role}_model={model.label!r} "
                f"differs from that in its {part}. Name the first."
            )
        place = {key: model.pinned()[key] for key in ("name", "given_as", "commit")}
        self._outline["models"] = {**self._outline["models"], role: {**pinned, **place}}

    def moved_models(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        theirs = CheckpointRecord.read(checkpoint).architecture["models"]
        return {
            f"{role}_model": model.name
            for role, model in self._named_models().items()
            if role in theirs and Path(model.name).is_dir() and not what_differs(theirs[role]["commit"], model.commit)
        }

    def _outline_for(self, data: DistanceHeadDataModule) -> dict[str, Any]:
        manifest = data.stores["train"].manifest
        columns = [layer_column(layer) for layer in self.hparams["layers"] or data.layers]
        if self.design.inputs == "third" or "logits" in manifest["widths"]:
            columns = ["third" if self.design.inputs == "third" else "logits"]
        self.revisions = {model.label: model.commit for model in data.models.values()}
        return {
            "models": {role: model.pinned() for role, model in data.models.items()},
            "widths": {column: manifest["widths"][column] for column in columns},
            "block_size": manifest["block_size"],
        }

    def _select(self, probes: Probes) -> None:
        self.require_fits(self.data)
        self.target = self.data.select(self.target, probes.columns + _TOP_COLUMNS * (self.loss_name == "kl"))
        self._results = ProbeResults(self.data.rows, self.target, probes.headline)
        if (weights := self.hparams["class_weights"]) is not None:
            self._class_weights = scales.class_weights(weights, self.data.rows["train"], self.target)

    def _start_from(self, run: str) -> None:
        # The run may have probed another small model, whose head and embeddings are not this one's.
        frozen = {name: self.get_parameter(name).clone() for name in self.frozen_pretrained_names()}
        super()._start_from(run)
        self.load_state_dict(frozen, strict=False)

    def _pretrained(self, role: str) -> Pretrained:
        return Pretrained.restored(self._outline["models"][role], self.trust_remote_code, f"{role}_model")

    def architecture(self) -> dict[str, Any]:
        return plain({**self._outline, "edges": self.target.edges or (), "training_rows": self._training_rows})

    def frozen_pretrained_names(self) -> list[str]:
        return [name for name, parameter in self.named_parameters() if not parameter.requires_grad]

    def reported_parameters(self) -> list[nn.Parameter]:
        """Return the parameters of the headline probe and of what it reads through, without the other probes'."""
        own = f"probes.{self.model.headline}."
        named = self.model.named_parameters()
        return [parameter for name, parameter in named if name.startswith(own) or not name.startswith("probes.")]

    def changes_since(self, checkpoint: dict[str, Any], resuming: bool) -> list[str]:
        def described(outline: dict[str, Any]) -> dict[str, Any]:
            read = {
                f"{role}_model ({part})": value
                for role in self._roles
                for part, value in identity_parts(outline["models"].get(role, {}).get("commit", "")).items()
            }
            return {"edges": outline["edges"], "columns": list(outline["widths"]), **read}

        was, now = described(CheckpointRecord.read(checkpoint).architecture), described(self.architecture())
        return (
            super().changes_since(checkpoint, resuming)
            or self._changed_meaning(checkpoint["hyper_parameters"])
            or differences("the probe's ", was, now)
        )

    def _changed_meaning(self, saved: dict[str, Any]) -> list[str]:
        was = {name: saved.get(name) for name in _MEANING} | {"residual": saved.get("residual", False)}
        return differences("the probe's ", was, self.hparams)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        record = CheckpointRecord.read(checkpoint)
        replace(record, data=self._with_current_names(record.data)).write(checkpoint)
        super().on_load_checkpoint(checkpoint)
        self._training_rows = record.architecture.get("training_rows")

    def _with_current_names(self, fingerprint: dict[str, Any]) -> dict[str, Any]:
        """Return a data fingerprint with the names that its models have now. It also holds them by their content."""
        names = [f"{role}_model" for role in getattr(self.data, "models", ())]
        return fingerprint | {name: self.data.hparams[name] for name in names if f"{name} (weights)" in fingerprint}

    # Losses and metrics.

    def on_train_start(self) -> None:
        super().on_train_start()
        self._training_rows = self._results.training_fingerprint

    def on_validation_start(self) -> None:
        super().on_validation_start()
        if self.trainer.state.fn != "fit" and self._training_rows not in (None, *self._training_fingerprints()):
            raise UserError(
                "The baselines would be fitted on other rows or labels than the probe was trained on, so the margin "
                "would compare unlike things. Keep the run's train and its settings, and give new text as val or test."
            )

    on_test_start = on_validation_start

    def _training_fingerprints(self) -> tuple[str, str]:
        """Return the training rows' fingerprint, and the one that 0.1.0 gave them, without the models' configs."""
        training = self.data.rows["train"]
        identity = {**training.table.stores[0].manifest["identity"], "layers": None, "top_k": None}
        earlier = {name: value for name, value in identity.items() if not name.endswith("(config)")}
        rows, target = zlib.crc32(training.rows.tobytes()), asdict(self.target)
        return self._results.training_fingerprint, digest(earlier, rows, target)

    def forward(self, batch: ProbeInputs) -> Tensor:
        """Return the headline probe's score for each row of a batch."""
        outputs = self.model(batch, self.model.headline)[self.model.headline]
        scores = self._predictions(outputs)
        return scores @ scores.new_tensor(self.target.class_scores) if self.target.classes else scores[:, 0]

    def _predictions(self, outputs: Tensor) -> Tensor:
        """Return [rows, classes] probabilities or [rows, 1] values. A predicted distribution gives its entropy."""
        if self.loss_name == "kl":
            return entropy(log_probabilities(outputs))[:, None]
        return outputs.softmax(-1) if self.target.classes else outputs

    def _row_losses(self, outputs: Tensor, batch: TokenBatch, shuffled: bool = False) -> Tensor:
        if self.loss_name == "kl" and shuffled:
            return top_k_divergence(outputs, batch["shuffled_top_tokens"], batch["shuffled_top_log_p"])
        if self.loss_name == "kl":
            return top_k_divergence(outputs, batch["top_tokens"], batch["top_log_p"])
        labels = batch["shuffled_label"] if shuffled else batch["label"]
        labels = labels.nan_to_num()  # A token outside the selection is scored, but in no loss.
        losses = row_losses(self.loss_name, outputs, labels)
        if self.training and self._class_weights is not None:
            self._class_weights = self._class_weights.to(losses.device)
            return losses * self._class_weights[labels.long()]
        return losses

    def summed_loss(self, batch: TokenBatch) -> tuple[Tensor, Tensor]:
        outputs, real = self.model(probe_inputs_of(batch)), batch["real"]
        sums = {
            name: (self._row_losses(output, batch, shuffled=name == CONTROL) * real).sum()
            for name, output in outputs.items()
        }
        if self.loss_name in ("relative_mse", "asymmetric_mse"):
            errors = row_losses("mse", outputs[self.model.headline], batch["label"])
            self.training_error.update((errors * real).sum(), real.sum())
        # Every probe gets its own gradient, and the value that is logged is the headline's alone.
        total = torch.stack(list(sums.values())).sum()
        return sums[self.model.headline].detach() + (total - total.detach()), real.sum()

    def training_flops(self, batch: TokenBatch, tokens: Tensor | int) -> Tensor | int:
        return self.model.training_flops() * tokens

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        super().on_before_optimizer_step(optimizer)
        if self.training_error.update_called:
            # Not by `take`, whose gathering has a barrier that waits for the device.
            error, rows = summed_over_ranks(torch.stack([self.training_error.total, self.training_error.count]))
            self.log("train/mse", error / rows, batch_size=1)
            self.training_error.reset()

    def validation_step(self, batch: TokenBatch, batch_idx: int) -> None:
        outputs = self.model(probe_inputs_of(batch))
        results = {"loss": self._row_losses(outputs[self.model.headline], batch)}
        if self.loss_name == "kl":
            results["loss_small_model"] = self._row_losses(outputs.pop("small_model"), batch)
        results |= {f"probe/{name}": self._predictions(output) for name, output in outputs.items()}
        self._collected.add(batch, results)

    def evaluation_metrics(self, split: str) -> dict[str, Any]:
        results = self._collected.take()
        if self.trainer.sanity_checking:
            return {}
        if self._as_built:
            say("Warning: the probe is not trained. To measure a run, name it with --ckpt_path RUN.")
        require_finite_results(self.trainer, {f"{split}/loss": results["loss"]})
        metrics, series = self._results.summarize(split, results)
        rows, places = self._results.passage(split)
        batch = self.trainer.precision_plugin.convert_input(probe_inputs_of(rows.batch(places)))
        with self.trainer.precision_plugin.forward_context():
            scores = self({name: values.to(self.device) for name, values in batch.items()})
        tokens = rows.take(places, "next_token")["next_token"]
        if (tokens >= 0).all():
            texts = tokenizers.token_texts(self.tokenizer, tokens)
            series.append(
                {"plot": "passage", "name": "probe", "x": texts, "y": scores.tolist(), "range": self.score_range}
            )
        labelled.log_series(self, split, series)
        return metrics

    # Output.

    @property
    def score_range(self) -> tuple[float, float]:
        """Return the range in which most scores lie, for colouring them."""
        if self.target.classes or self.loss_name == "kl":
            return 0.0, 1.0 if self.target.classes else 8.0
        mean, deviation = float(self.model.offset), float(self.model.scale)
        return mean - deviation, mean + 1.5 * deviation

    def score(self, documents: str | Iterable[str]) -> list[dict[str, Any]]:
        """Return a row for each predicted token.

        It has `document`, `position`, `token`, the small model's `entropy`, and the probe's `score`.
        """
        return list(self.stream_scores(enumerate([documents] if isinstance(documents, str) else documents)))

    def stream_scores(self, numbered: Iterable[tuple[int, str]]) -> Iterator[dict[str, Any]]:
        """Yield the rows of `score` for numbered documents of any total size. The large model is not loaded."""
        readers = {role: self._reader(role) for role in self._roles}
        yield from scoring.scored_tokens(self, readers, numbered, self._outline["block_size"])

    def on_predict_start(self) -> None:
        if self._as_built:
            raise UserError("There is no probe to predict with. Name a trained run with --ckpt_path RUN.")
        super().on_predict_start()

    def predict_step(self, batch: TextBatch, batch_idx: int) -> list[dict[str, Any]]:
        return list(self.stream_scores(zip(batch["run_positions"].tolist(), batch["texts"], strict=True)))

    def export(self, folder: str | Path) -> None:
        """Write the probes as `probe.safetensors`, what they read and predict as `probe.json`, and the tokenizer."""
        meaning = {"headline": self.model.headline, **asdict(self.design), **asdict(self.target)}
        has_threshold = self.calibration is not None and self.calibration.probe == self.weights_hash
        beside = self.calibration.write if self.calibration and has_threshold else None
        EXPORT.write(self, folder, {**meaning, **self.architecture()}, beside)

    def _opened_from(self, checkpoint: Path) -> None:
        self.take_calibration(folder_of(checkpoint))

    @classmethod
    def is_export(cls, folder: str | Path) -> bool:
        """Return whether the folder holds a probe that `export` wrote."""
        return EXPORT.is_in(folder)

    @classmethod
    def from_export(cls, folder: str | Path, trust_remote_code: bool = False, **changes: Any) -> Self:
        """Return the module of an exported probe: on the CPU, ready to score text.

        `changes` replace the run's arguments. `small_model=FOLDER` and `third_model=FOLDER` name moved models.
        """
        description = EXPORT.description(folder)
        is_first_format = description["format_version"] == 1
        arguments = _arguments_of_first_format(description) if is_first_format else description["arguments"]
        kind = cls._class_for(description["module"], Path(folder))
        module = kind.from_arguments({**arguments, **changes, "trust_remote_code": trust_remote_code})
        if changed := module._changed_meaning(arguments):
            raise UserError(f"{folder} holds another probe: {'; '.join(changed)}. Undo the change.")
        module._outline = module._exported_outline = {name: description[name] for name in _OUTLINE}
        module._training_rows = description.get("training_rows")
        for role, model in module._named_models().items():
            module._repin(role, model)
        # This refuses a model that is gone or has changed, which would otherwise show only at the first score.
        models = {role: module._pretrained(role) for role in module._roles}
        EXPORT.restore(module, folder, models["small"])
        module.take_calibration(Path(folder))
        return module.eval()


def _arguments_of_first_format(description: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that decide the scores of a probe that release 0.1.0 exported."""
    names = [field.name for field in (*fields(Design), *fields(Target)) if field.name not in ("edges", "residual")]
    return {name: description[name] for name in names}
