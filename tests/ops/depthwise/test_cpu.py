"""The CPU schedules: when each is chosen, and the edges of its tiles and tasks."""

import re

import numpy as np
import pytest

import polykern as pk
from polykern.backends.cpu import machines
from polykern.core.dtypes import bf16, f16, f32, f64
from polykern.core.targets import CPU_TARGETS
from polykern.ops.depthwise import op, reference
from tests.conftest import get_engine
from tests.support.depthwise_layers import check_layer, laid_out, make_layer
from tests.support.guard_pages import SIDES, GuardedEngine

pytestmark = pytest.mark.standalone

CPU = get_engine("cpu")
SCHEDULES = {
    "channel_vectors": "in_place",
    "channel_vectors_buffered": "buffered",
    "row_vectors": "planes",
    "tap_vectors": "runs",
}


def schedules(choices):
    """The names of the main kernels, less their verbs."""
    names = [launch.kernel.kernel.name for choice in choices for launch in choice.plan.launches]
    stems = {re.sub("_(convolve|forward|grad_.*)", "", name) for name in names}
    return {SCHEDULES[stem] for stem in stems & SCHEDULES.keys()}


def choose(level, shape, kernel, layout, multiplier=1, stride=1, dilation=1):
    """Each pass's choice, from metadata alone."""
    options = {"geometry": (stride, "same", dilation, "channels_first")}
    order = (0, *range(2, len(shape)), 1) if layout == "channels" else None
    x = pk.View.dense("x", bf16, shape, order)
    weight = pk.View.dense("weight", bf16, (shape[1] * multiplier, 1, *kernel))
    forward = op.forward.declare(x, weight, **options)
    dy = pk.View.dense("dy", bf16, forward.outputs.shape, order)
    calls = {
        op.forward: forward,
        op.grad_input: op.grad_input.declare(dy, weight, x, **options),
        op.grad_weight: op.grad_weight.declare(x, dy, weight, **options),
    }
    return [operator.choose(call, CPU_TARGETS[level]) for operator, call in calls.items()]


# The shape of x, the filter, other options, and the schedules for planes and for adjacent channels.
CHOICES = {
    "3x3": ((8, 144, 56, 56), (3, 3), {}, "planes", "in_place"),
    "7x7": ((8, 96, 56, 56), (7, 7), {}, "planes", "buffered"),
    "31x31": ((8, 32, 56, 56), (31, 31), {}, "planes", "buffered"),
    "small map": ((8, 960, 7, 7), (3, 3), {}, "buffered", "in_place"),
    "small map, few channels": ((8, 3, 7, 7), (3, 3), {}, "planes", "in_place"),
    "blur of two channels": ((1, 2, 480, 640), (7, 7), {}, "planes", "planes"),
    "5x5, stride 2": ((8, 144, 112, 112), (5, 5), {"stride": 2}, "planes", "in_place"),
    "dilation 12": ((2, 512, 33, 33), (3, 3), {"dilation": 12}, "planes", "in_place"),
    "multiplier 2": (
        (8, 64, 56, 56),
        (7, 7),
        {"stride": 2, "multiplier": 2},
        "buffered",
        "buffered",
    ),
    "short 1-D filter": ((1, 2048, 2048), (4,), {}, "planes", "in_place"),
    "long 1-D filter": ((8, 512, 1000), (31,), {}, "planes", "buffered"),
    "very long 1-D filter": ((8, 64, 1000), (127,), {}, "planes", "planes"),
    "short line": ((8, 512, 50), (4,), {}, "buffered", "in_place"),
    "line as a column": ((8, 256, 900, 1), (5, 1), {}, "planes", "in_place"),
    "3x3x3": ((2, 32, 32, 32, 32), (3, 3, 3), {}, "planes", "in_place"),
    "7x7x7": ((2, 64, 16, 16, 16), (7, 7, 7), {}, "buffered", "buffered"),
    "5x1x1": ((2, 24, 16, 14, 14), (5, 1, 1), {}, "planes", "in_place"),
}


