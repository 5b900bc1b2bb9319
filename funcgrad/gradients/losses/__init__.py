"""Per-loss gradients."""
