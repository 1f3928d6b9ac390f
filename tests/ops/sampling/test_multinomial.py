"""Multinomial counts, and the rule for probabilities beside the verdicts of MXNet 1.9.1."""

import json
import math

import ml_dtypes
import numpy as np
import pytest

import polykern as pk
from polykern import testing
from polykern.testing import Engine
from tests.support import paths
from tests.support.fit import LIMIT, assert_fits, misfit

pytestmark = pytest.mark.standalone

DATA = paths.DATA / "sampling"
CASES = json.loads((DATA / "cases.json").read_text())
TOLERANCES = {np.float16: 2e-3, ml_dtypes.bfloat16: 1.6e-2, np.float32: 1e-6, np.float64: 1e-12}

# Where the rule departs from MXNet's, as docs/sampling.md lists.
DIFFERENCES = {
    "p015": "ten float32 tenths are within the tolerance",
    "p019": "a negative entry",
    "p021": "a negative entry",
    "p024": "a batch",
    "p025": "a batch",
}


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def fast(request):
    return Engine(request.param)


def accepted(engine, pvals):
    try:
        return engine(pk.check_pvals, pvals) is None
    except ValueError:
        return False


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_mxnet(engine, case):
    pvals = np.load(DATA / "multinomial_pvals.npz")[case["inputs"]["pvals"]]
    pvals = pvals.tolist() if case["params"]["container"] == "list" else pvals
    assert accepted(engine, pvals) == case["accepted"] ^ (case["id"][-4:] in DIFFERENCES)


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES.items())
def test_tolerance(fast, dtype, tolerance):
    assert accepted(fast, np.array([0.5, 0.5, 0.9 * tolerance], dtype))
    assert not accepted(fast, np.array([0.5, 0.5, 1.1 * tolerance], dtype))


@pytest.mark.parametrize(("length", "error"), [(32_000, 1e-4), (1 << 20, 2e-3)])
def test_the_tolerance_grows_with_the_row(fast, length, error):
    """A float32 softmax errs by up to this much."""
    pvals = np.append(np.full(length - 1, 1 / (length - 1), np.float32), np.float32(0))
    for total in 1 + error, 1 - error:
        counts = fast(pk.multinomial, 10**9, pvals * total, seed=0)
        assert (counts.sum(), counts[-1]) == (10**9, 0)
    assert not accepted(fast, pvals * (1 + 5 * error))
    assert fast(pk.multinomial, 10**9, pvals * 0.9, seed=0)[-1] == pytest.approx(1e8, rel=1e-3)


def test_a_last_zero_takes_no_rounding_error_of_float32_given_as_float64(fast):
    assert fast(pk.multinomial, 10**12, np.array([0.5, 0.5 - 1e-7, 0]), seed=0)[-1] == 0
    for pvals, rest in ([0.5, 0.5 - 1e-5, 0], 1e7), ([0.5, 0.5 - 2e-7, 1e-7], 2e5):
        counts = fast(pk.multinomial, 10**12, np.array(pvals), seed=0)
        assert counts[-1] == pytest.approx(rest, rel=0.02)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_rounded_probabilities_are_rescaled(fast, dtype):
    for pvals in [0.1] * 10 + [0], [1 / 3] * 3 + [0], [1 / 7] * 7 + [0]:
        counts = fast(pk.multinomial, 10**15, np.array(pvals, dtype), seed=0)
        assert counts[-1] == 0
        assert misfit(counts, pvals) < LIMIT


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("n", [1, 20, 3000])
def test_counts_fit(fast, dtype, n):
    """The last outcome takes the rest. The variances show that the trials are independent."""
    pvals = np.array([0.25, 0, 0.125, 0.1875, 0.03125, 0.25, 0], dtype)
    expected = np.append(pvals[:-1].astype(np.float64), 0.15625)
    counts = fast(pk.multinomial, n, pvals, 800_000 if n == 1 else 100_000, seed=n)
    assert (counts.sum(-1) == n).all()
    assert_fits(counts.sum(0), expected)
    covariance = n * (np.diag(expected) - np.outer(expected, expected))
    np.testing.assert_allclose(np.cov(counts.T), covariance, atol=0.005 * n)


@pytest.mark.parametrize(
    ("n", "p"), [(5, 0.5), (31, 0.5), (32, 0.5), (40, 0.58), (1000, 0.017), (10**12, 3e-12)]
)
def test_binomials_are_exact(fast, n, p):
    """Both methods, and either side of the mean at which they change over."""
    drawn = fast(pk.multinomial, n, np.array([p, 1 - p]), 1_200_000, seed=4)[:, 0]
    top = min(n, 70, 10 * round(n * p) - 6) + 1
    expected = [math.comb(n, k) * p**k * math.exp((n - k) * math.log1p(-p)) for k in range(top)]
    assert_fits(np.bincount(drawn, minlength=top), expected)


