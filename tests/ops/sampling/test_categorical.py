"""Drawing indices: the distributions, the filters, and the same draws everywhere."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

import polykern as pk
from polykern import lang as kl
from polykern import testing
from polykern.backends.cpu import machines
from polykern.core.targets import CPU_TARGETS, cuda_target
from polykern.ops.sampling import arguments, categorical
from polykern.ops.sampling.rows import Row
from polykern.runtime import frontend
from polykern.testing import Engine
from tests.support.fit import LIMIT, assert_fits, misfit, probabilities
from tests.support.processes import LONG

BF16 = ml_dtypes.bfloat16
FLOATS = [np.float16, BF16, np.float32, np.float64]
DRAWS = 800_000


def sparingly(*axes):
    """Every combination in a long run. Otherwise each value comes once, since each compiles."""
    if LONG:
        return list(itertools.product(*axes))
    return [tuple(axis[n % len(axis)] for axis in axes) for n in range(max(map(len, axes)))]


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def fast(request):
    """The engines that can take millions of draws."""
    return Engine(request.param)


def assert_distribution(engine, weights, **options):
    """Many draws from one row, and one draw from each of many rows, which is other code."""
    expected, length = probabilities(weights, **options), len(weights)
    found = [engine(pk.categorical, weights, DRAWS, replacement=True, seed=1, **options)]
    if length <= 64:
        rows = np.broadcast_to(weights, (DRAWS, length))
        found.append(engine(pk.categorical, rows, seed=2, **options).ravel())
    for drawn in found:
        counts = np.bincount(drawn, minlength=length)
        assert misfit(counts, expected) < LIMIT
        bins = np.arange(length) * min(length, 7) // length
        assert_fits(np.bincount(bins, counts), np.bincount(bins, expected))


@pytest.mark.parametrize(("dtype", "length"), sparingly(FLOATS, [6, 1001]))
@pytest.mark.parametrize("scale", ["plain", "overflowing", "subnormal"])
def test_weights_fit(fast, dtype, length, scale):
    info = ml_dtypes.finfo(dtype)
    unit = {"plain": 1, "overflowing": float(info.max) / 8, "subnormal": info.smallest_subnormal}
    weights = ((np.arange(length) * 5 + 3) % 8 * float(unit[scale])).astype(dtype)
    assert_distribution(fast, weights)


@pytest.mark.parametrize(("dtype", "length"), sparingly(FLOATS, [1001, 6]))
def test_logits_fit(fast, dtype, length):
    logits = np.random.default_rng(0).normal(100, 0.7, length)
    logits[[1, 4]] = logits[256:400] = -np.inf
    assert_distribution(fast, logits.astype(dtype), logits=True, temperature=1.5)


@pytest.mark.parametrize("length", [12, 1001])
@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.6}, {"logits": True, "temperature": 2.0, "top_k": 9, "top_p": 0.8}],
)
def test_options_fit(fast, length, options):
    assert_distribution(fast, np.random.default_rng(1).random(length, np.float32), **options)


@pytest.mark.parametrize(("dtype", "length"), sparingly(FLOATS, [5, 300]))
def test_order_without_replacement_fits(fast, dtype, length):
    places = np.array([0, 1, 3, 4] if length == 5 else [3, 100, 130, 299])
    weights = np.zeros(length, dtype)
    weights[places] = masses = np.array([3, 2, 4, 3])
    # Zeros cost a long row as much time as weights do, so the CPU gives it fewer rows.
    rows = DRAWS if length == 5 or fast.name == "gpu" or LONG else 40_000
    drawn = fast(pk.categorical, np.broadcast_to(weights, (rows, length)), 3, seed=5)
    assert np.isin(drawn, places).all()
    counts, expected = np.zeros((2, 4, 4, 4))
    np.add.at(counts, tuple(np.searchsorted(places, drawn).T), 1)
    for order in itertools.permutations(range(4), 3):
        taken = masses[list(order)]
        expected[order] = np.prod(taken / (masses.sum() - np.cumsum(taken) + taken))
    assert misfit(counts, expected) < LIMIT
    if rows >= 400_000:
        assert_fits(*(sum(a.sum(axes) for axes in [(0, 1), (1, 2)]) for a in (counts, expected)))


def test_few_draws_without_replacement_from_many_tiles(fast):
    """Most tiles lose the race, and the second draw may come from the first's tile or another."""
    weights = np.random.default_rng(0).random(1280).astype(np.float32) ** 200
    drawn = fast(pk.categorical, np.broadcast_to(weights, (40_000, 1280)), 2, seed=0)
    first = probabilities(weights)
    pairs = first[:, None] * first / (1 - first[:, None]) * (1 - np.eye(1280))
    assert misfit(np.bincount(drawn @ [1280, 1], minlength=1280**2), pairs) < LIMIT


