"""Sampling from a model's packed weights."""
