"""The words for what an audit finds: each claim's sentence, then its remedy if it has one."""

CLAIMS: dict[str, tuple[str, ...]] = {
    "clips scaled": (
        "{function} clips the gradients while they are still multiplied by the GradScaler's "
        "{scale:g}, so the limit that holds is that many times smaller than the one given.",
        "Call scaler.unscale_(optimizer) before clipping.",
    ),
    "clips each micro-batch": (
        "{function} clips .grad, a backward pass adds to it, and it is clipped again before the "
        "optimizer steps. Earlier micro-batches are shrunk more than later ones.",
        "Clip once, after the last backward pass. With accelerate, under `if sync_gradients:`.",
    ),
    "never cleared": (
        "the gradients of {names:list} are not cleared between two steps, so each step also "
        "applies those of all earlier steps.",
        "Call optimizer.zero_grad() once for each step.",
    ),
    "no optimizer": (
        "backward gives gradients to {names:list}, which no optimizer holds.",
        "Give them to the optimizer, or freeze them with requires_grad_(False).",
    ),
    "dropped": (
        "An optimizer holds tensors that get no gradient and are in no module, of shape "
        "{shapes:list}.",
        "Make the optimizer after the last change to the model: replacing a layer, resizing, "
        "sharding and to_empty() all make new parameters.",
    ),
    "never stepped": (
        "{names:list} get gradients, but their optimizer did not step while others stepped "
        "{steps} times.",
        "Call step() on each optimizer.",
    ),
    "unsynced": (
        "the ranks hand different gradients for {names:list} to their optimizers, up to "
        "{gap:.1e} apart, so their copies of the model drift apart.",
        "Call the wrapped model and not its .module, run the last backward pass outside no_sync(), "
        "and all-reduce the gradients of parameters that the wrapper does not hold.",
    ),
    "copies differ": (
        "the ranks average their gradients, but compute them at different weights.",
        "Seed every rank alike, or broadcast rank 0's weights before training.",
    ),
    "uneven means": (
        "each of the {count} {pieces} takes its own mean and they count equally, but they hold "
        "{counts:long} {what}.",
        "Sum the terms without taking means, and divide once by the whole step's {total:.7g} "
        "{what}, counted over all micro-batches and ranks.",
    ),
    "mean term": ("That mean is one term of the loss.",),
    "counts close the loss": ("Weighted by those counts, the losses agree.",),
    "uneven weights": (
        "the {count} {pieces} do not count alike: with the weights {weights:long}, the gradient "
        "no longer depends on the deal.",
        "Look for a count, a norm or a ratio that each takes of its own samples, and take it "
        "once, of the whole step.",
    ),
    "curved each": (
        "each of the {count} {pieces} takes a root, a power or a logarithm of its own mean, so a "
        "sample's weight depends on which samples share its micro-batch.",
        "Apply that function once, to the whole step's mean, or train on the mean itself.",
    ),
    "depends on its batch": (
        "in {place}, a sample's result depends on which samples share its micro-batch.",
        "Look for padding that is neither masked nor packed, and for code that joins the samples "
        "of a batch. If that is meant, as with mixup or in-batch negatives, use --allow "
        "sample_coupling.",
    ),
    "other padding": (
        "The deal also changes how far the samples are padded.",
        "Mask the padding in pooling, normalisation and the loss, and look for anything else that "
        "joins the samples of a batch.",
    ),
}
