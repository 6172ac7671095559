"""The harness's own tasks, pointed at the files of `../shared/data/tasks` where those exist."""

from pathlib import Path

import lm_eval
import yaml
from lm_eval.tasks import TaskManager

from benchmarks.harness import SHARED_DATA

BUNDLED = Path(lm_eval.__file__).parent / "tasks"
TASKS = {
    "arc_easy": ("arc/arc_easy.yaml", {"test": "arc_easy_test"}),
    "piqa": ("piqa/piqa.yaml", {"validation": "piqa_validation"}),
    "lambada_openai": ("lambada/lambada_openai.yaml", {"test": "lambada_openai_test"}),
    "gsm8k": ("gsm8k/gsm8k.yaml", {"train": "gsm8k_train", "test": "gsm8k_test"}),
}


def write_tasks(folder):
    """A task that has no file of examples takes them from its other questions."""
    for name, (config, files) in TASKS.items():
        task = {"include": str(BUNDLED / config), "task": name}
        paths = {split: SHARED_DATA / "tasks" / f"{file}.jsonl" for split, file in files.items()}
        if all(path.exists() for path in paths.values()):
            data_files = {split: str(path) for split, path in paths.items()}
            task |= {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": data_files}}
            splits = {"train": "training_split", "validation": "validation_split", "test": "test_split"}
            task |= {key: None for split, key in splits.items() if split not in files}
        (Path(folder) / f"{name}.yaml").write_text(yaml.safe_dump(task))


def stock_results(model, folder, tasks, **options):
    """Run the stock harness as its expert would: with only these tasks indexed, and no bootstrap."""
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=list(tasks), task_manager=manager, bootstrap_iters=0, **options)


def responses(results, tasks):
    """Each question's log-likelihoods, or its text."""
    found = []
    for task in tasks:
        by_question = {sample["doc_id"]: sample["resps"] for sample in results["samples"][task]}
        for _, asked in sorted(by_question.items()):
            found.append(asked[0][0] if isinstance(asked[0][0], str) else [float(one[0][0]) for one in asked])
    return found
