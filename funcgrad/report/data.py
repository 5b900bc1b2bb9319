"""The result of a check: its fields, and the forms in which it can be shown and stored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from funcgrad.report.fields import (
    Cause,
    Check,
    Drift,
    Fields,
    FrozenMap,
    LossTerm,
    ParameterFigures,
    SumFigures,
    Verdict,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = [
    "Cause",
    "Check",
    "Drift",
    "FrozenMap",
    "LossTerm",
    "ParameterFigures",
    "Report",
    "SumFigures",
    "Verdict",
]


@dataclass(frozen=True, repr=False)
class Report(Fields):
    """The result of a check. It is true when the verdict is `identical` or `rounding`."""

    # The renderers load on use: pytest imports this module whenever funcgrad is installed.

    def raise_on_failure(self) -> None:
        """Raise `AssertionError` with the printed report, unless the report is ok."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON data with a `schema_version`. A non-finite figure becomes a string.

        >>> report = Report(Verdict.NONFINITE, "a NaN.", "one run.", gap=float("inf"))
        >>> report.to_dict()["gap"]
        'Infinity'
        >>> Report.from_dict(report.to_dict()) == report
        True
        """
        from funcgrad.report.schema import report_to_dict

        return report_to_dict(self)

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> Report:
        """The report that `to_dict` or `funcgrad --json` wrote. Unknown keys are ignored."""
        from funcgrad.report.schema import report_from_dict

        return report_from_dict(data, Report)

    def plot(self) -> Figure:
        """The worst 30 parameters' gaps against what rounding explains, or the drift curves.

        Needs matplotlib. The figure shows in a notebook, and `.savefig(path)` writes it.
        """
        from funcgrad.report.plots import plot_report

        return plot_report(self)

    def to_html(self) -> str:
        """One self-contained page with every parameter, and the picture if matplotlib is there."""
        from funcgrad.report.html import report_page

        return report_page(self)

    def _repr_html_(self) -> str:
        from funcgrad.report.html import report_html

        return report_html(self)

    def __repr__(self) -> str:
        from funcgrad.report.text import report_text

        return report_text(self)
