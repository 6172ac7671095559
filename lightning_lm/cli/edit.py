"""`lightning-lm edit`."""

import argparse
from pathlib import Path

from lightning_lm.cli.main import add_run_arguments, command_parser
from lightning_lm.cli.runs import add_moved_model_arguments, quiet_libraries
from lightning_lm.errors import UserError
from lightning_lm.runs.lookup import RUNS, find_run


def main(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    add_run_arguments(parser, "MODEL", "a Hugging Face name, the path of a model, or a trained editor's run or export")
    _add_arguments(parser)
    add_moved_model_arguments(parser)
    options = vars(parser.parse_args(arguments))
    del options["imports"]
    single = {name: (options.pop(name) or "").strip() for name in ("prompt", "target", "subject", "ground_truth")}
    if any(single.values()) if options["edits"] else not (single["prompt"] and single["target"]):
        raise UserError("Expected both --prompt and --target, or else --edits FILE.")
    options["edits"] = options["edits"] or [single]
    options["settings"] = dict(options["settings"] or ())
    model = options.pop("run")
    if options["method"] in (None, "mend"):
        model = _editors_run(model) or model

    from lightning_lm.api.edit import edit

    quiet_libraries()
    edit(model, **{name: value for name, value in options.items() if value is not None})


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--edits", metavar="FILE", help="rows with prompt, target and subject, or any format of the editor's data")
    add("--prompt", metavar="TEXT", help="for a single edit, such as 'The capital of France is'")
    add("--target", metavar="TEXT", help="what should follow it")
    add("--subject", metavar="TEXT", help="the words of the prompt that it is about, for memit, alphaedit and rome")
    add("--ground-truth", metavar="TEXT", help="its true answer, for the efficacy score")
    add("--to", type=Path, metavar="DIR", help="save the edited model and its scores to a new or empty folder")

    add = parser.add_argument_group("the method").add_argument
    methods = ["memit", "alphaedit", "rome", "finetune", "mend"]
    add("--method", type=str.casefold, choices=methods, help="default: an editor's own, or else memit")
    add("--set", dest="settings", type=_setting, action="append", metavar="NAME=VALUE", help="one of its settings")
    add("--batch-size", type=int, metavar="N", help="make N edits at a time (default: all at once)")
    add("--sequential", dest="batch_size", action="store_const", const=1, help="make them one after another")
    add("--layers", type=_layers, metavar="A,B", help="counted from 0 (default: up to five, a third of the way up)")
    add("--trace", nargs="?", const="builtin:facts", metavar="FACTS", help="choose the layers by causal tracing")
    add("--corpus", metavar="SOURCE", help="ordinary text, for the statistics and the damage (default: the model's)")
    add("--column", help="the corpus's column of text")
    add("--seed", type=int)

    add = parser.add_argument_group("the damage").add_argument
    add("--max-loss-rise", type=float, metavar="NATS", help="refuse a model whose loss rises more (default: 0.5)")
    add("--length", type=int, help="the tokens of each free continuation (default: 12)")
    add("--tasks", metavar="A,B", help="compare before and after on these, as `evaluate --against` does")
    add("--include-path", metavar="DIR", help="a folder of more tasks")
    add("--shots", type=int, help="solved examples before each task's questions")
    add("--limit", type=int, metavar="N", help="ask only the first N questions of each task")
    add("--chat", action="store_true", help="put the tasks' prompts into the model's chat template")
    add("--allow-code", action="store_true", help="let a task run its own code, or the model's")

    add = parser.add_argument_group("for a model that is no run").add_argument
    add("--revision")
    add("--dtype", choices=["float32", "bfloat16", "float16"])


def _setting(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name.strip().replace("-", "_"), float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r}: expected a name and a number, such as steps=20") from None


def _layers(text: str) -> list[int]:
    try:
        return [int(number) for number in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r}: expected numbers, such as 3,4,5") from None


def _editors_run(name: str) -> str | None:
    """An editor's run, unlike any other MODEL, may be named by a part of its name."""
    if Path(name).exists() or not any(name in run.name and any(run.glob("checkpoints/*")) for run in RUNS.glob("*")):
        return None
    run = find_run(name)
    if not run.record().get("module", "").endswith("EditingModule"):
        return None
    print(f"The editor is that of {run.path}.")
    return str(run.path)
