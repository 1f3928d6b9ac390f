"""GPU kernels for sequences under filters of more than 64 taps."""
