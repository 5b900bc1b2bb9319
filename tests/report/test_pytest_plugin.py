import os
import re
import subprocess
import sys
from pathlib import Path

from tests.report.samples import MISMATCH

ROOT = Path(__file__).parents[2]
SUITE = """
from tests.report.samples import MISMATCH

def check():
    return MISMATCH

def test_name():
    report = check()
    assert report

def test_call():
    assert check()

def test_attribute():
    assert check().ok

def test_raise():
    check().raise_on_failure()

def test_unrelated():
    report = check()
    assert 1 == 2
"""


def test_a_failed_assert_shows_the_whole_report_once(tmp_path):
    (tmp_path / "test_user.py").write_text(SUITE)
    entry = r'entry-points\.pytest11\]\s+funcgrad = "(.*)"'
    plugin = re.search(entry, (ROOT / "pyproject.toml").read_text("utf-8"))[1]
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(ROOT)}
    env.pop("PYTEST_ADDOPTS", None)
    command = [sys.executable, "-X", "utf8", "-m", "pytest", "-p", plugin, "-rN"]
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, encoding="utf-8")
    _, *parts = re.split(r"^_+ test_(\w+) _+$", run.stdout, flags=re.MULTILINE)
    failures = dict(zip(parts[::2], parts[1::2], strict=True))
    for name in ("name", "call", "attribute", "raise"):
        assert all(line in failures[name] for line in str(MISMATCH).splitlines())
        assert failures[name].count("Divide by 2.") == 1
    assert "Divide by 2." not in failures["unrelated"]
