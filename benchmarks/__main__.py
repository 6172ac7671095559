"""Runs every comparison, each in a fresh process. Options such as `--device cuda` go to those that know them."""

import subprocess
import sys
import time

from benchmarks import RESULTS

COMPARISONS = (
    "causal_training",
    "generation_metrics",
    "diffusion",
    "distance_head",
    "mmlu",
    "evaluation",
    "instruction_tuning",
    "editing",
    "mass_editing",
    "audit",
    "block_diffusion",
)

RESULTS.unlink(missing_ok=True)  # Or a comparison that fails would keep an older figure.
start, failed = time.monotonic(), []
for name in COMPARISONS:
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *sys.argv[1:]]).returncode:
        failed.append(name)
    print(f"{(time.monotonic() - start) / 60:.1f} minutes so far", flush=True)
if failed:
    sys.exit(f"These failed, and {RESULTS} lacks their figures: {', '.join(failed)}")
