"""Gradients taken apart: by sample, by loss and by use of a parameter."""
