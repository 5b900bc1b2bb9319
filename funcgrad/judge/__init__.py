"""Runs routes, replays them in float64, and decides."""
