"""The words for how two runs' steps differ: each claim's sentence, then its remedy if any."""

_ALLOW = " If the updates are meant to differ, allow 'update'."
_SKIP = (
    "Save the epoch and the place in it. On resuming, draw that epoch's order again, and skip the "
    "batches that were trained on."
)
_RANDOM = (
    "To repeat the unbroken run exactly, save the generators' states, such as "
    "torch.get_rng_state(), and set them just before training goes on."
)
_SCHEDULER = (
    "Save scheduler.state_dict() after scheduler.step(). Make the scheduler first, then load both "
    "it and the optimizer, and do not step it again."
)

CLAIMS: dict[str, tuple[str, ...]] = {
    "data starts again": (
        "in {when}, {route} starts its data again, and {other} goes on where it was.",
        "Compare how the two count the batches that they have taken.",
    ),
    "samples of another step": (
        "in {when}, {route} has the samples that {other} has in step {twin}.",
        "Compare how the two count the batches that they have taken.",
    ),
    "other samples": (
        "from {when}, {route} takes other samples than {other}, whose DataLoader does not shuffle.",
        "Compare how the two count the batches that they have taken.",
    ),
    "shuffled otherwise": (
        "from {when}, {route} shuffles its samples into another order than {other}.",
        "Seed the sampler with the epoch, or save and load the state of its generator.",
    ),
    "other inputs": (
        "from {when}, the model of {route} gets other inputs than that of {other}, as random "
        "sampling or augmentation would give it.",
        _RANDOM,
    ),
    "other draws": (
        "from {when}, {route} draws other random numbers than {other}, and its gradient differs by "
        "{gap:percent}.",
        _RANDOM,
    ),
    "other rate": (
        "in {when}, the learning rate of {names:list} is {our_value} in {route}, and {their_value} "
        "in {other}.",
        "Compare the rates that they are given, and when their schedulers step.",
    ),
    "other setting": (
        "in {when}, {key} is {our_value} for {names:list} in {route}, and {their_value} in "
        "{other}.",
        "Compare the optimizers' arguments, and which parameters are in which group.",
    ),
    "state lost": (
        "in {when}, the optimizer of {route} has no state for {names:list}, where that of {other} "
        "has {keys:list}.",
        "Make the optimizer once and keep it, or load the state of the one that it replaces.",
    ),
    "other state": (
        "in {when}, the optimizers' {key!r} for {names:list} differs by {gap:percent} between "
        "{route} and {other}.",
        "Look for code that loads, resets or edits the optimizer's state.",
    ),
    "other gradient": (
        "in {when}, the gradients of {route} and {other} differ by {gap:percent}, most of all in "
        "{names:list}. Nothing that was compared before that differs.",
        "Look for something else that the loss depends on: labels, a counter, or eval().",
    ),
    "other formula": (
        "in {when}, the optimizers of {route} and {other} ({optimizers:plain}) compute different "
        "updates for {names:list}. Given the same made-up gradients in float64, they differ by "
        "{gap:percent}, although the settings that both have are equal.",
        "Compare their formulas: bias correction, the place of eps, and the kind of weight decay."
        + _ALLOW,
    ),
    "other update": (
        "in {when}, {route} and {other} move {names:list} differently: by {gap:percent} of a "
        "typical update, which is far more than their gradients differ.",
        "Compare the updates, and any code that changes the weights between steps." + _ALLOW,
    ),
    # resume
    "weights lost": (
        "in {when}, {route} has the {what} {names:list} as they were before training began.",
        "Save them in the checkpoint, and load them after any code that initialises the model. "
        "With strict=False, look at the keys that load_state_dict returns.",
    ),
    "comes back rounded": (
        "in {when}, {route} has the {what} {names:list} rounded to {dtype}.",
        "Save and load them in the dtype in which they are trained.",
    ),
    "comes back changed": (
        "in {when}, {route} has other values than {other} in the {what} {names:list}: they differ "
        "by {gap:percent}.",
        "Check that they are saved at the same step as the rest, and not changed after loading.",
    ),
    "load the optimizer": (
        "",
        "Save optimizer.state_dict(), and load it into the optimizer that trains, after that is "
        "made.",
    ),
    "other loss scale": (
        "in {when}, the loss scale is {our_scale:g} in {route}, and {their_scale:g} in {other}.",
        "Save and load scaler.state_dict().",
    ),
    "scheduler differs": (
        "{counter} is {our_count:g} in {route} at its first step, and {their_count:g} in {other}.",
        _SCHEDULER,
    ),
    "save the place": ("", _SKIP),
    "save the generators": (
        "",
        "If batches are drawn at random, save the generators' states, such as "
        "torch.get_rng_state(), and set them just before training goes on. Otherwise save the "
        "place in the data, and go on from there.",
    ),
    "save the scheduler": ("", "Save what the rate is computed from, such as the step's number."),
}

HEADLINES = {
    "data starts again": "from {when}, {route} starts its data again",
    "samples of another step": "from {when}, {route} is at another place in its data",
    "other samples": "from {when}, {route} trains on other samples",
    "shuffled otherwise": "from {when}, {route} has its samples in another order",
    "other inputs": "from {when}, {route} gives its model other inputs",
    "other draws": "from {when}, {route} draws other random numbers",
    "other rate": "in {when}, the learning rates of {route} and {other} differ",
    "other setting": "in {when}, {route} and {other} differ in {key}",
    "state lost": "in {when}, {route} has lost its optimizer's state",
    "other state": "in {when}, the optimizer states of {route} and {other} differ",
    "other gradient": "in {when}, the gradients of {route} and {other} differ",
    "other formula": "in {when}, {route} and {other} compute different updates",
    "other update": "in {when}, {route} and {other} move the weights differently",
    "weights lost": "in {when}, {route} has lost trained {what}",
    "comes back rounded": "in {when}, {route} goes on from values that were rounded to {dtype}",
    "comes back changed": "in {when}, {route} goes on from values that {other} did not have",
    "other loss scale": "in {when}, {route} has a different loss scale",
    "scheduler differs": "in {when}, the scheduler of {route} is at another place",
}

DETAILS = {
    "same steps": "the reference computes the same gradient, and the same updates in {steps}",
    "resumes": "the resumed run has the weights and state of the unbroken one, and takes {steps} "
    "as that does",
    "resumes, at random": "the resumed run has the weights, state and rates of the unbroken one, "
    "in {steps}",
    "no checkpoint": "the script ended or ran out of time before a step after a checkpoint",
    "another checkpoint": "the second command goes on from a later checkpoint than the one that "
    "the first had written; name that one, or move older runs' checkpoints away",
    "resume fails": "the second command took no step",
    "no shared weights": "the two commands train no weights of the same name and shape",
}

_WHY = {
    "other weights": "they start from other weights",
    "other samples": "they have other samples",
    "other draws": "they draw other random numbers",
    "switched off": "they draw random numbers, or differ by something that was allowed",
    "judged": "they differ there in a way that the comparison above has explained",
    "rounding": "their weights are too far apart by then",
}


def left_open(diverged: tuple[int, str] | None, untried: str) -> list[str]:
    """Sentences for `Report.unchecked`."""
    if diverged is None:
        return []
    step, why = diverged
    if why == "skipped":
        return [
            f"The updates from step {step} on: a GradScaler skipped it in only one of the runs."
        ]
    lines = [
        f"The two runs' own gradients and optimizer state from step {step} on, since {_WHY[why]}."
        + " Their optimizers' rates and formulas were still compared." * (why != "judged")
    ]
    return lines + [f"The updates of {untried}, from step {step} on."] * bool(untried)
