"""The ranks' traces as one, in which each rank's backward passes follow those of the one before."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from funcgrad.replay.observers.backward_log import Pass
from funcgrad.replay.observers.module_log import Modules, Summary
from funcgrad.replay.observers.op_log import Ops
from funcgrad.replay.observers.trace import Trace


def joined(traces: Sequence[Trace], names: Sequence[str], is_sharded: bool) -> Trace:
    """Of ranks that hold different samples. Their gradients are taken to be averaged."""

    def share(own: Pass) -> Pass:
        known = not is_sharded and own.delivered.keys() >= set(names)
        delivered = {name: own.delivered[name] / len(traces) for name in names if known}
        loss = None if own.loss is None else own.loss / len(traces)
        return replace(own, delivered=delivered, loss=loss, arrived=own.arrived and known)

    first = traces[0]
    backward = replace(
        first.backward,
        passes=[share(own) for trace in traces for own in trace.backward.passes],
        terms=[share(own) for trace in traces for own in trace.backward.terms if not is_sharded],
        edits=[
            replace(e, passes_before=e.passes_before * len(traces)) for e in first.backward.edits
        ],
    )
    ops = Ops([draw for trace in traces for draw in trace.ops.draws])
    for trace in traces:
        for count, values in trace.ops.counts.items():
            ops.counts.setdefault(count, []).extend(values)
    called = {label: _added(traces, label) for label in first.modules.called}
    returned = {label: called[label] for label in first.modules.returned}
    return replace(first, backward=backward, modules=Modules(called, returned), ops=ops)


def _added(traces: Sequence[Trace], label: str) -> Summary:
    total = Summary()
    for trace in traces:
        own = trace.modules.called.get(label, Summary())
        total.shapes += own.shapes
        total.inputs += own.inputs
        total.outputs += own.outputs
        total.gradient += own.gradient / len(traces)
    return total
