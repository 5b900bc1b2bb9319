import json
from dataclasses import dataclass

import pytest

from funcgrad import Report
from funcgrad.cli.main import main


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def report(self):
        assert self.status != 2, self.err
        return Report.from_dict(json.loads(self.out))

    @property
    def refusal(self):
        assert (self.status, self.out, self.err.count("\n")) == (2, "", 1), self
        return self.err


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capfd.readouterr())

    return run
