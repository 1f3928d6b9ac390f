"""Depthwise convolution. Importing a module of kernels registers its planners, in that order."""

from polykern.ops.depthwise import (
    batching,
    general,
    mma_plans,
    plain_plans,
    simd_channels,
    simd_planes,
    simd_taps,
    simt_plans,
    step_kernels,
)

__all__ = [
    "batching",
    "general",
    "mma_plans",
    "plain_plans",
    "simd_channels",
    "simd_planes",
    "simd_taps",
    "simt_plans",
    "step_kernels",
]
