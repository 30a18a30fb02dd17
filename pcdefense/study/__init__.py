"""The experiments of the PCnet paper, on any purifier and classifier."""

from pcdefense.study.callback import Study
from pcdefense.study.sections import StudyReport

__all__ = ["Study", "StudyReport"]
