"""Runs a user's check file, and the check that its `build()` asks for."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import decode_source, find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import funcgrad
from funcgrad.cli.streams import complain
from funcgrad.report.data import Report
from funcgrad.report.tables import listing

_WANTED = "a dict with 'model', 'batch', and either 'route_a' and 'route_b' or 'loss_fn'"


def run_check_file(path: Path, over: Any, micro_batch_size: int | None, reduction: Any) -> Report:
    if reduction is not None and micro_batch_size is None:
        raise ValueError("--reduction applies to accumulation. Add --micro-batch-size N.")
    with _imported(path) as module:
        built = _build(path, module)
        model, batch = built["model"], built["batch"]
        routes = [name for name in ("route_a", "route_b") if name in built]
        if len(routes) == 2:
            if over or micro_batch_size:
                flag = "--over" if over else "--micro-batch-size"
                complain(f"{path} gives two routes, so they are compared and {flag} is ignored.")
            return funcgrad.compare(model, built["route_a"], built["route_b"], batch)
        if routes:
            complain(f"{path} gives only {routes[0]} of the two routes, so loss_fn is checked.")
        loss_fn = built["loss_fn"]
        if micro_batch_size is None:
            return funcgrad.check_sum(model, loss_fn, batch, over=over or "losses")
        return funcgrad.check_accumulation(
            model, loss_fn, batch, micro_batch_size=micro_batch_size, reduction=reduction or "mean"
        )


def _build(path: Path, module: ModuleType) -> Mapping[str, Any]:
    if not callable(getattr(module, "build", None)):
        raise ValueError(f"{path} has no function build(). Define one that returns {_WANTED}.")
    built = module.build()
    if not isinstance(built, Mapping):
        raise TypeError(f"build() in {path} returned a {type(built).__name__}. Return {_WANTED}.")
    given = {key: value for key, value in built.items() if value is not None}
    has_route = "route_a" in given or "route_b" in given
    functions = ["route_a", "route_b"] if has_route and "loss_fn" not in given else ["loss_fn"]
    if missing := [key for key in ("model", "batch", *functions) if key not in given]:
        raise ValueError(f"build() in {path} returned no {listing(missing)}. Return {_WANTED}.")
    return given


@contextmanager
def _imported(path: Path) -> Iterator[ModuleType]:
    """Run the file as `python FILE.py` would, but under a name other than `__main__`."""
    try:
        source = decode_source(path.read_bytes())
    except (SyntaxError, UnicodeError):
        source = "\0"
    if "\0" in source:
        raise ValueError(
            f"{path} is not Python source in UTF-8. For saved gradients, use funcgrad diff."
        )
    path = path.resolve()
    # Dataclasses and pickle look the module up by name, and a library's name must not be taken.
    free = path.stem.isidentifier() and path.stem not in sys.modules and not find_spec(path.stem)
    module = ModuleType(path.stem if free else "__check_file__")
    module.__file__ = str(path)
    argv, search_path = sys.argv, sys.path[:]
    sys.argv, sys.modules[module.__name__] = [str(path)], module
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        yield module
    finally:
        sys.argv, sys.path[:] = argv, search_path
        sys.modules.pop(module.__name__, None)
