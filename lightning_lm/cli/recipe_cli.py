"""LightningCLI set up to read this package's recipes, with short messages for mistakes."""

import traceback
import warnings
from typing import Any

from lightning import Callback
from lightning.pytorch.cli import LightningArgumentParser

import lightning_lm
from lightning_lm import callbacks
from lightning_lm.arguments import constructor_arguments
from lightning_lm.callbacks import Checkpointer, RunRecorder
from lightning_lm.cli.internals import (
    CALLBACKS,
    ExtensibleCLI,
    Parser,
    ParserError,
    option_names,
    route_callback_options,
)
from lightning_lm.cli.option_errors import short_message
from lightning_lm.cli.runs import quiet_libraries
from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.errors import UserError
from lightning_lm.runs import registry
from lightning_lm.training.module import BaseModule


class RecipeCLI(ExtensibleCLI):
    def __init__(self, arguments: list[str], run: bool = True) -> None:
        quiet_libraries()
        warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")  # With val_share=0.
        _shipped_and_registered()  # Once imported, they can be named without their package.
        super().__init__(
            BaseModule,
            BaseDataModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            save_config_callback=None,
            seed_everything_default=0,
            trainer_defaults={"logger": False, "enable_model_summary": False},
            parser_kwargs={"prog": "lightning-lm"},
            parser_class=Parser,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            args=arguments,
            run=run,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(Checkpointer, "checkpoints", skip={"dirpath"})
        route_callback_options(parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            super().parse_arguments(parser, args)
        except ParserError as error:
            raise UserError(short_message(str(error), lambda: _known_options(parser))) from error

    def instantiate_classes(self) -> None:
        try:
            return super().instantiate_classes()
        except (ValueError, TypeError) as error:
            # jsonargparse wraps what a constructor raises in layers of its own.
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, UserError):
                cause = cause.__cause__ or cause.__context__
            raised = _first_cause(error)
            if cause is not None or _is_from_lightning(raised):
                raise UserError(str(cause or error)) from error
        raise raised  # Out here, without those layers.


class PartsCLI(RecipeCLI):
    """Only the module and the data module, so that a GPU's recipe can be read without one."""

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        return None


def _first_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _first_cause(error.__cause__)


def _is_from_lightning(error: BaseException) -> bool:
    """Return whether one of Lightning's own constructors refused its options. A bug in others keeps its traceback."""
    modules = [frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(error.__traceback__)]
    return all(
        name.startswith(("lightning.", "lightning_utilities.", "jsonargparse.", __package__)) for name in modules
    )


def _shipped_and_registered() -> list[Any]:
    public = [getattr(lightning_lm, name) for name in lightning_lm.__all__ if name.endswith("Module")]
    return [*public, *(getattr(callbacks, name) for name in callbacks.__all__), *registry.registered_classes()]


def _known_options(parser: LightningArgumentParser) -> set[str]:
    known = option_names(parser)
    classes = [*_shipped_and_registered(), *registry.imported_classes()]
    for prefix, base in (("model", BaseModule), ("data", BaseDataModule), (CALLBACKS, Callback)):
        for kind in classes:
            # The command line adds these two itself, and they take no option under `trainer.callbacks`.
            if isinstance(kind, type) and issubclass(kind, base) and kind not in (Checkpointer, RunRecorder):
                known |= {f"{prefix}.{name}" for name in constructor_arguments(kind)}
    return known
