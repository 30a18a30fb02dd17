"""Oscillatory predictive learning (Habibi et al.): AKOrN, pretrained with X-PhiNet."""

from opl.akorn import AKOrN
from opl.classifier import AKOrNClassifier
from opl.pretrain import XPhiNetPretrain

__all__ = ["AKOrN", "AKOrNClassifier", "XPhiNetPretrain"]
