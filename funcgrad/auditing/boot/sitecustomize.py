"""Python runs this first in each process of an audited or a watched command.

Its folder is on PYTHONPATH.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_IS_WATCHED = "FUNCGRAD_WATCH" in os.environ and "FUNCGRAD_AUDIT" not in os.environ


def _run(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


class _NoTorch:
    """In a Python that funcgrad cannot join, nothing would stop the script at its step."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "torch":
            sys.exit("funcgrad audit needs the script to run on Python 3.10 or later.")


if sys.hexversion < 0x030A0000:
    if not _IS_WATCHED:
        sys.meta_path.insert(0, _NoTorch())
# The command's Python may have no funcgrad, or another version, so the audit brings its own.
elif "funcgrad" not in sys.modules:
    _run(importlib.machinery.PathFinder.find_spec("funcgrad", [_HERE]))
    _PACKAGE = "funcgrad.watching" if _IS_WATCHED else "funcgrad.auditing.inside"
    importlib.import_module(_PACKAGE + ".startup").start()

if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    _run(importlib.machinery.PathFinder.find_spec("sitecustomize"))  # The user's own.
