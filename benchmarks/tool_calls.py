"""The share of held-out tool calls that a model writes with the right name and valid arguments, before and after LoRA.

The file's conversations are divided by their first question, so that no held-out question is trained on. A held-out
conversation is cut at its first call, which the model must write greedily from the turns before it and the row's tools.
Arguments are valid if they are a JSON object that has every required parameter of the tool, no other than the declared
ones, and values of the declared types. They are exact if they equal the file's.
"""

import argparse
import json
import random
import tempfile
import time
from importlib.resources import files
from pathlib import Path

from benchmarks import harness
from lightning_lm import InstructionDataModule, InstructionTuningModule
from lightning_lm.metrics.intervals import binomial_interval

TYPES = {"string": str, "integer": int, "number": (int, float), "boolean": bool, "array": list, "object": dict}


def fits(value, schema):
    kind = schema.get("type")
    if not isinstance(value, TYPES.get(kind, object)) or (isinstance(value, bool) and kind in ("integer", "number")):
        return False
    if "enum" in schema and value not in schema["enum"]:
        return False
    if isinstance(value, list):
        return all(fits(item, schema.get("items", {})) for item in value)
    if isinstance(value, dict) and "properties" in schema:
        declared = schema["properties"]
        has_required = set(schema.get("required", ())) <= value.keys() <= declared.keys()
        return has_required and all(fits(item, declared[key]) for key, item in value.items())
    return True


def first_call(row):
    return next((at for at, turn in enumerate(row["conversations"]) if turn["from"] == "function_call"), None)


def through_first_call(row):
    return {**row, "conversations": row["conversations"][: first_call(row) + 1]}


def divide(rows, held_out, seed):
    """Return the rows to train on, and one row for each held-out question. Only rows with a call are used."""
    by_question = {}
    for row in rows:
        if first_call(row) is not None:
            by_question.setdefault(row["conversations"][0]["value"].strip().lower(), []).append(through_first_call(row))
    groups = list(by_question.values())
    random.Random(seed).shuffle(groups)
    return [row for group in groups[held_out:] for row in group], [group[0] for group in groups[:held_out]]


def grades(prediction, row):
    wanted, calls = prediction["reference_calls"][0], prediction["tool_calls"]
    is_named = len(calls) == 1 and calls[0]["name"] == wanted["name"]
    schema = next(tool.get("parameters") or {} for tool in json.loads(row["tools"]) if tool["name"] == wanted["name"])
    return {
        "right name": is_named,
        "right name and valid arguments": is_named and fits(calls[0]["arguments"], schema),
        "right name and exact arguments": is_named and calls[0]["arguments"] == wanted["arguments"],
    }


def measure(when, module, file, rows, options):
    batches = harness.trainer(options).predict(module, InstructionDataModule(file))
    predictions = [prediction for batch in batches for prediction in batch]
    graded = [grades(prediction, rows[prediction["row"]]) for prediction in predictions]
    for name in graded[0]:
        right = sum(grade[name] for grade in graded)
        low, high = binomial_interval(right / len(graded), len(graded))
        print(f"{when}, {name}: {right} of {len(graded)}, {right / len(graded):.0%} ({low:.0%} to {high:.0%})")
    print(f"{when}, for example: {predictions[0]['answer']!r}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--data", type=Path, default=harness.SHARED_DATA / "tasks" / "tool_calls_sharegpt.json")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--template", default=str(files("trl") / "chat_templates" / "qwen2_5.jinja"))
    parser.add_argument("--held-out", type=int, default=24)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--trained", type=int, default=60, help="the most conversations to train on")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    trained, held_out = divide(json.loads(options.data.read_bytes()), options.held_out, options.seed)
    trained = trained[: options.trained]
    seen = {tool["name"] for row in trained for tool in json.loads(row["tools"])}
    known = sum(json.loads(row["conversations"][-1]["value"])["name"] in seen for row in held_out)
    print(f"{len(trained)} conversations to train on. {known} of {len(held_out)} held-out calls name a tool of theirs.")
    module = InstructionTuningModule(
        options.model,
        chat_template=options.template,
        target_modules=["*_proj"],
        learning_rate=1e-3,
        schedule="cosine",
        warmup_steps=3,
        predict_length=80,
        seed=options.seed,
    )
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        train_file, held_out_file = Path(scratch, "train.json"), Path(scratch, "held_out.json")
        train_file.write_text(json.dumps(trained))
        held_out_file.write_text(json.dumps(held_out))
        measure("Before", module, held_out_file, held_out, options)  # LoRA starts as the identity.
        data = InstructionDataModule(train_file, val_share=0, batch_size=2, seed=options.seed)
        harness.trainer(options, max_epochs=options.epochs, gradient_clip_val=1).fit(module.train(), data)
        measure("After", module, held_out_file, held_out, options)
    print(f"{(time.monotonic() - start) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
