"""`lightning-lm generate`."""

import sys
from contextlib import ExitStack
from dataclasses import replace

from rich.live import Live
from rich.text import Text

from lightning_lm.cli.main import add_run_arguments, command_parser
from lightning_lm.cli.runs import load_module

_DIFFUSION_OPTIONS = ("name", "steps", "threshold", "remask", "stride")


def main(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    add_run_arguments(parser)
    parser.add_argument("--prompt", default="", help="the text to continue")
    parser.add_argument("--count", type=int, default=1, help="how many samples")
    parser.add_argument("--length", type=int, help="the most tokens to add")
    parser.add_argument("--temperature", type=float, default=1.0, help="0 is greedy (default: 1)")
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    diffusion = parser.add_argument_group("masked diffusion", "Each [MASK] in the prompt is one token to fill in.")
    diffusion.add_argument("--sampler", dest="name", help="ancestral, first_hitting, confidence, remasking or analytic")
    diffusion.add_argument("--steps", type=int, help="steps in time, or passes of the confidence sampler")
    diffusion.add_argument("--threshold", type=float, help="confidence: reveal every token at least this likely")
    diffusion.add_argument("--remask", type=float, help="remasking: the cap on a token's chance to be masked again")
    diffusion.add_argument("--stride", type=int, help="tokens that each further window adds to a long text")
    options = parser.parse_args(arguments)
    given = {name: value for name in _DIFFUSION_OPTIONS if (value := getattr(options, name)) is not None}

    from lightning_lm.models.decoding import Sampling

    sampling = Sampling(options.temperature, options.top_k, options.top_p)
    module = load_module(options, "fill_continuations" if given else "generate")
    with ExitStack() as stack:
        if hasattr(module, "sampler"):
            if replace(module.sampler, sampling=sampling, **given).changes_law:
                print("These settings change the law: the samples are not the model's own.", file=sys.stderr)
            if sys.stdout.isatty():
                live = stack.enter_context(Live(transient=True, refresh_per_second=20))
                given["watch"] = lambda texts: live.update(Text("\n\n".join(texts)))
        samples = module.generate(options.prompt, options.count, options.length, sampling, options.seed, **given)
    print("\n\n".join(samples))
