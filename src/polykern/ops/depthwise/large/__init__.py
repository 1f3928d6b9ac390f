"""The GPU kernels for large filters, on tensor cores or with plain multiply-adds."""
