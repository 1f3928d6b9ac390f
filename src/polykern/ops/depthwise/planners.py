"""Which kernel runs: the first family in this list that does not decline the call.

A family has the same name in its folder, its planner, its kernels, `explain` and docs/schedules.md.
"""

from __future__ import annotations

from polykern.ops.depthwise import op
from polykern.ops.depthwise.cpu.channel_vectors.planner import channel_vectors
from polykern.ops.depthwise.cpu.row_vectors.planner import row_vectors
from polykern.ops.depthwise.cpu.tap_vectors import tap_vectors
from polykern.ops.depthwise.decoding import kernels as decoding
from polykern.ops.depthwise.decoding.op import step
from polykern.ops.depthwise.general import general
from polykern.ops.depthwise.gpu.dilated.planner import dilated
from polykern.ops.depthwise.gpu.large_filters.planner import large_filters
from polykern.ops.depthwise.gpu.long_filters.planner import long_filters
from polykern.ops.depthwise.gpu.mma_patches.planner import mma_patches
from polykern.ops.depthwise.gpu.mma_toeplitz.planner import mma_toeplitz
from polykern.ops.depthwise.gpu.sliding.planner import sliding, sliding_gradients

CPU, GPU, ANY = ("simd",), ("simt",), ()

FAMILIES = (
    (CPU, channel_vectors),
    (CPU, row_vectors),
    (CPU, tap_vectors),
    (GPU, long_filters),
    (GPU, mma_patches),
    (GPU, mma_toeplitz),
    (GPU, large_filters),
    (GPU, dilated),
    (GPU, sliding),
    (ANY, general),
)
DECODING = (
    (CPU, decoding.channel_vector_step),
    (GPU, decoding.staged_step),
    (GPU, decoding.thread_step),
    (ANY, decoding.general_step),
)

for a_pass in op.PASSES.values():
    for models, family in FAMILIES:
        a_pass.planner(*models)(family)
op.backward.planner(*GPU)(sliding_gradients)
for models, planner in DECODING:
    step.planner(*models)(planner)
