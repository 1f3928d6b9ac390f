"""What a language-model server asks for: mixed batches, seeds for rows, and probabilities."""

import ml_dtypes
import numpy as np
import pytest

import polykern as pk
from polykern.testing import Engine
from tests.support.fit import LIMIT, misfit, probabilities
from tests.support.processes import LONG

pytestmark = pytest.mark.standalone

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
MIXED = {
    "temperature": np.float32([1, 0, 0.7, 1.5, 0, 1, 0.5, 2]),
    "top_k": np.int32([0, -1, 20, 300, 5, -1, 0, 10**9]),
    "top_p": np.float64([1, 0.9, 0.8, 0.9, 1, 0.9, 0.3, 0.99]),
    "min_p": np.float64([0, 0.1, 0, 0.2, 1, 0.01, 0, 0.3]),
}


def logits_of(length, dtype=np.float32):
    """Some rows have many ties, at their peak too, and some are mostly masked."""
    rows = np.random.default_rng(length).normal(0, 2, (8, length))
    rows[[1, 3]] = np.minimum(rows[[1, 3]].round(), 2)
    rows[6, 1::3] = -np.inf
    return rows.astype(dtype)


def expected_of(weights, logits, options):
    def own(row):
        return {name: np.broadcast_to(x, len(weights))[row].item() for name, x in options.items()}

    return np.stack([probabilities(x, logits, **own(row)) for row, x in enumerate(weights)])


def assert_same_tokens(found, expected):
    np.testing.assert_array_equal(found > 0, expected > 0)
    np.testing.assert_allclose(found, expected, rtol=2e-5)


@pytest.mark.parametrize("name", ["cpu", "interpreter:sm_90", GPU])
@pytest.mark.parametrize("length", [40, 16_500])
def test_a_mixed_batch_is_filtered_drawn_and_scored_row_by_row(name, length):
    engine, logits = Engine(name), logits_of(length)
    expected = expected_of(logits, True, MIXED)
    if not engine.stand_in or length < 1000:
        assert_same_tokens(
            engine(pk.filtered_probabilities, logits, logits=True, **MIXED), expected
        )
    options = MIXED | {"row_seeds": np.arange(8), "offset": np.arange(8) % 3, "logits": True}
    drawn, logprobs = engine(
        pk.categorical, logits, 8, replacement=True, return_logprobs=True, **options
    )
    assert logprobs.dtype == np.float32
    np.testing.assert_allclose(logprobs, np.log(np.take_along_axis(expected, drawn, 1)), atol=1e-5)
    assert (drawn[[1, 4]] == logits[[1, 4]].argmax(1, keepdims=True)).all()
    backwards = {name: x[::-1] if np.ndim(x) else x for name, x in options.items()}
    others = pk.categorical(logits[::-1], 8, replacement=True, return_logprobs=True, **backwards)
    np.testing.assert_array_equal(others[0][::-1], drawn)
    np.testing.assert_array_equal(others[1][::-1], logprobs)


@pytest.mark.parametrize("name", ["cpu", GPU])
@pytest.mark.parametrize(
    ("dtype", "logits", "options"),
    [
        (np.float32, True, {"top_p": 0.9}),
        *[(ml_dtypes.bfloat16, True, {"top_p": 0.5})] * LONG,
        (np.float64, False, {"top_p": 0.9, "temperature": 0.8, "min_p": 1e-3}),
        (np.float32, True, {"top_k": 50, "min_p": 0.3}),
        (np.float32, True, {"temperature": MIXED["temperature"]}),
    ],
)
def test_each_filter_keeps_the_right_tokens_of_long_rows(name, dtype, logits, options):
    weights = logits_of(20_001, np.float64)
    weights[7] = 0  # all of it is in doubt
    weights = (weights if logits else np.exp(weights)).astype(dtype)
    found = Engine(name)(pk.filtered_probabilities, weights, logits=logits, **options)
    assert_same_tokens(found, expected_of(weights, logits, options))


@pytest.mark.parametrize("name", ["cpu", GPU])
def test_top_p_cuts_through_crowded_bins(name):
    """Flat logits, ties, ties beside their next float, zeros of both signs, and too many ties."""
    rng, half = np.random.default_rng(0), np.float32(0.5)
    logits = rng.normal(0, 0.02, (5, 66_000)).astype(np.float32)
    logits[1:] -= 30
    logits[1:, 0] = 2
    logits[1, 1::30] = half
    logits[2, 1::30] = rng.choice([half, np.nextafter(half, 1, dtype=np.float32)], 2200)
    logits[3, 1::30] = rng.choice([0.0, -0.0], 2200)
    logits[4, 1::3] = half
    found = Engine(name)(pk.filtered_probabilities, logits, logits=True, top_p=0.9)
    assert_same_tokens(found, expected_of(logits, True, {"top_p": 0.9}))


