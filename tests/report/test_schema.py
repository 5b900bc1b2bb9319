import json
import math
from dataclasses import replace
from pathlib import Path

import pytest

from funcgrad import Report, Verdict
from tests.report.samples import DRIFT, MARKUP, MISMATCH


def stored():
    return json.loads(Path(__file__).with_name("report_v1.json").read_text())


def test_a_stored_version_1_report_loads():
    report = Report.from_dict(stored())
    assert report == replace(MISMATCH, drift=DRIFT)
    assert report.parameters[MARKUP].verdict is Verdict.MISMATCH


def test_version_1_keeps_its_keys_and_values():
    assert replace(MISMATCH, drift=DRIFT).to_dict().items() >= stored().items()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 5e-324, 0.1, None])
def test_figures_survive_strict_json(value):
    text = json.dumps(replace(MISMATCH, gap=value).to_dict(), allow_nan=False)
    assert repr(Report.from_dict(json.loads(text)).gap) == repr(value)


def test_unknown_keys_and_absent_optional_ones_are_fine():
    data = {"schema_version": 1, "verdict": "rounding", "summary": "", "evidence": "", "new": 1}
    assert Report.from_dict(data).ok


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schema_version": 2}, "schema_version 2, but this funcgrad reads version 1"),
        ({"verdict": "fine"}, r"data\['verdict'\] is 'fine', but it must be one of identical"),
        ({"ok": True}, "must be False for the verdict mismatch"),
        ({"gap": "large"}, "must be a number"),
        ({"gap": True}, "must be a number"),
        ({"notes": "one"}, "must be a list"),
        ({"summary": None}, "must be a string"),
        ({"sums": []}, "must be a dict"),
        ({"causes": [{"code": "scale"}]}, r"data\['causes'\]\[0\] has no 'where'"),
    ],
)
def test_bad_data_is_located(change, message):
    with pytest.raises(ValueError, match=message):
        Report.from_dict(stored() | change)


def test_what_is_no_report_is_refused():
    with pytest.raises(TypeError, match=r"json\.loads"):
        Report.from_dict("{}")
    with pytest.raises(ValueError, match="no 'schema_version'"):
        Report.from_dict({})
