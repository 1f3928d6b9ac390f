"""The few best items of a long row, and draws that run on into masked logits."""

from dataclasses import replace

import numpy as np
import pytest

import polykern as pk
from polykern.backends.interpreter import Interpreter
from polykern.backends.interpreter.memory import Ledger
from polykern.core.targets import cuda_target
from polykern.runtime import hooks
from polykern.testing import Engine
from tests.support.fit import LIMIT, misfit

pytestmark = pytest.mark.standalone

GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def _awkward_rows(length):
    """Sorted rows overflow a shortlist, ties try its order, and few tiles leave it short."""
    row = np.random.default_rng(0).normal(0, 2, length).astype(np.float32)
    crowded = np.where(np.arange(length) < 150, row, -np.inf)
    return np.stack([row, np.sort(row), row.round(), row * 0, crowded])


@pytest.fixture(autouse=True)
def _reports_are_written_once(monkeypatch):
    """The host goes on after the first write, so a second could land in the next call's report."""
    write = Ledger.write

    def write_once(ledger, cells, touch):
        assert ledger.name != "faults" or not ledger.initialised[cells].any()
        write(ledger, cells, touch)

    monkeypatch.setattr(Ledger, "write", write_once)


@pytest.mark.parametrize("name", ["interpreter:sm_90", GPU])
@pytest.mark.parametrize(
    "options",
    [
        {"num_samples": 9, "replacement": True, "top_k": 50, "top_p": 0.9},
        {"num_samples": 128, "temperature": 0.1},
    ],
)
def test_shortlists_draw_what_the_cpu_draws(name, options):
    logits, options = _awkward_rows(17_000), options | {"logits": True, "seed": 3}
    found = Engine(name)(pk.categorical, logits, **options)
    np.testing.assert_array_equal(found, pk.categorical(logits, **options))


@pytest.mark.parametrize("name", ["cpu", GPU])
def test_released_draws_stay_as_they_were(name):
    engine = Engine(name)
    logits = (np.arange(3000) * 37 % 101 / 10).astype(np.float32)
    for options, expected in [
        ({"replacement": True}, [2189, 2967, 2849, 1566]),
        ({"replacement": True, "top_k": 50, "top_p": 0.9}, [1949, 2959, 2757, 1171]),
        ({}, [1241, 2260, 2672, 532]),
    ]:
        assert (
            engine(pk.categorical, logits, 4, logits=True, seed=7, **options).tolist() == expected
        )
    longer = (np.arange(50_000) * 37 % 10_007 / 1000).astype(np.float32)
    drawn = engine(pk.categorical, longer, 20_000, replacement=True, logits=True, top_p=0.9, seed=7)
    assert drawn.sum() == 504273979


@pytest.mark.parametrize(
    ("dtype", "mask"), [(np.float32, -1e9), (np.float32, None), (np.float64, None)]
)
def test_masked_logits_come_in_random_order(dtype, mask):
    logits = np.full(300, mask or np.finfo(dtype).min, dtype)
    logits[7] = 0
    drawn = pk.categorical(np.broadcast_to(logits, (9000, 300)), 3, logits=True, seed=0)
    assert (drawn[:, 0] == 7).all()
    assert misfit(np.bincount(drawn[:, 1:].ravel(), minlength=300), logits < 0) < LIMIT
    assert misfit(np.bincount(drawn[:, 1] < drawn[:, 2]), np.ones(2)) < LIMIT


def test_ordinary_logits_keep_their_chances_behind_a_huge_one():
    logits = np.full(300, -np.inf, np.float32)
    logits[[0, 1, 2, 200]] = 1e30, *np.log([1, 2, 3])
    drawn = pk.categorical(np.broadcast_to(logits, (9000, 300)), 2, logits=True, seed=0)
    assert misfit(np.bincount(drawn[:, 1])[[1, 2, 200]], np.array([1, 2, 3])) < LIMIT


def test_several_masks_are_drawn_from_in_turn(engine):
    """Each level is shuffled as it would be if the gaps were merely wide."""
    levels = np.arange(400) * 7 % 3
    masked = np.float32([0, -1e9, np.finfo(np.float32).min])[levels]
    drawn = engine(pk.categorical, masked, 400, logits=True, seed=1)
    expected = pk.categorical(np.float32(-200 * levels), 400, logits=True, seed=1)
    np.testing.assert_array_equal(drawn, expected)
    assert (np.diff(levels[drawn]) >= 0).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_any_number_of_gaps_leaves_the_chances_below_them(dtype):
    logits = np.full(130, -np.inf, dtype)
    logits[:6] = 1e38, 1e30, 1e20, 1e15, 1e12, 1e9
    logits[[10, 20, 129]] = np.log([1, 2, 3])
    logits[[30, 40, 128]] = np.finfo(dtype).min
    drawn = pk.categorical(np.broadcast_to(logits, (3000, 130)), 11, logits=True, seed=0)
    assert (drawn[:, :6] == np.arange(6)).all()
    assert misfit(np.bincount(drawn[:, 6])[[10, 20, 129]], np.array([1, 2, 3])) < LIMIT
    assert (np.sort(drawn[:, 6:9]) == [10, 20, 129]).all()
    assert misfit(np.unique(drawn[:, 9:] @ [1000, 1], return_counts=True)[1], np.ones(6)) < LIMIT


def test_draws_below_a_third_gap_are_the_same_everywhere(engine):
    logits = np.full((2, 200), -np.inf, np.float32)
    logits[:, :8] = 0, -1e9, -1e30, *[np.finfo(np.float32).min] * 5
    drawn = engine(pk.categorical, logits, 8, logits=True, seed=1)
    np.testing.assert_array_equal(drawn, pk.categorical(logits, 8, logits=True, seed=1))
    assert (np.sort(drawn) == np.arange(8)).all()
    assert (drawn[0] != drawn[1]).any()


@pytest.mark.parametrize("rows", [3, 3000])
def test_empty_tiles_are_a_fault_only_if_they_are_a_whole_row(rows):
    weights = np.zeros((rows, 256), np.float32)
    weights[::2, 0] = weights[1::2, -1] = 1
    assert (pk.categorical(weights)[:, 0] == weights.argmax(-1)).all()
    weights[2] = 0
    with pytest.raises(ValueError, match="row 2 of weights is all zero"):
        pk.categorical(weights)


def test_a_gpu_with_small_blocks_draws_the_same():
    small = Interpreter(replace(cuda_target(90, 2), threads=256, local_bytes=30 << 10))
    weights = np.random.default_rng(0).random(140_000, np.float32)
    for row, options in (weights, {"top_k": 3}), (weights[:99], {"num_samples": 70}):
        with hooks.use_backend(small):
            drawn = pk.categorical(row, seed=1, **options)
        np.testing.assert_array_equal(drawn, pk.categorical(row, seed=1, **options))
