"""The cases that do not pass, each with the plain PyTorch script that confirms it."""

from typing import NamedTuple


class Settled(NamedTuple):
    result: str
    """The verdict and the first cause."""
    script: str


SETTLED = {}
