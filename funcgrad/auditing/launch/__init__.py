"""Starting a script, waiting for its ranks, and leaving nothing of it behind."""
