"""Threat models: a norm, and a budget in it."""

from neurobust.threats.l1 import L1
from neurobust.threats.l2 import L2
from neurobust.threats.linf import Linf
from neurobust.threats.norm import Norm, per_image
from neurobust.threats.targets import aimed_at
from neurobust.threats.threat import Threat

__all__ = ["L1", "L2", "Linf", "Norm", "Threat", "aimed_at", "per_image"]
