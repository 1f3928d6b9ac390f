"""Tensor-core kernels for filters up to 7x7 over channels-last arrays, in 2x2 patches."""
