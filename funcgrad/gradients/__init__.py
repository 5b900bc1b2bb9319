"""Gradients taken apart: by sample, by loss and by use of a parameter.

Every engine must give the rows of a plain autograd loop, or refuse.
"""
