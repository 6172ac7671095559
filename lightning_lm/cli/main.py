"""`lightning-lm`: finds the command, and prints a user's mistake without a traceback. Imports nothing heavy."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from lightning_lm import __version__
from lightning_lm.cli.imports import add_import_argument, import_named
from lightning_lm.errors import DiskFullError, UserError, lack_of_room, suggest

# Each command's module, which has `main(command, arguments)`, and its line of help.
COMMANDS = {
    "fit": ("trainer", "train a recipe: fit -c RECIPE [--key value]"),
    "sweep": ("sweep", "train a recipe for each of some settings: sweep -c RECIPE --grid KEY=A,B --to DIR"),
    "validate": ("trainer", "measure a run or a pretrained model on the validation data"),
    "test": ("trainer", "the same on the test data"),
    "predict": ("trainer", "write the workflow's output for a file"),
    "estimate": ("estimate", "the memory of each GPU, before queueing: estimate -c RECIPE --devices N"),
    "recipes": ("recipes", "list the shipped recipes"),
    "generate": ("generate", "sample from a finished run"),
    "score": ("score", "score a file's tokens, or answers, with a trained distance head"),
    "calibrate": ("calibrate", "find the threshold at which a distance head withholds answers"),
    "import-shards": ("import_shards", "make a distance head's store from the original tools' shards"),
    "edit": ("edit", "change facts in a model, and measure the damage"),
    "evaluate": ("evaluate", "measure a model or a run on any task, or compare two"),
    "audit": ("audit", "which of your documents has a model memorized?"),
    "mmlu": ("mmlu", "measure a model or a run on MMLU"),
    "export": ("export", "write a run's weights and tokenizer for from_pretrained"),
    "prune": ("prune", "delete old checkpoints in a tree of runs"),
    "coord-check": ("coord_check", "check that muP keeps activations flat across widths"),
    "report": ("report", "rebuild a run's page, or compare several runs on a page or in a table"),
}
_RUN_HELP = "a run folder, a checkpoint, or a part of one run's name"


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if command.startswith("-"):
            _overview().parse_args([command, *rest])
        if command not in COMMANDS:
            raise UserError(f"There is no command {command!r}.{suggest(command, COMMANDS)} See `lightning-lm --help`.")
        others = import_named(rest)
        rest = rest if command == "sweep" else others  # A sweep hands its imports on to each point.
        importlib.import_module(f"lightning_lm.cli.{COMMANDS[command][0]}").main(command, rest)
    except Exception as error:
        message = _message(error)
        if message is None:
            raise
        print(f"lightning-lm: error: {message}", file=sys.stderr)
        return 1
    return 0


def _message(error: Exception) -> str | None:
    """Return the line for an error that the user can fix, and None for a bug, which keeps its traceback."""
    reason = lack_of_room(error)
    if reason is None:
        return str(error) if isinstance(error, UserError | OSError) else None
    # The innermost write knows the file, and the errors around it may blame something else.
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, DiskFullError):
        cause = cause.__cause__ or cause.__context__
    return str(cause or DiskFullError(getattr(error, "filename", None) or "a file", reason))


def command_parser(command: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"lightning-lm {command}", description=COMMANDS[command][1], allow_abbrev=False)


def add_run_arguments(parser: argparse.ArgumentParser, name: str = "RUN", meaning: str = _RUN_HELP) -> None:
    """For a command that loads a trained model."""
    parser.add_argument("run", metavar=name, help=meaning)
    parser.add_argument("--no-ema", dest="ema", action="store_false", help="take the weights, and not their average")
    parser.add_argument("--trust-remote-code", action="store_true", help="let a hub model run its own code")
    add_import_argument(parser)


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lightning-lm",
        usage="lightning-lm COMMAND ...",
        description="Language-model experiments on PyTorch Lightning.\n\ncommands:\n"
        + "\n".join(f"  {name:<14} {line}" for name, (_, line) in COMMANDS.items()),
        epilog="Start with: lightning-lm fit -c memorization/quickstart\n"
        "Every command takes --import MODULE, for a workflow of your own.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    return parser