@pytest.mark.parametrize("padding", [0, 200])
def test_greedy_and_unfiltered_rows_never_give_a_masked_token(padding):
    logits = np.tile(np.float32([-np.inf, 1, 40, 0, *[-np.inf] * padding]), (2, 1))
    for options in (
        {"temperature": 0},
        {"temperature": np.float32([0, -0.0])},
        {"temperature": 0, "top_k": np.int32([-1, 3])},
        {"top_k": np.int32([-1, 0])},
        {"top_k": -1},
    ):
        drawn = Engine("interpreter:avx2")(
            pk.categorical, logits, logits=True, check=False, **options
        )
        assert (drawn == 2).all()


@pytest.mark.parametrize("padding", [0, 200])
def test_min_p_keeps_what_is_exactly_that_likely(padding):
    weights = np.float32([10, 1, 0.99, *[0] * padding])
    assert (pk.filtered_probabilities(weights, min_p=0.1)[:3] > 0).tolist() == [True, True, False]
    tiny = np.float32([8, 3, 2, *[0] * padding]) * np.finfo(np.float32).smallest_subnormal
    assert (pk.filtered_probabilities(tiny, min_p=0.3)[:3] > 0).tolist() == [True, True, False]


@pytest.mark.parametrize("temperature", [3e38, 1e300])
def test_a_huge_temperature_spans_the_whole_range_of_logits(temperature):
    logits, options = np.float32([3e38, 0, -3e38]), {"temperature": temperature, "logits": True}
    found = Engine("interpreter:avx2")(pk.filtered_probabilities, logits, **options)
    assert_same_tokens(found, probabilities(logits, **options))


@pytest.mark.parametrize("length", [6, 300])
def test_rows_seeds_and_offsets_give_independent_draws(length):
    weights = np.random.default_rng(0).random(length, np.float32)
    rows, steps = np.broadcast_to(weights, (60_000, length)), np.arange(60_000)
    expected, first = probabilities(weights, min_p=0.3), None
    for options in (
        {"row_seeds": steps},
        {"row_seeds": steps * 0 + 1, "offset": steps + 1},
        {"row_seeds": steps, "offset": 1 << 32},
    ):
        drawn = pk.categorical(rows, min_p=0.3, **options)[:, 0]
        assert misfit(np.bincount(drawn, minlength=length), expected) < LIMIT
        if first is not None:
            assert np.mean(drawn == first) == pytest.approx((expected**2).sum(), abs=0.007)
        first = drawn


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((5000, 6), {"num_samples": 20, "replacement": True}),
        ((3, 2, 40), {"num_samples": 3}),
        ((3, 300), {"num_samples": 3}),
    ],
)
def test_a_row_draws_as_it_would_alone(shape, options):
    weights = np.random.default_rng(0).random(shape, np.float32)
    seeds = np.random.default_rng(1).integers(2**64, size=shape[:-1], dtype=np.uint64)
    drawn = pk.categorical(weights, row_seeds=seeds, offset=4, **options)
    last = (-1,) * seeds.ndim
    alone = pk.categorical(weights[last], seed=int(seeds[last]), offset=4, **options)
    np.testing.assert_array_equal(drawn[last], alone)
    for same in seeds.tolist(), np.stack([seeds >> 32, seeds], -1).astype(np.uint32):
        np.testing.assert_array_equal(
            pk.categorical(weights, row_seeds=same, offset=4, **options), drawn
        )


@pytest.mark.parametrize("name", ["interpreter:avx2", "interpreter:sm_90", GPU])
@pytest.mark.parametrize("length", [4, 16_384])
def test_a_bad_row_gives_no_token_and_no_probability(name, length):
    engine, logits = Engine(name), logits_of(length)[:4]
    logits[1, 2], logits[2] = np.nan, -np.inf
    options = {"logits": True, "top_p": np.float32([0.9, 0.9, 0.9, np.nan]), "check": False}
    drawn, logprobs = engine(pk.categorical, logits, return_logprobs=True, **options)
    assert (drawn[:, 0] == -1).tolist() == np.isnan(logprobs[:, 0]).tolist() == [0, 1, 1, 1]
    if name != "interpreter:sm_90":
        assert np.isnan(engine(pk.filtered_probabilities, logits, **options)[1:]).all()
        with pytest.raises(ValueError, match=r"filtered_probabilities: .*weights\[1, 2\] = nan"):
            engine(pk.filtered_probabilities, logits, **options | {"check": True})
