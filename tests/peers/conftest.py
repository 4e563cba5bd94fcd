"""Lets these tests import `benchmarks`, which lives in the checkout and is not installed."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
