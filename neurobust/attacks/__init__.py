"""Attacks. Each holds only settings; give them to `neurobust.evaluate`, or call one for its images alone."""

from neurobust.attacks.adaptive import Adaptive, AdaptiveBPDA
from neurobust.attacks.annealed import AnnealedPGD
from neurobust.attacks.autoattack import AutoAttack
from neurobust.attacks.base import Attack
from neurobust.attacks.bim import BIM, FGSM
from neurobust.attacks.bpda import BPDA
from neurobust.attacks.branches import BranchSearch
from neurobust.attacks.carlini import CarliniWagner
from neurobust.attacks.distilled import Distilled
from neurobust.attacks.flips import PixelFlips
from neurobust.attacks.noise import GaussianNoise
from neurobust.attacks.pgd import PGD
from neurobust.attacks.square import Square
from neurobust.attacks.torchattack import TorchAttack
from neurobust.attacks.transfer import Transfer
from neurobust.inspection.hints import Choice
from neurobust.inspection.target import Target
from neurobust.threats import Threat

__all__ = [
    "BIM",
    "BPDA",
    "FGSM",
    "PGD",
    "Adaptive",
    "AdaptiveBPDA",
    "AnnealedPGD",
    "Attack",
    "AutoAttack",
    "BranchSearch",
    "CarliniWagner",
    "Choice",
    "Distilled",
    "GaussianNoise",
    "PixelFlips",
    "Square",
    "Target",
    "Threat",
    "TorchAttack",
    "Transfer",
]
