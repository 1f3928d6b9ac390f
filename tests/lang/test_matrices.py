"""The GPU's matrix instructions, background copies and large shared memory."""

import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl
from tests.conftest import GPU, get_engine
from tests.support.kernel_calls import run_kernel

INTERPRETER = "interpreter:sm_90"


@pytest.fixture(params=[INTERPRETER, GPU])
def tensor_cores(request):
    return get_engine(request.param)


def _staged(array, rows, columns):
    shared = kl.local(array.dtype, rows, columns, aligned=8)
    for index in kl.loop(kl.thread_id(), rows * columns, kl.thread_count()):
        row, column = kl.divmod(index, columns)
        shared.store(row, column, array.load(row, column))
    kl.barrier()
    return shared


@kl.kernel
def multiply(left, right, addend, result, *, depth, transposed):
    """left @ right.T + addend. With `transposed`, each factor arrives transposed."""
    thread = kl.thread_id()
    block, row = kl.divmod(thread, 8)

    def factor(array, height):
        across, down = kl.divmod(block, height // 8)
        count = height * depth // 64
        if transposed:
            shared = _staged(array, depth, height)
            return kl.load_matrices(
                shared, 8 * across + row, 8 * down, count=count, transposed=True
            )
        shared = _staged(array, height, depth)
        return kl.load_matrices(shared, 8 * down + row, 8 * across, count=count)

    places = [(thread // 4 + down, thread % 4 * 2) for down in (0, 8)]
    start = kl.concat([addend.load(*place, lanes=2) for place in places])
    total = kl.mma(factor(left, 16), factor(right, 8), start)
    result.store(*places[0], total[:2])
    result.store(*places[1], total[2:])


def multiplied(engine, left, right, addend, transposed=False):
    factors = [np.ascontiguousarray(f.T) if transposed else f for f in (left, right)]
    options = {"depth": left.shape[1], "transposed": transposed}
    return engine(
        run_kernel, multiply, *factors, addend, out=(kl.f32, [16, 8]), threads=32, **options
    )


@kl.kernel
def multiply_in_a_warpgroup(left, right, result, *, has_barrier=True):
    """left @ right.T, for 64 x 32 and 24 x 32."""
    shared = kl.local(right.dtype, 4, 24, 8, aligned=8)
    with kl.when(kl.thread_id() < 96):
        block, row = kl.divmod(kl.thread_id(), 24)
        shared.store(block, row, 0, right.load(row, 8 * block, lanes=8))
    if has_barrier:
        kl.barrier()
    warp, row, pair = kl.unravel(kl.thread_id(), 4, 8, 4)
    places = [(16 * warp + row + down, 2 * pair + at) for at in range(0, 32, 8) for down in (0, 8)]
    factor = kl.concat([left.load(*place, lanes=2) for place in places])
    total = kl.warpgroup_mma(factor, shared, kl.zeros(kl.f32, 12))
    for at, place in enumerate(places[:6]):
        result.store(*place, total[2 * at :][:2])


def test_a_warpgroup_multiplies_what_a_barrier_has_shown_it(tensor_cores):
    values = np.random.default_rng(0).integers(-9, 9, (88, 32)).astype(np.float16)
    left, right = values[:64], values[64:]
    call = run_kernel, multiply_in_a_warpgroup, left, right
    options = {"out": (kl.f32, [64, 24]), "threads": 128}
    assert (tensor_cores(*call, **options) == left.astype(float) @ right.T).all()
    with pytest.raises(pk.KernelError, match="read after write"):
        get_engine(INTERPRETER)(*call, **options, has_barrier=False)
    with pytest.raises(pk.KernelError, match="'warpgroups', which sm_100 lacks"):
        get_engine("interpreter:sm_100")(*call, **options)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("depth", [8, 16])
@pytest.mark.parametrize("dtype", [kl.f16, kl.bf16], ids=str)
def test_a_warp_multiplies_matrices(tensor_cores, dtype, depth, transposed):
    rng = np.random.default_rng(0)
    left, right, addend = (
        rng.integers(-99, 99, size) for size in ((16, depth), (8, depth), (16, 8))
    )
    factors = left.astype(dtype.numpy), right.astype(dtype.numpy)
    result = multiplied(tensor_cores, *factors, addend.astype(np.float32), transposed)
    np.testing.assert_array_equal(result, left @ right.T + addend)


def test_sums_are_truncated_and_zero_times_infinity_is_nan(tensor_cores):
    left, right = np.zeros((16, 16), kl.bf16.numpy), np.eye(8, 16).astype(kl.bf16.numpy)
    left[0, 0], left[1, 0] = 1.75 * 2**-23, np.inf
    result = multiplied(tensor_cores, left, right, np.ones((16, 8), np.float32))
    expected = np.ones((16, 8), np.float32)
    expected[0, 0], expected[1] = 1 + 2**-23, [np.inf, *[np.nan] * 7]
    np.testing.assert_array_equal(result, expected)


@kl.kernel
def mirror_rows(x, result, *, lanes, size):
    """Reverses the order of each row's pieces, while the next row is on its way."""
    thread, shared = kl.thread_id(), kl.local(x.dtype, size, aligned=8)
    rows = shared.at(size - 64 * lanes).restride((2, 32 * lanes), (32 * lanes, 1), lanes)
    for row in (0, 1):
        kl.copy_async(rows.at(row, thread * lanes), x.at(row, thread * lanes), lanes, thread != 5)
        kl.commit_copies()
    for row in (0, 1):
        x.prefetch(row + 1000, thread)
        kl.wait_for_copies(1 - row)
        kl.barrier()
        result.store(row, thread * lanes, rows.load(row, (31 - thread) * lanes, lanes=lanes))


@pytest.mark.parametrize(("lanes", "size"), [(1, 512), (2, 512), (4, 512), (16, 30_000)])
@pytest.mark.parametrize("name", ["interpreter:sm_75", INTERPRETER, GPU])
def test_copies_arrive_in_groups_and_masks_write_zeros(name, lanes, size):
    x = np.arange(1, 1 + 64 * lanes, dtype=np.int16).reshape(2, -1)
    out, constants = (kl.i16, x.shape), {"lanes": lanes, "size": size}
    result = get_engine(name)(run_kernel, mirror_rows, x, out=out, threads=32, **constants)
    expected = x.reshape(2, 32, lanes) * (np.arange(32) != 5)[:, None]
    np.testing.assert_array_equal(result, expected[:, ::-1].reshape(x.shape))


def _copied(x):
    shared, first = kl.local(kl.f16, 256, aligned=8), kl.thread_id() * 8
    kl.copy_async(shared.at(first), x.at(first), 8)
    kl.commit_copies()
    return shared, first


def _read_in_flight(x, result):
    shared, first = _copied(x)
    kl.wait_for_copies(1)
    shared.load(first)


def _barrier_before_wait(x, result):
    shared, first = _copied(x)
    kl.barrier()
    kl.wait_for_copies()
    kl.load_matrices(shared, first, count=4)


def _skewed_rows(x, result):
    kl.load_matrices(_copied(x)[0], 4, count=1)


def _half_a_warp(x, result):
    with kl.when(kl.thread_id() < 16):
        kl.mma(x.load(0, lanes=8), x.load(0, lanes=4), kl.zeros(kl.f32, 4))


def _product(x, result, right=4):
    kl.mma(x.load(0, lanes=8), x.load(0, lanes=right), kl.zeros(kl.f32, 4))


@pytest.mark.parametrize(
    ("level", "body", "fault"),
    [
        ("sm_90", _read_in_flight, "uninitialised"),
        ("sm_90", _barrier_before_wait, "read after write"),
        ("sm_90", _skewed_rows, "misaligned"),
        ("sm_90", _half_a_warp, "only some"),
        ("sm_90", lambda x, result: _product(x, result, 2), "float16x4 on the right"),
        ("sm_90", lambda x, result: kl.load_matrices(x, 0, count=1), "16-bit local array"),
        ("sm_90", lambda x, result: kl.copy_async(result, x, 8), "to a local array"),
        ("sm_75", _product, "needs the feature 'matrices', which sm_75 lacks"),
        ("sm_86", lambda x, result: kl.local(kl.u8, 100 << 10), "allows 101376"),
    ],
)
def test_faults_are_caught(level, body, fault):
    kernel, x = kl.kernel(lambda x, result: body(x, result) and None), np.ones(256, np.float16)
    with pytest.raises(pk.KernelError, match=fault):
        get_engine(f"interpreter:{level}")(run_kernel, kernel, x, out=(kl.f16, [256]), threads=32)
