"""Trains brain-inspired defences against adversarial images, and measures how robust any classifier is."""

from typing import TYPE_CHECKING

from neurobust.runtime.lazy import exports

if TYPE_CHECKING:
    from neurobust.errors import InputError
    from neurobust.evaluation import evaluate
    from neurobust.report import Report
    from neurobust.runtime.settings import recorded
    from neurobust.storage.checkpoints import load
    from neurobust.training.classifier import Classifier
    from neurobust.training.method import Method

__all__ = ["Classifier", "InputError", "Method", "Report", "evaluate", "load", "recorded"]

__getattr__ = exports(
    __name__,
    {
        "errors": ["InputError"],
        "evaluation": ["evaluate"],
        "report": ["Report"],
        "runtime.settings": ["recorded"],
        "storage.checkpoints": ["load"],
        "training.classifier": ["Classifier"],
        "training.method": ["Method"],
    },
)
