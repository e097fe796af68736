"""Errors, atomic files, text, settings and clocks: nothing here knows of models."""
