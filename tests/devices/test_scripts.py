"""The audit and the watch of a script that trains on the device."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import funcgrad

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("real")]
SCRIPT = Path(__file__).with_name("training.py")
CORRECT = [
    "cnn",
    "cnn --precision float16 --workers 2",
    "cnn --precision bfloat16 --stream --fused",
    "cnn --compile default",
    "cnn --wrap dp",
    "lstm",
    "lstm --precision float16",
    "gpt",
    "gpt --precision tf32 --fused",
    "gpt --precision bfloat16 --checkpoint",
    "gpt --precision float16 --fused",
    "gpt --precision bfloat16 --compile default",
    "gpt --precision bfloat16 --wrap ddp",
    "gpt --precision bfloat16 --wrap fsdp",
]


def command(device, flags):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launched = "ddp" in flags or "fsdp" in flags
    return [sys.executable, *launcher * launched, str(SCRIPT), str(device), *flags.split()]


def audit(device, flags):
    allow = ["sample_coupling"] if "cnn" in flags else []  # BatchNorm in micro-batches.
    return funcgrad.audit(command(device, flags), allow=allow)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("flags", CORRECT)
def test_a_correct_script_passes(device, flags):
    report = audit(device, flags)
    print(report)
    assert report.ok, report
    assert not report.warnings, report
    for name in ("learning", "accumulation", "precision", "update"):
        assert report.checks[name].status == "passed", report


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("gpt --precision bfloat16 --bug mean", "weighting"),
        ("gpt --precision bfloat16 --compile default --bug mean", "weighting"),
        ("gpt --precision bfloat16 --wrap fsdp --bug mean", "weighting"),
        ("lstm --bug mean", "weighting"),
        ("cnn --precision float16 --bug clip", "grad_edited"),
        ("cnn --bug stale", "grad_edited"),
        ("gpt --precision bfloat16 --bug mask", "leak"),
        ("gpt --precision bfloat16 --checkpoint --bug masks", "backward"),
    ],
)
def test_a_bug_is_named(device, flags, code):
    report = audit(device, flags)
    print(report)
    assert [finding.code for finding in (*report.causes, *report.warnings)] == [code], report


@pytest.mark.parametrize("flags", CORRECT)
def test_the_watch_records_each_step(device, flags):
    watch = [sys.executable, "-m", "funcgrad", "watch", "--every", "1", "--out", "watched", "--"]
    done = subprocess.run([*watch, *command(device, flags)], capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0, done.stderr
    (path,) = Path("watched").rglob("watch.jsonl")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    print(lines[-3:])
    assert sum("grad_norm" in line for line in lines) == 8, done.stderr
