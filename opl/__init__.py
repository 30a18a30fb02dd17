"""Oscillatory predictive learning (Habibi et al.): AKOrN, pretrained with X-PhiNet."""

from opl.akorn import AKOrN
from opl.callback import DynamicsPictures
from opl.classifier import AKOrNClassifier, ResNetClassifier
from opl.pretrain import BYOLPretrain, SimSiamPretrain, XPhiNetPretrain

__all__ = [
    "AKOrN",
    "AKOrNClassifier",
    "BYOLPretrain",
    "DynamicsPictures",
    "ResNetClassifier",
    "SimSiamPretrain",
    "XPhiNetPretrain",
]