def test_a_long_permutation_is_in_order_of_weight_but_otherwise_random(fast):
    logits = np.repeat([0.0, 100.0, -1e4], 30_000).astype(np.float32)
    drawn = fast(pk.categorical, logits, len(logits), logits=True, seed=0)
    assert (np.sort(drawn) == np.arange(len(logits))).all()
    assert (drawn // 30_000 == np.repeat([1, 0, 2], 30_000)).all()
    patterns = np.argsort(drawn.reshape(-1, 3)) @ [9, 3, 1]
    assert misfit(np.unique(patterns, return_counts=True)[1], np.ones(6)) < LIMIT


def test_more_than_2_to_the_24_categories(fast):
    dtype = np.float32
    weights = np.ones(2**24 + 1, dtype)
    assert 0 <= fast(pk.categorical, weights, seed=0)[0] <= 2**24
    weights = np.concatenate([weights, np.full(1001, 8192, dtype)])
    drawn = fast(pk.categorical, weights, DRAWS, replacement=True, seed=0)
    bins = np.bincount(drawn // 2**23 * 2 + drawn % 2)
    assert_fits(bins, [2**22] * 4 + [500 * 8192 + 1, 501 * 8192])
    assert _kept(fast, weights, 7, top_k=7, top_p=1.0).tolist() == list(range(2**24 + 1, 2**24 + 8))


@pytest.mark.parametrize(("length", "heavy"), [(3, 1), (999, 1), (999, 99), (300_000, 299_999)])
def test_a_probability_of_1e_12_is_honoured(fast, monkeypatch, length, heavy):
    """No test can wait for such a draw, so here the seed is the random number, times 2^52."""
    monkeypatch.setattr(Row, "uniforms", lambda row, _: [row.rows.seed.to(kl.f64) * 2.0**-52] * 2)
    monkeypatch.setattr(arguments, "LogitRows", RiggedRows)
    logits = np.full(length, -np.inf, np.float16)
    logits[[0, heavy]] = -27.625, 0
    edge = np.exp(-27.625) * 2**52
    try:
        frontend.forget_calls()
        for seed, expected in (edge * 0.998, 0), (edge * 1.002, heavy):
            assert fast(pk.categorical, logits, logits=True, seed=int(seed)) == [expected]
    finally:
        frontend.forget_calls()


class RiggedRows(arguments.LogitRows):
    """A type of its own keeps the rigged kernels apart from the real ones."""


@pytest.mark.parametrize(("length", "weight"), [(4, 30_000), (1000, 1000)])
def test_float16_weights_whose_sum_overflows(fast, length, weight):
    drawn = fast(pk.categorical, np.full((40_000, length), weight, np.float16), seed=0)
    assert misfit(np.bincount(drawn.ravel()), np.ones(length)) < LIMIT


def _kept(engine, weights, count, **options):
    return np.sort(engine(pk.categorical, weights, count, seed=0, **options))


@pytest.mark.parametrize(
    ("dtype", "length", "top_k", "top_p"),
    [
        (np.float32, 50, 40, 0.9),
        (np.float32, 5000, 17, 1.0),
        (np.float32, 5000, 9000, 0.6),
        *[(BF16, 700, 40, 0.9), (np.float64, 700, 40, 0.9)] * LONG,
    ],
)
def test_filters_keep_exactly_the_right_set(engine, dtype, length, top_k, top_p):
    """Drawing all that is kept shows the set, and drawing one more must fail."""
    logits = (np.random.default_rng(length).normal(0, 1, length).round(1) - 1).astype(dtype)
    options = {"logits": True, "temperature": 0.9, "top_k": top_k, "top_p": top_p}
    expected = np.flatnonzero(probabilities(logits, **options))
    np.testing.assert_array_equal(_kept(engine, logits, len(expected), **options), expected)
    with pytest.raises(ValueError, match=r"too few left|at most top_k"):
        _kept(engine, logits, len(expected) + 1, **options)


@pytest.mark.parametrize("length", [10, 1000, 270_340])
def test_ties_go_to_the_lower_index(fast, length):
    weights, share = np.ones(length, np.float32), 3 * length // 10
    for options in {"top_p": 0.3, "top_k": length}, {"top_p": 1.0, "top_k": share}:
        assert _kept(fast, weights, share, **options)[-1] == share - 1


def test_options_for_each_row(fast):
    length = 20
    weights = np.random.default_rng(0).random((2, 2, length), np.float32)
    options = {
        "temperature": np.float32([[1e-40, 1], [2, 1]]),
        "top_k": np.int32([[3, 1], [10**9, 15]])[..., None],
        "top_p": [1.0, 0.5],
    }
    drawn = fast(pk.categorical, weights, 100_000, replacement=True, seed=0, **options)
    for row in np.ndindex(2, 2):
        own = {
            name: np.broadcast_to(np.squeeze(v), (2, 2))[row].item() for name, v in options.items()
        }
        counts = np.bincount(drawn[row], minlength=length)
        assert misfit(counts, probabilities(weights[row], **own)) < LIMIT


CALLS = [
    ((70, 9), 3, {"replacement": True}),
    ((70, 9), 3, {"logits": True, "top_k": 7, "top_p": 0.99}),
    ((5, 7, 9), 2, {"logits": True, "top_k": np.arange(2, 9), "top_p": [[0.9]] * 4 + [[1.0]]}),
    ((2, 100), 50, {"replacement": True}),
    ((3, 600), 41, {"replacement": True, "min_p": 0.5}),
    ((2, 1000), 200, {"replacement": True, "temperature": 0.7}),
]
CALLS += LONG * [  # test_categorical_shortlists.py has their like
    ((2, 1000), 5, {"logits": True, "top_k": 50, "top_p": 0.9}),
    ((2, 2048), 128, {"replacement": True, "logits": True, "min_p": 0.5}),
    ((270_000,), 40, {"replacement": True, "logits": True}),
]


@pytest.mark.parametrize(("shape", "samples", "options"), CALLS)
def test_one_seed_gives_the_same_draws_everywhere(engine, shape, samples, options):
    weights = np.random.default_rng(0).random(shape, np.float32)
    oldest = Engine(f"cpu:{machines.host_levels()[0]}")  # on x86, with no fused multiply-add
    expected = oldest(pk.categorical, weights, samples, seed=2**63 + 5, **options)
    found = engine(pk.categorical, weights, samples, seed=2**63 + 5, **options)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_the_draws_of_a_very_long_row_are_in_order(fast):
    """Each weight is so far below the one before that the order is certain."""
    weights, places = np.zeros(2**20 + 9), [2**20 + 8, 3, 2**20, 70_000, 2**20 - 1, 0]
    weights[places] = 1e-15 ** np.arange(6)
    np.testing.assert_array_equal(fast(pk.categorical, weights, 6, seed=0), places)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "samples", "options"),
    [
        ((64, 50_257), 500, {"replacement": True, "logits": True, "temperature": 0.8}),
        ((64, 50_257), 64, {"logits": True, "temperature": 3, "top_k": 2000, "top_p": 0.95}),
        ((2, 1 << 20), 5000, {"top_p": 0.7}),
        ((1 << 20,), 1 << 20, {"replacement": True}),
    ],
)
def test_large_calls_match_the_cpu(dtype, shape, samples, options):
    weights = np.random.default_rng(0).exponential(1, shape).astype(dtype)
    found = Engine("gpu")(pk.categorical, weights, samples, seed=9, **options)
    np.testing.assert_array_equal(found, pk.categorical(weights, samples, seed=9, **options))


