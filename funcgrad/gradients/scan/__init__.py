"""Per-sample figures over a whole data set."""
