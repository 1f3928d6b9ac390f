"""Depthwise convolution. Importing a module of kernels registers its planners, in that order."""

from polykern.ops.depthwise import batching, general, step_kernels
from polykern.ops.depthwise.large import line_plans, mma_patch_plans, mma_plans, plain_plans
from polykern.ops.depthwise.simd import channels as simd_channels
from polykern.ops.depthwise.simd import planes as simd_planes
from polykern.ops.depthwise.simd import taps as simd_taps
from polykern.ops.depthwise.simt import comb_plans
from polykern.ops.depthwise.simt import plans as simt_plans

__all__ = [
    "batching",
    "comb_plans",
    "general",
    "line_plans",
    "mma_patch_plans",
    "mma_plans",
    "plain_plans",
    "simd_channels",
    "simd_planes",
    "simd_taps",
    "simt_plans",
    "step_kernels",
]
