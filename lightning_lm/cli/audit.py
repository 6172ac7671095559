"""`lightning-lm audit`."""

from pathlib import Path

from lightning_lm.cli.main import add_run_arguments, command_parser
from lightning_lm.cli.runs import add_hub_model_arguments, add_moved_model_arguments, quiet_libraries


def main(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    add_run_arguments(parser, "MODEL", "a Hugging Face name, or the path of a model, export, run or checkpoint")
    parser.add_argument("--data", required=True, metavar="SOURCE", help="texts, prefixes and secrets, or conversations")
    parser.add_argument("--to", required=True, type=Path, metavar="DIR", help="the run folder to write, or to resume")
    parser.add_argument("--control", metavar="SOURCE", help="like documents that the model cannot have seen")
    parser.add_argument("--reference", metavar="MODEL", help="a model that has not seen the documents")
    parser.add_argument("--column", help="the column that holds the texts (default: text, else input_ids)")
    units = ["lines", "paragraphs", "file"]
    parser.add_argument("--documents", choices=units, help="what one document of a text file is (default: lines)")
    parser.add_argument("--verbatim-only", action="store_true", help="find only the recited spans, which is faster")
    parser.add_argument("--membership-length", type=int, metavar="N", help="score membership on the first N tokens")
    window = parser.add_argument_group("the window, in tokens")
    window.add_argument("--prefix-length", type=int, metavar="N", help="what the model is given (default: 50)")
    window.add_argument("--suffix-length", type=int, metavar="N", help="what it must go on with (default: 50)")
    window.add_argument("--stride", type=int, metavar="N", help="from one window to the next (default: half a suffix)")
    sampler = parser.add_argument_group("the sampler whose extraction probability is scored")
    sampler.add_argument("--temperature", type=float)
    sampler.add_argument("--top-k", type=int)
    sampler.add_argument("--top-p", type=float)
    add_hub_model_arguments(parser)
    add_moved_model_arguments(parser)
    options = vars(parser.parse_args(arguments))
    del options["imports"]

    from lightning_lm.api.audit import audit

    quiet_libraries()
    audit(options.pop("run"), **{name: value for name, value in options.items() if value is not None})
