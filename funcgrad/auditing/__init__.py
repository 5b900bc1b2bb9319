"""A training script as a source of runs: starting it, and what happens inside its processes."""