def test_conforms(engine):
    """With one weight far above the rest the draw is certain, whatever the layout."""

    def sample(draw, size):
        weights = np.zeros((2, 3, size + 1), draw.dtype)
        np.put_along_axis(weights, draw.rng.integers(0, size + 1, (2, 3, 1)), 2, -1)
        return testing.Case(weights)

    testing.check(
        lambda weights: pk.categorical(weights, seed=0),
        lambda weights: weights.argmax(-1)[..., None],
        lambda draw, size: sample(draw, size + 64 * (size in (33, 64))),
        engines=engine,
        dtypes=["bfloat16"],
        layouts=[name for name in testing.LAYOUTS if name != "broadcast_last"],
    )


def test_seeds(device):
    weights = torch.rand(300, device=device)

    def draw(seed):
        return pk.categorical(weights, 20, replacement=True, seed=seed).tolist()

    words = torch.tensor([0, 7], dtype=torch.uint32)
    arrays = torch.tensor(7), torch.tensor([7], dtype=torch.uint8), words
    assert all(draw(seed.to(device)) == draw(7) for seed in arrays)
    assert draw(np.int16(7)) == draw(7) != draw(8)
    assert draw(7) == pk.categorical(weights.cpu().numpy(), 20, replacement=True, seed=7).tolist()
    torch.manual_seed(3)
    first, second = draw(None), draw(None)
    torch.manual_seed(3)
    assert draw(None) == first != second


