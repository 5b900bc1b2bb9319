"""The check `learning`: the loss teaches something to each weight that it was computed from.

A weight without a gradient is ordinary: an expert has had no token, or a head is not used. It is a
finding if the loss was computed from it, and the graph is cut on the way. Then it is a warning,
since the script may mean to freeze it, and no finding where that shows: the part is a teacher, or
is kept in eval mode. It fails if a whole backward pass is for nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from funcgrad.checks.backward import is_hidden
from funcgrad.checks.graph_cuts import ConstantTerm, CutBy, Fate, GraphCut, likeliest
from funcgrad.checks.learning_weights import FollowingWeights, GradientEnds, LossOrigin, WeightsSeen
from funcgrad.checks.outcome import Outcome
from funcgrad.checks.recording import Recording, is_usual, names_of
from funcgrad.checks.spec import CheckSpec
from funcgrad.checks.zero_gradients import Stop, Why
from funcgrad.record.events import BY_HAND, Backward, Update
from funcgrad.report.finding import Finding, Harm, first_of_each
from funcgrad.report.tables import listing
from funcgrad.report.wording import counted, sentences, series, steps_text

_LATELY = 3
"""Steps without a gradient, after which a weight that has had one is no longer taken to learn."""
_NO_CREATE_GRAPH = (
    "this line takes a derivative without create_graph=True",
    "Pass create_graph=True to torch.autograd.grad.",
)
_CUTS = {
    CutBy.DETACH: (
        "this line detaches it, as detach(), .data, Variable() and torch.tensor() do",
        "Go on with the tensor itself. To copy one with its graph, use clone().",
    ),
    CutBy.NO_GRAD: (
        "this line switches gradients off while it is computed",
        "Compute it outside no_grad and inference_mode.",
    ),
    CutBy.SAMPLE: (
        "this line draws it with sample(), which has no derivative",
        "Use rsample(), or else weight its log_prob() by the reward.",
    ),
    CutBy.NO_CREATE_GRAPH: _NO_CREATE_GRAPH,
    CutBy.INPUT_DERIVATIVE: _NO_CREATE_GRAPH,
    CutBy.FUNCTION: (
        "this line runs a reentrant checkpoint or an autograd.Function, none of whose inputs "
        "requires grad, or which hands the value out without returning it",
        "Pass use_reentrant=False to the checkpoint. Give a Function its weights as arguments.",
    ),
    CutBy.OP: (
        "this line applies {op}, whose result has no derivative",
        "Use the scores themselves, or a smooth function of them such as softmax or sigmoid.",
    ),
    CutBy.NUMBER: (
        "this line turns it into Python numbers, as item(), tolist() and torch.tensor([...]) do",
        "Keep it a tensor. Collect several with torch.stack().",
    ),
    CutBy.NUMPY: (
        "this line hands it to NumPy, and a new tensor is made afterwards",
        "Compute that part with PyTorch's functions, on the tensor itself.",
    ),
    CutBy.UNSEEN: (
        "it has lost its graph when it gets to this line",
        "Look before this line for a new tensor or nn.Parameter that is made from a result.",
    ),
}
_STOPS = {
    Why.FLAT: (
        "The derivative of the {op} in this line is zero everywhere.",
        "Use a smooth function, or pass the gradient straight through: x + (f(x) - x).detach(). "
        "Draw from a normal distribution as mean + std * torch.randn_like(std).",
    ),
    Why.BOTH_ZERO: (
        "Both factors of a product in this line are zero, and each is the other's derivative.",
        "Start one of the two layers from random weights.",
    ),
    Why.SATURATED: (
        "All inputs of the {op} in this line are where it is flat, and nothing before it learns.",
        "Remove that {op}, or change the first weights or the scale of the data so that its "
        "inputs are where it has a slope.",
    ),
    Why.ONE_CLASS: (
        "The softmax in this line is over a single entry, so its result is always the same.",
        "Check its dim. For one logit, use binary_cross_entropy_with_logits.",
    ),
}
_IF_MEANT = "If they are meant to stay as they are, freeze them with requires_grad_(False)."


def _how(cut: GraphCut) -> str:
    return _CUTS[cut.how][0].format(op=cut.op)


def _mend(cut: GraphCut) -> str:
    if "gather" in cut.op:
        return "Use the collective of torch.distributed.nn.functional, which has a derivative."
    return _CUTS[cut.how][1]


@dataclass(frozen=True)
class OptimizerGetsNothing(Finding):
    """A backward pass reaches none of an optimizer's weights, and serves no other either."""

    code = "missing_gradient"
    harm = Harm.UNTRAINED
    names: tuple[str, ...]
    """Empty if none of its weights requires grad."""
    optimizer: str
    steps: tuple[int, ...]
    is_everything: bool
    cut: GraphCut | None = None

    def headline(self) -> str:
        if self.is_everything:
            return "nothing trains: no weight gets a gradient"
        return f"{self.optimizer} steps without any gradient"

    def message(self) -> str:
        steps = steps_text(self.steps)
        if not self.names:
            return f"none of the weights of {self.optimizer} requires grad, in {steps}."
        text = f"in {steps}, backward reaches none of the weights of {self.optimizer}: "
        text += f"{listing(self.names)}."
        if self.cut is None:
            return text
        return f"{text} The loss comes from their result, but {_how(self.cut)}."

    def remedy(self) -> str:
        if not self.names:
            return "Call requires_grad_(True) on the weights that are to learn."
        if self.cut is None:
            return (
                "Follow .grad_fn from the model's result to the loss, and mend the first line at "
                "which it is None. Setting requires_grad on the loss only hides that."
            )
        return _mend(self.cut)


