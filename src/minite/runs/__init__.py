"""A run's folder: its record, logs and saved state. See docs/runs.md."""
