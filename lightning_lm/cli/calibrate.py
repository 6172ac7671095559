"""`lightning-lm calibrate`."""

import argparse
from typing import Any

from lightning_lm.cli.main import add_run_arguments, command_parser
from lightning_lm.cli.runs import add_moved_model_arguments, moved_models, quiet_libraries


def main(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    add_run_arguments(parser)
    parser.add_argument("--data", required=True, metavar="SOURCE", help="a table with the columns prompt and reference")
    parser.add_argument(
        "--risk", required=True, type=float, help="the greatest share of accepted answers that is wrong"
    )
    parser.add_argument("--confidence", type=float, default=0.95, help="the chance that this holds (default: 0.95)")
    parser.add_argument("--score", default="probe", help="probe (default), sequence_probability or mean_entropy")
    add_answer_arguments(parser)
    add_moved_model_arguments(parser)
    options = parser.parse_args(arguments)

    from lightning_lm.api.answers import calibrate

    quiet_libraries()
    settings = {"confidence": options.confidence, "score": options.score, **answer_options(options)}
    print(calibrate(options.run, options.data, options.risk, **settings))


def add_answer_arguments(parser: Any) -> None:
    parser.add_argument(
        "--answer-length", type=int, help="the most tokens of a written answer (default: the threshold's, or 32)"
    )
    parser.add_argument(
        "--until",
        action="append",
        metavar="TEXT",
        help="ends a written answer; may be repeated (default: the threshold's, or \\n)",
    )


def answer_options(options: argparse.Namespace) -> dict[str, Any]:
    until = options.until and [text.replace("\\n", "\n") for text in options.until]
    loading = {"ema": options.ema, "trust_remote_code": options.trust_remote_code, **moved_models(options)}
    return {"answer_length": options.answer_length, "until": until, **loading}
