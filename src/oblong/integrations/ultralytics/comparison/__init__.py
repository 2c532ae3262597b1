"""Time stock Ultralytics and oblong on the same data and machine: `compare_training`."""

from oblong.integrations.ultralytics.comparison.report import format_comparison
from oblong.integrations.ultralytics.comparison.results import Comparison, SideResult
from oblong.integrations.ultralytics.comparison.runner import compare_training

__all__ = ["Comparison", "SideResult", "compare_training", "format_comparison"]
