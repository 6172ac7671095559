"""LightningCLI set up to read this package's recipes, with short messages for mistakes."""

import inspect
import re
from typing import Any, NoReturn

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import lightning_lm
from lightning_lm.callbacks import Checkpointer
from lightning_lm.cli.runs import quiet_libraries, workflow_class
from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.errors import UserError, suggest
from lightning_lm.training.module import BaseModule


class _Parser(LightningArgumentParser):
    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """No abbreviations: a mistyped option must not pass for another."""
        return []

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Without the pages of usage, and with the nearest option."""
        raise UserError(_with_suggestion(message, self)) from ex


class RecipeCLI(LightningCLI):
    def __init__(self, arguments: list[str], run: bool = True) -> None:
        quiet_libraries()
        for name in lightning_lm.__all__:  # Imported, the workflows can be named without their package.
            workflow_class(name)
        super().__init__(
            BaseModule,
            BaseDataModule,
            subclass_mode_model=True,
            subclass_mode_data=True,
            save_config_callback=None,
            seed_everything_default=0,
            trainer_defaults={"logger": False, "enable_model_summary": False},
            parser_kwargs={"prog": "lightning-lm"},
            parser_class=_Parser,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            args=arguments,
            run=run,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(Checkpointer, "checkpoints", skip={"dirpath"})

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except (ValueError, TypeError) as error:
            # jsonargparse wraps what a constructor raises in layers of its own.
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, UserError):
                cause = cause.__cause__ or cause.__context__
            raise UserError(str(cause or error)) from error


class PartsCLI(RecipeCLI):
    """Only the module and the data module, so that a GPU's recipe can be read without one."""

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        return None


def _with_suggestion(message: str, parser: LightningArgumentParser) -> str:
    unknown = re.search(r"(?:[Uu]nrecognized arguments: --|[Oo]ption '|[Kk]ey ')([\w.]+)", message)
    if not unknown:
        return message
    subparsers = parser._subcommands_action._name_parser_map.values() if parser._subcommands_action else [parser]
    known = {action.dest for subparser in subparsers for action in subparser._actions}
    for name in lightning_lm.__all__:
        for kind in getattr(workflow_class(name), "__mro__", ())[:2]:
            known |= set(inspect.signature(kind.__init__).parameters) - {"self", "kwargs"}
    return f"{message}{suggest(unknown[1], known)} `--print_config` shows every option of a recipe."
