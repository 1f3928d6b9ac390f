"""CuPy arrays: every operator, any strides, and CuPy's streams, allocator and graphs."""

import gc
import time

import numpy as np
import pytest

import polykern as pk
from polykern import testing
from polykern.backends.cuda import graphs
from polykern.core.dtypes import bf16
from polykern.runtime import frontend
from polykern.testing.cases import arranged
from polykern.testing.comparison import as_results
from tests.support import paths
from tests.support.operator_calls import CALLS, energy

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy", reason="needs CuPy, and an NVIDIA GPU")


@pk.elementwise
def axpy(a, x, y):
    return a * x + y


@pytest.mark.parametrize("layout", [None, "transposed", "reversed", "sliced", "unaligned"])
@pytest.mark.parametrize("name", CALLS)
def test_every_operator_gives_what_numpy_arrays_do(name, layout, cupy):
    function, *arrays = CALLS[name]
    arrays = [arranged(array, layout) for array in arrays]
    results = function(*map(testing.Engine("cupy").place, arrays))
    for found, expected in zip(as_results(results), as_results(function(*arrays)), strict=True):
        if expected is None:
            assert found is None
            continue
        assert type(found) is cupy.ndarray
        assert found.strides == expected.strides
        np.testing.assert_allclose(found.get(), expected, 1e-9, 1e-10, strict=True)


def test_the_conformance_suite_runs_in_every_dtype_and_layout(cupy):
    def sample(draw, size):
        return 1.5, draw(3, size), draw(size)

    options = {"engines": "cupy", "sizes": [0, 1, 33, 64], "nonfinite": True, "gradients": True}
    counts = testing.check(axpy, lambda a, x, y: a * x + y, sample, **options)
    assert counts == {"cupy": 4 * (4 + 2 * len(testing.LAYOUTS) + 4)}


def test_bfloat16_stays_bfloat16(cupy):
    x = cupy.asarray(np.array([[[1, 2, 3]]], bf16.numpy))
    y = pk.depthwise_conv(x, cupy.ones((1, 1, 2), np.float32))
    assert (y.dtype, y.get().tolist()) == (bf16.numpy, [[[3, 5]]])


def test_work_is_ordered_on_the_current_stream(cupy):
    source = 'extern "C" __global__ void late(float* x) {'
    source += "for (long long t = clock64(); clock64() - t < 200000000;); x[0] = 7; }"
    late, x = cupy.RawKernel(source, "late"), cupy.zeros(1, np.float32)
    axpy(2.0, x, x).get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        late((1,), (1,), (x,))
        y = axpy(2.0, x, x)
        assert not stream.done
        assert y.get().tolist() == [21]


def test_results_and_scratch_come_from_the_current_allocator(cupy):
    x, pool, sizes = cupy.ones((100, 3), np.float32), cupy.cuda.MemoryPool(), []
    energy(x, 1.0)
    with cupy.cuda.using_allocator(lambda size: sizes.append(size) or pool.malloc(size)):
        y = energy(x, 1.0)
    assert (sizes, pool.used_bytes(), y.get().tolist()) == ([400, 800], 512, [36] * 100)


def test_calls_can_be_captured_in_a_graph(cupy):
    x, counts = cupy.ones(2), cupy.array([1, 2])

    def job():
        return pk.repeat_interleave(axpy(2.0, x, x), counts, output_size=3, check=False)

    job().get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        y = job()
        graph = stream.end_capture()
        x[1] = 5
        graph.launch(stream)
        assert y.get().tolist() == [3, 15, 15]


def test_the_device_is_the_arrays_own(cupy):
    last = cupy.cuda.runtime.getDeviceCount() - 1
    with cupy.cuda.Device(last):
        x = cupy.ones((2, 3))
    with cupy.cuda.Device(0):
        y = energy(x, 1.0)
        assert cupy.cuda.runtime.getDevice() == 0
    assert (y.device.id, y.get().tolist()) == (last, [36, 36])


def test_out_may_overlap_an_input_or_be_misaligned(cupy):
    x = cupy.arange(5.0)
    assert axpy(1.0, x[:-1], 10.0, out=x[1:]).base is x
    assert x.get().tolist() == [0, 10, 11, 12, 13]
    out = testing.Engine("cupy").place(arranged(np.zeros(5), "unaligned"))
    assert axpy(2.0, x, 1.0, out=out) is out
    assert out.get().tolist() == [1, 21, 23, 25, 27]


