"""The GPU kernels that slide a strip down the image, and their planners."""
