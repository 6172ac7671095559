"""LightningCLI, with a run folder, safe saves and `--ckpt_path last`."""

import copy
import os
import pkgutil
import re
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_lm.arguments import constructor_arguments
from lightning_lm.callbacks import RunRecorder
from lightning_lm.capabilities import NamesRuns
from lightning_lm.cli.internals import StepProgressBar
from lightning_lm.cli.recipe_cli import RecipeCLI
from lightning_lm.cli.recipes import shipped
from lightning_lm.cli.run_names import claim_folder, earlier_folders, extended_name, name_without_texts
from lightning_lm.console import say
from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.errors import UserError
from lightning_lm.hub import keeping_commits
from lightning_lm.runs.checkpoints.choice import last_checkpoint
from lightning_lm.runs.checkpoints.files import read_outline
from lightning_lm.runs.checkpoints.record import CheckpointRecord
from lightning_lm.runs.folder import RunFolder
from lightning_lm.runs.lookup import RUNS, find_checkpoint, find_run, is_checkpoint, run_of_checkpoint
from lightning_lm.runs.migrations import migrated_fingerprint, moved_recipes
from lightning_lm.runs.ownership import require_own_run_folder
from lightning_lm.runs.registry import require_same_workflow
from lightning_lm.settings import differences
from lightning_lm.training.module import BaseModule
from lightning_lm.training.privacy import PRIVATE_WANDB_SETTINGS

# How the first process tells the ranks that Lightning starts for it which folder it chose.
_FOLDER_VARIABLE = "LIGHTNING_LM_RUN_FOLDER"


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _keep_wandb_private(logger: Any) -> None:
    passed_on = logger.get("dict_kwargs") or {}
    logger["dict_kwargs"] = {**passed_on, "settings": PRIVATE_WANDB_SETTINGS | passed_on.get("settings", {})}


class RecipeMoved(Exception):
    """The run was made with a shipped recipe whose settings now have another name. `recipes` are those to use."""

    def __init__(self, recipes: list[Path]) -> None:
        self.recipes = recipes


