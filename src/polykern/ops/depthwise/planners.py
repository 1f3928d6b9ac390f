"""Which kernel runs: the first family in this list that does not decline the call.

A family has the same name in its folder, its planner, its kernels, `explain` and docs/schedules.md.
"""

from __future__ import annotations

from polykern.ops.depthwise import op
from polykern.ops.depthwise.cpu.channel_vectors.planner import channel_vectors
from polykern.ops.depthwise.cpu.row_vectors.planner import row_vectors
from polykern.ops.depthwise.cpu.tap_vectors import tap_vectors
from polykern.ops.depthwise.decoding import kernels as decoding
from polykern.ops.depthwise.decoding.op import copied_pool, step
from polykern.ops.depthwise.general import general
from polykern.ops.depthwise.gpu.dilated.planner import dilated
from polykern.ops.depthwise.gpu.large_filters.planner import large_filters
from polykern.ops.depthwise.gpu.long_filters.planner import long_filters
from polykern.ops.depthwise.gpu.mma_patches.planner import mma_patches
from polykern.ops.depthwise.gpu.mma_toeplitz.planner import mma_toeplitz
from polykern.ops.depthwise.gpu.sliding.planner import sliding, sliding_gradients
from polykern.ops.depthwise.sequences import op as causal
from polykern.ops.depthwise.sequences import plans as sequences
from polykern.ops.depthwise.sequences.plain import causal_activated, causal_gradients
from polykern.ops.stages.chaining import Takes, with_stages

CPU, GPU, ANY = ("simd",), ("simt",), ()

AFTER, ELEMENTWISE = Takes.AFTER, Takes.AFTER | Takes.OPERAND

# The devices, the planner, and the stages that its kernels take. `chaining` runs the others.
FAMILIES = (
    (CPU, channel_vectors, ELEMENTWISE | Takes.BEFORE | Takes.SUMS),
    (CPU, row_vectors, ELEMENTWISE),
    (CPU, tap_vectors, ELEMENTWISE),
    (GPU, long_filters, ELEMENTWISE),
    (GPU, mma_patches, AFTER | Takes.BEFORE | Takes.SUMS),
    (GPU, mma_toeplitz, AFTER),
    (GPU, large_filters, ELEMENTWISE),
    (GPU, dilated, AFTER),
    (GPU, sliding, ELEMENTWISE | Takes.BEFORE | Takes.SUMS | Takes.IMAGE_SUMS),
    (ANY, general, ELEMENTWISE),
)
SEQUENCES = (CPU + GPU, sequences.causal_tiles), (ANY, sequences.causal_general)
DECODING = (
    (CPU + GPU, copied_pool),
    (CPU, decoding.channel_vector_step),
    (GPU, decoding.staged_step),
    (GPU, decoding.thread_step),
    (CPU + GPU, sequences.few_tokens),
    *SEQUENCES,
)

models: tuple[str, ...]
for a_pass in op.PASSES.values():
    for models, family, takes in FAMILIES:
        a_pass.planner(*models)(with_stages(family, takes, a_pass.name, general=not models))
op.activated.planner(*CPU, *GPU)(causal_activated)
op.backward.planner(*CPU, *GPU)(causal_gradients)
op.backward.planner(*GPU)(sliding_gradients)
for models, planner in DECODING:
    step.planner(*models)(planner)
for models, planner in SEQUENCES:
    causal.forward.planner(*models)(planner)
    causal.backward.planner(*models)(planner)
