"""Checkpoints for other engines: writing them, and checking them against their source."""
