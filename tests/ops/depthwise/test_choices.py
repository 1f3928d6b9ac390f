"""What the planners choose, from metadata alone: which kernels, how many, and their resources."""

import re
import runpy

import numpy as np
import pytest

import polykern as pk
from polykern.backends.cpu import CpuBackend
from polykern.core.dtypes import as_dtype, bf16, f16, f32, f64
from polykern.core.targets import CPU_TARGETS, cuda_target
from polykern.ops.depthwise import op, transposed
from tests.support import paths
from tests.support.depthwise_layers import ORDERS, choices_for, plans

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


OTHER_FORMS = {
    "Mamba": ((8, 4096, 4096), (4,), {"activation": "silu"}),
    "Conformer": ((32, 512, 1000), (31,), {}),
    "3x3x3": ((2, 32, 128, 128, 128), (3, 3, 3), {}),
    "5x5x5": ((2, 64, 64, 64, 64), (5, 5, 5), {}),
    "3x3x3, stride 2": ((2, 32, 64, 64, 64), (3, 3, 3), {"stride": 2}),
    "dilation 12": ((16, 2048, 33, 33), (3, 3), {"dilation": 12}),
    "multiplier 2": ((64, 64, 56, 56), (7, 7), {"stride": 2, "multiplier": 2}),
    "gelu": ((64, 240, 28, 28), (5, 5), {"activation": "gelu"}),
}


@pytest.mark.parametrize("layout", ORDERS)
@pytest.mark.parametrize("name", OTHER_FORMS)
def test_other_forms_have_tuned_kernels(name, layout):
    shape, kernel, options = OTHER_FORMS[name]
    for dtype, capability in [(bf16, 90), (f32, 90), (f16, 75)]:
        choices = choices_for(shape, kernel, layout, dtype, capability, **options)
        assert [choice.planner for choice in choices if choice.general] == []


TARGETS = [CPU_TARGETS["avx512"], cuda_target(90)]


def functions(plan, target):
    return {launch.trace(target).function for launch in plan.launches}


def most_kernels(target, shapes, *layer):
    """How many kernels these shapes take between them, in the pass that takes most."""
    passes = zip(*[plans(target, shape, *layer) for shape in shapes], strict=True)
    return max(len(set().union(*[functions(plan, target) for plan in each])) for each in passes)


@pytest.mark.standalone
@pytest.mark.parametrize("layout", ORDERS)
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(3, 1, 1), (3, 2, "same"), (5, 2, 0), (7, 1, 3)]
)
def test_a_hundred_sizes_share_four_kernels_a_pass(target, layout, kernel, stride, padding):
    rng, least = np.random.default_rng(0), 1 if padding else kernel
    shapes = [
        (int(rng.integers(1, 65)), 24, int(rng.integers(least, 120)), size + least)
        for size in range(100)
    ]
    assert most_kernels(target, shapes, kernel, ORDERS[layout], bf16, stride, padding) <= 4


@pytest.mark.parametrize("level", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize(
    ("channels", "kernel", "stride", "dtype"),
    [(96, 3, 1, "float32"), (96, 3, 2, "float32"), (512, 3, 1, "float32"), (96, 5, 1, "bfloat16")],
)
def test_so_do_the_widths_of_a_layer_with_many_adjacent_channels(
    level, channels, kernel, stride, dtype
):
    shapes = [(2, channels, 9, width) for width in range(1, 66)]
    layer = kernel, ORDERS["channels"], as_dtype(dtype), stride, kernel // 2
    assert most_kernels(CPU_TARGETS[level], shapes, *layer) <= 4


@pytest.mark.parametrize("layout", ORDERS)
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_scratch_is_a_small_part_of_the_input(target, layout):
    usual = (64, 960, 7, 7), (256, 32, 112, 112)
    for shape in [*usual, (1, 8, 4000, 4000), (9000, 2048, 3, 3), (1, 2048, 2, 3001)]:
        for kernel in (3, 7, 13, 25):
            for plan in plans(target, shape, kernel, ORDERS[layout], padding="same"):
                assert plan.scratch_bytes < np.prod(shape) * 2 / 10 + 8e6


@pytest.mark.standalone
@pytest.mark.parametrize("level", CPU_TARGETS)
def test_every_cpu_level_compiles_to_its_own_vectors(level):
    target = CPU_TARGETS[level]
    instruction = {"sse2": "mulps", "neon": "fmla", "avx2": "%ymm"}.get(level, "%zmm")
    for order, a_pass, launch in (ORDERS["planes"], 2, 0), (ORDERS["channels"], 0, 1):
        kernel = plans(target, (2, 32, 28, 7 + 21 * (a_pass > 0)), 3, order)[a_pass].launches[
            launch
        ]
        assert instruction in CpuBackend(target).assembly(kernel.trace(target).function)


# The GPU, the dtype, the shape of x, the filter's side, the layout and other options.
ON_A_GPU = {
    "sliding 3x3": (90, bf16, (64, 144, 56, 56), 3, "channels", {}),
    "sliding 3x3, planes": (90, bf16, (64, 144, 56, 56), 3, "planes", {}),
    "sliding 5x5, strided": (90, bf16, (64, 144, 56, 56), 5, "channels", {"stride": 2}),
    "sliding 7x7": (90, f32, (64, 192, 28, 28), 7, "channels", {}),
    "sliding, buffered": (90, f16, (64, 576, 14, 14), 3, "planes", {}),
    "sliding, float64": (75, f64, (8, 24, 28, 28), 3, "planes", {"stride": 2}),
    "dilated": (86, bf16, (16, 960, 33, 33), 5, "planes", {"dilation": 2}),
    "long_filters": (80, f64, (8, 64, 16000), 1025, "planes", {}),
    "large_filters": (75, f32, (64, 128, 28, 28), 13, "channels", {}),
    "mma_toeplitz 7x7": (90, bf16, (64, 128, 56, 56), 7, "planes", {}),
    "mma_toeplitz 13x13": (86, f16, (64, 128, 28, 28), 13, "channels", {}),
    "mma_toeplitz 31x31": (90, bf16, (64, 128, 56, 56), 31, "planes", {}),
    "general": (75, f16, (8, 24, 28, 28), 3, "planes", {"stride": 9}),
}


@pytest.mark.parametrize("name", ON_A_GPU)
def test_gpu_kernels_assemble_and_do_not_spill(assemble, name):
    capability, dtype, shape, side, layout, options = ON_A_GPU[name]
    choices = choices_for(shape, (side,) * (len(shape) - 2), layout, dtype, capability, **options)
    for choice in choices[:2]:
        assert choice.planner.startswith((re.match(r"\w+", name)[0], "mma_patches"))
        function = choice.plan.launches[0].trace(choice.target).function
        spilt = int(re.search(r"(\d+) bytes spill stores", assemble(function, choice.target))[1])
        # The sums of a large filter's gradient leave so few registers that an index may spill.
        assert spilt <= 8 * (side > 7 and function.name.endswith("grad_weight"))


def test_the_tool_that_fits_a_cost_model_finds_its_best_constants():
    fit = runpy.run_path(str(paths.ROOT / "tools" / "fit_depthwise_costs.py"))["fit"]
    costs = {"low": 1.0, "high": 16.0, "idle": 3.0}
    scores = fit(costs, lambda: 1 + abs(costs["low"] - 4) + abs(costs["high"] - 4))
    assert (scores, costs) == ((16, 1), {"low": 4, "high": 4, "idle": 3})
