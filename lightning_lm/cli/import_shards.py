"""`lightning-lm import-shards`."""

import shlex

from lightning_lm.cli.main import command_parser


def main(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    for role in ("small", "large"):
        parser.add_argument(f"{role}_shards", metavar=role.upper(), help=f"the {role} model's folder of shards")
        parser.add_argument(f"--{role}-model", required=True, help="the Hugging Face model that made them")
        parser.add_argument(f"--{role}-revision")
    parser.add_argument("--to", required=True, metavar="DIR", help="a new or empty folder, for the store")
    parser.add_argument("--filter", dest="filter_file", metavar="FILE", help="a filter.pickle")
    parser.add_argument("--prompts", metavar="FILE", help="the JSON file of texts that the shards were made from")
    parser.add_argument("--top-k", type=int, help="also store the large model's most likely tokens")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(arguments)

    from lightning_lm import import_shards

    import_shards(**vars(options))
    words = ["lightning-lm", "fit", "-c", "distance_head/quickstart", "--data.train", options.to]
    for name in ("small_model", "large_model", "small_revision", "large_revision", "top_k"):
        if (value := getattr(options, name)) is not None:
            words += [f"--data.{name}", str(value)]
    print(f"Wrote a store. Train on it with: {shlex.join(words)}")