@pytest.mark.parametrize("n", [10**10, 2**53])
def test_huge_binomials_are_normal(fast, n):
    drawn = fast(pk.multinomial, n, np.array([0.25, 0.75]), 1_200_000, seed=1)[:, 0]
    edges = np.linspace(-3, 3, 13)
    bins = np.searchsorted(edges, (drawn - n // 4 + 0.5) / math.sqrt(n * 3 / 16))
    assert_fits(np.bincount(bins), np.diff([-1, *map(math.erf, edges / 2**0.5), 1]))
    assert misfit(np.bincount(drawn % 8), np.ones(8)) < LIMIT


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_tiny_and_subnormal_probabilities(fast, dtype):
    tiny = max(float(ml_dtypes.finfo(dtype).smallest_subnormal), 2.0**-40)
    counts = fast(pk.multinomial, 2**53, np.array([tiny, 1 - 2 * tiny, tiny], dtype), 200, seed=0)
    assert counts.mean(0)[::2] == pytest.approx(2**53 * tiny, rel=0.004)


def test_long_rows(fast):
    pvals = np.random.default_rng(0).dirichlet(np.full(1_100_001, 3.0))
    counts = fast(pk.multinomial, 10**9, pvals, seed=0)
    assert counts.sum() == 10**9
    assert abs(misfit(counts, pvals)) < LIMIT


@pytest.mark.parametrize(("length", "size"), [(1, 3), (6, 700), (2500, 2)])
def test_one_seed_gives_the_same_counts_everywhere(engine, cpu_level, length, size):
    pvals = np.random.default_rng(0).dirichlet(np.ones(length))
    found = engine(pk.multinomial, 40 * length, pvals, size, seed=3)
    expected = cpu_level(pk.multinomial, 40 * length, pvals, size, seed=3)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_conforms(engine):
    def sample(draw, size):
        return np.eye(size + 1, dtype=draw.dtype)[draw.rng.integers(0, size + 1, (2, 3))]

    def both(pvals):
        pk.check_pvals(pvals)
        return pk.multinomial(9, pvals, seed=0)

    layouts = [name for name in testing.LAYOUTS if name != "broadcast_last"]
    settings = {"engines": engine, "dtypes": ["float32"], "layouts": layouts}
    testing.check(both, lambda pvals: (9 * pvals).astype(np.int64), sample, **settings)


def test_batches_broadcast_as_in_numpy(fast):
    pvals, n = np.eye(3), np.array([[2], [5]])
    for arguments in (4, pvals), (4, pvals, (2, 3)), (n, pvals), (n, pvals[0]), (4, pvals[0], 0):
        expected = np.random.default_rng(0).multinomial(*arguments)
        np.testing.assert_array_equal(fast(pk.multinomial, *arguments), expected, strict=True)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0.5, np.nan, 0], r"finite and not negative, got pvals\[1, 1\] = nan"),
        ([0.5, 0.7, -0.2], r"pvals\[1, 2\] = -0.2"),
        ([np.inf, 0, 0], r"pvals\[1, 0\] = inf"),
        ([0.5, 0.75, 0], r"total at most 1 \+ 1e-12, got 1.25 by pvals\[1, 1\]"),
    ],
)
def test_bad_rows(engine, row, message):
    pvals = np.array([[0, 1, 0], row, row])
    for function, arguments in (pk.check_pvals, ()), (pk.multinomial, (5,)):
        with pytest.raises(ValueError, match=f"{function.__name__}: .*{message}"):
            engine(function, *arguments, pvals)
    counts = engine(pk.multinomial, 5, pvals, check=False)
    assert counts.tolist() == [[0, 5, 0], [0, 0, 0], [0, 0, 0]]


def test_bad_arguments():
    for error, message, arguments in [
        (ValueError, "n must be from 0 to 2", (-1, [1.0])),
        (ValueError, "n must be from 0 to 2", (2**53 + 1, [1.0])),
        (ValueError, r"n\[1\] = -3", (np.array([1, -3]), [1.0])),
        (TypeError, "n must be an integer", (2.5, [1.0])),
        (ValueError, "one value for each row", ([1, 2], np.eye(3))),
        (ValueError, "at least one outcome", (1, np.ones((2, 0)))),
        (ValueError, "batch shape", (1, np.eye(3), 5)),
        (ValueError, "size must be at least 0", (1, [1.0], -1)),
        (TypeError, "dtype of pvals", (1, np.array([1]))),
        (TypeError, "real numbers", (1, ["a"])),
    ]:
        with pytest.raises(error, match=f"multinomial: .*{message}"):
            pk.multinomial(*arguments)
    with pytest.raises(ValueError, match=r"multinomial: .*two uint32 words"):
        pk.multinomial(1, np.eye(2), seed=np.int32([5, 5]))
