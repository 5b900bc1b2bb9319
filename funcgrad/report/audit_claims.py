"""The words for what regrouping finds: each claim's sentence, then its remedy if it has one."""

from funcgrad.report.step_claims import SUM_THE_TERMS

CLAIMS: dict[str, tuple[str, ...]] = {
    "in the data set": ("In the data set, that is {items}.",),
    "depends on its place": (
        "the gradient changes when the same micro-batches come in another order, so a sample "
        "counts differently by its place in the step.",
        "Look for a weight that depends on the micro-batch's number, a running mean of the losses, "
        "or state that each forward pass changes.",
    ),
    "uneven means": (
        "each of the {count} {pieces} takes its own mean and they count equally, but they hold "
        "{counts:long} {what}.",
        SUM_THE_TERMS,
    ),
    "mean term": ("That mean is one term of the loss.",),
    "counts close the loss": ("Weighted by those counts, the losses agree.",),
    "uneven weights": (
        "the {count} {pieces} do not count alike: with the weights {weights:long}, the gradient "
        "no longer depends on the grouping.",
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
        "Regrouping also changes how far the samples are padded.",
        "Mask the padding in pooling, normalisation and the loss, and look for anything else that "
        "joins the samples of a batch.",
    ),
}
