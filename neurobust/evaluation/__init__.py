"""Measures robustness: suites of attacks, scoring on fresh draws, and checks for gradient masking."""

from neurobust.evaluation.corruptions import corruption_accuracy
from neurobust.evaluation.run import evaluate
from neurobust.evaluation.summary import Subject

__all__ = ["Subject", "corruption_accuracy", "evaluate"]
