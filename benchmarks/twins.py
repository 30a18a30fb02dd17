"""The plain twins of `tests/reference`, which are the benchmarks' baselines too."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from tests.reference import augmentation
from tests.reference.akorn import PlainAKOrN
from tests.reference.pcnet import explicit_euler

__all__ = ["PlainAKOrN", "augmentation", "explicit_euler"]
