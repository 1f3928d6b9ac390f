"""The layers that other libraries are known to be slow on all have tuned kernels."""

import pytest

import polykern as pk
from polykern.core.dtypes import bf16, f32
from polykern.core.targets import CPU_TARGETS, cuda_target
from polykern.ops.depthwise import op, transposed

# The shape of x, the filter's size, the stride, the padding, and any activation.
LAYERS = {
    "short 1-D": ((1, 12288, 16384), (4,), 1, 3, None),
    "1-D, 5 taps": ((32, 512, 1024), (5,), 1, 2, None),
    "Mamba": ((8, 4096, 4096), (4,), 1, "causal", "silu"),
    "Conformer": ((32, 512, 1000), (31,), 1, 15, None),
    "activated 2-D": ((8, 96, 56, 56), (3, 3), 1, 1, "relu6"),
    "3-D": ((2, 32, 32, 32, 32), (3, 3, 3), 1, 1, None),
    "X3D": ((2, 54, 16, 56, 56), (3, 3, 3), (1, 2, 2), 1, None),
    "MedNeXt": ((2, 64, 64, 64, 64), (5, 5, 5), 1, 2, None),
    "MedNeXt, 7x7x7": ((2, 32, 64, 64, 64), (7, 7, 7), 2, 3, None),
    "QuartzNet": ((32, 512, 800), (75,), 1, 37, None),
    "transposed 1-D": ((16, 512, 32), (6,), 3, 0, None),
    "transposed MedNeXt": ((2, 64, 32, 32, 32), (3, 3, 3), 2, 1, None),
}


@pytest.mark.parametrize("target", [CPU_TARGETS["avx2"], cuda_target(90)], ids=lambda t: t.name)
@pytest.mark.parametrize("layout", ["planes", "channels"])
@pytest.mark.parametrize("name", LAYERS)
def test_no_pass_falls_to_the_general_kernel(name, layout, target):
    shape, kernel, stride, padding, activation = LAYERS[name]
    order = (0, *range(2, len(shape)), 1) if layout == "channels" else None
    forward, backward = op.activated, op.backward
    options = {"geometry": (stride, padding, 1, "channels_first"), "activation": activation}
    if name.startswith("transposed"):
        forward, backward = transposed.forward, transposed.backward
        options = {"geometry": (*options["geometry"], 0)}
    for dtype in (bf16, f32):
        x = pk.View.dense("x", dtype, shape, order)
        weight = pk.View.dense("weight", dtype, (shape[1], 1, *kernel))
        call = forward.declare(x, weight, **options)
        dy = pk.View.dense("dy", dtype, call.outputs.shape, order)
        parts = forward.choose(call, target).parts
        parts += backward.choose(backward.declare(dy, x, weight, **options), target).parts
        assert [str(part) for part in parts if part.general] == []
