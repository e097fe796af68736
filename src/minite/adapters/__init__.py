"""Adapters for other RL frameworks. Each module imports its framework, and is imported by name."""
