"""Keeps the overflows that autograd has in float16.

Factors are multiplied in float32, so a row beyond 65,504 would look finite where `backward()`
gives an infinity, and a loss scale would never come down. `smaller_form` forms such rows in full.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from funcgrad.gradients.rows.factored import FactoredRows
from funcgrad.gradients.rows.factors import Convolution, Lookup, Term

_LARGEST = torch.finfo(torch.float16).max


def overflows(terms: Sequence[Term], n: int, parameter: Tensor) -> bool:
    """Whether one of these float16 terms, or their sum, leaves the range for any sample."""
    bound = torch.stack([_bound(term) for term in terms]).sum(0)
    doubtful = (bound > _LARGEST).nonzero().flatten()
    if not len(doubtful):
        return False
    groups = [[term] for term in terms]
    if len(terms) > 1 and len({(term.groups, term.route is None) for term in terms}) == 1:
        groups.append(list(terms))
    for group in groups:
        for _, block in FactoredRows(group, n, parameter).select(doubtful).blocks():
            if block.half().isinf().any():
                return True
    return False


def _bound(term: Term) -> Tensor:
    """No entry of a sample's row is larger than this."""
    right = term.right.flatten(1).abs().amax(1).float()
    if isinstance(term.kind, Lookup):
        return right * term.left.shape[1]
    over_positions = [1]
    if isinstance(term.kind, Convolution):
        over_positions += range(3, term.left.ndim)
    return right * term.left.abs().sum(over_positions, dtype=torch.float32).amax(1)
