import math
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest

from funcgrad import Verdict
from funcgrad.report.data import ParameterFigures
from funcgrad.report.plots import plot_gradients, plot_scan
from tests.report.samples import DRIFT, MARKUP, MATH, MISMATCH


def drawn(figure):
    """The first axes' lines by label. Drawing raises at a name that is taken for mathematics."""
    figure.savefig(BytesIO(), format="png", dpi=40)
    return {line.get_label(): line for line in figure.axes[0].lines}


def test_a_report_shows_each_gap_against_its_allowance():
    figure = MISMATCH.plot()
    axes = figure.axes[0]
    assert list(drawn(figure)["mismatch"].get_xdata()) == [0.5]
    assert [label.get_text() for label in axes.get_yticklabels()] == [MARKUP, MATH]
    assert [bar.get_width() for bar in axes.patches] == [2e-7, 2e-7]
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_nonfinite_parameter_is_marked():
    row = ParameterFigures(math.nan, math.nan, math.nan, None, None, None, Verdict.NONFINITE)
    figure = replace(MISMATCH, parameters={"w": row}).plot()
    drawn(figure)
    assert "NaN" in figure.axes[0].texts[0].get_text()


def test_a_report_without_figures_says_so():
    with pytest.raises(ValueError, match="no parameters to plot"):
        replace(MISMATCH, parameters={}).plot()


def test_drift_shows_both_curves():
    lines = drawn(replace(MISMATCH, drift=DRIFT).plot())
    assert lines["distance between the runs"].get_ydata()[1] == 1e-6
    assert lines["control: rounding alone"].get_ydata()[2] == 2e-8
    assert {"they diverge at step 1", "1 with NaN or infinity"} <= set(lines)


@pytest.mark.parametrize(("count", "first"), [(1, "_$x_$"), (3, "_$x_$"), (300, "median of 300")])
def test_gradients_of_any_count(count, first):
    labels = ["_$x_$", *map(str, range(1, count))]
    norms = {MATH: np.arange(float(count)), "w": np.full(count, math.nan)}
    figure = plot_gradients(labels, np.eye(count), norms)
    drawn(figure)
    assert figure.axes[0].images[0].get_array().shape == (count, count)
    assert figure.axes[1].get_legend().get_texts()[0].get_text() == first
    assert len(figure.axes[0].get_xticks()) <= 30


def test_a_large_scan_names_its_outliers():
    norms = np.ones(60_000, np.float32)
    norms[[3, 4, 5, 777]] = math.nan, math.inf, 0, 50
    figure = plot_scan(np.arange(60_000) + 1000, np.ones(60_000), norms)
    assert list(drawn(figure)["2 with NaN or infinity"].get_xdata()) == [1003, 1004]
    assert figure.axes[0].get_title().startswith("largest norms: samples 1777,")


def test_a_scan_with_nothing_finite():
    assert "2 with NaN or infinity" in drawn(plot_scan(np.arange(2), *np.full((2, 2), math.nan)))
