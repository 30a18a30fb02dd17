"""Threat models: a norm, and a budget in it."""

from neurobust.threats.l2 import L2
from neurobust.threats.linf import Linf
from neurobust.threats.norm import Norm, per_image
from neurobust.threats.threat import Threat

__all__ = ["L2", "Linf", "Norm", "Threat", "per_image"]
