"""Lightning callbacks that work with any classifier."""

from neurobust.callbacks.robustness import Robustness

__all__ = ["Robustness"]
