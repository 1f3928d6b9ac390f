"""Every operator on more than 2^31 elements.

A large array is zeros but for its ends, so on a CPU it takes no memory, and a small call of the
ends tells what the result must be.
"""

import mmap
import sys
import tracemalloc

import numpy as np
import pytest

import polykern as pk
from polykern.bench import run_suite
from polykern.bench.tables import Settings
from polykern.frontends.numpy import FRONTEND
from polykern.ops.sampling import faults
from polykern.runtime import hooks
from polykern.testing import Case, Engine
from polykern.testing.engines import map_arrays, to_numpy
from tests.support.call_references import judge_of
from tests.support.processes import LONG
from tests.support.random_calls import FUNCTIONS, Dice

HUGE = 2**31
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
ENGINES = [*["cpu"] * LONG, GPU]
# Their results and scratch would take a CPU over 17 GB.
ONLY_ON_A_GPU = (
    "depthwise_conv_step_backward",
    "check_pvals",
    "multinomial",
    "filtered_probabilities",
)

_dice = Dice(0)
_dice.dtype, _dice.layout = np.dtype("float16"), None


class Batch(np.ndarray):
    """Three items. The large array has the first, many of the second, and the last."""


def batch(*shape, **options):
    items = _dice.array(3, *shape, **options)
    items[1] = 0
    return items.view(Batch)


def channels_last(items):
    return np.moveaxis(np.moveaxis(items, 1, -1).copy(), -1, 1)


def _cases():
    x, dy, weight = batch(32, 33, 64), batch(32, 33, 64), _dice.array(32, 1, 3, 3)
    step = batch(4096), batch(4096, 3), _dice.array(4096, 1, 4), _dice.array(4096)
    photos, flags = batch(99, 128, 3, dtype="uint8", low=0), batch(5000, dtype="int8")
    floats, counts, same = batch(99, 128, 3), np.tile([2, 0, 1, 1], 16), {"padding": 1}
    pvals, logits = batch(1000, low=0, high=1), batch(5000)
    pvals[0, 7] = pvals[2, 998] = 1
    logits[0, 7] = logits[2, 4998] = 9
    scale, row = _dice.array(32, low=1), _dice.array(64)
    line, taps = batch(32, 2048), _dice.array(32, 1, 4)
    norms = {
        "batch_norm": (channels_last(x), scale, scale, scale),
        "layer_norm": (x, row),
        "rms_norm": (x, row),
        "group_norm": (x, 4, scale),
    }
    return {
        **{name: Case(*arguments) for name, arguments in norms.items()},
        **{f"{name}_backward": Case(dy, *arguments) for name, arguments in norms.items()},
        "depthwise_conv": Case(x, weight, **same),
        "depthwise_conv, NHWC": Case(channels_last(x), weight, **same),
        "depthwise_conv, NHWC 7x7": Case(channels_last(x), _dice.array(32, 1, 7, 7), padding=3),
        "depthwise_conv, 13x13": Case(x, _dice.array(32, 1, 13, 13), padding=6),
        "depthwise_conv_grad_input": Case(dy, weight, x.shape, **same),
        "depthwise_conv_grad_weight": Case(x, dy, weight.shape, **same),
        "depthwise_conv_backward": Case(*map(channels_last, (dy, x)), weight, **same),
        "depthwise_conv_transpose": Case(x, weight, **same),
        "depthwise_conv_transpose_backward": Case(dy, x, weight, **same),
        "depthwise_conv_step": Case(*step),
        "depthwise_conv_step_backward": Case(batch(4096), None, *step),
        "depthwise_conv_causal": Case(line, taps),
        "depthwise_conv_causal_backward": Case(line, None, line, taps),
        "least_times": Case(flags, _dice.array(5000, dtype="int8")),
        "backward": Case(dy, x, _dice.array(32, 1, 1)),
        **{f"logical_{name}": Case(flags, logits) for name in ("and", "or", "xor")},
        "logical_not": Case(flags),
        "repeat_interleave": Case(x, counts, 3),
        "repeat_interleave_grad": Case(dy, counts, 3),
        "check_pvals": Case(pvals),
        "multinomial": Case(5, pvals, seed=1),
        "filtered_probabilities": Case(logits, logits=True, top_k=1),
        "categorical": Case(logits, logits=True, top_k=1, seed=1),
        "to_tensor": Case(photos, dtype="float16"),
        "normalize": Case(x, 0.5, 0.25),
        "normalize_grad": Case(dy, 0.25),
        "resize": Case(photos, (100, 130)),
        "resize_grad": Case(floats, (3, 100, 130, 3)),
        "letterbox": Case(photos, (100, 130), dtype="float16", convention="pillow"),
        "preprocess": Case(photos, (100, 130), dtype="float16"),
    }


CASES = _cases()


@pytest.fixture(autouse=True)
def _gpu_memory_handed_back():
    """PyTorch would keep most of the GPU's, and starve the other test processes."""
    yield
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()


