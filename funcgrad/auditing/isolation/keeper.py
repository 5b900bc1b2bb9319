"""The two small processes that outlive a killed audit for just long enough to clean up after it.

`keep` is the parent of one run's command, and ends all that descends from it. `sweep` removes the
audit's folders. Both run in a session of their own and outside the isolation.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import funcgrad
from funcgrad.auditing.folder import RunFolder, receive, send
from funcgrad.auditing.isolation import linux, view
from funcgrad.auditing.isolation.changes import restore
from funcgrad.auditing.isolation.private import Private, remove
from funcgrad.auditing.processes import end_marked, kill_group, process_files

_POLL = 0.01
_GRACE = 1.0
_PATIENCE = 30.0
_TIDY = (b"multiprocessing.resource_tracker", b"torch_shm_manager")
"""These end by themselves, after they have freed the shared memory of the others."""


@dataclass(frozen=True)
class Order:
    words: Sequence[str]
    environment: dict[str, str]
    private: Private
    run: RunFolder
    audit: int
    """The id of the process whose end is the command's end."""
    outcome: Path
    """Gets the command's exit status, or the `OSError` that kept it from starting."""


def command_for(function: str, *arguments: str) -> list[str]:
    """Nothing in the user's environment or working folder has a say in this Python."""
    code = (
        "import sys; sys.path.append(sys.argv[1]); "
        f"from {__name__} import {function}; {function}(*sys.argv[2:])"
    )
    return [sys.executable, "-ISBc", code, str(Path(funcgrad.__file__).parent.parent), *arguments]


def keep(path: str) -> None:
    order: Order = receive(Path(path))
    stops: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stops.append(number))
    with suppress(OSError):
        linux.adopt_orphans()
    command = os.fork()
    if not command:
        _become(order)
    while not stops and os.getppid() == order.audit:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == command:
            if not order.outcome.exists():
                send(order.outcome, os.waitstatus_to_exitcode(status))
            break
        if not ended:
            time.sleep(_POLL)
    if sys.platform != "linux":
        kill_group(command)
    _end_children()


def _become(order: Order) -> NoReturn:
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if order.private.tier == "view":
            words = [word.rpartition("=")[2] for word in order.words]
            paths = [value for value in order.environment.values() if value.startswith("/")]
            view.enter(order.private, [*words, *paths, *order.private.caches])
            restore(order.run, remove, str)
        elif order.private.tier == "landlock":
            linux.refuse_writes(order.private.allowed)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(order.words[0], list(order.words), order.environment)
    except OSError as error:
        send(order.outcome, error)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _end_children() -> None:
    """The children of a killed child become this process's own, so the loop reaches them all."""
    began = time.monotonic()
    while time.monotonic() - began < _PATIENCE:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return
        for pid, status in process_files("stat"):
            if int(status.rpartition(b")")[2].split()[1]) == os.getpid():
                with suppress(OSError):
                    words = Path(f"/proc/{pid}/cmdline").read_bytes()
                    if time.monotonic() - began > _GRACE or not any(w in words for w in _TIDY):
                        os.kill(pid, signal.SIGKILL)
        time.sleep(_POLL)


def sweep(workspace: str, *folders: str) -> None:
    """Standard input ends when the audit and its keeper have both gone."""
    sys.stdin.read()
    end_marked(workspace)
    for folder in folders:
        remove(folder)


def start_sweeper(workspace: Path, folders: Sequence[str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command_for("sweep", str(workspace), *folders),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    )
