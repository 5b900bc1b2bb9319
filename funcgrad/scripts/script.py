"""A script that can be started again and again, each time up to the same step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from funcgrad.runs.request import Intervention, Request
from funcgrad.scripts.error import ScriptError, Unfit
from funcgrad.scripts.folder import Start, receive, send
from funcgrad.scripts.messages import Feed, Plan, Weights
from funcgrad.scripts.step import Step


class Launcher(Protocol):
    def run(self, start: Start, step: int, timeout: float | None) -> None: ...


@dataclass(frozen=True)
class Setting:
    """What holds for all the starts of one audit."""

    folder: Path
    step: int
    timeout: float | None
    interventions: tuple[Intervention, ...]
    announce: Callable[[str], None]
    numbers: Iterator[int]


@dataclass
class Script:
    launcher: Launcher
    setting: Setting
    name: str
    starts: int = 0
    probes: int = 0
    """How many starts may measure each kind of noise. None do, unless the verdict needs them."""
    scouted: Step = field(init=False)

    def scout(self, weights: Sequence[Weights] = (), feeds: Sequence[Feed] = ()) -> None:
        """The working run, which also finds the step's samples and keeps its weights."""
        plan = Plan(self.setting.step, Request(), True, self._skips, feeds, weights)
        self.scouted = self._start(plan, "as it is")

    def again(self, request: Request, feeds: Sequence[Feed], purpose: str) -> Step:
        plan = Plan(self.setting.step, request, False, self._skips, feeds, self.scouted.weights)
        return replace(self._start(plan, purpose), surveys=self.scouted.surveys)

    @property
    def _skips(self) -> int:
        return self.scouted.surveys[0].skips if self.starts else 0

    def _start(self, plan: Plan, purpose: str) -> Step:
        setting = self.setting
        number = next(setting.numbers)
        setting.announce(f"run {number}: {self.name} {purpose}")
        start = Start(setting.folder / f"start-{number}")
        start.path.mkdir()
        request = replace(plan.request.under(*setting.interventions), keep="fine sketch")
        send(start.plan, replace(plan, request=request))
        self.starts += 1
        try:
            self.launcher.run(start, setting.step, setting.timeout)
        except ScriptError:
            if start.files("unfit"):
                raise Unfit(receive(start.files("unfit")[0])) from None
            raise
        records = [receive(path) for path in start.files("step")]
        aftermaths = [receive(path) for path in start.files("after")]
        return Step(records, aftermaths, [record.survey for record in records])
