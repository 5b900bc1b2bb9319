"""The words for each claim that a finding can make, and the remedy that goes with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from string import Formatter
from typing import Any

from funcgrad.report import audit_claims, compiled_claims
from funcgrad.report.fields import Cause
from funcgrad.report.tables import digits_text, listing

_RANDOM = (
    "Compare with the randomness off (allow=['randomness'], or dropout at 0), or "
    "draw the numbers once and give them to both routes. Different masks alone are no bug in "
    "training."
)
_CLIP = "Clip once, after the last backward pass, and in the same way in both routes."
_SAME_EDIT = "Remove the edit, or make it in both routes."
_IN_GRAPH = "Keep this step in the graph."
_COMPARE = "Compare the routes' code there: data, modes, constants, masks and reductions."
_LOOK = "Look there for an autograd.Function, a hook, a detach, or a write through .data."
_SAFE_RANGE = (
    "Keep that op's input in its safe range, with a clamp, an epsilon or a wider dtype. A branch "
    "that torch.where or a mask discards still takes part in backward."
)
_CONTIGUOUS = "Call .contiguous() on grad_output."

# A claim's sentence, then its remedy if it has one. The last remedy of a finding is the one shown.
_CLAIMS: dict[str, tuple[str, ...]] = {
    **audit_claims.CLAIMS,
    **compiled_claims.CLAIMS,
    "closed": ("Without that, the routes agree.",),
    "not closed": ("Without that, a gap remains.",),
    "draws differ": ("the routes draw different random numbers.", _RANDOM),
    "draws again": (
        "{route} draws new random numbers when it recomputes its forward pass.",
        "Restore the random state before recomputing: checkpoint(preserve_rng_state=True).",
    ),
    "python draws": (
        "the routes draw different numbers from Python's or NumPy's generator, and the gradient "
        "of {route} changes with their seed.",
        _RANDOM,
    ),
    "missing": (
        "{route} gives no gradient to {names:list}, and {other} does.",
        "Look for detach(), no_grad, a frozen parameter or an unused branch in {route}.",
    ),
    "no backward": ("It never calls backward.", "Call backward() on the loss."),
    "not stored": (
        "Backward delivers one, but it is cleared or never stored.",
        "Keep it in .grad.",
    ),
    "zeros arrive": ("The graph reaches them, with zeros.", "Look for a factor of 0, or a hook."),
    "function gives none": (
        "The graph reaches them, but {functions} returns None or zeros.",
        "Return a gradient for every input that needs one.",
    ),
    "not in graph": (
        "They are not in its graph.",
        "Use them in the loss, or freeze them in both routes.",
    ),
    "cut": ("The graph is cut by {how}.", _IN_GRAPH),
    "cut without gradients": (
        "The graph is cut by {how}.",
        "Take the step out of torch.no_grad(). If it is a reentrant checkpoint none of whose "
        "inputs requires grad, pass use_reentrant=False.",
    ),
    "clips midway": ("{route} clips .grad with {function} between its backward passes.", _CLIP),
    "clips": ("{route} clips .grad with {function} at the end.", _CLIP),
    "not cleared": (
        "{route} counts its {count} backward passes {times:long} times: .grad is not cleared "
        "between them.",
        "Clear .grad before each pass whose gradient is read, or use torch.autograd.grad.",
    ),
    "cleared": (
        "{route} keeps only {kept} of its {count} backward passes: .grad is cleared or "
        "overwritten.",
        "Clear .grad once, before the first pass, and add to it instead of assigning.",
    ),
    "rescales": (
        "{route} multiplies by {factor:.7g} what backward delivered to {names:list}.",
        _SAME_EDIT,
    ),
    "edits": ("{route} changes what backward delivered to {names:list}.", _SAME_EDIT),
    "factor": (
        "{route} is {factor:.7g} times {other}{fraction}.",
        "Divide the loss of {culprit} by {factor:.7g}. Look for a sum where a mean was meant, or a "
        "count that is applied twice, not at all, or is not the true one.",
    ),
    "only in": (
        "That holds for {names:list} only.",
        "Look for a weight, a hook or a repeated use that reaches only those parameters.",
    ),
    "equals": ("That equals {equals}.",),
    "equal weights": (
        "the {count} {pieces} of {route} are weighted equally, but hold {counts:long} {what}.",
        "Multiply each mean by its share of the {total:.7g} {what} of the whole batch. Or sum the "
        "terms without taking means, and divide once by {total:.7g}.",
    ),
    "weights by size": (
        "the {count} {pieces} of {route} are weighted by size, and hold {counts:long} {what}.",
        "Apply those weights.",
    ),
    "wrong weights": (
        "the {count} {pieces} of {route} have the wrong weights.",
        "Apply those weights.",
    ),
    "weights give": ("Multiplied by {weights:long}, they give the gradient of {other}.",),
    "weights give some": (
        "Multiplied by {weights:long}, they give some of the gradient of {other}.",
    ),
    "term weight": (
        "the total losses differ. In {route}, the term {term} counts {times:.7g} times as much as "
        "in {other}.",
        "Give each term the same total weight in both routes, auxiliary losses and penalties too.",
    ),
    "term missing": (
        "the total losses differ. In {route}, the term {term} is missing from {other}.",
        "Give each term the same total weight in both routes, auxiliary losses and penalties too.",
    ),
    "coupled": (
        "in {place}, a sample's result depends on the other samples, and the routes group them "
        "differently.",
        "Compute this step on the whole batch in both routes, for example by gathering its inputs.",
    ),
    "batch statistics": (
        "It normalises with the statistics of each group.",
        "Use GroupNorm or LayerNorm, or put BatchNorm in eval mode; across processes, use "
        "SyncBatchNorm. No weighting makes the statistics of parts equal those of the whole.",
    ),
    "curved mean": (
        "the loss is not linear in a mean or sum over the samples, so each sample's gradient "
        "depends on the others, and the routes group them differently.",
        "Take the root, logarithm or ratio once, of the whole batch's mean, or train on the mean "
        "itself. No fixed weights make the parts add up.",
    ),
    "wrong derivative": (
        "{function}.backward is not the derivative of its forward, as autograd in its place shows.",
        "Check its formula, and that it reads all of grad_output and writes to neither that nor a "
        "saved tensor. funcgrad.check_backward tests it alone.",
    ),
    "detaches": (
        "the losses agree, but {route} detaches a tensor, and loses the gradient that flows "
        "through it.",
        "Keep the tensor in the graph; across processes, use a differentiable gather.",
    ),
    "gradients part": ("the losses agree, and the gradients do not. They part {place}.", _LOOK),
    "gradients differ": ("the losses agree, and only the gradients of {names:list} differ.", _LOOK),
    "functions": ("Hand-written backward passes in the graph: {functions}.",),
    "forward differs": ("the forward passes differ.", _COMPARE),
    "losses differ": ("the total losses differ in float64: {a:.10g} against {b:.10g}.", _COMPARE),
    "first difference": ("The first difference is in {place}.",),
    "same outputs": ("The modules that both routes call give the same outputs.",),
    "extra module": ("Only {route} calls {module}.",),
    "swamped": (
        "in {route}, small terms vanish in a running sum. That costs {lost:.1f} digits: the error "
        "is {before:.1e}, and {after:.1e} with a compensated sum.",
        "Keep the sum in a wider dtype; for micro-batches, use funcgrad.Accumulator.",
    ),
    "underflows": (
        "in {route}, values fall below the range of {dtype}: {share:.0%} of an op's entries "
        "become zero, and its result is {error:.0%} wrong.",
        "Apply the loss scale before this op, raise it, or keep the op in a wider dtype.",
    ),
    "inaccurate": (
        "the gradient of {route} is far from its float64 value, with {error:digits}.",
        "Use a wider dtype or a stabler formula there. Typical culprits are normalising over very "
        "few values and subtracting nearly equal numbers. No summation method helps.",
    ),
    "amplified": ("The relative error grows most, {factor:,.0f}-fold, in {place}.",),
    "given nonfinite": (
        "{place} already holds a NaN or an infinity before {route} starts.",
        "Clean it, or find the step that wrote it.",
    ),
    "infinity": ("in {route}, {infinity} makes an infinity.", _SAFE_RANGE),
    "nan": ("in {route}, {nan} makes a NaN.", _SAFE_RANGE),
    "then nan": ("Then {nan} makes a NaN.",),
    "not a derivative": (
        "the gradient for {names:list} is not the derivative of the forward pass.",
        "Check the formula for that input.",
    ),
    "returns none": (
        "backward gives None for {names:list}, on which the outputs depend.",
        "Return its gradient.",
    ),
    "loses digits": (
        "the formula is right in float64, but loses its digits in the working precision.",
        "Use a wider dtype or a stabler formula.",
    ),
    "overwrites": (
        "{function} overwrites {what}.",
        "Write to a new tensor. Another branch, or a second backward pass, reads the old values.",
    ),
    "backward raises": ("with {scenario}, backward raises: {error}.", _CONTIGUOUS),
    "layout matters": (
        "backward gives another result when grad_output is not a contiguous tensor of its own.",
        _CONTIGUOUS,
    ),
    "weights differ": (
        "the ranks' weights differ: {count} of them do not hold rank 0's.",
        "Seed every rank alike or load the same checkpoint, and update the weights on every rank.",
    ),
}


class _Figures(Formatter):
    def format_field(self, value: Any, format_spec: str) -> Any:
        if format_spec in ("list", "long"):
            return listing(value, 4 if format_spec == "list" else 8)
        return digits_text(value) if format_spec == "digits" else format(value, format_spec)


def cause_of(
    code: str, where: str, claims: Sequence[str], facts: Mapping[str, Any], remaining: float | None
) -> Cause:
    texts = [[_Figures().vformat(text, (), facts) for text in _CLAIMS[key]] for key in claims]
    remedies = [remedy for _, *own in texts for remedy in own]
    message = " ".join(sentence for sentence, *_ in texts)
    return Cause(code, where, message, remedies[-1] if remedies else "", remaining)
