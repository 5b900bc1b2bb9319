"""Speed, memory and verdict benchmarks."""
