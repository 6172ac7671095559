"""Probes pythia-70m against pythia-410m with gap labels, on WikiText-2's test articles in four folds.

python -m benchmarks.pythia_gap_labels path/to/wikitext2_test.txt
"""

import argparse
import json
import re
import statistics
import tempfile
from pathlib import Path

from lightning_lm import RunFolder
from lightning_lm.cli.main import main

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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path)
    with tempfile.TemporaryDirectory() as scratch:
        articles = Path(scratch) / "articles.jsonl"
        write_articles(parser.parse_args().wikitext, articles)
        runs = {kind: [summary_of_fold(articles, kind, fold) for fold in range(FOLDS)] for kind in ("none", "token")}
    for balance, folds in runs.items():
        print(f"balance={balance}: {sum(fold['val/rows'] for fold in folds):,.0f} rows")
        for metric in METRICS:
            values = [fold[f"val/{metric}"] for fold in folds]
            # The folds share no article, so their intervals add as independent errors.
            halves = [(fold[f"val/{metric}_high"] - fold[f"val/{metric}_low"]) / 2 for fold in folds]
            margin = sum(half**2 for half in halves) ** 0.5 / FOLDS
            print(f"  {metric}: {statistics.mean(values):.3f} ± {margin:.3f}", *(f"{value:.2f}" for value in values))
