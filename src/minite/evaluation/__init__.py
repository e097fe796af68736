"""Accuracy, perplexity and KL, and the table that tells the three errors apart."""
