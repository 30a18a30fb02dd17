"""Lightning callbacks that work with any model."""

from neurobust.callbacks.averaging import BothAccuracies
from neurobust.callbacks.knn import KNNProbe
from neurobust.callbacks.robustness import Robustness

__all__ = ["BothAccuracies", "KNNProbe", "Robustness"]
