"""Sends what Python writes to the private folder, and lets Python read it back.

It serves the processes of a command that has no view, and the threads of a callable. A write that
reaches Python's own C code past the replaced functions is refused.
"""

from __future__ import annotations

import builtins
import errno
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

from funcgrad.auditing.isolation.calls import WRITING, Calls, Function, is_name
from funcgrad.auditing.isolation.private import Private
from funcgrad.auditing.isolation.replacing import replaced
from funcgrad.auditing.isolation.union import Union, error
from funcgrad.pytorch import files as torch_files

_METHODS = {
    "read": "stat access chdir statvfs getxattr listxattr",
    "read_link": "lstat readlink",
    "listdir": "listdir",
    "scandir": "scandir",
    "getcwd": "getcwd getcwdb",
    "open": "open",
    "change": "chmod fchmod lchmod chown fchown lchown utime truncate setxattr removexattr",
    "make": "mkdir mkfifo mknod",
    "symlink": "symlink",
    "link": "link",
    "unlink": "unlink remove",
    "rmdir": "rmdir",
    "rename": "rename replace",
}
_CHANGES = {
    **dict.fromkeys(["os.remove", "os.rmdir", "os.mkdir", "os.truncate", "os.chmod"], (0,)),
    **dict.fromkeys(["os.chown", "os.utime", "os.setxattr", "os.removexattr", "open"], (0,)),
    **dict.fromkeys(["os.rename", "os.link"], (0, 1)),
    "os.symlink": (1,),
}
"""Python's audit events, and which of their arguments are changed."""

_NATIVE = {
    "safetensors": [("serialize_file", 1, "filename", "w"), ("safe_open", 0, "filename", "r")],
    "sqlite3": [("connect", 0, "database", "a")],
    "pyarrow": [("memory_map", 0, "path", "r")],
    "torch": [],
}
"""Functions that open a file outside Python: its position, its keyword, and as `open`'s mode."""
LIBRARIES = tuple(_NATIVE)


class _Thread(threading.local):
    is_undiverted = False


_thread = _Thread()
_active: list[Diversion] = []


@contextmanager
def undiverted(value: bool = True) -> Iterator[None]:
    before, _thread.is_undiverted = _thread.is_undiverted, value
    try:
        yield
    finally:
        _thread.is_undiverted = before


