"""Eager calls at sizes that keep changing."""

import jax
import numpy as np
import pytest

import polykern as pk
from polykern.frontends.jax import passing, primitives
from polykern.runtime import frontend

pytest_plugins = ["tests.support.jax_setup"]

CALLS = {
    "convolution": lambda x: pk.depthwise_conv_backward(x, x, x[0, :, None, :1]),
    "transposed result": lambda x: pk.to_tensor(x.swapaxes(1, 2), data_format="channels_last"),
    "narrowed result": lambda x: pk.categorical(x, 2, seed=jax.random.key(3)),
    "wide total": lambda x: pk.repeat_interleave(x, jax.numpy.arange(x.shape[2]), 2),
}


@pytest.fixture
def compiles(monkeypatch):
    frontend.forget_calls()
    sites, compiled = [], primitives._compiled
    monkeypatch.setattr(primitives, "_compiled", lambda site: sites.append(site) or compiled(site))
    return sites


def ones(length):
    return jax.device_put(np.ones(length, np.float32), jax.devices("cpu")[0])


@pytest.mark.parametrize("name", CALLS)
def test_a_new_size_gives_what_a_compiled_one_does(name, compiles):
    def at(length):
        x = np.random.default_rng(0).random((2, 3, length), np.float32)
        with jax.default_device(cpu := jax.devices("cpu")[0]):
            return jax.tree.leaves(CALLS[name](jax.device_put(x, cpu)))

    wanted = at(9)
    frontend.forget_calls()
    at(7), at(8), compiles.clear()
    for found, expected in zip(at(9), wanted, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
        assert (found.sharding, found.committed) == (expected.sharding, expected.committed)
    assert not compiles


def test_a_size_that_recurs_is_compiled(compiles):
    double = pk.elementwise(lambda x: x * 2)
    for length in (2, 3, 4, *[5] * passing._CALLS_FOR_A_COMPILE):
        assert np.sum(np.asarray(double(ones(length)))) == 2 * length
    assert [site.results[0].shape for site in compiles] == [(2,), (3,), (5,)]


def test_new_sizes_are_still_checked_for_nans_and_may_be_donated():
    root = pk.elementwise(lambda x, shift: (x + shift) ** 0.5)
    root(ones(2), 3.0), root(ones(3), 3.0)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        root(ones(4), -2.0)
    y, negated = root(x := ones(1 << 17), 3.0), jax.jit(lambda x: -x, donate_argnums=0)
    assert (negated(x)[0], negated(y)[0]) == (-1, -2)
