"""One run of a command."""

from __future__ import annotations

import os
import shlex
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from funcgrad.auditing.error import ScriptError
from funcgrad.auditing.folder import RunFolder, process_name, receive
from funcgrad.auditing.isolation import machine as isolation
from funcgrad.auditing.isolation.keeper import Order
from funcgrad.auditing.isolation.machine import Machine
from funcgrad.auditing.isolation.private import Private, remove
from funcgrad.auditing.launch.waiting import failure, has_all_ranks, late, no_step, wait
from funcgrad.auditing.launch.workspace import environment, uninterrupted
from funcgrad.auditing.processes import end_processes, leased

_TAIL = 1 << 16
_UNPROTECTED = (
    "This system gives neither a private view of the files nor Landlock. What the script writes "
    "from Python is kept private, but native writers and other programs are not stopped."
)


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    writable: Sequence[Path] = ()

    @property
    def cautions(self) -> Sequence[str]:
        return [_UNPROTECTED] if isolation.best_tier() == "python" else []

    def __str__(self) -> str:
        return f"`{shlex.join(self.words)}`"

    def run(self, run: RunFolder, step: int, timeout: float | None) -> None:
        """Returns once every rank has written its step, and all processes are gone."""
        given = set(run.path.iterdir())
        try:
            self.run_once(run, step, timeout)
        except ScriptError:
            # An ordinary user's view cannot change a file of another group, nor remove a mount.
            is_views = Private.of(run).tier == "view" and isolation.refusal(_output(run))
            if not (is_views and isolation.tier_without_view() == "landlock"):
                raise
            Machine.of(run).avoids_view = True
            for path in set(run.path.iterdir()) - given:
                remove(str(path))
            self.run_once(run, step, timeout)

    def run_once(self, run: RunFolder, step: int, timeout: float | None) -> None:
        with leased(run), self.started(run) as status:
            in_time = wait(run, lambda: status() is not None, timeout)
            code = status()
        if has_all_ranks(run):
            return
        if run.files("failed"):
            what = receive(run.files("failed")[0])
        elif not in_time:
            what = late(step, timeout)
        elif code:
            what = ending(code)
        else:
            what = no_step(run, step)
        output = _output(run)
        raise failure(str(self), what, output, isolation.way_out(run, output))

    @contextmanager
    def started(self, run: RunFolder) -> Iterator[Callable[[], int | None]]:
        """Yields a function that gives the command's exit status, or None while it runs."""
        machine = Machine.of(run)
        tier = isolation.tier_without_view() if machine.avoids_view else isolation.best_tier()
        private = machine.prepare(run, tier, list(map(str, self.writable)))
        variables = os.environ | environment(run) | machine.environment(private)
        outcome = run.file("outcome", process_name())
        order = Order(self.words, variables, private, run, os.getpid(), outcome)
        with run.file("output", process_name()).open("wb") as output:
            keeper = machine.launch(order, output)

        def status() -> int | None:
            if keeper.poll() is None:
                return None
            result: int | OSError = receive(outcome) if outcome.exists() else keeper.returncode
            if isinstance(result, OSError):
                raise ScriptError(f"{self} could not be started: {result.strerror or result}.")
            return result

        try:
            yield status
        finally:
            with uninterrupted():
                keeper.terminate()
                keeper.wait()
                end_processes(run)


def ending(status: int) -> str:
    if status < 0:
        return f"was ended by a signal ({signal.strsignal(-status)})"
    return f"failed with exit status {status}"


def _output(run: RunFolder) -> str:
    parts = []
    for path in run.files("output"):
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - _TAIL, 0))
            parts.append(file.read().decode(errors="replace"))
    return "\n".join(parts)
