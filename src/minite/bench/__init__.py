"""Benchmarks. Each figure is a ratio to a baseline that was timed in turn with it."""
