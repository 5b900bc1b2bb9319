"""Rows of gradients, dense or as factors, and what is computed from them."""
