"""`lightning-lm edit`."""

from collections import Counter
from pathlib import Path
from statistics import fmean

from lightning_lm.capabilities import Edits
from lightning_lm.cli.main import add_run_arguments, command_parser
from lightning_lm.cli.runs import add_moved_model_arguments, load_module
from lightning_lm.data.sources import resolve_source
from lightning_lm.errors import UserError
from lightning_lm.files import require_free_folder
from lightning_lm.workflows.editing.records import Record, read_records

_MOST_SHOWN = 10


def main(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    add_run_arguments(parser)
    add_moved_model_arguments(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="such as 'The capital of France is'")
    parser.add_argument("--target", metavar="TEXT", help="what should follow it")
    parser.add_argument(
        "--edits", metavar="FILE", help="many at once: rows with prompt and target, or any training format"
    )
    parser.add_argument("--sequential", action="store_true", help="make them one after another")
    parser.add_argument("--length", type=int, default=12, help="the most tokens of each continuation that is shown")
    parser.add_argument("--to", type=Path, metavar="DIR", help="save the edited model to a new or empty folder")
    options = parser.parse_args(arguments)
    single = [(text or "").strip() for text in (options.prompt, options.target)]
    if any(single) if options.edits else not all(single):
        raise UserError("Expected both --prompt and --target, or else --edits FILE.")
    records = (
        read_records(resolve_source(options.edits, "--edits"), Counter())
        if options.edits
        else [Record("The edit", single[0], single[1])]
    )
    if options.to:
        require_free_folder(options.to)
    module = load_module(options, Edits)

    def ask() -> list[dict]:
        lengths = [options.length] * _MOST_SHOWN + [1] * len(records)
        return [module.ask(one.prompt, one.target, length) for one, length in zip(records, lengths, strict=False)]

    with module.edit(records, sequential=options.sequential):
        after = ask()
        if options.to:
            module.save_edited(options.to)
    before = ask()
    for record, *answers in zip(records[:_MOST_SHOWN], before, after, strict=False):
        print(f"{record.prompt!r} → {record.target!r}")
        for when, answer in zip(("before:", "after: "), answers, strict=True):
            print(f"  {when} p(target) = {answer['probability']:<9.3g} {answer['continuation']!r}")
    if len(records) > 1:
        shares = [fmean(answer["holds"] for answer in answers) for answers in (after, before)]
        print(f"{shares[0]:.1%} of {len(records):,} edits hold, against {shares[1]:.1%} before.")
    elif not after[0]["holds"]:
        print("The edit does not hold: greedy decoding does not give the target.")
    if options.to:
        print(f"Saved the edited model to {options.to}")
