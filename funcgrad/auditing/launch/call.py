"""One run of a callable, in the caller's own process."""

from __future__ import annotations

import gc
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TextIO

from torch import nn
from torch.optim import Optimizer

from funcgrad.auditing.folder import RunFolder, process_name, receive
from funcgrad.auditing.inside.probe import Probe, wait_for_the_end
from funcgrad.auditing.isolation.caches import library_caches
from funcgrad.auditing.isolation.caller import Threads, isolated
from funcgrad.auditing.isolation.changes import note_training, noting_training
from funcgrad.auditing.isolation.machine import Machine, link_inductor, tier_without_view, way_out
from funcgrad.auditing.isolation.private import LAUNCHER
from funcgrad.auditing.launch.waiting import failure, has_all_ranks, late, no_step, wait
from funcgrad.auditing.launch.workspace import environment, handling, uninterrupted
from funcgrad.auditing.processes import end_processes, leased, sign_in
from funcgrad.pytorch.modes import leaving_no_mode, load_compiler
from funcgrad.state.older import Older
from funcgrad.state.preserve import preserved
from funcgrad.state.reach import Reach, reach
from funcgrad.state.stand_ins import stand_ins


class _Stop(BaseException):
    """Ends the callable. Code that catches `Exception` lets it through."""


@dataclass(frozen=True)
class Call:
    train: Callable[[], object]
    writable: Sequence[Path] = ()

    @property
    def cautions(self) -> Sequence[str]:
        return ()

    def __str__(self) -> str:
        name = getattr(getattr(self.train, "func", self.train), "__name__", "<")
        return "the callable" if name.startswith("<") else f"{name}()"

    def run(self, run: RunFolder, step: int, timeout: float | None) -> None:
        output, error, overdue = io.StringIO(), None, threading.Event()
        found = reach(nn.Module(), self.train)
        load_compiler()
        threads = Threads()
        older = Older(found, threads.is_own)
        gc.freeze()  # Collections then only look at what the callable has made.
        try:
            with (
                leased(run),
                preserved(found),
                stand_ins(found),
                _hidden(output, threads),
                self._isolated(run, found, threads),
                older.kept(),
                leaving_no_mode(),
                _probed(run, found) as probe,
                _interrupted_when_over(run, timeout, overdue),
            ):
                try:
                    self.train()
                except (Exception, SystemExit) as raised:
                    probe.script_ended(raised)
                    raise
                probe.script_ended()
        except _Stop:
            pass
        except (Exception, SystemExit) as raised:
            error = raised
        finally:
            with uninterrupted():
                end_processes(run)
                gc.collect()  # A DataLoader's workers end with its iterator.
                gc.unfreeze()
        if has_all_ranks(run):
            return
        if run.files("failed"):
            what = receive(run.files("failed")[0])
        elif overdue.is_set():
            what = late(step, timeout)
        elif error is not None:
            what = f"raised {error!r}"
        else:
            run.file("torch", "caller").touch()
            what = no_step(run, step)
        advice = way_out(run, str(error))
        raise failure(str(self), what, output.getvalue(), advice) from error

    @contextmanager
    def _isolated(self, run: RunFolder, found: Reach, threads: Threads) -> Iterator[None]:
        # The libraries of this process remember what they have put in their caches.
        writable = [*map(str, self.writable), *library_caches().values()]
        private = Machine.of(run).prepare(run, tier_without_view(), writable)
        link_inductor(private, library_caches().get("TORCHINDUCTOR_CACHE_DIR"))
        if any(isinstance(helper, Optimizer) for helper in found.helpers):
            note_training(private)
        variables = environment(run) | {LAUNCHER: process_name(), "TMPDIR": private.temporary}
        with isolated(private, variables, threads), noting_training(private):
            yield


@contextmanager
def _probed(run: RunFolder, found: Reach) -> Iterator[Probe]:
    caller, trainer = os.getpid(), threading.current_thread()

    def stop() -> NoReturn:
        if os.getpid() == caller:
            raise _Stop if threading.current_thread() is trainer else SystemExit
        sign_in(run)  # A rank that the callable has forked.
        wait_for_the_end()

    probe = Probe(run, stop)
    try:
        probe.attach()
        for module in found.modules:
            probe.module_made(module)
        for helper in found.helpers:
            if isinstance(helper, Optimizer):
                probe.optimizer_made(helper)
        yield probe
    finally:
        with uninterrupted():
            probe.detach()


@contextmanager
def _interrupted_when_over(
    run: RunFolder, timeout: float | None, overdue: threading.Event
) -> Iterator[None]:
    """A callable that has spawned ranks waits for them, and one that hangs needs a signal too."""
    returned, main = threading.Event(), threading.current_thread()

    def watch() -> None:
        if not wait(run, returned.is_set, timeout):
            overdue.set()
        elif returned.wait(1.0) or not run.files("process"):
            return
        if main is threading.main_thread() and main.ident is not None:
            signal.pthread_kill(main.ident, signal.SIGUSR1)

    def stop(*_: object) -> None:
        if not returned.is_set():
            raise _Stop

    watcher = threading.Thread(target=watch, daemon=True)
    with handling(stop, signal.SIGUSR1):
        watcher.start()
        try:
            yield
        finally:
            returned.set()
            watcher.join()


class _Diverted(io.TextIOBase):
    """Other threads write on to the real stream, and so does a logger that keeps this one."""

    def __init__(self, real: TextIO, output: io.StringIO, threads: Threads) -> None:
        self._real, self._output, self._threads = real, output, threads

    def write(self, text: str) -> int:
        return int((self._output if self._threads.is_own() else self._real).write(text))

    def flush(self) -> None:
        with suppress(ValueError, AttributeError):  # It is closed, or there is none.
            self._real.flush()


@contextmanager
def _hidden(output: io.StringIO, threads: Threads) -> Iterator[None]:
    with ExitStack() as stack:
        for redirect, real in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
            stream: Any = _Diverted(real, output, threads)
            stack.enter_context(redirect(stream))
        stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("default")
        yield
