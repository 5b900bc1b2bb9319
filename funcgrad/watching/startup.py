"""Starts a watch in each Python process of `funcgrad watch`, once that has imported torch."""

from __future__ import annotations

import atexit
import json
import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from funcgrad.auditing.inside.imports import after_torch

VARIABLE = "FUNCGRAD_WATCH"
"""Holds the options as JSON. `auditing/boot/sitecustomize.py` looks for it by this name."""


def start() -> None:
    options = json.loads(os.environ[VARIABLE])

    def attach() -> None:
        try:
            from funcgrad.watching.watch import started
            from funcgrad.watching.weights import Weights

            path = options["out"] and Path(options["out"])
            for_life = ExitStack()
            for_life.enter_context(started(Weights(None, []), options["every"], path, tell=_tell))
            atexit.register(for_life.close)
        except Exception as error:
            _tell(f"this process cannot be watched ({error!r}). The training goes on.")

    after_torch(attach)


def _tell(text: str) -> None:
    with suppress(OSError, ValueError):  # The script may have closed the stream.
        print(f"funcgrad: {text}", file=sys.stderr, flush=True)
