"""Attacks. Each holds only settings; give them to `neurobust.evaluate`, or call one for its images alone."""

from neurobust.attacks.adapters import AutoAttack, TorchAttack
from neurobust.attacks.base import Attack
from neurobust.attacks.branches import BranchSearch, Choice, OffersChoice
from neurobust.attacks.carlini import CarliniWagner
from neurobust.attacks.distilled import Distilled
from neurobust.attacks.flips import PixelFlips
from neurobust.attacks.gradient import BIM, FGSM, PGD
from neurobust.attacks.noise import GaussianNoise
from neurobust.attacks.square import Square
from neurobust.attacks.target import Target
from neurobust.attacks.threat import Threat
from neurobust.attacks.transfer import BPDA, Adaptive, AdaptiveBPDA, OffersGradients, OffersObjectives, Transfer

__all__ = [
    "BIM",
    "BPDA",
    "FGSM",
    "PGD",
    "Adaptive",
    "AdaptiveBPDA",
    "Attack",
    "AutoAttack",
    "BranchSearch",
    "CarliniWagner",
    "Choice",
    "Distilled",
    "GaussianNoise",
    "OffersChoice",
    "OffersGradients",
    "OffersObjectives",
    "PixelFlips",
    "Square",
    "Target",
    "Threat",
    "TorchAttack",
    "Transfer",
]
