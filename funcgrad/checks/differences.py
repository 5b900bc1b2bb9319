"""Judges a backward pass against finite differences of its own forward pass."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from funcgrad.checks.function_call import Function, Scenario, outputs_of, pattern
from funcgrad.judge.measure import combined, distance, flat, ratio, unit_roundoff
from funcgrad.judge.nudge import Nudge
from funcgrad.judge.reporting import digits
from funcgrad.judge.rules import RUINED, SINGLE
from funcgrad.judge.trial import Trial
from funcgrad.report.data import ParameterFigures, Verdict

_DIRECTIONS = 4
_SMOOTH = 3e-6
"""An error estimate under which a relative error of 1e-4 cannot hide."""
_FLAT = 1e-6
"""A change of the outputs, for a step of the inputs' own size, that counts as none."""


@dataclass(frozen=True)
class _Slopes:
    """Root mean squares over the directions."""

    size: float
    gap: float
    error: float

    @property
    def allowed(self) -> float:
        return 10 * self.error + 16 * SINGLE * self.size

    @property
    def blur(self) -> float:
        return ratio(self.error, self.size)


class Differences:
    """`dtype` is float64, or None for a kernel that refuses it."""

    def __init__(
        self, trial: Trial, function: Function, scenario: Scenario, dtype: torch.dtype | None
    ) -> None:
        route = scenario.route(function)
        self._trial = replace(trial, routes=(route, route))
        self._function, self._scenario, self._dtype = function, scenario, dtype
        self._unit = unit_roundoff(dtype or trial.dtype)

    def rows(self) -> dict[str, ParameterFigures]:
        working = self._trial.run(0).grads
        if not all(math.isfinite(distance(g)) for g in working.values()):
            return {name: _nonfinite_row(distance(g)) for name, g in working.items()}
        replay = self._trial.run(0, self._dtype).grads
        whole = combined(map(distance, replay.values()))
        rows = {}
        for name in self._trial.params:
            slopes = self._slopes(name, replay[name])
            if slopes.blur > _SMOOTH:  # The entries may be of very different sizes.
                slopes = min(slopes, self._slopes(name, replay[name], True), key=lambda s: s.blur)
            if slopes.blur > _SMOOTH:  # On a kink the derivative is a convention. Nearby it is not.
                slopes = min(slopes, self._slopes_nearby(name), key=lambda s: s.blur)
            norm, error = distance(replay[name]), distance(working[name], replay[name])
            if slopes.gap > slopes.allowed:
                verdict = Verdict.MISMATCH
            elif not math.isfinite(slopes.error) or (
                slopes.allowed > 2.5 * RUINED * slopes.size > 0
                and norm > 2**10 * self._unit * whole
                and not self._zero_on_paper(name, replay[name], slopes)
            ):
                verdict = Verdict.INCONCLUSIVE
            else:
                lost = error > RUINED * whole and slopes.size > slopes.allowed
                verdict = Verdict.PRECISION_LOSS if lost else Verdict.ROUNDING
            gap = ratio(slopes.gap, slopes.size)
            wide = self._dtype is not None
            rows[name] = ParameterFigures(
                distance(working[name]),
                gap * norm,
                gap,
                gap if wide else None,
                ratio(slopes.allowed, slopes.size),
                digits(ratio(error, norm), unit_roundoff(self._trial.dtype))
                if wide and norm
                else None,
                verdict,
            )
        return rows

    def _zero_on_paper(self, name: str, gradient: Tensor | None, slopes: _Slopes) -> bool:
        """Whether the differences see no slope, and the gradient is only what cancelling left.

        Such a gradient changes as a whole with the inputs' last digits. A merely small one stays.
        """
        if self._dtype is None or slopes.allowed > _FLAT:
            return False
        nudges = (Nudge(seed, 2.0**-30) for seed in range(8))
        again = (self._trial.run(0, self._dtype, nudge=nudge).grads[name] for nudge in nudges)
        return any(distance(other, gradient) > distance(gradient) / 4 for other in again)

    def _slopes_nearby(self, name: str) -> _Slopes:
        with self._trial.sandbox():
            for i, parameter in enumerate(self._trial.params.values()):
                size = max(2.0**-10, 8 * unit_roundoff(parameter.dtype), self._unit**0.25)
                parameter.detach().add_(
                    pattern(parameter, 50 + i) * size * _scales(parameter, False)
                )
            return self._slopes(name, self._trial.run(0, self._dtype).grads[name])

    def _slopes(self, name: str, gradient: Tensor | None, relative: bool = False) -> _Slopes:
        parameter = self._trial.params[name]
        found = []
        for seed in range(_DIRECTIONS):
            direction = pattern(parameter, 10 + seed) * _scales(parameter, relative)
            slope, error = self._slope(name, direction)
            claimed = 0.0 if gradient is None else _dot(gradient, direction)
            found.append((max(abs(slope), abs(claimed)), abs(slope - claimed), error))
        return _Slopes(
            *(combined(column) / _DIRECTIONS**0.5 for column in zip(*found, strict=True))
        )

    def _slope(self, name: str, direction: Tensor) -> tuple[float, float]:
        """The derivative along `direction` and its error, from the best of a ladder of steps."""
        centre = self._outputs(name, direction, 0.0)
        cotangents = self._scenario.cotangents(centre)
        best = (math.nan, math.inf)
        step, smallest = (1e-3, 1e-11) if self._unit < SINGLE else (0.1, 8 * self._unit)
        while step >= smallest:
            h = 2.0 ** round(math.log2(step))
            moved = [self._outputs(name, direction, k * h) for k in (-2, -1, 1, 2)]
            a, b, c, d = (
                sum(_dot(outputs[i], g, centre[i]) for i, g in cotangents.items())
                for outputs in moved
            )
            noise = self._unit * combined(_noise(centre[i], moved[0][i]) for i in cotangents)
            near, far = (c - b) / (2 * h), (d - a) / (4 * h)
            # The fourth difference is tiny for a smooth function, and of full size at a kink.
            error = abs(near - far) + abs(a + d - 4 * (b + c)) / h + 2 * noise / h
            error += 2 * self._unit / h * abs(near)
            if error > 30 * best[1] or error <= 1e-9 * abs(near):
                return min(best, ((4 * near - far) / 3, error), key=lambda pair: pair[1])
            if error < best[1] and (near or not best[0] or math.isnan(best[0])):
                best = (4 * near - far) / 3, error
            step /= 10 if self._unit < SINGLE else 4
        return best

    def _outputs(self, name: str, direction: Tensor, step: float) -> list[Tensor]:
        outputs: list[Tensor] = []
        function = self._function

        def route(model: Any, _: Any) -> None:
            parameter = self._trial.params[name].detach()
            parameter.add_(direction.to(parameter.dtype), alpha=step)
            results = outputs_of(function(*model.fresh()[0]))
            # What the function marks as not differentiable must not count as a slope.
            outputs[:] = [
                r.detach().clone() if r.requires_grad else torch.zeros_like(r) for r in results
            ]

        try:
            replace(self._trial, routes=(route, route)).run(0, self._dtype)
        except RuntimeError:  # The step left the function's domain.
            if not step:
                raise
            return [torch.full_like(out, math.nan) for out in self._outputs(name, direction, 0.0)]
        return outputs


