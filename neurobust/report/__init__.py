"""Records of evaluations, and the pages and tables made from them."""

from neurobust.report.comparison import Comparison
from neurobust.report.inline import ImageRows
from neurobust.report.record import Finding
from neurobust.report.result import Report

__all__ = ["Comparison", "Finding", "ImageRows", "Report"]
