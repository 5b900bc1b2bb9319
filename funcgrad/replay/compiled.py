"""Compiled code, which a replay runs eagerly and names as left out."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from funcgrad.pytorch.private import compiled_calls
from funcgrad.pytorch.source import current_line
from funcgrad.state.preserve import eager


@contextmanager
def running_eagerly(left_out: list[str]) -> Iterator[None]:
    lines: dict[str, None] = {}
    with eager(), compiled_calls(lambda: lines.setdefault(current_line())):
        yield
    if lines:
        left_out.append(
            f"The code that torch.compile makes, called at {', '.join(lines)}: the replay ran "
            "it eagerly."
        )
