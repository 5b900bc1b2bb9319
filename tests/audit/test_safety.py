"""The audit stops the script in time, and leaves no process and no file behind."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader

import funcgrad
from tests.audit.loops import audit, classify, codes, cross_entropy, network, points, unchecked

pytestmark = pytest.mark.usefixtures("project")

HANGS = """
import os, subprocess, sys, tempfile, time
tempfile.mkdtemp()
if sys.argv[1:]:
    open("pids", "a").write(f"{os.getpid()} ")
else:
    other = subprocess.Popen(["sleep", "60"])
    open("pids", "a").write(f"{os.getpid()} {other.pid} ")
    subprocess.Popen([sys.executable, __file__, "rank"], start_new_session=True)
print("still here")
time.sleep(60)
"""


def files():
    """Those of the project and of the temporary folder, with their contents."""
    paths = [p for p in Path.cwd().parent.rglob("*") if not is_cache(p) and p.name != "pids"]
    return {path: path.is_file() and path.read_bytes() for path in paths}


def is_cache(path):
    return any(part.startswith(("__pycache__", "torchinductor")) for part in path.parts)


def pids():
    return Path("pids").read_text().split() if Path("pids").exists() else []


def living():
    states = subprocess.run(
        ["ps", "-o", "stat=", "-p", ",".join(pids())], capture_output=True, text=True
    )
    return [state for state in states.stdout.split() if not state.startswith("Z")]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def saving(save, clears_first=False):
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    for step, (x, y) in enumerate(DataLoader(points(), 4), 1):
        cross_entropy(model, x, y).backward()
        optimizer.step()
        with open("pids", "a") as log:
            log.write(f"{step} ")
        if clears_first:
            optimizer.zero_grad()
        save(model.state_dict())
        optimizer.zero_grad()


def by_renaming(state):
    Path("new.tmp").write_bytes(pickle.dumps(state))
    os.replace("new.tmp", "last")


def in_place(state):
    with open("last", "r+b") as file:
        pickle.dump(state, file)


def in_a_new_folder(state):
    os.makedirs("runs/1", exist_ok=True)
    torch.save(state, "runs/1/model")


SAVES = {
    "torch": lambda state: torch.save(state, "last"),
    "safetensors": lambda state: safetensors.torch.save_file(state, "last"),
    "pickle": lambda state: Path("last").write_bytes(pickle.dumps(state)),
    "renaming": by_renaming,
    "in place": in_place,
    "new folder": in_a_new_folder,
    "removing": lambda state: Path("last").unlink(missing_ok=True),
    "another program": lambda state: os.system("echo new > last"),
}


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_it_stops_a_script_that_is_about_to_save(save):
    Path("last").write_text("a month of training")
    before, written = files(), Path("last").stat().st_mtime_ns
    report = audit(saving, save)
    assert report.ok
    assert "cleared after the step: the script was about to" in unchecked(report)
    assert (files(), Path("last").stat().st_mtime_ns) == (before, written)


def test_it_goes_no_further_than_it_must():
    report = audit(saving, SAVES["torch"], clears_first=True)
    assert "cleared" not in unchecked(report)
    assert set(pids()) == {"1"}
    assert not Path("last").exists()


@pytest.mark.parametrize("how", ["torch", "renaming", "new folder"])
def test_what_earlier_steps_save_is_undone(how):
    Path("last").write_text("a month of training")
    before = files()
    assert audit(saving, SAVES[how], step=3).ok
    assert files() == before


def test_a_callable_leaves_its_callers_objects_alone(capfd):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    weights = [p.detach().clone() for p in model.parameters()]
    patched = torch.nn.Module.__call__, torch.optim.Adam.step, torch.save
    random_state, environment = torch.get_rng_state(), dict(os.environ)

    def train():
        print("training")
        for x, y in DataLoader(points(), 4, shuffle=True):
            cross_entropy(model, x, y).backward()
            optimizer.step()

    assert codes(audit(train, step=2)) == ["grad_edited"]
    assert all(map(torch.equal, weights, model.parameters()))
    assert not optimizer.state
    assert all(p.grad is None for p in model.parameters())
    assert patched == (torch.nn.Module.__call__, torch.optim.Adam.step, torch.save)
    assert torch.equal(random_state, torch.get_rng_state())
    assert environment == dict(os.environ)
    assert capfd.readouterr() == ("", "")


def test_a_timeout():
    Path("hangs.py").write_text(HANGS)
    before = files()
    with pytest.raises(funcgrad.ScriptError, match=r"(?s)timeout of 3 s.*still here"):
        funcgrad.audit(["python", "hangs.py"], timeout=3)
    assert (len(pids()), living(), files()) == (3, [], before)
    with pytest.raises(funcgrad.ScriptError, match=r"timeout of 0\.1 s"):
        funcgrad.audit(lambda: time.sleep(60), timeout=0.1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt(number):
    Path("hangs.py").write_text(HANGS)
    before = files()

    def interrupt():
        eventually(lambda: len(pids()) == 3)
        signal.pthread_kill(threading.main_thread().ident, number)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        funcgrad.audit(["python", "hangs.py"])
    assert (living(), files()) == ([], before)


@pytest.mark.slow
def test_the_processes_end_when_the_audit_is_killed():
    Path("hangs.py").write_text(HANGS)
    root = {"PYTHONPATH": str(Path(funcgrad.__file__).parent.parent)}
    command = [sys.executable, "-m", "funcgrad", "audit", "--", "python", "hangs.py"]
    with subprocess.Popen(command, env=os.environ | root) as process:
        eventually(lambda: len(pids()) == 3)
        process.kill()
    eventually(lambda: not living())


@pytest.mark.slow
def test_one_rank_crashes():
    Path("noted.py").write_text(
        "import os\nopen('pids', 'a').write(f'{os.getpid()} ')\nimport ranks"
    )
    before = files()
    command = "torchrun --standalone --nproc-per-node 2 noted.py --bug crash"
    with pytest.raises(funcgrad.ScriptError, match=r"(?s)rank 1.*only this rank"):
        funcgrad.audit(command.split())
    assert (len(pids()), living(), files()) == (2, [], before)


def test_an_earlier_runs_files_and_links_are_put_back(tmp_path):
    log, link = tmp_path / "metrics.csv", tmp_path / "latest"
    log.write_text("earlier")
    link.symlink_to("step7")

    def train():
        log.write_text("")
        link.unlink()
        link.symlink_to("step0")
        classify()

    assert funcgrad.audit(train)
    assert (log.read_text(), link.readlink().name) == ("earlier", "step7")