class Diversion(ExitStack):
    """`applies` says whether the thread that calls it is the script's."""

    def __init__(self, private: Private, applies: Callable[[], bool] = lambda: True) -> None:
        super().__init__()
        self.calls, self._applies = Calls(Union(private)), applies
        self._home = os.getcwd()

    def install(self, *libraries: str) -> None:
        """It also covers the `libraries`, which saves a search of all modules."""
        _listen()
        _active.append(self)
        self.callback(_active.remove, self)
        arounds: list[tuple[Function, Function]] = [
            (builtins.open, self._open),
            (os.path.realpath, self._realpath),
        ]
        for method, names in _METHODS.items():
            around = partial(self._call, getattr(self.calls, method))
            arounds += [(getattr(os, name), around) for name in names.split() if hasattr(os, name)]
        self.enter_context(replaced(arounds + self._arounds_for(libraries)))

    def cover(self, *libraries: str) -> None:
        """Give the functions of these `LIBRARIES`, which are imported, the private places."""
        self.enter_context(replaced(self._arounds_for(libraries)))

    def _arounds_for(self, libraries: tuple[str, ...]) -> list[tuple[Function, Function]]:
        functions: list[tuple[Any, ...]] = [
            (getattr(sys.modules[library], name, None), *where)
            for library in libraries
            for name, *where in _NATIVE[library]
        ]
        if "torch" in libraries:
            functions += [(n.value, *where) for n, *where in torch_files.OPENERS if n.exists]
        return [(f, partial(self._native, *where)) for f, *where in functions if f is not None]

    @property
    def is_on(self) -> bool:
        return not _thread.is_undiverted and self._applies()

    def _call(
        self, method: Function, original: Function, /, *args: Any, **kwargs: object
    ) -> object:
        if _thread.is_undiverted:
            return original(*args, **kwargs)
        _thread.is_undiverted = True
        try:
            if not self._applies():
                return self._for_another_thread(method.__name__, original, args, kwargs)
            return method(original, *args, **kwargs)
        except OSError as raised:
            if args and is_name(args[0]) and isinstance(raised.filename, str):
                raised.filename = os.fspath(args[0])
            raise
        finally:
            _thread.is_undiverted = False

    def _for_another_thread(
        self, method: str, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """A process has one working folder. If the callable moves it, the others stay behind."""
        has_folder = any("dir_fd" in key and kwargs[key] is not None for key in kwargs)
        if has_folder or self.calls.resolve(".")[0] == self._home:
            return original(*args, **kwargs)
        if method == "getcwd":
            return self._home if isinstance(original(), str) else os.fsencode(self._home)
        positions = {"rename": (0, 1), "link": (0, 1), "symlink": (1,)}.get(method, (0,))
        moved = [
            os.path.join(self._home, os.fsdecode(value))
            if position in positions and is_name(value)
            else value
            for position, value in enumerate(args)
        ]
        return original(*moved, **kwargs)

    def _open(self, original: Function, /, file: Any, *args: Any, **kwargs: Any) -> Any:
        """With an opener, the file keeps the name that the script gave."""
        if _thread.is_undiverted or not is_name(file):
            return original(file, *args, **kwargs)
        given = args[6] if args[6:] else kwargs.get("opener")

        def opener(name: Any, flags: int) -> Any:
            with undiverted(False):
                return os.open(name, flags, 0o666) if given is None else given(name, flags)

        with undiverted():
            return original(file, *args[:6], **{**kwargs, "opener": opener})

    def _realpath(self, original: Function, /, filename: Any, **kwargs: object) -> object:
        """Diverted, each part of the name would be resolved from the root anew.

        Importing torch has `inspect` call this for every loaded module.
        """
        is_real = _thread.is_undiverted
        if self.is_on and is_name(filename):
            with undiverted(), suppress(OSError):
                is_real = not self.calls.resolve(filename)[1]
        with undiverted(is_real):
            return original(filename, **kwargs)

    def _native(
        self,
        position: int,
        keyword: str,
        mode: str,
        original: Function,
        /,
        *args: object,
        **kw: object,
    ) -> object:
        name: Any = args[position] if args[position:] else kw.get(keyword)
        if not (self.is_on and is_name(name)) or name == ":memory:":
            return original(*args, **kw)
        with undiverted():
            if mode == "r":
                place = self.calls.to_read(name)
            elif kw.get("uri") and os.fsdecode(name).startswith("file:"):
                place = self._database_address(os.fsdecode(name))
            else:
                place = self.calls.to_write(name, with_content=mode == "a")
        if args[position:]:
            return original(*args[:position], place, *args[position + 1 :], **kw)
        return original(*args, **{**kw, keyword: place})

    def _database_address(self, address: str) -> str:
        from urllib.parse import quote, unquote, urlsplit

        parts = urlsplit(address)
        if parts.path in ("", ":memory:") or "mode=memory" in parts.query:
            return address
        find = self.calls.to_read if "mode=ro" in parts.query else self.calls.to_write
        return f"file:{quote(find(unquote(parts.path)))}?{parts.query}"

    def hear(self, event: str, args: tuple[Any, ...]) -> None:
        if not self.is_on or (event == "open" and not args[2] & WRITING):
            return
        for name in filter(is_name, (args[position] for position in _CHANGES[event])):
            with undiverted():
                is_direct = self.calls.union.is_direct(os.path.realpath(os.fsdecode(name)))
            if not is_direct:
                raise error(errno.EACCES, name)


@cache
def _listen() -> None:
    """Python cannot remove such a hook, so there is one for all diversions."""

    def hear(event: str, args: tuple[object, ...]) -> None:
        if _active and event in _CHANGES:
            _active[-1].hear(event, args)

    sys.addaudithook(hear)