def test_threads_do_not_matter():
    weights, threads = np.random.default_rng(0).random((2, 600_000)), pk.get_num_threads()
    found = []
    try:
        for count in 1, 3:
            pk.set_num_threads(count)
            found.append(pk.categorical(weights, 3000, top_p=0.5, seed=1))
    finally:
        pk.set_num_threads(threads)
    np.testing.assert_array_equal(*found)


def test_shapes_and_lists(device):
    weights = torch.ones(2, 0, 100, device=device)
    assert pk.categorical(weights, 3).shape == (2, 0, 3)
    assert pk.categorical(torch.ones(2, 100, device=device), 0).shape == (2, 0)
    assert not pk.categorical(torch.ones(4, device=device, requires_grad=True)).requires_grad
    seed = torch.tensor(1, device=device)
    assert pk.categorical([0, 2], seed=seed).device == seed.device
    assert pk.categorical([0, 2, -0.0]).tolist() == [1]


GOOD = {
    "temperature": np.ones(3, np.float32),
    "top_k": np.ones(3, np.int32),
    "top_p": np.ones(3),
    "min_p": np.ones(3),
    "offset": np.ones(3, np.int64),
}
FAULTS = [
    (np.nan, {}, r"finite and not negative, got weights\[1, 2\] = nan"),
    (np.inf, {}, r"weights\[1, 2\] = inf"),
    (-1e-40, {}, r"weights\[1, 2\] = -1e-40"),
    (-1, GOOD, r"weights\[1, 2\] = -1"),
    (np.nan, {"logits": True, "top_p": 0.5}, r"finite or -inf, got weights\[1, 2\] = nan"),
    (np.inf, {"logits": True, "top_p": 0.5}, r"weights\[1, 2\] = inf"),
    (0, {}, "row 1 of weights is all zero"),
    (-np.inf, {"logits": True, "top_p": 0.5}, "row 1 of weights is all -inf"),
    (1, {"num_samples": 2}, "2 draws without replacement .* row 1 of weights has 1"),
    *[
        (1, GOOD | {name: np.where([0, 1, 0], bad, GOOD[name])}, rf"{name}\[1\] = {bad}")
        for name, bad in zip(GOOD, [np.nan, -2, 0, 1.5, -1], strict=True)
    ],
]


@pytest.mark.parametrize("length", [4, 200])
@pytest.mark.parametrize(("value", "options", "message"), FAULTS)
def test_bad_rows(engine, length, value, options, message):
    weights = np.zeros((3, length), np.float32)
    weights[:] = -np.inf if options.get("logits") else 0
    weights[::2, -2:], weights[1, 2] = 1, value
    if not engine.stand_in:
        with pytest.raises(ValueError, match=f"categorical: .*{message}"):
            engine(pk.categorical, weights, **options)
    drawn = engine(pk.categorical, weights, check=False, **options)
    assert (drawn[1] == -1).all()
    assert (drawn[::2] >= length - 2).all()


