"""Depthwise convolution. Importing a module of kernels registers its planners."""

from polykern.ops.depthwise import general

__all__ = ["general"]
