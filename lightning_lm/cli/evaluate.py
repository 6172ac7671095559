"""`lightning-lm evaluate`."""

import datetime
import re
from pathlib import Path

from lightning_lm.cli.main import add_run_arguments, command_parser
from lightning_lm.cli.runs import add_hub_model_arguments, add_moved_model_arguments, quiet_libraries
from lightning_lm.runs.lookup import RUNS


def main(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    add_run_arguments(parser, "MODEL", "a Hugging Face name, or the path of a model, export, run or checkpoint")
    tasks = "names of lm-evaluation-harness's tasks, or files of your own questions"
    parser.add_argument("--tasks", required=True, metavar="A,B", help=tasks)
    parser.add_argument("--to", type=Path, metavar="DIR", help="the run folder to write (default: a new one in runs/)")
    parser.add_argument("--against", metavar="MODEL", help="another model, to give each paired difference from")
    parser.add_argument("--include-path", metavar="DIR", help="a folder of more tasks in the harness's YAML")
    parser.add_argument("--shots", type=int, help="solved examples before a question (default: the task's, or none)")
    parser.add_argument("--limit", type=int, metavar="N", help="ask only the first N questions of each task")
    parser.add_argument("--chat", action="store_true", help="put the prompts into the model's chat template")
    parser.add_argument("--answer-length", type=int, help="the most tokens of a written answer")
    parser.add_argument("--max-length", type=int, help="the most tokens that the model reads (default: its limit)")
    parser.add_argument("--allow-code", action="store_true", help="let a task run its own code, or the model's")
    parser.add_argument("--seed", type=int, default=1234, help="chooses the examples (default: the harness's seed)")
    add_hub_model_arguments(parser)
    add_moved_model_arguments(parser)
    options = vars(parser.parse_args(arguments))
    del options["imports"]
    model = options.pop("run")
    name = re.sub(r"[^\w.-]+", "_", Path(model).name)
    to = options.pop("to") or RUNS / f"evaluate-{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"

    from lightning_lm.api.evaluate import evaluate

    quiet_libraries()
    evaluate(model, to=to, **{name: value for name, value in options.items() if value is not None})
