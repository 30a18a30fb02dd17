"""Lightning callbacks that work with any model."""

from neurobust.callbacks.knn import KNNProbe
from neurobust.callbacks.robustness import Robustness

__all__ = ["KNNProbe", "Robustness"]
