"""CPU kernels whose vectors run across channels, for channels-last arrays and small planes."""