def test_a_step_updates_its_state_in_place(cupy):
    state = cupy.array([[[1.0, 2.0]]])
    y, after = pk.depthwise_conv_step(
        cupy.array([[4.0]]), state, cupy.ones((1, 1, 3)), inplace=True
    )
    assert (after is state, y.get().tolist(), state.get().tolist()) == (True, [[7]], [[[2, 4]]])


def test_faults_in_the_data_are_named(cupy):
    with pytest.raises(ValueError, match=r"weights\[1, 0\] = -1"):
        pk.categorical(cupy.array([[1.0, 1.0], [-1.0, 1.0]]))
    with pytest.raises(ValueError, match=r"repeats\[1\] = -2"):
        pk.repeat_interleave(cupy.ones(2), cupy.array([1, -2]))


def test_no_seed_follows_cupys_generator(cupy):
    weights, draws = cupy.ones((8, 100)), []
    for seed in (1, 1, 2):
        cupy.random.seed(seed)
        draws.append(pk.categorical(weights).get().tolist())
    assert draws[0] == draws[1] != draws[2]


def test_data_never_moves_unasked(cupy):
    with pytest.raises(TypeError, match=r"y must be a CuPy array like the others, got numpy\.nd"):
        axpy(cupy.ones(2), 1.0, np.ones(2))
    with pytest.raises(TypeError, match=r"y must be a NumPy array like the others, got cupy\.nd"):
        axpy(np.ones(2), 1.0, np.ones(2)), axpy(np.ones(2), 1.0, cupy.ones(2))


def test_the_manuals_example_runs(cupy):
    page, names = (paths.ROOT / "docs" / "cupy.md").read_text(), {}
    exec(page.split("```py\n")[1].partition("```")[0], names)
    assert names["y"].get()[0, 0, 3, 3] == 49


@pytest.mark.parametrize("is_warm", [True, False])
@pytest.mark.parametrize("name", ["backward", "resize", "list", "repeat", "draw"])
def test_a_graph_keeps_its_own_memory_until_it_is_destroyed(name, is_warm, cupy):
    x = cupy.random.random((32, 24, 28, 28), "f4")
    image, weight = cupy.random.random((2, 90, 70, 3), "f4"), cupy.ones((24, 1, 3, 3), "f4")
    photos, counts = [cupy.full((50 + n, 40, 3), n, "u1") for n in range(3)], cupy.full(28, 2)
    call = {
        "backward": lambda: pk.depthwise_conv_backward(x, x, weight, padding=1)[1],
        "resize": lambda: pk.resize(image, (33, 21), data_format="channels_last"),
        "list": lambda: pk.preprocess(photos, (8, 8)),
        "repeat": lambda: pk.repeat_interleave(x, counts, 3, output_size=56, check=False),
        "draw": lambda: pk.categorical(x.reshape(2, -1), 5, seed=1, check=False),
    }[name]
    expected, pool = call().get(), cupy.get_default_memory_pool()
    if not is_warm:
        frontend.forget_calls()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        result = call()
        graph = stream.end_capture()
        frontend.forget_calls()
        gc.collect()
        others = [cupy.full(512 << power, 7, "u1") for power in range(14) for _ in range(6)]
        with cupy.cuda.Stream.null:
            others += [cupy.full(512 << power, 7, "u1") for power in range(8) for _ in range(6)]
            cupy.cuda.Device().synchronize()
        graph.launch(stream)
        assert (result.get() == expected).all()
        assert all((other == 7).all() for other in others)
        del result
        held = pool.used_bytes()
        del graph
        for _ in range(100):  # the driver tells of it from another thread
            time.sleep(0.01)
            graphs.release_finished()
            if pool.used_bytes() < held:
                break
        assert pool.used_bytes() < held


def test_a_draw_with_no_seed_cannot_be_captured(cupy):
    weights = cupy.ones(9)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(ValueError, match="needs a seed"):
            pk.categorical(weights, check=False)
        stream.end_capture()