@dataclass(frozen=True)
class CutOff(Finding):
    code = "missing_gradient"
    harm = Harm.UNTRAINED
    names: tuple[str, ...]
    steps: tuple[int, ...]
    cut: GraphCut

    def headline(self) -> str:
        return f"a cut in the graph leaves {counted(len(self.names), 'weight')} without a gradient"

    def message(self) -> str:
        return (
            f"an optimizer holds {listing(self.names)}, and no backward pass of "
            f"{steps_text(self.steps)} reaches them. The loss comes from their result, but "
            f"{_how(self.cut)}."
        )

    def remedy(self) -> str:
        return sentences(_mend(self.cut), _IF_MEANT)


@dataclass(frozen=True)
class OnlyZeros(Finding):
    code = "missing_gradient"
    harm = Harm.UNTRAINED
    names: tuple[str, ...]
    steps: tuple[int, ...]
    stop: Stop

    def headline(self) -> str:
        return f"the gradient of {counted(len(self.names), 'weight')} is zero, and cannot grow"

    def message(self) -> str:
        why = _STOPS[self.stop.why][0].format(op=self.stop.op)
        return f"the gradients of {listing(self.names)} are zero in {steps_text(self.steps)}. {why}"

    def remedy(self) -> str:
        return _STOPS[self.stop.why][1].format(op=self.stop.op)


@dataclass(frozen=True)
class TermIsConstant(Finding):
    code = "missing_gradient"
    harm = Harm.WRONG_GRADIENT
    cut: GraphCut
    added_at: str
    values: tuple[float, ...]

    def headline(self) -> str:
        return "a term of the loss has no gradient"

    def message(self) -> str:
        return (
            f"a term ({series(self.values)}) is added to the loss at {self.added_at}, and has no "
            f"effect on training. It comes from the weights, but {_how(self.cut)}."
        )

    def remedy(self) -> str:
        return sentences(_mend(self.cut), "If it is only for a log, leave it out of the loss.")


@dataclass(frozen=True)
class DerivativeIsConstant(Finding):
    code = "missing_gradient"
    harm = Harm.WRONG_GRADIENT
    cut: GraphCut

    def headline(self) -> str:
        return "a derivative in the loss has no gradient"

    def message(self) -> str:
        return (
            "the loss adds a derivative by the model's inputs to something that learns, or "
            f"compares the two, but {_how(self.cut)}. So backward treats it as a constant."
        )

    def remedy(self) -> str:
        return sentences(_mend(self.cut), "If it is meant as a constant, detach it as well.")