def _nonfinite_row(norm: float) -> ParameterFigures:
    verdict = Verdict.INCONCLUSIVE if math.isfinite(norm) else Verdict.NONFINITE
    return ParameterFigures(norm, math.nan, math.nan, None, None, None, verdict)


def _scales(tensor: Tensor, relative: bool) -> Tensor:
    """The unit of each entry's step, a power of two. Masks such as -1e9 or -inf do not move."""
    sizes = tensor.detach().abs()
    usual = sizes[(sizes > 0) & sizes.isfinite()].double().cpu()
    typical = float(usual.kthvalue(len(usual) // 4 + 1).values) if len(usual) else 1.0
    typical = 1.0 if typical > 1e8 and (sizes < typical).any() else typical
    scales = (
        torch.where(sizes > 0, sizes, typical) if relative else torch.full_like(sizes, 2 * typical)
    )
    return torch.where(sizes < 1e6 * max(typical, 1.0), scales.log2().round().exp2(), 0)


def _noise(centre: Tensor, moved: Tensor) -> float:
    """The size of the outputs whose rounding enters a difference. A huge constant one does not."""
    if centre.shape != moved.shape:
        return math.nan
    return distance(centre[(centre != moved) | (centre.abs() < 1e6)])


def _dot(a: Tensor, b: Tensor, origin: Tensor | None = None) -> float:
    """The inner product of `a - origin` with `b`. Subtracting first keeps the small digits."""
    x = flat(a).cpu().double()
    if origin is not None:
        start = flat(origin).cpu().double()
        if start.shape != x.shape:
            return math.nan
        x = torch.where(x == start, 0.0, x - start)
    return float(x @ flat(b).cpu().double())
