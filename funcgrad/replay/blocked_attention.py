"""What a GPU's fused attention computes, in any dtype, for a block of keys at a time.

PyTorch's own float64 form holds a weight for every pair of positions at once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from funcgrad.pytorch.dispatch import Op

FUSED = {
    f"_scaled_dot_product_{kind}{half}"
    for kind in (
        *("efficient_attention", "flash_attention", "cudnn_attention"),
        "fused_attention_overrideable",
    )
    for half in ("", "_backward")
}
BLOCK_WEIGHTS = 2**24

Read = Callable[[Tensor], Tensor]
Kept = Callable[[slice], Tensor]
"""Where dropout keeps the weights of these keys. It takes as many keys as a value has entries."""


class BlockedAttention:
    """Of one of the `FUSED` ops. `read` gives the wide value of each of its tensors."""

    def __init__(self, op: Op, read: Read, kept: Kept | None = None) -> None:
        self._op, self._read, self._kept = op, read, kept
        self._q, k, v = (read(op.get(name)) for name in ("query", "key", "value"))
        self._group = self._q.shape[1] // k.shape[1]  # Of query heads that share their keys.
        self._k, self._v = (t.repeat_interleave(self._group, 1) for t in (k, v))
        scale = op.get("scale")
        self._scale = self._q.shape[-1] ** -0.5 if scale is None else scale

    def results(self) -> list[Tensor | None]:
        """The op's first results: the output and its log-sum-exp, or else the gradients."""
        return self._backward() if self._op.name.endswith("backward") else self._forward()

    def _forward(self) -> list[Tensor | None]:
        total = self._log_total()
        out = self._q.new_zeros(*self._q.shape[:-1], self._v.shape[-1])
        for keys in self._blocks():
            weights = (self._scores(keys) - total).exp_() * self._dropout(keys)
            out += weights @ self._v[:, :, keys]
        return [out, total[..., 0]]

    def _backward(self) -> list[Tensor | None]:
        op, q, k, v = self._op, self._q, self._k, self._v
        grad, stored = self._read(op.args[0]), positions_of(op.get("logsumexp"), q)
        # Ring attention hands in the total and the output over the keys of all ranks.
        total = self._log_total() if stored is None else self._read(stored)[..., None]
        mean = (grad * self._read(op.get("out"))).sum(-1, keepdim=True)
        to_q, to_k, to_v = map(torch.zeros_like, (q, k, v))
        wants_bias = op.get("grad_input_mask", [False])[-1] and op.get("attn_bias") is not None
        to_bias = q.new_zeros(*q.shape[:-1], k.shape[2]) if wants_bias else None
        for keys in self._blocks():
            weights, dropout = (self._scores(keys) - total).exp_(), self._dropout(keys)
            to_scores = weights * (grad @ v[:, :, keys].mT * dropout - mean)
            to_q += to_scores @ k[:, :, keys] * self._scale
            to_k[:, :, keys] = to_scores.mT @ q * self._scale
            to_v[:, :, keys] = (weights * dropout).mT @ grad
            if to_bias is not None:
                to_bias[..., keys] = to_scores
        to_k, to_v = (t.unflatten(1, (-1, self._group)).sum(2) for t in (to_k, to_v))
        return [to_q, to_k, to_v, to_bias]

    def _blocks(self) -> Iterator[slice]:
        count, queries = self._k.shape[2], math.prod(self._q.shape[:-1])
        width = self._v.shape[-1] if self._kept else max(1, BLOCK_WEIGHTS // queries)
        return (slice(start, min(start + width, count)) for start in range(0, count, width))

    def _log_total(self) -> Tensor:
        """A query that may see no key gets 0, so that its weights are zero and not NaN."""
        total = self._q.new_full((*self._q.shape[:-1], 1), -math.inf)
        for keys in self._blocks():
            total = total.logaddexp(self._scores(keys).logsumexp(-1, keepdim=True))
        return total.masked_fill(total == -math.inf, 0)

    def _scores(self, keys: slice) -> Tensor:
        scores: Tensor = self._q @ self._k[:, :, keys].mT * self._scale
        length, count = scores.shape[2], self._k.shape[2]
        bias = self._op.get("attn_bias")
        if bias is not None:
            scores += self._read(bias.expand(*bias.shape[:-1], count)[..., keys])
        if self._op.get("is_causal"):
            # FlashAttention lines up the last query with the last key, and the others the first.
            lead = count - length if "flash" in self._op.name else 0
            future = scores.new_ones(scores.shape[2:], dtype=torch.bool)
            scores.masked_fill_(future.triu(1 + lead - keys.start), -math.inf)
        return scores

    def _dropout(self, keys: slice) -> Any:
        if self._kept is None:
            return 1.0
        return self._kept(keys).to(self._q.device).to(self._q.dtype) / (
            1 - self._op.get("dropout_p")
        )


def positions_of(logsumexp: Tensor | None, query: Tensor) -> Tensor | None:
    """A kernel's log-sum-exp without its padding, if it has one number a query."""
    if logsumexp is None or logsumexp.shape[:2] != query.shape[:2] or logsumexp.ndim < 3:
        return None
    rows = logsumexp.flatten(2)[..., : query.shape[2]]
    return rows if rows.shape == query.shape[:3] else None
