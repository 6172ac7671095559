"""`lightning-lm generate --defer-share`: the texts go to standard output, and their cost to standard error."""

import argparse
import sys
from typing import Any

from rich.console import Console
from rich.text import Text

from lightning_lm.report.tasks import as_text
from lightning_lm.report.wording import printable
from lightning_lm.workflows.distance_head.decisions.cost import cost_table

_OF_LARGE = "black on rgb(255,190,110)"


def generate_deferring(module: Any, options: argparse.Namespace, sampling: Any) -> None:
    costs: Any = {} if options.compare else None
    texts = module.defer(
        options.prompt, options.defer_share, options.count, options.length, sampling, options.seed, costs
    )
    if sys.stdout.isatty():
        console = Console(highlight=False)
        console.print("The large model wrote what is ", Text("orange", _OF_LARGE), ".", sep="")
        for written in texts:
            pieces = zip(map(printable, written.pieces), written.by_large, strict=True)
            spans = [(piece, _OF_LARGE if is_large else "") for piece, is_large in pieces]
            console.print(Text.assemble("\n", (printable(options.prompt), "dim"), *spans))
    else:
        print("\n\n".join(options.prompt + "".join(written.pieces) for written in texts))
    deferred, total = sum(sum(written.by_large) for written in texts), sum(len(written.tokens) for written in texts)
    print(
        f"\nThe large model wrote {deferred:,} of {total:,} tokens ({deferred / max(total, 1):.0%}).", file=sys.stderr
    )
    if costs:
        print(as_text(cost_table(costs)), file=sys.stderr)
