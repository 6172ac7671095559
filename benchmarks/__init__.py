"""Speed and memory against what users would otherwise run. `python -m benchmarks` runs them all."""
