"""The tuned CPU kernels: one family for each axis that a vector may run along."""
