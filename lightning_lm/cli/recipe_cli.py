"""LightningCLI set up to read this package's recipes, with short messages for mistakes."""

import inspect
import pkgutil
import traceback
import warnings
from typing import Any, NoReturn

from jsonargparse._typehints import ActionTypeHint
from lightning import Callback
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import lightning_lm
from lightning_lm import callbacks
from lightning_lm.callbacks import Checkpointer, RunRecorder
from lightning_lm.cli.option_errors import short_message
from lightning_lm.cli.runs import quiet_libraries
from lightning_lm.data.datamodule import BaseDataModule
from lightning_lm.errors import UserError
from lightning_lm.runs import registry
from lightning_lm.training.module import BaseModule

_CALLBACKS = "trainer.callbacks"


class _ParserError(UserError):
    pass


class _Parser(LightningArgumentParser):
    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """No abbreviations: a mistyped option must not pass for another."""
        return []

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Without the pages of usage. Each class has a parser of its own, so this can be one layer of several."""
        raise _ParserError(message) from ex


class _CallbackOption(ActionTypeHint):
    """`--trainer.callbacks.X` is for the last callback or, if that takes no X, for the one that does."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _, config, _, option = args
        name = option.removeprefix(f"--{_CALLBACKS}.").removeprefix("init_args.").partition(".")[0].rstrip("+")
        listed = config.get(_CALLBACKS)
        listed = listed if isinstance(listed, list) else []
        takers = [at for at, one in enumerate(listed) if name in _arguments(pkgutil.resolve_name(one["class_path"]))]
        if not takers or takers[-1] == len(listed) - 1:
            return super().__call__(*args, **kwargs)
        if len(takers) > 1:
            names = " and ".join(listed[at]["class_path"].rpartition(".")[2] for at in takers)
            raise UserError(f"{option} could be meant for {names}. Set it in a recipe, under the one that you mean.")
        listed.append(listed.pop(takers[0]))
        super().__call__(*args, **kwargs)
        listed = config[_CALLBACKS]
        listed.insert(takers[0], listed.pop())
        return None


class RecipeCLI(LightningCLI):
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
            parser_class=_Parser,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            args=arguments,
            run=run,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(Checkpointer, "checkpoints", skip={"dirpath"})
        next(action for action in parser._actions if action.dest == _CALLBACKS).__class__ = _CallbackOption

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            super().parse_arguments(parser, args)
        except _ParserError as error:
            raise UserError(short_message(str(error), lambda: _known_options(parser))) from error

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except (ValueError, TypeError) as error:
            # jsonargparse wraps what a constructor raises in layers of its own.
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, UserError):
                cause = cause.__cause__ or cause.__context__
            if cause is None and not _is_from_lightning(error):
                raise
            raise UserError(str(cause or error)) from error


class PartsCLI(RecipeCLI):
    """Only the module and the data module, so that a GPU's recipe can be read without one."""

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        return None


def _is_from_lightning(error: BaseException) -> bool:
    """Return whether one of Lightning's own constructors refused its options. A bug in others keeps its traceback."""
    while error.__cause__ is not None:
        error = error.__cause__
    modules = [frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(error.__traceback__)]
    return all(
        name.startswith(("lightning.", "lightning_utilities.", "jsonargparse.", __package__)) for name in modules
    )


def _shipped_and_registered() -> list[Any]:
    public = [getattr(lightning_lm, name) for name in lightning_lm.__all__ if name.endswith("Module")]
    return [*public, *(getattr(callbacks, name) for name in callbacks.__all__), *registry.registered_classes()]


def _known_options(parser: LightningArgumentParser) -> set[str]:
    subparsers = parser._subcommands_action._name_parser_map.values() if parser._subcommands_action else [parser]
    known = {action.dest for subparser in subparsers for action in subparser._actions}
    classes = [*_shipped_and_registered(), *registry.imported_classes()]
    for prefix, base in (("model", BaseModule), ("data", BaseDataModule), (_CALLBACKS, Callback)):
        for kind in classes:
            # The command line adds these two itself, and they take no option under `trainer.callbacks`.
            if isinstance(kind, type) and issubclass(kind, base) and kind not in (Checkpointer, RunRecorder):
                known |= {f"{prefix}.{name}" for name in _arguments(kind)}
    return known


def _arguments(kind: type) -> set[str]:
    """The constructor's, and those of its bases that it passes on."""
    names: set[str] = set()
    for base in kind.__mro__[:-1]:
        parameters = inspect.signature(base.__init__).parameters  # type: ignore[misc]
        names |= set(parameters)
        if "kwargs" not in parameters:
            break
    return names - {"self", "args", "kwargs"}
