"""The norms under JAX's transforms."""

import jax
import jax.numpy as jnp
import numpy as np

import polykern as pk
from tests.support import jax_setup  # noqa: F401


def plain(x, weight, mean, variance):
    z = (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5) * weight + x
    z = jax.nn.standardize(z, epsilon=1e-5, algorithm="stable") * weight
    return jax.nn.silu(z), 0.9 * mean + 0.1 * x.mean(0), 0.9 * variance + 0.1 * x.var(0, ddof=1)


def ours(x, weight, mean, variance):
    options = {"training": True, "residual": x, "return_statistics": True}
    z, mean, variance = pk.batch_norm(x, mean, variance, weight, **options)
    return pk.layer_norm(z, weight, activation="silu"), mean, variance


def test_a_training_step_under_jit_vmap_and_two_derivatives():
    rng = np.random.default_rng(0)
    x, weight = (jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in ((2, 6, 5), 5))

    def results(function):
        def loss(weight, x):
            y, *statistics = function(x, weight, jnp.zeros(5), jnp.ones(5))
            return (y**2).sum(), statistics

        slopes = jax.grad(loss, (0, 1), has_aux=True)
        curvature = jax.grad(lambda weight: slopes(weight, x[0])[0][0].sum())
        return jax.tree.leaves(
            jax.jit(lambda: (jax.vmap(slopes, (None, 0))(weight, x), curvature(weight)))()
        )

    for found, expected in zip(results(ours), results(plain), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
