"""Probes pythia-70m against pythia-410m with gap labels, on WikiText-2's test articles in four folds.

python -m benchmarks.pythia_gap_labels path/to/wikitext2_test.txt
"""

import argparse
import json
import re
import statistics
import tempfile
from pathlib import Path

import numpy as np
import yaml
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lightning_lm import DistanceHeadDataModule, RunFolder
from lightning_lm.cli.main import main
from lightning_lm.cli.recipes import find_recipe
from lightning_lm.workflows.distance_head.targets import Target

FOLDS = 4
METRICS = ("auroc", "auroc_entropy_only", "auroc_entropy_curve", "auroc_token_identity", "auroc_shuffled_labels")


def write_articles(wikitext: Path, to: Path) -> None:
    articles = re.split(r"(?m)^(?= = [^=\n]+ = $)", wikitext.read_text(encoding="utf-8"))
    to.write_text("".join(json.dumps({"text": article}) + "\n" for article in articles if article.strip()))


def summary_of_fold(articles: Path, balance: str, fold: int) -> dict[str, float]:
    run = articles.with_name(f"{balance}-{fold}")
    data = {"train": articles, "max_tokens": "null", "balance": balance, "fold": fold}
    words = [f"--data.{name}={value}" for name, value in data.items()]
    if main(["fit", "-c", "distance_head/pythia", *words, f"--trainer.default_root_dir={run}"]):
        raise SystemExit(1)
    return RunFolder(run).summary()


def balanced_before_the_split(articles: Path) -> tuple[int, float]:
    """Rows and AUROC of a logistic probe, the wrong way: a token's surplus in training is its lack in testing."""
    settings = yaml.safe_load(find_recipe("distance_head/pythia").read_text())["data"]["init_args"]
    data = DistanceHeadDataModule(
        **{**settings, "train": articles, "max_tokens": None, "val_share": 0, "balance": "token"}
    )
    data.setup()
    data.select(Target("gap"), ("final", "document"))
    rows = data.rows["train"].batch(np.arange(len(data.rows["train"])))
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    scores = cross_val_score(
        probe, rows["final"], rows["label"], groups=rows["document"], cv=GroupKFold(FOLDS), scoring="roc_auc"
    )
    return len(rows["label"]), scores.mean()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path)
    with tempfile.TemporaryDirectory() as scratch:
        articles = Path(scratch) / "articles.jsonl"
        write_articles(parser.parse_args().wikitext, articles)
        runs = {kind: [summary_of_fold(articles, kind, fold) for fold in range(FOLDS)] for kind in ("none", "token")}
        print("Balanced by token before the split: {} rows, auroc {:.3f}".format(*balanced_before_the_split(articles)))
    for balance, folds in runs.items():
        print(f"balance={balance}: {sum(fold['val/rows'] for fold in folds):,.0f} rows")
        for metric in METRICS:
            values = [fold[f"val/{metric}"] for fold in folds]
            # The folds share no article, so their intervals add as independent errors.
            halves = [(fold[f"val/{metric}_high"] - fold[f"val/{metric}_low"]) / 2 for fold in folds]
            margin = sum(half**2 for half in halves) ** 0.5 / FOLDS
            print(f"  {metric}: {statistics.mean(values):.3f} ± {margin:.3f}", *(f"{value:.2f}" for value in values))