class _Weights:
    """What all ranks have seen of the weights in their optimizers, by name."""

    def __init__(self, ranks: Sequence[Recording], eagerly: Sequence[Recording]) -> None:
        updates = [update for rank in ranks for update in rank.updates]
        passes = [backward for rank in ranks for backward in rank.passes.values()]
        seen = [event for rank in ranks for event in rank.all(WeightsSeen)]
        self.steps = tuple(ranks[0].steps)
        self.held = list(dict.fromkeys(name for update in updates for name in names_of(update)))
        self.reached = {name for backward in passes for name in backward.reached}
        self.learning = {name for event in seen for name in event.learning}
        self.zeros = {name for event in seen for name in event.zeros} - self.learning
        self.idle = set(self.held) - self.learning - self.reached
        self.moved = {name for event in seen for name in event.moved}
        self.in_eval_mode = {name for event in seen for name in event.in_eval_mode}
        self.hidden = {name for event in seen for name in event.hidden}
        self.followed = eagerly if is_hidden(ranks) else ranks
        self.origins = [origin for rank in self.followed for origin in rank.all(LossOrigin)]
        self.cuts: dict[tuple[GraphCut, Fate], set[str]] = defaultdict(set)
        for origin in self.origins:
            for key, names in origin.cuts.items():
                self.cuts[key] |= names

    def in_order(self, names: Collection[str]) -> tuple[str, ...]:
        return tuple(name for name in self.held if name in names)

    def blamed(self, suspects: Collection[tuple[GraphCut, Fate]]) -> dict[str, set[GraphCut]]:
        """By weight, its cuts in the last pass that has any before each update of it.

        Earlier passes may be for other optimizers, as a discriminator's is, which has to detach.
        Of those, the cuts that all its updates share: the first has no detached hidden state yet.
        """
        found: dict[str, set[GraphCut]] = defaultdict(set)
        for rank in self.followed:
            latest: dict[str, set[GraphCut]] = {}
            for event in rank.events:
                if isinstance(event, LossOrigin):
                    cuts: dict[str, set[GraphCut]] = defaultdict(set)
                    for cut, use in event.cuts.keys() & suspects:
                        for name in event.cuts[cut, use]:
                            cuts[name].add(cut)
                    latest.update(cuts)
                elif isinstance(event, Update):
                    for name in latest.keys() & names_of(event):
                        found[name] = found[name] & latest[name] or found[name] | latest[name]
        return found

    def cut_of(self, names: Collection[str]) -> GraphCut | None:
        blamed = self.blamed(self.cuts)
        cuts = {cut for name in names for cut in blamed[name]}
        return likeliest(cuts) if cuts else None

    def is_meant(self, cut: GraphCut, use: Fate) -> bool:
        """Whether the part behind the cut shows itself to be a teacher, or frozen."""
        behind = self.cuts[cut, use]
        idle = behind & self.idle
        if idle & self.moved or idle <= self.in_eval_mode:
            return True
        if cut.how is CutBy.NO_GRAD:
            return use in (Fate.TARGET, Fate.MIXED)
        # A head on a trunk that learns is no teacher.
        return use is Fate.TARGET and behind == idle


def without_gradient(rank: Recording) -> Iterator[OptimizerGetsNothing]:
    """For each optimizer that has no gradient in any step. It needs no `Measurement`.

    One that waits for a later phase differs in that each pass serves some other optimizer.
    """
    updates = rank.all(Update)
    held = {name for update in updates for name in names_of(update)}
    reached = {name for p in rank.passes.values() for name in p.reached - p.passing}
    is_everything = not any(update.received for update in updates)
    if is_everything and reached:  # The optimizer has other tensors: `accumulation` tells of that.
        return
    for optimizer in dict.fromkeys(update.optimizer for update in rank.updates):
        own = [update for update in updates if update.optimizer == optimizer]
        names = tuple(dict.fromkeys(name for update in own for name in names_of(update)))
        if any(update.received for update in own) or not reached.isdisjoint(names):
            continue
        judged = [update for update in rank.updates if update.optimizer == optimizer]
        lost = [p for update in judged if (p := _pass_before(rank, update)) and p.reached]
        lost = [
            p for p in lost if p.number not in rank.first_applied and p.reached - p.passing <= held
        ]
        if is_usual(len(lost), len(judged)):
            steps = tuple(update.step for update in judged)
            name = judged[0].optimizer_name
            yield OptimizerGetsNothing(str(lost[0].where), names, name, steps, is_everything)


def _pass_before(rank: Recording, update: Update) -> Backward | None:
    passes = [backward for backward in rank.passes_since(update) if backward.accumulates]
    return passes[-1] if passes else None


def check(ranks: Sequence[Recording], eagerly: Sequence[Recording] = ()) -> Outcome:
    """`eagerly` is a run without `torch.compile`, if the script uses that."""
    weights = _Weights(ranks, eagerly)
    findings: list[Finding] = []
    named: set[str] = set()
    # A rank without samples may differentiate a dummy loss, so all ranks have to show it.
    by_rank = [list(without_gradient(rank)) for rank in ranks]
    for finding in by_rank[0] if all(by_rank) else ():
        if cut := weights.cut_of(finding.names):
            finding = replace(finding, where=str(cut.where) or finding.where, cut=cut)
        findings.append(finding)
        named.update(finding.names)
    findings += [*_cut_off(weights, named), *_only_zeros(ranks, weights)]
    cuts = {
        finding.cut for finding in findings if isinstance(finding, OptimizerGetsNothing | CutOff)
    }
    findings += [term for term in _constant_terms(weights) if term.cut not in cuts]
    cuts |= {finding.cut for finding in findings if isinstance(finding, TermIsConstant)}
    findings += [
        DerivativeIsConstant(str(cut.where), cut, is_warning=True)
        for cut, use in weights.cuts
        if cut.how is CutBy.INPUT_DERIVATIVE
        and use in (Fate.TARGET, Fate.ADDED)
        and cut not in cuts
    ]
    left_out = list(_left_out(ranks, weights))
    return Outcome(first_of_each(findings), len(weights.learning), _held(weights), left_out)


