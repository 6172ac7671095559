"""Every private name of jsonargparse, and of Lightning's command line, that the commands use.

Each docstring says what the public interface lacks. `tests/cli/test_internals.py` fails when one of the names goes.
"""

import math
import pkgutil
from typing import Any, NoReturn

from jsonargparse._typehints import ActionTypeHint
from lightning.pytorch.callbacks import RichProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lightning_lm.arguments import constructor_arguments
from lightning_lm.errors import UserError
from lightning_lm.training.progress import total_steps

CALLBACKS = "trainer.callbacks"


class ParserError(UserError):
    pass


class Parser(LightningArgumentParser):
    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """No abbreviations: a mistyped option must not pass for another."""
        return []

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """Without the pages of usage. Each class has a parser of its own, so this can be one layer of several."""
        raise ParserError(message) from ex


class _CallbackOption(ActionTypeHint):
    """`--trainer.callbacks.X` is for the last callback or, if that takes no X, for the one that does."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        _, config, _, option = args
        name = option.removeprefix(f"--{CALLBACKS}.").removeprefix("init_args.").partition(".")[0].rstrip("+")
        listed = config.get(CALLBACKS)
        listed = listed if isinstance(listed, list) else []
        classes = [pkgutil.resolve_name(one["class_path"]) for one in listed]
        takers = [at for at, kind in enumerate(classes) if name in constructor_arguments(kind)]
        if not takers or takers[-1] == len(listed) - 1:
            return super().__call__(*args, **kwargs)
        if len(takers) > 1:
            names = " and ".join(listed[at]["class_path"].rpartition(".")[2] for at in takers)
            raise UserError(f"{option} could be meant for {names}. Set it in a recipe, under the one that you mean.")
        listed.append(listed.pop(takers[0]))
        super().__call__(*args, **kwargs)
        listed = config[CALLBACKS]
        listed.insert(takers[0], listed.pop())
        return None


class ExtensibleCLI(LightningCLI):
    def further_callbacks(self, config: dict[str, Any]) -> list[Any]:
        """Return callbacks to add to a Trainer with these settings. `trainer_defaults` cannot depend on them."""
        return []

    def _instantiate_trainer(self, config: dict[str, Any], callbacks: list[Any]) -> Any:
        return super()._instantiate_trainer(config, [*callbacks, *self.further_callbacks(config)])

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint's hyper-parameters silently beat the command line."""

    def parser_of(self, command: str) -> LightningArgumentParser:
        """Return a command's own parser, which alone can write its options as a recipe."""
        return self._parser(command)


class StepProgressBar(RichProgressBar):
    """Lightning's bar covers one epoch, whatever `max_steps` is. This adds one for the run, with the time left."""

    _run_bar: Any = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        steps, self._run_bar = total_steps(trainer), None
        if self.progress is not None and self.is_enabled and 0 < steps < math.inf:
            self._run_bar = self.progress.add_task("All steps", total=steps, completed=trainer.global_step)

    def on_train_batch_end(self, trainer: Any, *arguments: Any, **options: Any) -> None:
        if self.progress is not None and self._run_bar in self.progress.task_ids:
            self.progress.update(self._run_bar, completed=trainer.global_step)
        super().on_train_batch_end(trainer, *arguments, **options)

    def _get_train_description(self, current_epoch: int) -> str:
        """Lightning's own reads "Epoch 3/-2" in a run that is limited by steps."""
        return super()._get_train_description(current_epoch).replace("/-2", "")

    def get_metrics(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        """A narrow terminal wraps a name at a space, and would otherwise cut it short."""
        return {name.replace("/", " "): value for name, value in super().get_metrics(*arguments, **options).items()}


def route_callback_options(parser: LightningArgumentParser) -> None:
    """jsonargparse sends a nested option to a list's last item, and takes no other action for an existing option."""
    next(action for action in parser._actions if action.dest == CALLBACKS).__class__ = _CallbackOption


def option_names(parser: LightningArgumentParser) -> set[str]:
    """Return the options of every command. A parser has no public list of them."""
    subparsers = parser._subcommands_action._name_parser_map.values() if parser._subcommands_action else [parser]
    return {action.dest for subparser in subparsers for action in subparser._actions}
