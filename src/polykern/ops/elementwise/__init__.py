"""Elementwise functions of mixed dtypes, each fused into one kernel, and their gradients."""
