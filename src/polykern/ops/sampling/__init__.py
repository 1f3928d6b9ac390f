"""Sampling: indices from weights, and multinomial counts."""