@pytest.mark.parametrize("level", CPU_TARGETS)
@pytest.mark.parametrize("name", CHOICES)
def test_each_form_gets_its_schedule(name, level):
    shape, kernel, options, *expected = CHOICES[name]
    for layout, schedule in zip(("planes", "channels"), expected, strict=True):
        choices = choose(level, shape, kernel, layout, **options)
        assert [schedules([choice]) for choice in choices] == [{schedule}] * 3


@pytest.mark.parametrize("layout", ["planes", "channels"])
@pytest.mark.parametrize(
    ("shape", "kernel"),
    [((1, 2048, 1 << 20), (31,)), ((1, 2048, 1 << 20), (4,)), ((1, 512, 9, 9, 9000), (5, 5, 5))],
)
def test_partial_sums_of_long_rows_stay_small(shape, kernel, layout):
    for choice in choose("avx2", shape, kernel, layout):
        assert choice.plan.scratch_bytes < np.prod(shape) * 2 / 10 + 8e6


@pytest.mark.parametrize("level", CPU_TARGETS)
@pytest.mark.parametrize("width", [7, 8, 14, 16, 24, 28, 32])
def test_tiles_divide_multiples_of_seven_and_of_eight(level, width):
    for choice in choose(level, (8, 96, width, width), (7, 7), "channels"):
        constants = [launch.kernel.constants for launch in choice.plan.launches]
        (sizes,) = [each["tile"].sizes for each in constants if "tile" in each]
        assert (8 if width % 8 == 0 else 7) in sizes


def test_whole_cache_lines_are_read_where_pixels_crowd_one_set():
    def parts(channels):
        x = pk.View.dense("x", f32, (8, channels, 14, 14), (0, 2, 3, 1))
        weight = pk.View.dense("weight", f32, (channels, 1, 3, 3))
        call = op.forward.declare(x, weight, geometry=(2, 1, 1, "channels_first"))
        launches = op.forward.choose(call, CPU_TARGETS["avx2"]).plan.launches
        return launches[-1].kernel.constants["tile"].parts

    assert [parts(channels) for channels in (256, 512, 576, 960, 1024)] == [2, 2, 1, 1, 2]


# The schedule, the layout, the filter, other options, and shapes that share a few kernels.
WIDTHS = [(2, 19, 11, width) for width in (1, 3, 4, 6, 7, 8, 9, 13, 14, 17, 20, 23, 28)]
EDGES = {
    "buffered planes": ("buffered", "planes", (5, 5), {"padding": 2}, WIDTHS),
    "buffered strips and bands": (
        "buffered",
        "channel slice",
        (5, 5),
        {"padding": ((1, 7), (9, 0))},
        [(1, 35, 120, 150), (3, 35, 2, 4)],
    ),
    "buffered volume": (
        "buffered",
        "planes",
        (2, 2, 3),
        {"padding": "same", "stride": 2, "multiplier": 2},
        [(2, 9, 5, 21, 19), (1, 9, 2, 3, 8)],
    ),
    "in place, short rows": ("in_place", "channels", (3, 3), {"padding": 1}, WIDTHS[:9]),
    "in place, several strips": (
        "in_place",
        "channels",
        (3, 3),
        {"padding": 2, "dilation": 2},
        [(1, 300, 5, width) for width in (15, 16, 17, 18, 101)],
    ),
    "windows": (
        "planes",
        "planes",
        (3, 3),
        {"padding": "same", "stride": 2},
        [(2, 3, 1, 5), (2, 3, 19, 33), (1, 2, 131, 1100), (1, 3, 900, 40)],
    ),
    "folded line": (
        "planes",
        "planes",
        (21,),
        {"padding": "causal", "dilation": 3},
        [(2, 3, length) for length in (2, 63, 64, 65, 2049, 5000)],
    ),
}


