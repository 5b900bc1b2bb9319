"""Lets a process of the script run to the audited step, records that, and stops the process."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import cached_property
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from funcgrad.auditing.folder import Start, process_name, receive, send
from funcgrad.auditing.inside.after_step import Watch
from funcgrad.auditing.inside.attempt import Attempt
from funcgrad.auditing.inside.events import reporting_to
from funcgrad.auditing.inside.first_run import FirstRun
from funcgrad.auditing.inside.loaders import Loaders
from funcgrad.auditing.inside.model import Model, find_model, held_by
from funcgrad.auditing.inside.rounds import Round
from funcgrad.auditing.inside.weights import keep_weights, load_weights
from funcgrad.auditing.launch.waiting import has_all_ranks
from funcgrad.auditing.messages import Feed, Loaded, Plan, Record, Slot
from funcgrad.inputs.batch import tensors_in
from funcgrad.pytorch.private import load_compiler, unobserved
from funcgrad.pytorch.source import describe_error
from funcgrad.runs.request import Intervention, Request

_LATER = "Audit a later step, with --step 2"


def wait_for_the_end() -> NoReturn:
    """The audit kills the process. To exit would break the other ranks, and let a shell go on."""
    while True:
        threading.Event().wait()


class Probe:
    def __init__(self, start: Start, stop: Callable[[], NoReturn] = wait_for_the_end) -> None:
        self._start, self.stop = start, stop
        self._plan: Plan = receive(start.plan)
        self._patches, self._modes = ExitStack(), ExitStack()
        self._loaders = Loaders(start.store, self._feed, self._batch_delivered)
        self._first_run = FirstRun(self._loaders) if self._plan.is_first_run else None
        self._modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._trainer: threading.Thread | None = None
        self._given: weakref.WeakSet[Any] = weakref.WeakSet()
        self._round = Round()
        self._ever_stepped: set[int] = set()
        self._rounds = self._skips = 0
        self._is_fed = self._is_following = self._calls_modules = self._has_answered = False
        self._loaded: Loaded | None = None
        self._attempt: Attempt | None = None
        self._watch: Watch | None = None

    def attach(self) -> None:
        self._patches.enter_context(reporting_to(self))
        self._patches.enter_context(self._loaders.intercepting())
        self._loaders.around_fetch = lambda: (
            self._attempt.fetching() if self._attempt else nullcontext()
        )
        self._loaders.on_unfit = self._unfit
        forked = weakref.WeakMethod(self._forked)
        os.register_at_fork(after_in_child=lambda: (forked() or (lambda: None))())

    def detach(self) -> None:
        self._leave_modes()
        self._patches.close()

    # What the script does.

    def module_made(self, module: nn.Module) -> None:
        self._modules[id(module)] = module

    def optimizer_made(self, optimizer: Optimizer) -> None:
        if any(known is optimizer for known in self._living_optimizers):
            return
        self._optimizers.append(weakref.ref(optimizer))
        if self._watch is None and not (self._attempt and self._attempt.passes):
            self._start_over()
        self._trainer = threading.current_thread()
        if not self._modules or all(type(p) is torch.Tensor for p in held_by(optimizer)):
            self._begin_without_modules()

    def module_called(self, module: nn.Module, arguments: Any) -> None:
        if self._loaders.is_fetching:
            return
        self._look()
        self._modules.setdefault(id(module), module)  # A callable may use an older one.
        self._calls_modules = True
        self._settle_weights()
        # A frozen model that runs first belongs to the step. A validation does not.
        if torch.is_grad_enabled() or self._is_fed or not self._loaders.loops:
            self._begin()
        if self._attempt is not None:
            self._attempt.note_call(module, arguments)

    def backward_begins(self, roots: Any, accumulates: bool) -> None:
        self._look()
        if accumulates:
            self._loaders.note_backward()
        if self._watch is not None:
            if accumulates:
                self._watch.note_backward()
            return
        if self._attempt is not None:
            self._attempt.note_backward(roots, accumulates)
        if self._first_run is not None:
            self._first_run.flow.note_backward(roots, self._round.steps)
            self._first_run.clipping.note_backward()

    def backward_reenters(self) -> None:
        if self._first_run is not None:
            self._first_run.reenters = True

    def steps(self, optimizer: Optimizer, step: Callable[[], Any], closure: Any) -> Any:
        """From the audited step on, no optimizer changes a weight."""
        self.optimizer_made(optimizer)
        # A fused optimizer is called in any case, and told whether to skip.
        skips = bool(getattr(optimizer, "found_inf", False))
        if self._is_before:
            result = step()
        else:
            result = Optimizer.profile_hook_step(self._hand_over)(optimizer, closure)
        self._stepped(optimizer, skips)
        return result

    def skipped(self, optimizer: Optimizer) -> None:
        self._stepped(optimizer, skips=True)

    def script_ended(self) -> None:
        if self._watch is not None:
            self._watch.look()
            if getattr(sys, "last_value", None) is None:
                self._watch.give_up_on_idle()
            self._answer("the script ended")
            self.stop()
        error = getattr(sys, "last_value", None)
        if error is not None and self._ranks[1] > 1:
            self._fail(f"failed on rank {self._ranks[0]}, with {type(error).__name__}")
        if self._optimizers:
            done = f"after {self._rounds} optimizer step{'s' * (self._rounds != 1)}"
            skipped = f", and {self._skips} that its GradScaler skipped" * bool(self._skips)
            reason = f"ended {done}{skipped}, without reaching step {self._plan.step}"
            send(self._start.file("ended", process_name()), (self._rounds, reason))

    def _batch_delivered(self, slot: Slot, batch: Any) -> None:
        self._look()
        if self._watch is not None:
            return
        with unobserved():
            storages = [t.untyped_storage() for t in tensors_in(batch) if t.layout == torch.strided]
        self._given.update(storages)
        self._is_fed |= slot in self._feed()
        if self._first_run is not None:
            self._first_run.flow.mark(slot, batch)
        if threading.current_thread() is self._trainer:
            self._follow()
            if self._is_fed or self._first_run is not None or not self._feed():
                self._begin()
        if self._attempt is not None:
            self._attempt.take_as_exact(storages)

    def _unfit(self, error: Exception) -> NoReturn:
        send(self._start.file("unfit", process_name()), describe_error(error))
        self._fail("could not collate the samples that it was given")

    def _forked(self) -> None:
        """A loader's worker inherits the modes of the process that trains."""
        if self._optimizers:
            self._patches.enter_context(unobserved())
            torch.set_grad_enabled(True)

    # The audited step.

    @property
    def _is_before(self) -> bool:
        return self._rounds < self._plan.step - 1

    def _follow(self) -> None:
        is_near = self._rounds >= self._plan.step - 2
        if self._first_run is not None and is_near and not self._is_following:
            load_compiler()
            self._modes.enter_context(self._first_run.mode)
            self._is_following = True

    @property
    def _is_due(self) -> bool:
        return bool(self._optimizers) and not self._is_before and self._watch is None

    def _begin(self) -> None:
        if not self._is_due or self._attempt is not None or torch.is_inference_mode_enabled():
            return
        is_audited = self._skips >= self._plan.skips
        if is_audited and self._feed() and not (self._is_fed or self._rounds):
            return  # The script may still be setting up.
        request = self._plan.request
        if not is_audited:  # As when it was scouted, so that the GradScaler does the same.
            request = Request(interventions=request.interventions)
        # A script without a DataLoader may draw its samples, so only its dropout is switched off.
        calm = ("expectations", "unshuffled") if self._loaders.loops else ("no_dropout",)
        model = self._model
        self._follow()
        request = request.under(*map(Intervention, calm))
        self._attempt = Attempt(request, model, [self._first_run] if self._first_run else [])
        self._attempt.take_as_exact(self._given)

    def _start_over(self) -> None:
        """The script is still setting up. What looked like the step's beginning was a trial."""
        if self._attempt is not None:
            self._attempt.close()
        self._attempt = self._loaded = None
        vars(self).pop("_model", None)

    def _begin_without_modules(self) -> None:
        self._settle_weights()
        self._begin()

    @cached_property
    def _model(self) -> Model:
        with unobserved():
            model = find_model(self._living_optimizers, self._modules)
        if any(map(is_lazy, model.params.values())):
            self._fail(f"has lazy modules, which get their weights during the step. {_LATER}")
        if self._first_run is not None:
            self._first_run.clipping.params = model.params
        return model

    def _settle_weights(self) -> None:
        """At the first module call that could be the step's, which is the same in each start."""
        if not self._is_due or self._loaded is not None:
            return
        weights, store = self._plan.weights, self._start.store
        with torch.inference_mode(False), unobserved():
            self._loaded = Loaded()
            if weights:
                own = weights[self._ranks[0] % len(weights)]
                self._loaded = load_weights(self._model, own, store)
            if self._first_run is not None:
                self._first_run.weights = keep_weights(self._model, store)

    def _hand_over(self, optimizer: Optimizer, closure: Any) -> Any:
        """Stands in for the optimizer's step, between the script's own hooks."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if self._attempt is not None:
            self._attempt.session.steps.hand_to(optimizer)
        return loss

    def _stepped(self, optimizer: Optimizer, skips: bool) -> None:
        if self._watch is not None:
            self._watch.look()
            self._watch.note_step(optimizer)
            self._look()
            return
        if not self._is_before and self._attempt is None:
            self._fail(f"computes its gradients before it has an optimizer or a module. {_LATER}")
        if self._first_run is not None and self._attempt is not None:
            held = set(map(id, held_by(optimizer)))
            names = [name for name, p in self._model.params.items() if id(p) in held]
            scale = getattr(optimizer, "grad_scale", None)
            self._first_run.clipping.unscaled(names, 1.0 if scale is None else float(scale))
            self._first_run.clipping.handed(names)
        self._round.is_void |= skips
        self._ever_stepped.update(map(id, held_by(optimizer)))
        if self._round.ends_with(optimizer, self._living_optimizers):
            self._end_round()

    def _end_round(self) -> None:
        ended, self._round = self._round, Round(self._round.stepped)
        if self._attempt is not None:
            if self._counts(self._attempt, ended):
                self._finish(self._attempt, ended)
                return
            self._attempt.close()
            self._attempt, self._skips = None, self._skips + 1
        elif not ended.is_void:
            self._rounds += 1
        if self._first_run is not None:
            self._first_run.flow.next_step()
        if not self._calls_modules:
            self._begin_without_modules()

    def _counts(self, attempt: Attempt, ended: Round) -> bool:
        """An overflow that a smaller scale will cure is no fault, and no step."""
        if self._first_run is None:
            return self._skips >= self._plan.skips
        is_curable = attempt.is_sound and (self._first_run.clipping.scale or 1) > 2
        return not (ended.is_void and is_curable)

    def _finish(self, attempt: Attempt, ended: Round) -> None:
        self._leave_modes()
        model, optimizers = self._model, self._living_optimizers
        held = {id(p) for optimizer in optimizers for p in held_by(optimizer)}
        run, survey = attempt.result(held), None
        if self._first_run is not None:
            reached = [name for name, grad in run.grads.items() if grad is not None]
            survey = self._first_run.survey(model, optimizers, reached, self._skips)
        facts = (
            attempt.passes,
            attempt.inputs,
            attempt.python_draws,
            self._loaded or Loaded(),
            survey,
        )
        send(self._start.file("step", self._rank_name), Record(run, model.keys, *facts))
        self._watch = Watch(model, ended.stepped, held, self._ever_stepped)
        self._loaders.keeps = False
        if self._first_run is None:
            self._answer("")
            self.stop()
        self._look()

    def _leave_modes(self) -> None:
        if self._attempt is not None:
            self._attempt.close()
        self._attempt = None
        self._modes.close()

    # After the step.

    def _look(self) -> None:
        if self._watch is None:
            return
        self._watch.look()
        if self._watch.is_over:
            self._answer("")
            if has_all_ranks(self._start, "after"):  # Until then, the others may need this one.
                self.stop()

    def _answer(self, cut_short: str) -> None:
        assert self._watch is not None
        if not self._has_answered:
            self._has_answered = True
            send(self._start.file("after", self._rank_name), self._watch.result(cut_short))

    def _fail(self, what: str) -> NoReturn:
        send(self._start.file("failed", process_name()), what)
        self.stop()

    # The process.

    @property
    def _living_optimizers(self) -> list[Optimizer]:
        return [optimizer for ref in self._optimizers if (optimizer := ref()) is not None]

    @property
    def _ranks(self) -> tuple[int, int]:
        """This rank, and how many there are. A script may have left its group by the end."""
        if dist.is_available() and dist.is_initialized():
            vars(self)["_known_ranks"] = dist.get_rank(), dist.get_world_size()
        ranks: tuple[int, int] = vars(self).get("_known_ranks", (0, 1))
        return ranks

    @property
    def _rank_name(self) -> str:
        return "{:06}-of-{}".format(*self._ranks)

    def _feed(self) -> Feed:
        feeds = self._plan.feeds
        return feeds[self._ranks[0]] if self._ranks[0] < len(feeds) else {}
