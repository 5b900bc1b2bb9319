"""Isolation as each Python process of a run takes it up, before the script's first line."""

from __future__ import annotations

import errno
import os
import shutil
import socket
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing import util
from typing import Any

from funcgrad.auditing.folder import RunFolder, process_name, send
from funcgrad.auditing.isolation import linux, view
from funcgrad.auditing.isolation.calls import Function
from funcgrad.auditing.isolation.diversion import Diversion
from funcgrad.auditing.isolation.private import Private, is_folder
from funcgrad.auditing.isolation.replacing import replaced

for_life = ExitStack()
"""Never closed: it holds the patches that last as long as the process."""


def join(run: RunFolder) -> tuple[Private, Diversion | None]:
    """A process that srun or ssh has started is in no view, and has to confine itself."""
    private = Private.of(run)
    if view.is_inside(private):
        for_life.enter_context(replaced([(os.rename, _rename), (os.replace, _rename)]))
        return private, None
    if not os.path.isdir(private.folder):  # It is on another machine.
        folder = str(run.file("files", socket.gethostname()))
        private = replace(private, folder=folder, temporary=f"{folder}/t")
        for path in (private.layers, private.diverted, private.hidden, private.signals):
            os.makedirs(path, exist_ok=True)
        send(run.file("private", process_name()), private)
    if os.environ.get("TMPDIR") != private.temporary:
        os.makedirs(private.temporary, exist_ok=True)
        os.environ["TMPDIR"] = private.temporary
    # A callable's child may inherit the name of a folder that it cannot write to.
    for_life.enter_context(replaced([(util.get_temp_dir, lambda original: private.temporary)]))
    confine(private)
    diversion = for_life.enter_context(Diversion(private))
    diversion.install()
    return private, diversion


def confine(private: Private) -> None:
    """Have the kernel refuse this thread's native writes, if it can and does not do so already."""
    if private.tier != "python":
        with suppress(OSError):
            linux.refuse_writes(private.allowed)


def _rename(original: Function, src: Any, dst: Any, **options: object) -> None:
    """An overlay renames no older folder, and one disk may lie under several overlays."""
    try:
        original(src, dst, **options)
    except OSError as error:
        if error.errno != errno.EXDEV or any(value is not None for value in options.values()):
            raise
        if os.path.lexists(dst):
            remove = os.rmdir if is_folder(src) else os.unlink
            remove(dst)
        if is_folder(src):
            shutil.copytree(src, dst, symlinks=True)
            shutil.rmtree(src)
        else:
            shutil.copy2(src, dst, follow_symlinks=False)
            os.unlink(src)
