"""Recipes, NVFP4 tensors, and keeping packed weights in step with their masters."""
