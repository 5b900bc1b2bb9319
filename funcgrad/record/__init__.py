"""The recorder: the only code that watches gradients, optimizers and weights."""
