"""GPU kernels for dilated filters over dense NCHW planes."""
