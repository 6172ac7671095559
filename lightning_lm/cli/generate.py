"""`lightning-lm generate`."""

from lightning_lm.cli.main import add_run_arguments, command_parser
from lightning_lm.cli.runs import load_module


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
    options = parser.parse_args(arguments)

    from lightning_lm.models.decoding import Sampling

    sampling = Sampling(options.temperature, options.top_k, options.top_p)
    module = load_module(options, "generate")
    print("\n\n".join(module.generate(options.prompt, options.count, options.length, sampling, options.seed)))