def _cut_off(weights: _Weights, named: Collection[str]) -> Iterator[Finding]:
    cuts = weights.blamed([key for key in weights.cuts if not weights.is_meant(*key)])
    by_cut: dict[GraphCut, list[str]] = defaultdict(list)
    for name in weights.in_order(weights.idle.intersection(cuts).difference(named)):
        by_cut[likeliest(cuts[name])].append(name)
    for cut, names in by_cut.items():
        yield CutOff(str(cut.where), tuple(names), weights.steps, cut, is_warning=True)


def _only_zeros(ranks: Sequence[Recording], weights: _Weights) -> Iterator[Finding]:
    """Each weight is put down to the op that is nearest to the loss, which has run first."""
    stops: dict[str, Stop] = {}
    for event in (event for rank in ranks for event in rank.all(GradientEnds)):
        for name in event.names & weights.zeros:
            stops.setdefault(name, event.stop)
    is_everything = not weights.learning and weights.zeros <= stops.keys()
    for stop in dict.fromkeys(stops.values()):
        names = weights.in_order([name for name, own in stops.items() if own == stop])
        yield OnlyZeros(str(stop.where), names, weights.steps, stop, is_warning=not is_everything)


def _constant_terms(weights: _Weights) -> Iterator[TermIsConstant]:
    found: dict[tuple[GraphCut, str], list[ConstantTerm]] = defaultdict(list)
    for rank in weights.followed:
        for origin in rank.all(LossOrigin):
            for term, reached in origin.constants.items():
                if not reached or reached <= _cleared_unused(rank, origin.number):
                    found[term.cut, str(term.added_at)].append(term)
    steps = len({origin.step for origin in weights.origins})
    for (cut, added_at), terms in found.items():
        values = tuple(term.value for term in terms)
        # Nothing follows a value through Python or NumPy, but one from the weights changes.
        if cut.how in (CutBy.NUMBER, CutBy.NUMPY) and len(set(values)) < min(2, steps):
            continue
        yield TermIsConstant(str(cut.where), cut, added_at, values[:3], is_warning=True)


def _cleared_unused(rank: Recording, number: int) -> set[str]:
    """The weights whose gradient from this pass goes into no update, while that of others does."""
    if number not in rank.first_applied:
        return set()
    cleared = {name for write in rank.clears.get(number, ()) for name in write.names}
    for group in (group for update in rank.all(Update) for group in update.received):
        if any(share.number == number for share in group.shares):
            cleared.difference_update(group.names, group.leaves)
    return cleared


def _left_out(ranks: Sequence[Recording], weights: _Weights) -> Iterator[str]:
    if not any(rank.all(WeightsSeen) for rank in ranks):
        yield "no update was seen from the inside"
    if weights.zeros and not weights.learning:
        yield f"all gradients are zero in {steps_text(weights.steps)}"
    if is_hidden(ranks) and not weights.origins:
        yield "compiled code hides where the graph is cut"
    connected = {name for origin in weights.origins for name in origin.connected}
    behind = {name for names in weights.cuts.values() for name in names}
    if names := weights.in_order(weights.idle & (weights.hidden | connected) - behind):
        yield f"{listing(names)} get no gradient, and the code that may use them cannot be followed"
    is_by_hand = any(update.optimizer == BY_HAND for update in ranks[0].updates)
    if is_by_hand and (names := tuple(sorted(behind - weights.reached))):
        yield f"{listing(names)} get no gradient, and no optimizer tells whether they should"
    recent = [origin for origin in weights.origins if origin.step in weights.steps[-_LATELY:]]
    lately = {name for origin in recent for names in origin.cuts.values() for name in names}
    passes = {origin.number for origin in recent}
    for rank in ranks:
        lately.difference_update(*(p.reached for n, p in rank.passes.items() if n in passes))
    if weights.steps[_LATELY:] and (names := weights.in_order(lately & weights.learning)):
        first = weights.steps[-_LATELY]
        yield f"{listing(names)} have had a gradient, and are cut off now: try --step {first}"


def _held(weights: _Weights) -> str:
    text = f"in {steps_text(weights.steps)}, the gradient reaches "
    text += f"{counted(len(weights.learning), 'weight')}, and no term of the loss is cut off"
    if zeros := weights.in_order(weights.zeros - weights.idle):
        text += f"; it is zero so far for {listing(zeros, 2)}"
    if idle := weights.in_order(weights.idle):
        text += f"; there is none for {listing(idle, 2)}, as for an unused or a frozen part"
    return text


CHECK = CheckSpec(
    "learning",
    fails_when="Nothing trains; an optimizer's own backward pass gives it no gradient",
    warns_of="A cut in the graph that leaves weights or a term of the loss without a gradient; "
    "zeros that cannot grow",
    rule=check,
    eager_rule=check,
    measurement=FollowingWeights,
    warnings=("missing_gradient",),
)
