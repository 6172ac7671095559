"""Speed and memory against what users would otherwise run. `python -m benchmarks` runs them all."""

from pathlib import Path

RESULTS = Path(__file__).parent / "results.json"
