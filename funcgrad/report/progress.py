"""Progress bars: only for long work, and only at a terminal."""

from __future__ import annotations

from typing import Any

from tqdm.auto import tqdm


def progress_bar(total: int | None, label: str, unit: str, show: bool = True) -> Any:
    # With disable=None, tqdm stays silent unless it writes to a terminal or a notebook.
    return tqdm(
        total=total, desc=label, unit=unit, delay=1, leave=False, disable=None if show else True
    )
