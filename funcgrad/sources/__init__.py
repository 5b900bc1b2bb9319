"""Where runs come from: a route, ranks, a file, or finite differences."""
