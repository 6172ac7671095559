"""`lightning-lm mmlu`."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from lightning_lm.capabilities import HasLanguageModel
from lightning_lm.cli.main import add_run_arguments, command_parser
from lightning_lm.cli.runs import add_hub_model_arguments, add_moved_model_arguments, load_module
from lightning_lm.errors import UserError
from lightning_lm.runs.folder import write_json_lines
from lightning_lm.runs.ownership import has_rows_with, require_own_output

_COLUMNS = ("subject", "index", "answer", "prediction", "loglikelihoods", "shots")


def main(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    add_run_arguments(parser, "MODEL_OR_RUN", "a Hugging Face name, or the path of a model, export, run or checkpoint")
    parser.add_argument("--data", default="hf:cais/mmlu", metavar="SOURCE", help="the original folder, or the hub's")
    parser.add_argument(
        "--subjects", type=lambda text: [name for name in text.split(",") if name.strip()], metavar="A,B"
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help="write JSON Lines, a row for each question")
    parser.add_argument("--sample-size", type=int, help="a seeded sample of this many questions")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--split", choices=["test", "val"], default="test")
    parser.add_argument("--shots", type=int, default=5)
    parser.add_argument("--chat-format", choices=["none", "template", "markers"], default="none")
    parser.add_argument("--long-prompts", choices=["drop_examples", "cut_left"], default="drop_examples")
    parser.add_argument("--max-length", type=int, help="the most tokens of a prompt (default: the model's limit)")
    add_hub_model_arguments(parser)
    add_moved_model_arguments(parser)
    options = parser.parse_args(arguments)
    if options.output:
        require_own_output(options.output, has_rows_with(_COLUMNS), "a file of MMLU's answers")

    from lightning_lm.evaluation.mmlu.exam import Exam, Protocol
    from lightning_lm.models.causality import require_causal

    exam = Exam(Protocol(**{field.name: getattr(options, field.name) for field in fields(Protocol)}))
    model, tokenizer = _model_and_tokenizer(options)
    if not model.config.is_encoder_decoder:
        require_causal(model)
    exam.prepare(model, tokenizer)
    loglikelihoods = exam.loglikelihoods(model)
    if options.output:
        write_json_lines(options.output, exam.rows(loglikelihoods))
    metrics, groups = exam.metrics(loglikelihoods), exam.groups()
    print(*exam.notes, f"{'':<40}accuracy  standard error  questions", sep="\n")
    for name in sorted(groups, key=lambda name: (name == "accuracy", name not in {q.subject for q in exam.questions})):
        error = metrics.get(f"mmlu/{name}_standard_error", float("nan"))
        print(f"{'mmlu/' + name:<42}{metrics[f'mmlu/{name}']:.4f}{error:>16.4f}{len(groups[name]):>11,}")
    print(f"{'mmlu/calibration_error':<42}{metrics['mmlu/calibration_error']:.4f}")


def _model_and_tokenizer(options: argparse.Namespace) -> tuple[Any, Any]:
    import torch

    from lightning_lm.models.tuning import exports
    from lightning_lm.runs.lookup import names_a_run
    from lightning_lm.runs.pretrained import Pretrained

    is_export = exports.is_export(options.run)
    if not is_export and not names_a_run(options.run):
        dtype: Any = options.dtype or "float32"
        named = Pretrained(options.run, options.revision, dtype, options.quantization, options.trust_remote_code)
        tokenizer = named.tokenizer()
        return named.load(device_map="auto" if torch.cuda.is_available() else None), tokenizer
    if options.revision or options.dtype or options.quantization:
        raise UserError("--revision, --dtype and --quantization are for a Hugging Face model. A run has its own.")
    module = load_module(options, HasLanguageModel)
    return module.language_model(), module.tokenizer
