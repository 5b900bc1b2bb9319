"""Runs as values: what to run, what came of it, and sketches of gradients."""
