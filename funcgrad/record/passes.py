"""One backward pass, from just before the engine runs it until its event is made."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from funcgrad.pytorch.autograd import Root, sequence_number
from funcgrad.pytorch.dispatch import NotRepeatable
from funcgrad.pytorch.dtensor import local_tensor
from funcgrad.pytorch.graph import metadata, nodes_under
from funcgrad.pytorch.modes import unobserved
from funcgrad.pytorch.registry import TorchVersionError
from funcgrad.pytorch.training import release_saved
from funcgrad.pytorch.where import here
from funcgrad.record import pullbacks
from funcgrad.record.forward_log import ForwardLog
from funcgrad.record.guard import Guard
from funcgrad.record.loss_terms import Edge, as_event, inputs_of, kind_of, terms_of, weigh
from funcgrad.record.weights import small_sketch
from funcgrad.runs.events import Event, Sketch, Term, TermGradients
from funcgrad.state.randomness import RandomState

_log = logging.getLogger("funcgrad")
_FIRST_SEEN = "funcgrad first seen"
_VIEWS = {"T", "View", "Transpose", "Permute", "Expand", "Slice", "Select", "Unsqueeze", "Squeeze"}


@contextmanager
def optional(what: str) -> Iterator[None]:
    """A measurement that the user's code does not survive is left out, and the rest stands."""
    try:
        yield
    except TorchVersionError:
        raise
    except NotRepeatable as reason:
        _log.debug("The recorder could not %s: %s.", what, reason)
    except Exception:
        _log.debug("The recorder could not %s.", what, exc_info=True)


def edges_of(roots: Sequence[Root]) -> list[Edge]:
    live = [root for root in roots if isinstance(root, GradientEdge) or root.requires_grad]
    edges = [get_gradient_edge(root) if isinstance(root, Tensor) else root for root in live]
    return [(edge.node, edge.output_nr) for edge in edges]


def accumulators_in(nodes: Sequence[Node]) -> list[tuple[Node, Tensor]]:
    """The nodes that write `.grad`, each with its leaf."""
    return [(node, node.variable) for node in nodes if hasattr(node, "variable")]


class Pass:
    def __init__(self, number: int, roots: Sequence[Root], forward: ForwardLog) -> None:
        self.number, self.where = number, here()
        self.delivered: dict[str, Sketch] = {}
        self._roots, self._forward = roots, forward
        self._edges = edges_of(roots)
        self.nodes = nodes_under(node for node, _ in self._edges)
        with unobserved():
            self._terms = [term for edge in self._edges for term in terms_of(edge)]
        self._groups: list[tuple[int, ...]] = []
        self._starts: dict[int, int] = {}
        self._joint: pullbacks.JointSketch | None = None
        self._leaves: list[Tensor] = []

    @property
    def forward(self) -> int:
        nodes = [term.node for term in self._terms] or [node for node, _ in self._edges]
        return max((self._forward.call_of(node).number for node in nodes), default=0)

    def weigh_terms(self, hooks: ExitStack, guard: Guard) -> None:
        for term in self._terms:
            weigh(term, hooks, guard)

    def plan_shares(self, leaves: Sequence[Tensor], starts: Mapping[int, int]) -> bool:
        """Whether the terms' own gradients will be wanted, for which the graph has to stay.

        `starts` are the leaves' places in a `JointSketch`, which are the same in every pass.
        """
        self._groups = pullbacks.groups_of(self._terms, self._forward.where_of)
        # A leaf that is one number may enter the loss beside the terms.
        self._leaves = [leaf for leaf in leaves if leaf.ndim and id(leaf) in starts]
        self._starts = {id(leaf): starts[id(leaf)] for leaf in self._leaves}
        if self._groups and self._leaves:
            with unobserved():
                self._joint = pullbacks.JointSketch(self._starts)
        return self._joint is not None and len(self._groups) > 1

    def receive(self, name: str, leaf: Tensor, grad: Tensor, keeps_sketch: bool) -> None:
        if self._joint is None and not keeps_sketch:
            return
        with unobserved():
            if self._joint is not None:
                self._joint.add(leaf, grad)
            if keeps_sketch:
                new = small_sketch(grad)
                old = self.delivered.get(name, [0.0] * len(new))
                self.delivered[name] = tuple(map(sum, zip(old, new, strict=False)))

    def terms(self) -> tuple[Term, ...]:
        return tuple(as_event(term, self._forward.where_of) for term in self._terms)

    def loss(self) -> float | None:
        if not all(isinstance(root, Tensor) and root.numel() == 1 for root in self._roots):
            return None
        with unobserved():
            return sum(float(local_tensor(root).real) for root in self._roots)

    def stale(self, updated_at: Mapping[int, int], name_of: Callable[[Tensor], str]) -> list[str]:
        """The leaves that a node took its copy of before their last update.

        Each thread numbers its own nodes, so a node only counts once it turns up a second time.
        """
        newest = max(updated_at.values(), default=0)
        found = []
        for node in self.nodes:
            if sequence_number(node) >= newest or kind_of(node) in _VIEWS:
                continue
            for child, _ in inputs_of(node):
                while kind_of(child) in _VIEWS:
                    child = inputs_of(child)[0][0]
                leaf = getattr(child, "variable", None)
                if leaf is None or sequence_number(node) >= updated_at.get(id(leaf), 0):
                    continue
                if metadata(node).setdefault(_FIRST_SEEN, self.number) != self.number:
                    found.append(name_of(leaf))
        return list(dict.fromkeys(found))

    def free_graph(self) -> None:
        """What the real pass would have done. The script may hold its loss for another step."""
        for node in self.nodes:
            release_saved(node)

    def _by_term(self, joint: Sketch, unit: float) -> TermGradients:
        if len(self._groups) == 1:
            return TermGradients(self.number, {self._groups[0]: joint}, joint, unit)
        terms = {
            group: pullbacks.gradient_of(
                [self._terms[i] for i in group], self._leaves, self._starts
            )
            for group in self._groups
        }
        return TermGradients(self.number, terms, joint, unit)

    def pulled_back(self, couples: bool, unit: float) -> list[Event]:
        """What the extra passes over the kept graph show."""
        events: list[Event] = []
        random = RandomState()  # A hook or a Function's backward may draw.
        with unobserved():
            if self._joint is not None:
                with optional("take the gradient apart by term"):
                    events.append(self._by_term(self._joint.result(), unit))
            weighed = [term for term in self._terms if term.levels]
            if couples and weighed:
                with optional("follow one sample's loss back"):
                    main = max(weighed, key=lambda t: (t.coefficient, t.levels[0].count))
                    found = pullbacks.coupling(main, self.nodes, self._forward)
                    events += [found] if found else []
            random.restore()
        return events
