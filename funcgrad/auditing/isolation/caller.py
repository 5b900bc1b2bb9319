"""Isolation for a callable, which shares its process with the user's other work.

Only the callable's own threads and processes are diverted, confined and ended. The process's other
threads, and the helpers that multiprocessing and Inductor keep for later, are left alone.
"""

from __future__ import annotations

import logging
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import forkserver, resource_sharer, resource_tracker, util
from typing import Any

from funcgrad.auditing.isolation.caches import library_caches
from funcgrad.auditing.isolation.calls import Function
from funcgrad.auditing.isolation.diversion import LIBRARIES, Diversion, undiverted
from funcgrad.auditing.isolation.joining import confine
from funcgrad.auditing.isolation.private import Private
from funcgrad.auditing.isolation.replacing import replaced
from funcgrad.auditing.processes import POLL
from funcgrad.pytorch.registry import wrapped

_PATIENCE = 5.0
"""Seconds for a thread of the callable to finish what it is saving, while that is still private."""


class Threads:
    """Tells the callable's threads from the others: those it starts, and tasks it gives a pool."""

    def __init__(self) -> None:
        self._local = threading.local()
        self._is_following = False
        self._started: list[threading.Thread] = []
        self._tasks: list[Future[Any]] = []

    def is_own(self) -> bool:
        return self._is_following and getattr(self._local, "is_own", False)

    @contextmanager
    def marked(self, is_own: bool) -> Iterator[None]:
        before, self._local.is_own = self.is_own(), is_own
        try:
            yield
        finally:
            self._local.is_own = before

    @contextmanager
    def following(self) -> Iterator[None]:
        with (
            self.marked(True),
            wrapped(threading.Thread, "start", self._start),
            wrapped(ThreadPoolExecutor, "submit", self._submit),
        ):
            self._is_following = True
            try:
                yield
            finally:
                self._is_following = False

    def let_finish(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        wait(self._tasks, _PATIENCE)
        for thread in self._started:
            if thread.is_alive() and not thread.daemon:
                thread.join(max(deadline - time.monotonic(), 0))

    def _start(self, original: Function, thread: threading.Thread) -> None:
        if self.is_own():
            vars(thread)["run"] = self.marked(True)(thread.run)
            self._started.append(thread)
        original(thread)

    def _submit(
        self,
        original: Function,
        pool: ThreadPoolExecutor,
        task: Function,
        /,
        *a: object,
        **kw: object,
    ) -> object:
        if not self.is_own():
            return original(pool, task, *a, **kw)
        with self.marked(False):  # The pool's thread may go on to serve others.
            future = original(pool, self.marked(True)(partial(task, *a, **kw)))
        self._tasks.append(future)
        return future


@contextmanager
def isolated(private: Private, variables: dict[str, str], threads: Threads) -> Iterator[None]:
    """`variables` make a Python process join the run."""
    for library in ("safetensors", "sqlite3"):  # The callable may be the first to import them.
        with suppress(ImportError):
            if find_spec(library):
                import_module(library)
    with ExitStack() as stack:
        stack.callback(_put_back_environment, dict(os.environ))
        stack.callback(os.chdir, os.getcwd())
        # Inductor remembers its folder, which so must not be the run's temporary one.
        inductor = library_caches().get("TORCHINDUCTOR_CACHE_DIR", private.temporary)
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", inductor)
        diversion = stack.enter_context(Diversion(private, threads.is_own))
        diversion.install(*(library for library in LIBRARIES if library in sys.modules))
        stack.enter_context(threads.following())
        stack.callback(_close_new_logs, private, diversion)
        stack.callback(threads.let_finish)
        stack.enter_context(_Children(private, variables, threads, diversion).followed())
        yield


def _put_back_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


def _close_new_logs(private: Private, diversion: Diversion) -> None:
    """Or the user's later lines would go to a private file, which is about to be removed."""
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in list(getattr(logger, "handlers", ())):
            if isinstance(handler, logging.FileHandler) and handler.stream is not None:
                with undiverted(), suppress(OSError, ValueError):
                    own = os.stat(
                        private.diverted + diversion.calls.resolve(handler.baseFilename)[0]
                    )
                    if os.path.samestat(own, os.fstat(handler.stream.fileno())):
                        logger.removeHandler(handler)  # type: ignore[union-attr]
                        handler.close()


class _Children:
    def __init__(
        self, private: Private, variables: dict[str, str], threads: Threads, diversion: Diversion
    ) -> None:
        self._private, self._variables = private, variables
        self._threads, self._diversion = threads, diversion
        self._caller = os.getpid()
        self._server = forkserver.ForkServer()
        self._pids: list[int] = []

    @contextmanager
    def followed(self) -> Iterator[None]:
        arounds: list[tuple[Function, Function]] = [
            (os.fork, self._fork),
            (os.system, self._system),
            (tempfile.gettempdir, lambda original: self._private.temporary),
            (util.spawnv_passfds, self._spawn),
            (util.get_temp_dir, lambda original: self._private.temporary),
            (resource_tracker.ensure_running, self._for_later),
            (forkserver.ensure_running, lambda original: self._server.ensure_running()),
            (forkserver.connect_to_new_process, self._connect),
        ]
        with (
            replaced([(function, partial(self._if_own, around)) for function, around in arounds]),
            wrapped(subprocess.Popen, "__init__", partial(self._if_own, self._popen)),
            wrapped(resource_sharer.DupFd, "__init__", partial(self._if_own, self._for_later)),
        ):
            try:
                yield
            finally:
                self._end()

    def _if_own(
        self, around: Function, original: Function, /, *args: object, **kwargs: object
    ) -> object:
        if self._threads.is_own():
            return around(original, *args, **kwargs)
        return original(*args, **kwargs)

    def _added_to(self, given: Mapping[str, str]) -> dict[str, str]:
        """The callable may have its own PYTHONPATH for the child."""
        boot = self._variables["PYTHONPATH"].partition(os.pathsep)[0]
        path = os.pathsep.join(filter(None, [boot, given.get("PYTHONPATH")]))
        return self._variables | {"PYTHONPATH": path}

    def _settings(self) -> list[str]:
        return [f"{name}={value}" for name, value in self._added_to(os.environ).items()]

    def _for_later(self, original: Function, /, *args: object) -> object:
        """It starts a helper that the caller's process goes on using."""
        with self._threads.marked(os.getpid() != self._caller):
            return original(*args)

    def _connect(self, original: Function, descriptors: Any) -> Any:
        return self._server.connect_to_new_process(descriptors)

    def _fork(self, original: Function) -> int:
        pid: int = original()
        if pid:
            self._pids.append(pid)
        else:
            with undiverted():
                confine(self._private)
            threading.Thread(target=_end_with, args=(self._caller,), daemon=True).start()
        return pid

    def _spawn(self, original: Function, path: Any, words: Any, descriptors: Any) -> object:
        if "resource_tracker" in str(words):
            return original(path, words, descriptors)
        settings = self._settings()
        pid = original(b"/usr/bin/env", ["env", *settings, path, *words[1:]], descriptors)
        self._pids.append(pid)
        return pid

    def _popen(
        self, original: Function, process: object, /, args: object, *rest: object, **kw: Any
    ) -> None:
        if "compile_worker" in str(args):
            original(process, args, *rest, **kw)
            return
        given = os.environ if kw.get("env") is None else kw["env"]
        kw["env"] = {**given, **self._added_to(given)}
        with undiverted():
            kw["cwd"] = self._diversion.calls.to_read(kw.get("cwd"))
        self._confined(partial(original, process, args, *rest, **kw))

    def _system(self, original: Function, command: Any) -> Any:
        settings = shlex.join(self._settings())
        return self._confined(partial(original, f"export {settings}\n{os.fsdecode(command)}"))

    def _confined(self, start: Function) -> object:
        """Landlock binds a thread for good, so one that is made for it starts the process."""
        with self._threads.marked(False):
            pool = ThreadPoolExecutor(1, initializer=confine, initargs=(self._private,))
            future = pool.submit(start)
        pool.shutdown(wait=False)
        return future.result()

    def _end(self) -> None:
        """A DataLoader's worker takes SIGTERM from its parent as no fault. Others get SIGKILL."""
        for number, patience in ((signal.SIGTERM, 1.0), (signal.SIGKILL, _PATIENCE)):
            for pid in filter(_is_running, self._pids):
                os.kill(pid, number)
            deadline = time.monotonic() + patience
            while any(map(_is_running, self._pids)) and time.monotonic() < deadline:
                time.sleep(POLL / 10)
        alive = vars(self._server).get("_forkserver_alive_fd")
        if alive is not None:
            os.close(alive)
            with suppress(OSError):
                os.waitpid(vars(self._server)["_forkserver_pid"], 0)


def _is_running(child: int) -> bool:
    """It leaves the exit status for multiprocessing to collect."""
    try:
        if hasattr(os, "waitid"):
            return os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
        return not os.waitpid(child, os.WNOHANG)[0]  # macOS before Python 3.13.
    except ChildProcessError:
        return False


def _end_with(caller: int) -> None:
    with suppress(ProcessLookupError):
        while True:
            os.kill(caller, 0)
            time.sleep(5 * POLL)
    os.kill(os.getpid(), signal.SIGKILL)