@pytest.mark.parametrize("name", EDGES)
def test_every_remainder_of_a_tile_or_task(name):
    schedule, layout, kernel, options, shapes = EDGES[name]
    for shape in shapes:
        choices = check_layer(CPU, shape, kernel, f32, (layout,) * 2, **options)
        assert schedules(choices) == {schedule}


def layer_of(name, shape):
    _, layout, kernel, options, _ = EDGES[name]
    return make_layer(shape, kernel, f32, (layout,) * 2, **options), options


def all_passes(dy, x, weight, bias, **options):
    y = pk.depthwise_conv(x, weight, bias, **options)
    return y, *pk.depthwise_conv_backward(dy, x, weight, bias, **options)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("name", "shape"), [("buffered planes", (2, 19, 11, 17)), ("folded line", (2, 3, 100))]
)
def test_an_infinity_stays_out_of_overhanging_tiles_and_later_planes(name, shape):
    (dy, x, weight, bias), options = layer_of(name, shape)
    x[0, 0, ..., -1], x[0, 2, ..., 0], x[1, -1, ..., -2] = np.inf, np.nan, -np.inf
    expected = (
        reference.convolve(x, weight, bias, **options),
        *reference.gradients(dy, x, weight, bias, **options),
    )
    for actual, wanted in zip(all_passes(dy, x, weight, bias, **options), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("buffered planes", (20, 51, 14, 14)),
        ("buffered strips and bands", (2, 35, 70, 150)),
        ("folded line", (9, 3, 5000)),
    ],
)
def test_bits_do_not_depend_on_the_thread_count(name, shape):
    (arrays, options), results = layer_of(name, shape), set()
    for count in (1, 3):
        pk.set_num_threads(count)
        results.add(b"".join(array.tobytes() for array in all_passes(*arrays, **options)))
    assert len(results) == 1


@pytest.mark.parametrize(
    ("layout", "taps"), [("planes", 21), ("channels", 21), ("channels", 4)], ids=str
)
def test_sums_along_a_long_line_are_blocked(layout, taps):
    """One running float32 sum of these would be off by a per cent."""
    x = laid_out(np.full((1, 2, 2_000_000 + taps - 1), 0.1, np.float32), layout)
    dy = laid_out(np.ones((1, 2, 2_000_000), np.float32), layout)
    np.testing.assert_allclose(pk.depthwise_conv_grad_weight(x, dy, (2, 1, taps)), 2e5, rtol=3e-5)


def test_even_and_odd_channels_keep_their_own_special_values():
    """Two bfloat16 channels share a word, and nothing may carry from one half into the other."""
    bits = np.array([0x7FC0, 0x0001, 0xFF80, 0x8000, 0x7F7F, 0xFFFF, 0x3F80], np.uint16)
    x = laid_out(np.resize(bits, (1, 64, 1, 5)).view(bf16.numpy), "channels")
    y = pk.depthwise_conv(x, np.ones((64, 1, 1, 1), x.dtype))
    np.testing.assert_array_equal(y.astype(np.float32), x.astype(np.float32))


# The shape of x, the filter and other options. The first two cross the blocks of taps or of pixels.
RUNS = {
    "long filter": ((1, 2, 1500), (1100,), {"padding": ((1200, 3),)}),
    "large stride": ((2, 2, 7, 1100), (3, 13), {"stride": (2, 10), "padding": 5, "multiplier": 2}),
    "filter bank": ((1, 2, 700), (70,), {"stride": 24, "padding": 60, "multiplier": 7}),
}


@pytest.mark.parametrize("name", RUNS)
def test_long_filters_and_large_strides_run_along_the_taps(name):
    shape, kernel, options = RUNS[name]
    assert schedules(check_layer(CPU, shape, kernel, **options)) == {"runs"}


