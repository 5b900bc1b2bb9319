"""The words for the audit's check `backward`: its causes, and its line in the list of checks."""

from collections.abc import Sequence

_FORMULA = (
    "Correct the formula for {input}: funcgrad.check_backward(fn, inputs) tests it without a "
    "training run. Or write the forward with plain PyTorch ops, and let autograd differentiate it."
)
_IF_MEANT = "Nothing needs to change if that is meant. Otherwise return the true derivative."

CLAIMS: dict[str, tuple[str, ...]] = {
    "backward is wrong": (
        "the gradient that {function} returns for {input} is not the derivative of its forward: "
        "it is about {error:percent} away from finite differences.",
        _FORMULA,
    ),
    "backward is off by a factor": (
        "the gradient that {function} returns for {input} is {factor:.4g} times the derivative of "
        "its forward.",
        _FORMULA,
    ),
    "backward gives none": (
        "{function} returns None as the gradient of {input}, although its result depends on it.",
        "Return that gradient. If none is wanted, pass {input} detached.",
    ),
    "backward ignores grad_output": (
        "{function} returns the same gradient for {input} whatever gradient it receives, so loss "
        "weights, loss scaling and a division by the number of micro-batches are lost.",
        "Multiply by grad_output.",
    ),
    "other inputs too": ("The gradient of {others:list} is wrong too.",),
    "weights were moved": (
        "That was measured with {moved:list} moved off all ones or all zeros, as training will.",
    ),
    "backward scales the gradient": (
        "{function} returns {input} unchanged and multiplies its gradient by {factor:.4g}, as "
        "gradient reversal or gradient scaling does.",
        _IF_MEANT,
    ),
    "backward edits the gradient": (
        "{function} returns {input} unchanged, but changes its gradient.",
        _IF_MEANT,
    ),
    "backward scales by an argument": (
        "{function} multiplies the gradient of {input} by {factor:.4g}, following an argument that "
        "its forward does not use.",
        _IF_MEANT,
    ),
    "backward passes straight through": (
        "{function} passes the gradient on to {input} as if its forward did nothing: a "
        "straight-through estimator.",
        _IF_MEANT,
    ),
    "backward is a surrogate": (
        "a result of {function} does not move with {input}, as a step function's does not, yet it "
        "returns a gradient for it: a surrogate gradient or a straight-through estimator.",
        _IF_MEANT,
    ),
    "backward of a quantiser": (
        "{function} rounds values, and the gradient that it returns for {input} is about "
        "{error:percent} away from the derivative of its forward.",
        _IF_MEANT,
    ),
}

_HOLDS = "the backward of {names:list} is the derivative of its forward, to {sensitivity:percent}"

DETAILS: dict[str, str] = {
    "no backward by hand": "the step has no autograd.Function or custom op with a Python backward",
    "only wrappers": "the step has no hand-written backward",
    "backward holds": _HOLDS,
    "backward holds in part": _HOLDS + "; left out: {left_out:left_out}",
    "backward not checked": "left out: {left_out:left_out}",
}

_REASONS = {
    "compiled": "made by torch.compile",
    "wrapper": "it only runs other code",
    "communicates": "it communicates between ranks",
    "pytorch": "part of PyTorch",
    "tensors": "its inputs are not plain tensors",
    "large": "its inputs are too large to copy",
    "raises": "it cannot be run again: {}",
    "noisy": "finite differences are too noisy for {}",
}


def left_out_phrases(left_out: Sequence[tuple[str, str, str]]) -> list[str]:
    return [f"{name} ({_REASONS[reason].format(text)})" for name, reason, text in left_out]
