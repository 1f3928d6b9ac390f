"""Repeating slices, and its gradient. Importing a module of kernels registers its planners."""

from polykern.ops.repeat import gradient_simd, gradient_simt, simd, simt

__all__ = ["gradient_simd", "gradient_simt", "simd", "simt"]
