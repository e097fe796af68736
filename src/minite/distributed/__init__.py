"""Training on several processes under torchrun. docs/distributed.md describes it."""
