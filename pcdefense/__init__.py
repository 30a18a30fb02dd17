"""Predictive-coding networks as purifiers in front of any classifier (Ganjidoost and Orchard)."""

from pcdefense.base import FittedPurifier, Purifier
from pcdefense.filters import BoxBlur, GaussianBlur, MaxFilter, MedianFilter, MinFilter, ModeFilter, Noise, Threshold
from pcdefense.mixture import Mixture
from pcdefense.pcnet import PCnet
from pcdefense.purifier import PCnetPurifier
from pcdefense.sparse import SparseCoder
from pcdefense.study import Study, StudyReport

__all__ = [
    "BoxBlur",
    "FittedPurifier",
    "GaussianBlur",
    "MaxFilter",
    "MedianFilter",
    "MinFilter",
    "Mixture",
    "ModeFilter",
    "Noise",
    "PCnet",
    "PCnetPurifier",
    "Purifier",
    "SparseCoder",
    "Study",
    "StudyReport",
    "Threshold",
]
