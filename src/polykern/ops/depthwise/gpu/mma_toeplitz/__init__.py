"""Tensor-core kernels that multiply by each row of the filter as a banded Toeplitz matrix."""
