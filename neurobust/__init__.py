"""Trains brain-inspired defences against adversarial images, and measures how robust any classifier is."""

from typing import TYPE_CHECKING

from neurobust.lazy import exports

if TYPE_CHECKING:
    from neurobust.checkpoints import load
    from neurobust.classifier import Classifier
    from neurobust.errors import InputError
    from neurobust.evaluation import evaluate
    from neurobust.report import Report
    from neurobust.settings import recorded

__all__ = ["Classifier", "InputError", "Report", "evaluate", "load", "recorded"]

__getattr__ = exports(
    __name__,
    checkpoints=["load"],
    classifier=["Classifier"],
    errors=["InputError"],
    evaluation=["evaluate"],
    report=["Report"],
    settings=["recorded"],
)
