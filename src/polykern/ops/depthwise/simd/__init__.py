"""The tuned CPU kernels, and their planners."""
