"""Runs every comparison, each in a fresh process. Options such as `--device cuda` go to those that know them."""

import subprocess
import sys

COMPARISONS = ("generation_metrics", "diffusion", "distance_head", "mmlu", "instruction_tuning", "editing")

for name in COMPARISONS:
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *sys.argv[1:]], check=True)
