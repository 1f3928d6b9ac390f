"""GPU kernels for 2-D filters beyond 11x11, without tensor cores."""
