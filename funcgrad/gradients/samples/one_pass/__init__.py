"""Per-sample rows from one ordinary forward and backward pass over the batch."""
