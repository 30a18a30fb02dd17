"""Whether one model's lead over another on the same images could be chance."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

LEVEL = 0.05
_MOST_SUMS = 2**20


class Paired(NamedTuple):
    """A paired test.

    Attributes:
        lead: The sum over images of the first model's share of right draws, less the second's.
        p: The two-sided p-value.
    """

    lead: float
    p: float

    @property
    def significant(self) -> bool:
        return self.p < LEVEL

    @property
    def supports_lead(self) -> bool:
        """Slight gains on many images can give a small p, yet be undone by rare images that go wholly the other way.

        A sample misses all of those with a chance of about exp(-lead), so that must be under the level too.
        """
        return self.significant and self.lead > -math.log(LEVEL)

    def __str__(self) -> str:
        return "< 0.001" if self.p < 0.001 else f"{self.p:.3f}"


def paired_test(first: Sequence[float], second: Sequence[float]) -> Paired:
    """The exact permutation test that swaps the two values of any images. For values of 0 and 1 it is McNemar's."""
    differences = np.subtract(first, second, dtype=float)
    steps = _whole_numbers(differences)
    sizes, counts = np.unique(np.abs(steps), return_counts=True)
    total = int(sizes @ counts)
    # Swaps make each difference positive or not by a coin's toss. This is the law of the sum of the positive ones.
    length = 2 ** (total + 1).bit_length()
    angles = 2 * np.pi * np.fft.rfftfreq(length)
    spectrum = np.exp(-0.5j * total * angles)
    for size, count in zip(sizes, counts, strict=True):
        spectrum *= np.cos(0.5 * size * angles) ** count
    tail = np.fft.irfft(spectrum, length)[: (total - abs(int(steps.sum()))) // 2 + 1].sum()
    return Paired(float(differences.sum()), float(np.clip(2 * tail, 0, 1)))


def _whole_numbers(differences: np.ndarray) -> np.ndarray:
    """Scaled by their common denominator. Where that is too large, they are rounded to a coarser grid."""
    sizes = np.unique(np.abs(differences).round(12))
    scale = math.lcm(*(Fraction(size).limit_denominator(10**5).denominator for size in sizes.tolist()))
    finest = max(int(_MOST_SUMS / max(np.abs(differences).sum(), 1)), 1)
    return np.rint(differences * min(scale, finest)).astype(np.int64)