def zeros(engine, shape, like, strides=None):
    """With the dtype of `like`, and its memory order unless `strides` are given."""
    strides = strides or [stride // like.itemsize for stride in like.strides]
    length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if engine.name == "gpu":
        return engine.place(np.zeros(1, like.dtype)).new_zeros(length).as_strided(shape, strides)
    pages = mmap.mmap(-1, length * like.itemsize, mmap.MAP_PRIVATE)
    return np.ndarray(shape, like.dtype, pages, 0, [stride * like.itemsize for stride in strides])


def check_batch(engine, label, count, spacing=None):
    name, case = label.partition(",")[0], CASES[label]

    def enlarged(value):
        if isinstance(value, Batch):
            inner = [stride // value.itemsize for stride in value.strides[1:]]
            large = zeros(engine, (count, *value.shape[1:]), value, spacing and [spacing, *inner])
            large[0], large[-1] = (engine.place(np.array(value[end])) for end in (0, -1))
            return large
        is_shape = name in ("depthwise_conv_grad_input", "resize_grad") and type(value) is tuple
        return (count, *value[1:]) if is_shape else engine.place(value)

    def ends(result):
        if len(result) != count:
            return to_numpy(result)
        for start in range(1, count - 1, 1000):
            assert (_bits(result[start : min(start + 1000, count - 1)]) == _bits(result[1])).all()
        return to_numpy(result[[0, 1, count - 1]])

    with engine.running():
        result = FUNCTIONS[name](*map(enlarged, case.arguments), **case.options)
    judge_of(name, case)(map_arrays(ends, result))


def _bits(array):
    """NumPy is slow to compare float16."""
    return array.view(f"u{array.itemsize}") if isinstance(array, np.ndarray) else array


def test_no_operator_is_left_out():
    assert {label.partition(",")[0] for label in CASES} == set(FUNCTIONS) - {"repeats_to_index"}


@pytest.mark.parametrize("label", CASES)
def test_items_that_lie_over_2_to_the_31_elements_apart(label):
    check_batch(Engine("cpu"), label, 3, spacing=HUGE // 2 + 64)


@pytest.mark.parametrize("label", ["depthwise_conv, NHWC 7x7", "depthwise_conv_backward"])
def test_gpu_kernels_reach_items_that_far_apart(label):
    check_batch(Engine("interpreter:sm_90"), label, 3, spacing=HUGE // 2 + 64)


@pytest.mark.parametrize(
    ("name", "label"),
    [
        *(("cpu", label) for label in CASES if LONG and label not in ONLY_ON_A_GPU),
        *(pytest.param("gpu", label, marks=pytest.mark.gpu) for label in CASES),
    ],
)
def test_a_huge_batch(name, label):
    largest = max(array[0].size for array in CASES[label].arguments if isinstance(array, Batch))
    check_batch(Engine(name), label, HUGE // largest + 2)


@pytest.mark.parametrize("name", ENGINES)
class TestOneLongAxis:
    @staticmethod
    def line(name, dtype, *last):
        engine, values = Engine(name), np.array(last, dtype)
        line = zeros(engine, [HUGE + 1000], values)
        line[-len(last) :] = engine.place(values)
        return line

    def test_convolution(self, name):
        x = self.line(name, "float16", 1, 2, 3)[None, None]
        weight = Engine(name).place(np.array([[[1, 10, 100]]], np.float16))
        y = pk.depthwise_conv(x, weight, padding="causal")
        assert y[0, 0, -4:].tolist() == [0, 100, 210, 321]
        del y
        dx, dw, _ = pk.depthwise_conv_backward(x, x, weight, padding="causal")
        assert dx[0, 0, -6:].tolist() == [0, 1, 12, 123, 230, 300]
        assert dw.tolist() == [[[3, 8, 14]]]

    def test_counts(self, name):
        counts = self.line(name, "uint8", 2, 0, 1)
        assert pk.repeats_to_index(counts).tolist() == [HUGE + 997, HUGE + 997, HUGE + 999]
        assert pk.repeat_interleave(counts, counts).tolist() == [2, 2, 1]

    def test_sampling(self, name):
        weights = self.line(name, "float16", 0.5, 0, 0.5)
        assert pk.categorical(weights).item() in (HUGE + 997, HUGE + 999)
        if name == "gpu":  # these take eight bytes of scratch for each weight
            assert sorted(pk.categorical(weights, 2).tolist()) == [HUGE + 997, HUGE + 999]
            assert pk.check_pvals(weights) is None

    def test_one_image(self, name):
        engine, side = Engine(name), 27_000
        image = zeros(engine, (side, side, 3), np.empty(0, np.uint8), [side * 3, 3, 1])
        image[-100:] = 200
        small = to_numpy(pk.resize(image, (270, 270), method="area"))
        assert (small[-1] == 200).all()
        assert not small[:-1].any()


@pytest.mark.parametrize(
    ("last", "message"), [(-1, r"pvals\[3999999\] = -1"), (0.75, r"1.25 by pvals\[3999999\]")]
)
def test_a_fault_in_a_long_row_is_explained_in_little_memory(last, message):
    row = np.zeros(4_000_000, np.float16)
    row[[0, -1]] = 0.5, last
    tracemalloc.start()
    with pytest.raises(ValueError, match=message):
        faults.explain_pvals("test", FRONTEND, row, ())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < row.nbytes


@pytest.mark.parametrize("name", ["resize", "resize_grad", "preprocess"])
def test_a_gpu_resamples_a_huge_batch_in_parts(name, monkeypatch):
    monkeypatch.setattr("polykern.ops.images.resampling.NARROW_INDEX_LIMIT", 17 * 7 * 5 * 3)
    backward = name == "resize_grad"
    images = _dice.array(35, 7, 5, 3, dtype="float32" if backward else "uint8", low=0, high=256)
    case, choices = Case(images, (35, 4, 6, 3) if backward else (4, 6)), []
    with hooks.observe_calls(choices.append):
        result = Engine("interpreter:sm_90")(FUNCTIONS[name], *case.arguments)
    judge_of(name, case)(result)
    launched = [launch.kernel.kernel.name for launch in choices[0].plan.launches]
    assert launched.count("resample_tiles") == 3


def test_the_scaling_suite_runs_and_memory_grows_in_proportion(device):
    (table,) = run_suite("scaling", Settings(device, quick=True))
    assert all(0 < row["memory grows by"] < 11 for row in table.rows)
