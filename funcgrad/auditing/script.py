"""A script that can be started again and again, each time up to the same step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from funcgrad.auditing.error import ScriptError, Unfit
from funcgrad.auditing.folder import Start, receive, send
from funcgrad.auditing.messages import Feed, Plan, Weights
from funcgrad.auditing.step import Step
from funcgrad.runs.request import Intervention, Request


class Launcher(Protocol):
    @property
    def cautions(self) -> Sequence[str]:
        """What the user must be told about their files, before the first start and after."""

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
    first_run: Step = field(init=False)

    def run_first(self, weights: Sequence[Weights] = (), feeds: Sequence[Feed] = ()) -> None:
        """The working run, which also finds the step's samples and keeps its weights."""
        plan = Plan(self.setting.step, Request(), True, self._skips, feeds, weights)
        self.first_run = self._start(plan, "as it is")

    def again(self, request: Request, feeds: Sequence[Feed], purpose: str) -> Step:
        plan = Plan(self.setting.step, request, False, self._skips, feeds, self.first_run.weights)
        return replace(self._start(plan, purpose), surveys=self.first_run.surveys)

    @property
    def _skips(self) -> int:
        return self.first_run.surveys[0].skips if self.starts else 0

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
        after_steps = [receive(path) for path in start.files("after")]
        return Step(records, after_steps, [record.survey for record in records])
