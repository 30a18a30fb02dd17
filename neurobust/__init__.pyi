from .errors import InputError
from .evaluation import evaluate
from .report import Report
from .runtime.settings import recorded
from .storage.checkpoints import load
from .training.classifier import Classifier
from .training.method import Method

__all__ = ["Classifier", "InputError", "Method", "Report", "evaluate", "load", "recorded"]