def test_adjacent_channels_stay_in_vectors_at_a_large_stride():
    layer = (1, 20, 25, 40), (12, 3), f32, ("channels",) * 2
    assert schedules(check_layer(CPU, *layer, stride=12, padding=1)) == {"in_place"}


def test_a_multiplier_may_fill_several_registers():
    choices = check_layer(CPU, (1, 3, 4, 5), (1, 2), f64, ("channels",) * 2, multiplier=7)
    assert schedules(choices) == {"in_place"}


def test_sums_over_many_short_rows_are_blocked():
    x = laid_out(np.full((200_000, 2, 4), 1.1, np.float32), "channels")
    dw = pk.depthwise_conv_grad_weight(x, np.ones_like(x[..., :1]), (2, 1, 4))
    np.testing.assert_allclose(dw, 220_000, rtol=3e-5)


def test_the_sum_under_a_very_long_filter_does_not_drift():
    taps = 1 << 17
    x, weight = np.full((1, 1, taps), 1.1, np.float32), np.ones((1, 1, taps), np.float32)
    np.testing.assert_allclose(pk.depthwise_conv(x, weight), taps * 1.1, rtol=1e-6)
    dx = pk.depthwise_conv_grad_input(x, weight, (1, 1, 1), padding=taps - 1)
    np.testing.assert_allclose(dx, taps * 1.1, rtol=1e-6)


# Between them, every shuffle and conversion that depends on the instruction set.
SMALL = {
    "transposing": ((1, 17, 3, 16), (2, 2), bf16, "planes", {"padding": (1, 2)}),
    "even and odd channels": ((1, 63, 2, 10), (2, 3), bf16, "channels", {"padding": 1}),
    "line": ((1, 1, 290), (19,), f64, "planes", {"padding": 9, "stride": 2}),
    "planes": ((1, 2, 15, 17), (3, 3), f16, "planes", {"padding": 1, "stride": (1, 2)}),
    "strided channels": ((1, 17, 3, 17), (3, 3), f32, "channels", {"padding": 1, "stride": 2}),
    "buffered": ((1, 32, 2, 15), (4, 5), f32, "channels", {"padding": 2}),
    "buffered in sevens": ((1, 16, 1, 28), (4, 5), f32, "channels", {"padding": 2}),
    "volume": ((1, 2, 3, 3, 17), (2, 2, 3), f32, "planes", {"padding": 1, "stride": (2, 1, 1)}),
    "runs": ((1, 2, 45), (19,), f32, "planes", {"padding": 4, "stride": 10}),
}


def check_small(engine, name):
    shape, kernel, dtype, layout, options = SMALL[name]
    check_layer(engine, shape, kernel, dtype, (layout,) * 2, **options)


@pytest.mark.parametrize("name", list(SMALL)[:4])
@pytest.mark.parametrize("level", machines.host_levels())
def test_every_cpu_level_runs_between_guard_pages(level, name):
    engine = GuardedEngine(level)
    for engine.stand_in.side in SIDES:
        check_small(engine, name)


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("level", ["avx512bf16", "neon"])
def test_wide_and_narrow_vectors_stay_in_bounds(name, level):
    check_small(get_engine(f"interpreter:{level}"), name)


def test_a_tall_filter_is_tuned_and_a_filter_bank_reads_its_taps_in_order():
    assert schedules(choose("avx2", (1, 8, 128, 128), (71, 1), "planes")) == {"planes"}
    bank = choose("avx2", (1, 2, 48000), (512,), "planes", multiplier=64, stride=128)[0]
    assert bank.plan.launches[-1].kernel.arguments[1].is_dense(-1)
    x, weight = np.arange(200.0).reshape(1, 1, 200), np.arange(60.0).reshape(3, 1, 20)
    expected = weight[:, 0] @ x.reshape(10, 20).T
    np.testing.assert_array_equal(pk.depthwise_conv(x, weight, stride=20)[0], expected)
