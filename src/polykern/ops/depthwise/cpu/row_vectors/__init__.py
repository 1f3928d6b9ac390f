"""CPU kernels whose vectors run along rows, for NCHW arrays and any other strides."""
