"""`lightning-lm score`."""

import argparse
import datetime
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from lightning_lm.capabilities import ScoresTokens
from lightning_lm.cli.calibrate import add_answer_arguments, answer_options
from lightning_lm.cli.main import add_run_arguments, command_parser
from lightning_lm.cli.runs import add_moved_model_arguments, load_module, quiet_libraries
from lightning_lm.data.reader import read_texts
from lightning_lm.data.sources import Source, resolve_source
from lightning_lm.errors import UserError
from lightning_lm.runs.folder import write_json_lines
from lightning_lm.runs.lookup import RUNS
from lightning_lm.runs.ownership import has_rows_with, require_own_output

_COLUMNS = ("document", "position", "token", "entropy", "score")
_ANSWER_COLUMNS = ("prompt", "answer", "score", "probe_mean", "sequence_probability")


def main(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    add_run_arguments(parser)
    parser.add_argument("file", metavar="FILE", help="a line a document, or any other data source")
    parser.add_argument("--column", help="of a table, the column that holds the documents")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write JSON Lines, a row for each token or answer")
    answers = parser.add_argument_group("answers", "A table with prompt, and answer or reference, has a row for each.")
    answers.add_argument("--answers", action="store_true", help="write and score an answer to each of FILE's prompts")
    answers.add_argument("--to", type=Path, metavar="DIR", help="the run folder (default with references: in runs/)")
    answers.add_argument("--no-large", dest="ask_large", action="store_false", help="do not ask the large model too")
    add_answer_arguments(answers)
    add_moved_model_arguments(parser)
    options = parser.parse_args(arguments)
    source = resolve_source(options.file, "FILE")
    if options.output:
        if options.output.exists() and any(options.output.samefile(file.path) for file in source.files):
            raise UserError(f"--output {options.output} is an input. Name a new file.")
        require_own_output(options.output, _is_file_of_scores, "a file of scores")
    if _asks_for_answers(options, source):
        return _score_answers(options, source)
    return _score_tokens(options, source)


def _is_file_of_scores(file: Path) -> bool:
    return has_rows_with(_COLUMNS)(file) or has_rows_with(_ANSWER_COLUMNS, exactly=False)(file)


def _asks_for_answers(options: argparse.Namespace, source: Source) -> bool:
    from lightning_lm.workflows.distance_head.decisions.prompt_files import holds_answers

    is_asked = options.answers or options.to or options.answer_length is not None or options.until
    if is_asked and options.column:
        raise UserError("--column names documents, and answers are for the column prompt. Leave one of them out.")
    return bool(is_asked) or (not options.column and holds_answers(source))


def _score_answers(options: argparse.Namespace, source: Source) -> None:
    from lightning_lm.api.answers import score_answers
    from lightning_lm.workflows.distance_head.decisions.prompt_files import read_prompts

    quiet_libraries()
    to = options.to
    if to is None and read_prompts(source)[0][0].is_judged:
        to = RUNS / f"score-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    rows = score_answers(options.run, options.file, to, ask_large=options.ask_large, **answer_options(options))
    if options.output:
        write_json_lines(options.output, rows)
        print(f"Wrote {len(rows):,} answers to {options.output}")
    elif not sys.stdout.isatty():
        sys.stdout.writelines(json.dumps(row) + "\n" for row in rows)
    elif to is None:
        for row in rows:
            verdict = {True: "accepted  ", False: "withheld  ", None: ""}[row.get("accepted")]
            print(f"{row['score']:9.3f}  {verdict}{row['prompt'][-40:]!r} → {row['answer']!r}")


def _score_tokens(options: argparse.Namespace, source: Source) -> None:
    counts = Counter(bool(text) for text in read_texts(source, options.column))  # A bad row is found before the work.
    if not counts[True]:
        raise UserError(f"{options.file} has no text to score: expected a document on each line.")
    module = load_module(options, ScoresTokens)
    scored: set[int] = set()

    def rows() -> Iterator[dict[str, Any]]:
        texts, is_shown = read_texts(source, options.column), not options.output and sys.stdout.isatty()
        bar = tqdm(texts, "Scoring", counts.total(), leave=False, unit="document", delay=2, disable=is_shown)
        for row in module.stream_scores(enumerate(bar)):
            scored.add(row["document"])
            yield row

    if options.output:
        write_json_lines(options.output, rows())
        print(f"Wrote the tokens of {len(scored):,} documents to {options.output}")
    elif sys.stdout.isatty():
        _print_coloured(rows(), read_texts(source, options.column), *module.score_range)
    else:
        sys.stdout.writelines(json.dumps(row) + "\n" for row in rows())
    for count, what in ((counts[False], "are empty"), (counts[True] - len(scored), "have nothing to predict")):
        if count:
            print(f"Skipped {count:,} documents that {what}.", file=sys.stderr)


def _print_coloured(rows: Iterable[dict[str, Any]], texts: Iterable[str], low: float, high: float) -> None:
    from rich.console import Console
    from rich.text import Text

    from lightning_lm.report.wording import printable

    console = Console()
    console.print(f"White is a score of {low:.3g} or less, and orange one of {high:.3g} or more.", highlight=False)
    numbered = enumerate(texts)
    for number, tokens in groupby(rows, itemgetter("document")):
        document, text = list(tokens), next(text for at, text in numbered if at == number)
        # The first token is read and not predicted, so it has no colour.
        line = Text(printable(text[: max(len(text) - sum(len(row["token"]) for row in document), 0)]))
        for row in document:
            heat = min(max((row["score"] - low) / (high - low), 0), 1)
            line.append(printable(row["token"]), f"black on rgb(255,{255 - int(125 * heat)},{255 - int(215 * heat)})")
        console.print(line)
