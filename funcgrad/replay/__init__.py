"""One dispatch mode with hooks: float64 shadows, observers and interventions."""
