"""Trains brain-inspired defences against adversarial images, and measures how robust any classifier is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from neurobust.checkpoints import load
    from neurobust.classifier import Classifier
    from neurobust.errors import InputError
    from neurobust.evaluation import evaluate
    from neurobust.report import Report
    from neurobust.settings import recorded

__all__ = ["Classifier", "InputError", "Report", "evaluate", "load", "recorded"]

_HOMES = {
    "Classifier": "classifier",
    "InputError": "errors",
    "Report": "report",
    "evaluate": "evaluation",
    "load": "checkpoints",
    "recorded": "settings",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
