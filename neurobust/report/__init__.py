"""Records of evaluations, and the pages and tables made from them."""

from neurobust.report.comparison import Comparison
from neurobust.report.inline import ImageRows
from neurobust.report.record import FORMAT_VERSION, Report

__all__ = ["FORMAT_VERSION", "Comparison", "ImageRows", "Report"]