def test_bad_arguments():
    weights = np.float32([0, 5, 0, 1])
    for error, message, options in [
        (ValueError, "weights has 2", {"num_samples": 3}),
        (ValueError, "at most the 4 categories", {"num_samples": 5}),
        (ValueError, "at most top_k", {"num_samples": 2, "top_k": 1}),
        (ValueError, "num_samples must be at least 0", {"num_samples": -1}),
        (ValueError, "temperature must be finite and not negative", {"temperature": -1}),
        (ValueError, "1 at a temperature of 0", {"temperature": 0, "num_samples": 2}),
        (ValueError, "top_k must be at least 1, or 0 or -1", {"top_k": -2}),
        (ValueError, "min_p must be from 0 to 1", {"min_p": np.nan}),
        (ValueError, "offset must be from 0", {"offset": 2**63}),
        (TypeError, "offset must be an integer", {"offset": 0.5}),
        (TypeError, "dtype of offset", {"offset": np.array(0.5)}),
        (ValueError, "two uint32 words, got int32", {"seed": np.int32([5, 5])}),
        (ValueError, "either seed or row_seeds", {"seed": 1, "row_seeds": 1}),
        (ValueError, "an integer for each row", {"row_seeds": [1, 2]}),
        (ValueError, "for each row", {"weights": np.ones((2, 2)), "row_seeds": np.array(1)}),
        (TypeError, "dtype of row_seeds", {"row_seeds": np.array(0.5)}),
        (TypeError, "row_seeds must be an integer", {"row_seeds": [0.5]}),
        (ValueError, "row_seeds must be at most", {"row_seeds": [2**64]}),
        (ValueError, "top_p must be above 0", {"top_p": 1.5}),
        (ValueError, "one value for each row", {"top_k": [1, 2]}),
        (TypeError, "top_k must be an integer", {"top_k": 0.5}),
        (TypeError, "seed must be an integer", {"seed": 0.5}),
        (ValueError, "seed must be at most", {"seed": 2**64}),
        (ValueError, "one integer", {"seed": np.arange(3)}),
        (TypeError, "dtype of weights", {"weights": np.arange(3)}),
        (ValueError, "at least one category", {"weights": np.ones((2, 0))}),
    ]:
        with pytest.raises(error, match=f"categorical: .*{message}"):
            pk.categorical(**{"weights": weights} | options)


@pytest.mark.parametrize("target", [CPU_TARGETS["avx2"], cuda_target(90)], ids=lambda t: t.device)
@pytest.mark.parametrize("length", [1, 31, 32, 65, 129, 16_384, 128_256, 1 << 28])
@pytest.mark.parametrize("replacement", [False, True])
def test_scratch_is_bounded(target, length, replacement):
    for rows in 1, 4096, (1 << 30) // length:
        weights = pk.View.dense("weights", pk.lang.f64, [rows, length])
        seed, top_k = (pk.Scalar(name, pk.lang.i64) for name in ("seed", "top_k"))
        options = {"replacement": replacement, "logits": True, "check": True}
        call = categorical.draw.declare(
            weights, seed, None, top_k, top_k, samples=length, **options
        )
        assert (
            categorical.draw.choose(call, target).plan.scratch_bytes <= 8 * weights.size + 1_000_000
        )


def test_gpu_kernels_assemble(assemble):
    engine = Engine("interpreter:sm_75")
    engine(pk.categorical, np.ones(16_384, BF16), 2, logits=True, top_p=0.9)
    engine(pk.multinomial, 99, [0.5, 0.5])
    for function in engine.stand_in.functions:
        assert "Used" in assemble(function, engine.stand_in.target)


@pytest.mark.gpu
def test_a_graph_draws_afresh_and_nothing_waits():
    weights = torch.rand(8, 5000, device="cuda")
    pvals = weights / weights.sum(-1, keepdim=True) * 0.99

    def draw():
        return [
            pk.categorical(weights, check=False),
            pk.categorical(weights, 9, top_k=99, top_p=0.9, check=False),
            pk.multinomial(100, pvals, check=False),
        ]

    draw()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # which would fail at any wait
        results = draw()
    graph.replay()
    first = [result.clone() for result in results]
    graph.replay()
    assert not any(map(torch.equal, first, results))


@pytest.mark.gpu
def test_past_two_billion_categories():
    weights = torch.zeros((1 << 31) + 1000, dtype=torch.bfloat16, device="cuda")
    weights[[5, -1]] = 1
    assert set(pk.categorical(weights, 99, replacement=True).tolist()) == {5, len(weights) - 1}
    assert set(pk.categorical(weights, 2, top_k=2).tolist()) == {5, len(weights) - 1}


@pytest.mark.parametrize("option", [{"temperature": 10**400}, {"seed": 2**70}])
def test_huge_numbers_are_refused_by_name(option):
    with pytest.raises(ValueError, match=f"categorical: {next(iter(option))} must be"):
        pk.categorical([1.0, 2.0], **option)
