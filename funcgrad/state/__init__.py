"""Batches, stateless calls, and saving and restoring what belongs to the user."""
