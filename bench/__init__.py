"""Benchmarks: each figure beside its peer, in one run. See docs/benchmarks.md."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/helpers"))  # Benchmarks use the tests' servers and clusters.
