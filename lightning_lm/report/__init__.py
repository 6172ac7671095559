"""Plots and the HTML page of one run or several. Reads only run folders, and imports neither torch nor Lightning."""

from lightning_lm.report.blocks import Paragraph, Passage, Plot, Section, SectionBuilder, Span, Table
from lightning_lm.report.conditions import Condition, group_conditions
from lightning_lm.report.findings import compare_conditions, describe_result
from lightning_lm.report.page import Report, write_report
from lightning_lm.report.plots import Curve, condition_curves, line_plot, parameter_plot
from lightning_lm.report.runs import LoadedRun

__all__ = [
    "Condition",
    "Curve",
    "LoadedRun",
    "Paragraph",
    "Passage",
    "Plot",
    "Report",
    "Section",
    "SectionBuilder",
    "Span",
    "Table",
    "compare_conditions",
    "condition_curves",
    "describe_result",
    "group_conditions",
    "line_plot",
    "parameter_plot",
    "write_report",
]
