"""`lightning-lm generate`."""

import sys
from contextlib import ExitStack
from pathlib import Path

from rich.live import Live
from rich.text import Text

from lightning_lm.capabilities import CallsTools, Defers, Denoises, Generates
from lightning_lm.cli.generate_images import generate_images
from lightning_lm.cli.main import add_run_arguments, command_parser
from lightning_lm.cli.runs import add_moved_model_arguments, load_module, require_capability
from lightning_lm.errors import UserError
from lightning_lm.files import require_free_folder

_DIFFUSION_OPTIONS = ("sampler", "steps", "threshold", "remask", "stride", "guidance", "guidance_schedule")


def main(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    add_run_arguments(parser)
    parser.add_argument("--prompt", default="", help="the text to continue, answer or draw")
    parser.add_argument("--count", type=int, default=1, help="how many samples")
    parser.add_argument("--length", type=int, help="the most tokens to add")
    parser.add_argument(
        "--temperature", type=float, help="0 is greedy (default: 1; a caption with no sampling option is greedy)"
    )
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tools", type=Path, metavar="FILE", help="instruction tuning: JSON of the tools to offer")
    diffusion = parser.add_argument_group("masked diffusion", "Each [MASK] in the prompt is one token to fill in.")
    diffusion.add_argument("--sampler", help="ancestral, first_hitting, confidence, remasking or analytic")
    diffusion.add_argument("--steps", type=int, help="steps in time, or passes of the confidence sampler")
    diffusion.add_argument("--threshold", type=float, help="confidence: reveal every token at least this likely")
    diffusion.add_argument("--remask", type=float, help="remasking: the cap on a token's chance to be masked again")
    diffusion.add_argument("--stride", type=int, help="tokens that each further window adds to a long text")
    diffusion.add_argument("--guidance", type=float, help="how far to lean away from what it would write unprompted")
    diffusion.add_argument("--guidance-schedule", choices=["constant", "linear"], help="linear is g(1 − t)")
    images = parser.add_argument_group(
        "text and images",
        "With neither --prompt nor --image, it draws pairs. In a prompt, each <image> is the next --image or else one "
        "to draw, and <text> is a text to write.",
    )
    images.add_argument("--output", type=Path, metavar="DIR", help="a new or empty folder, for the pictures")
    images.add_argument(
        "--image", type=Path, action="append", metavar="FILE", help="caption it, or answer --prompt about it"
    )
    images.add_argument("--mask", type=Path, metavar="FILE", help="repaint --image where this is white")
    deferral = parser.add_argument_group("distance head")
    deferral.add_argument("--defer-share", type=float, metavar="S", help="the share of tokens for the large model")
    deferral.add_argument(
        "--no-compare", dest="compare", action="store_false", help="do not run the large model alone, for the costs"
    )
    add_moved_model_arguments(parser)
    options = parser.parse_args(arguments)
    if options.mask and not options.image:
        raise UserError("--mask needs the picture to repaint. Give --image too.")
    if options.output:
        require_free_folder(options.output)
    given = {name: value for name in _DIFFUSION_OPTIONS if (value := getattr(options, name)) is not None}

    from lightning_lm.models.decoding import Sampling

    chosen = {
        name: value for name in ("temperature", "top_k", "top_p") if (value := getattr(options, name)) is not None
    }
    sampling, for_images = Sampling(**chosen), options.image or options.output
    capability: type = CallsTools if options.tools else Generates
    if given or for_images:
        capability = Denoises
    module = load_module(options, capability if options.defer_share is None else Defers)
    require_capability(type(module), capability, repr(options.run))
    if options.defer_share is not None:
        from lightning_lm.cli.generate_deferring import generate_deferring

        return generate_deferring(module, options, sampling)
    if options.tools:
        require_capability(type(module), CallsTools, repr(options.run))
        given["tools"] = options.tools.read_bytes().decode("utf-8-sig")
    # A causal model that has learned images still continues a plain prompt.
    writes_text = getattr(module, "diffusion_block", None) and not for_images and "<text>" not in options.prompt
    if isinstance(module, Denoises) and getattr(module, "images", None) and not writes_text:
        return generate_images(module, options, given | ({"sampling": sampling} if chosen else {}))
    if for_images:
        raise UserError(
            f"{options.run!r} is a model of text alone, which prints its samples. Leave --image and --output out."
        )
    if isinstance(module, Defers) and not chosen:  # With a threshold it is greedy, unless it is told otherwise.
        return print("\n\n".join(module.generate(options.prompt, options.count, options.length, None, options.seed)))  # type: ignore[arg-type]
    with ExitStack() as stack:
        if isinstance(module, Denoises):
            if module.sampler_with(sampling, **given).changes_distribution:
                print(
                    "These options change the sampling distribution: the samples are not the model's own.",
                    file=sys.stderr,
                )
            if sys.stdout.isatty():
                live = stack.enter_context(Live(transient=True, refresh_per_second=20))
                given["watch"] = lambda texts: live.update(Text("\n\n".join(texts)))
        samples = module.generate(options.prompt, options.count, options.length, sampling, options.seed, **given)
    print("\n\n".join(samples))
