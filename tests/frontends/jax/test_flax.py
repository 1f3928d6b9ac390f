"""polykern.flax.Conv beside flax.linen.Conv."""

import functools
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polykern.flax
from tests.support.command_runner import run

pytest_plugins = ["tests.support.jax_setup"]

CHANNELS = 4
LAYERS = {
    "plain": ((2, 7, 6), {}),
    "strided, even taps": ((2, 7, 6), {"kernel_size": (2, 4), "strides": 2, "use_bias": False}),
    "multiplier, dilated": ((2, 7, 6), {"features": 8, "kernel_dilation": (2, 1), "padding": 1}),
    "no batch axis": ((7, 6), {"padding": "VALID"}),
    "two batch axes, masked": ((2, 1, 7, 6), {"mask": np.arange(36).reshape(3, 3, 1, 4) % 2}),
    "circular": ((2, 7, 6), {"padding": "CIRCULAR"}),
    "reflect": ((2, 7, 6), {"padding": "REFLECT"}),
    "lower": ((2, 7, 6), {"kernel_size": (2, 4), "strides": 2, "padding": "SAME_LOWER"}),
    "input dilation": ((2, 4, 4), {"input_dilation": 2, "padding": [(1, -1), 0]}),
    "causal": ((2, 9), {"kernel_size": 3, "padding": "CAUSAL", "kernel_dilation": 2}),
    "3-D": ((1, 4, 4, 4), {"kernel_size": (2, 2, 2)}),
    "bfloat16": ((2, 7, 6), {"dtype": jnp.bfloat16}),
}


def network(conv, options):
    usual = {"features": CHANNELS, "kernel_size": (3, 3), "feature_group_count": CHANNELS}
    extra = {"bias_init": nn.initializers.normal(1), "precision": "highest"}

    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            return conv(**usual | extra | options)(x)

    return Network()


def test_a_key_initialises_the_same_parameters():
    x, key = jnp.ones((1, 5, 5, CHANNELS)), jax.random.key(0)
    found, expected = (network(conv, {}).init(key, x) for conv in (polykern.flax.Conv, nn.Conv))
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), found, expected)


@pytest.mark.parametrize("name", LAYERS)
def test_results_and_gradients_match(name, platform):
    (shape, options), rng = LAYERS[name], np.random.default_rng(0)
    x = rng.standard_normal((*shape, CHANNELS), np.float32)
    shapes = jax.eval_shape(network(nn.Conv, options).init_with_output, jax.random.key(0), x)
    dy, parameters = jax.tree.map(lambda a: rng.standard_normal(a.shape).astype(a.dtype), shapes)

    @functools.partial(jax.jit, static_argnums=0)
    def step(conv, parameters, x, dy):
        y, pull_back = jax.vjp(network(conv, options).apply, parameters, x)
        return y, pull_back(dy)

    found, expected = (step(conv, parameters, x, dy) for conv in (polykern.flax.Conv, nn.Conv))
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
        tolerance = (3e-2 if name == "bfloat16" else 1e-5) * abs(theirs).max()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feature_group_count": 2}, "feature_group_count must equal the input's 4 channels"),
        ({"features": 6}, "divide the 6 features"),
        ({"kernel_size": (3, 3, 3, 3)}, "inputs must have 4 spatial axes"),
        ({"mask": np.ones(3)}, r"mask must have the kernel's shape \(3, 3, 1, 4\)"),
        ({"padding": "CAUSAL"}, "CAUSAL padding needs one spatial axis"),
        ({"input_dilation": 2}, "input_dilation needs numbers for padding"),
        ({"conv_general_dilated": jax.lax.conv_general_dilated}, "must be None"),
    ],
)
def test_a_layer_that_it_cannot_be_is_refused(options, message):
    model = network(polykern.flax.Conv, options)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(model.init, jax.random.key(0), jnp.ones((1, 5, 5, CHANNELS)))


def test_the_benchmark_times_both_layers(platform):
    document = json.loads(run("bench", "flax", "--quick", "--json", "--device", platform).stdout)
    ((row,),) = (table["rows"] for table in document["tables"])
    assert row["step speed-up"] == row["Flax step us"] / row["polykern step us"]