class LanguageModelCLI(RecipeCLI):
    def __init__(self, command: str, arguments: list[str], default_name: str, recipes: list[Path]) -> None:
        self.command = command
        self.default_name = default_name
        self.recipes = recipes
        self.claimed: RunFolder | None = None
        try:
            super().__init__([command, *arguments])
            self.recorder.announce()
        except (MisconfigurationException, ValueError) as error:
            # Lightning checks some of the Trainer's settings only once it has the data.
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if frame.f_globals["__name__"].startswith("lightning."):
                raise UserError(str(error).strip()) from error
            raise
        finally:
            os.environ.pop(_FOLDER_VARIABLE, None)
            if self.claimed is not None:
                with suppress(OSError):  # It goes only if nothing was written.
                    self.claimed.path.rmdir()

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the one that was asked for: each parser takes a while to build."""
        return {self.command: LightningCLI.subcommands()[self.command]}

    def before_instantiate_classes(self) -> None:
        options = self.config[self.command]
        if options.get("data") is None:
            raise UserError("There is no data module. Start from a recipe, as in: -c memorization/quickstart")
        self.settings = self._settings()
        self._name_by_settings()
        self.resuming = self.command == "fit" and options.ckpt_path is not None
        self.folder, self.checkpoint = self._locate(options.trainer.default_root_dir, options.ckpt_path)
        require_own_run_folder(self.folder.path)
        self._require_recipes_of_run()
        if self.folder.holds_run() and not self.resuming:
            raise self.folder.occupied()
        options.trainer.default_root_dir = os.environ[_FOLDER_VARIABLE] = str(self.folder.path)
        options.ckpt_path = self.checkpoint and str(self.checkpoint)
        for logger in _as_list(options.trainer.logger):
            if logger and logger is not True and logger.class_path.endswith("WandbLogger"):
                self._continue_in_wandb(logger.init_args)
                _keep_wandb_private(logger)

    def _require_recipes_of_run(self) -> None:
        run = (self.checkpoint and run_of_checkpoint(self.checkpoint)) or self.folder
        moved = moved_recipes(run.record_so_far()) if self.config[self.command].ckpt_path else {}
        files = {shipped()[old]: shipped()[new] for old, new in moved.items()}
        if any(file in files for file in self.recipes):
            say(f"{run.path} was made when its quickstart had the settings of the recipe `longer`, and keeps those.")
            raise RecipeMoved([files.get(file, file) for file in self.recipes])

    def further_callbacks(self, config: dict[str, Any]) -> list[Any]:
        restarts = self.resuming and self.checkpoint is None
        self.recorder = RunRecorder(resume=restarts, config=self.settings, quiet=True)
        added: list[Any] = [self.recorder]
        if config.get("enable_checkpointing") is not False:
            added.append(self.config_init[self.command]["checkpoints"])
        has_bar = any(isinstance(callback, ProgressBar) for callback in _as_list(config.get("callbacks")))
        if config.get("enable_progress_bar") is not False and not has_bar:
            added.append(StepProgressBar())
        return added

    def after_instantiate_classes(self) -> None:
        self.folder.require_run_of(type(self.model))
        if self.checkpoint is not None:
            outline = read_outline(self.checkpoint)
            if self.resuming:
                require_same_workflow(self.checkpoint, CheckpointRecord.read(outline).module, type(self.model))
            self.model.adopt(outline)

    def fit(self, model: BaseModule, datamodule: BaseDataModule, **options: Any) -> None:
        if self._is_finished(model, datamodule):
            say(f"{self.folder.path} is finished, and is left as it is.", f"Report: {self.folder.report_file}")
            return
        if self.resuming and self.checkpoint is None:
            if self.folder.record_so_far().get("finished"):
                raise UserError(
                    f"{self.folder.path} has finished, but holds no complete checkpoint. Its numbers are kept. "
                    "To train again, name another folder."
                )
            say(f"No complete checkpoint in {self.folder.path}: starting afresh.")
        say(f"Run folder: {self.folder.path}")
        self.trainer.fit(model, datamodule=datamodule, **options)
        if "test" in datamodule.rows:
            self.trainer.test(model, datamodule=datamodule, verbose=False)

    def validate(self, **options: Any) -> None:
        self.trainer.validate(**{**options, "verbose": False})

    def test(self, **options: Any) -> None:
        self.trainer.test(**{**options, "verbose": False})

    def predict(self, **options: Any) -> None:
        self.trainer.predict(**{**options, "return_predictions": False})

    def _is_finished(self, model: BaseModule, datamodule: BaseDataModule) -> bool:
        record = self.folder.record_so_far()
        if "fit" not in record.get("stages_done", []) or not self._has_same_settings(self.folder):
            return False
        if self.checkpoint is None:
            if self.trainer.checkpoint_callbacks:
                return False
        elif read_outline(self.checkpoint)["global_step"] != record.get("step") or not self.checkpoint.samefile(
            last_checkpoint(self.folder.path) or self.folder.path
        ):
            return False
        self.trainer.strategy.connect(model)
        datamodule.trainer = self.trainer
        model.commits.update(record.get("commits", {}))  # A run without checkpoints has them only there.
        with keeping_commits(model.commits):
            datamodule.setup("fit")
        tested = "test" in record["stages_done"] and record.get("test_data") == datamodule.content_hash("test")
        same_data = not differences("", migrated_fingerprint(record["data"]), datamodule.fingerprint())
        return same_data and (tested or "test" not in datamodule.rows)

    def _has_same_settings(self, folder: RunFolder) -> bool:
        """Return whether a run has these settings. An argument that its release lacked must be at its default."""
        stored, current = folder.config() or {}, copy.deepcopy(self.settings)
        parts = [(stored.get(name) or {}, current[name]) for name in ("model", "data")]
        callbacks = [_as_list((config.get("trainer") or {}).get("callbacks") or []) for config in (stored, current)]
        for earlier, now in [*parts, *zip(*callbacks, strict=False)]:
            defaults = constructor_arguments(pkgutil.resolve_name(now["class_path"]))
            arguments = now.get("init_args", {})
            for name in arguments.keys() - earlier.get("init_args", {}).keys():
                if arguments[name] == defaults.get(name):
                    del arguments[name]
        return stored == current

    def _settings(self) -> dict[str, Any]:
        """The run's `config.yaml`. It names no folder, so it can serve as the recipe of another run."""
        parser = self.parser_of(self.command)
        options = copy.deepcopy(self.config[self.command])
        settings = yaml.safe_load(parser.dump(options, skip_unset=False, skip_validation=True))  # Parsing validated.
        settings["trainer"]["default_root_dir"] = None
        kept = ["seed_everything", "model", "data", "trainer", "checkpoints"] + ["ckpt_path"] * (self.command != "fit")
        return {key: settings[key] for key in kept}

    def _name_by_settings(self) -> None:
        model, data, trainer = (self.settings[part] for part in ("model", "data", "trainer"))
        kind = pkgutil.resolve_name(model["class_path"])
        if self.command == "fit" and issubclass(kind, NamesRuns):
            devices = trainer["devices"]
            if devices in ("auto", -1, "-1"):
                devices = 1 if trainer["accelerator"] == "cpu" else torch.cuda.device_count() or 1
            elif isinstance(devices, list) or "," in str(devices):
                devices = len(re.findall(r"\d+", str(devices)))
            rows = (
                data["init_args"]["batch_size"]
                * trainer["accumulate_grad_batches"]
                * int(devices)
                * trainer["num_nodes"]
            )
            self.default_name = extended_name(self.default_name, kind.run_name(model["init_args"], rows))

    def _locate(self, named: str | None, ckpt_path: str | None) -> tuple[RunFolder, Path | None]:
        """The run's folder, and the checkpoint to load."""
        named = os.environ.get(_FOLDER_VARIABLE) or named
        if ckpt_path is None:
            return self._named_or_new(named), None
        if not self.resuming:
            if ckpt_path in ("last", "best"):
                raise UserError(f"--ckpt_path {ckpt_path}: `{self.command}` needs the run's folder or checkpoint.")
            checkpoint = find_checkpoint(ckpt_path)
            return self._named_or_new(named), checkpoint
        if ckpt_path == "last":
            folder = RunFolder(Path(named)) if named else self._folder_to_continue()
            return folder, last_checkpoint(folder.path)
        if is_checkpoint(Path(ckpt_path)):
            checkpoint = Path(ckpt_path)
        else:
            checkpoint = last_checkpoint(find_run(ckpt_path).path) or find_checkpoint(ckpt_path)
        # An older checkpoint branches into a folder of its own.
        origin = run_of_checkpoint(checkpoint)
        if not named and origin and checkpoint.samefile(last_checkpoint(origin.path) or origin.path):
            return origin, checkpoint
        return self._named_or_new(named), checkpoint

    def _folder_to_continue(self) -> RunFolder:
        own = [RunFolder(file.parent) for file in self.recipes if file.name == "config.yaml"]
        folders = [folder for folder in own if folder.record_so_far()] or earlier_folders(self.default_name)
        same = [folder for folder in folders if folder.holds_run() and self._has_same_settings(folder)]
        return next(iter(same + folders), RunFolder(RUNS / self.default_name))

    def _named_or_new(self, named: str | None) -> RunFolder:
        if named:
            return RunFolder(Path(named))
        if max(int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS")) > 1:
            raise UserError(
                "Ranks that torchrun or SLURM starts must agree on a folder. Set --trainer.default_root_dir."
            )
        self.claimed = claim_folder(self.default_name)
        return self.claimed

    def _continue_in_wandb(self, arguments: Any) -> None:
        arguments.id = arguments.id or arguments.version or self.folder.id()
        arguments.name = arguments.name or name_without_texts(self.folder.name, self.settings)
        if arguments.save_dir == ".":
            arguments.save_dir = str(self.folder.path)
            self.folder.path.mkdir(parents=True, exist_ok=True)
