"""Every operator under each of JAX's transformations."""

import functools
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import polykern as pk
from polykern.ops import register_all
from polykern.runtime.operators import REGISTRY
from tests.support import paths
from tests.support.operator_calls import CALLS, assert_same, energy, gate
from tests.support.running_mean import by_rule

pytest_plugins = ["tests.support.jax_setup"]
pytestmark = pytest.mark.usefixtures("x64")

WITHOUT_GRADIENTS = ("logical", "repeats_to", "multinomial", "categorical")
DIFFERENTIABLE = [n for n in CALLS if not n.startswith(WITHOUT_GRADIENTS) and n != "preprocess"]
STEP = 1e-5

assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-9, atol=1e-10)


def assert_trees_close(found, expected, **tolerances):
    jax.tree.map(functools.partial(assert_close, **tolerances), found, expected)


def on_host(results):
    return jax.tree.map(np.asarray, results)


def test_the_calls_cover_every_public_operator():
    register_all()
    left = {name for name in REGISTRY if hasattr(pk, name)} - set(CALLS) - {"check_pvals"}
    assert all("_norm" in name for name in left)  # the norms are all built in one way


@pytest.mark.parametrize("name", CALLS)
def test_eager_and_jit_give_what_numpy_arrays_do(name, platform):
    function, *arrays = CALLS[name]
    placed = jax.tree.map(jnp.asarray, arrays)
    eager, compiled = function(*placed), jax.jit(function)(*placed)
    assert {leaf.device for leaf in jax.tree.leaves(eager)} == {jax.devices(platform)[0]}
    assert_same(on_host(compiled), on_host(eager))
    (assert_same if platform == "cpu" else assert_trees_close)(on_host(eager), function(*arrays))


@pytest.mark.parametrize("name", CALLS)
def test_vmap_is_a_loop_over_the_examples(name, platform):
    function, *arrays = CALLS[name]
    others = [np.flip(array).copy() for array in arrays]

    @jax.jit
    def mapped(pairs, shared):
        last = jnp.moveaxis(pairs[0], 0, -1)
        first_only = jax.vmap(function, (-1, *[None] * len(shared)))(last, *shared)
        return first_only, jax.vmap(function)(*pairs)

    found = mapped([*map(np.stack, zip(arrays, others, strict=True))], arrays[1:])
    for results, second in zip(found, ([others[0], *arrays[1:]], others), strict=True):
        expected = jax.tree.map(lambda *each: np.stack(each), function(*arrays), function(*second))
        assert_trees_close(on_host(results), expected)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_derivatives_match_differences(name, platform):
    """Forward and reverse mode, and reverse over reverse through a checkpoint."""
    function, *arrays = CALLS[name]
    rng = np.random.default_rng(1)
    floats = {at: array for at, array in enumerate(arrays) if array.dtype.kind == "f"}
    direction = {at: rng.standard_normal(array.shape) for at, array in floats.items()}

    def loss(moving, xp=jnp):
        given = [xp.asarray(moving.get(at, array)) for at, array in enumerate(arrays)]
        return sum(xp.sin(leaf).sum() for leaf in jax.tree.leaves(function(*given)))

    def slope(moving):
        gradients = jax.grad(jax.checkpoint(loss))(moving)
        return sum(jnp.vdot(gradients[at], direction[at]) for at in direction)

    @jax.jit
    def derivatives(moving):
        first, second = jax.value_and_grad(slope)(moving)
        curvature = sum(jnp.vdot(second[at], direction[at]) for at in direction)
        return jax.jvp(loss, [moving], [direction])[1], first, curvature

    ahead, behind = (
        {at: x + step * direction[at] for at, x in floats.items()} for step in (STEP, -STEP)
    )
    forward, reverse, curvature = derivatives(floats)
    assert_close(forward, reverse)
    assert_close(reverse, (loss(ahead, np) - loss(behind, np)) / (2 * STEP), rtol=1e-5)
    change = derivatives(ahead)[1] - derivatives(behind)[1]
    assert_close(curvature, change / (2 * STEP), rtol=1e-5)


def ours(x, weight):
    return pk.depthwise_conv(x, weight, padding="same", data_format="channels_last")


def xla(x, weight):
    kernel = weight.reshape(*weight.shape[:2], 1, -1)
    names = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=names, feature_group_count=x.shape[-1]
    )


def cubes(layer):
    return lambda x, weight: (layer(x, weight) ** 3).sum()


def image_and_weight():
    return tuple(map(jnp.asarray, CALLS["depthwise_conv"][1:3]))


def stacked(layer, x, weights):
    return jax.lax.scan(lambda x, weight: (jnp.tanh(layer(x, weight)), None), x, weights)[0].sum()


COMPOSITIONS = {
    "eager grad": lambda f, x, w: jax.grad(cubes(f), (0, 1))(x, w),
    "hessian": lambda f, x, w: jax.jit(jax.hessian(cubes(f), 1))(x, w),
    "forward over forward": lambda f, x, w: jax.jit(
        jax.jacfwd(jax.jacfwd(lambda s: cubes(f)(x * s, w + s)))
    )(0.5),
    "reverse over forward": lambda f, x, w: jax.jit(
        jax.jacrev(jax.jacfwd(lambda s: cubes(f)(x * s, w + s)))
    )(0.5),
    "linear_transpose": lambda f, x, w: jax.linear_transpose(lambda x: f(x, w), x)(x),
    "gradients by example": lambda f, x, w: jax.jit(jax.vmap(jax.grad(cubes(f), 1), (0, None)))(
        x[:, None], w
    ),
    "grad of vmap of jit": lambda f, x, w: jax.grad(cubes(jax.vmap(jax.jit(f), (None, 0))), (0, 1))(
        x, jnp.stack([w, -2 * w])
    ),
    "grad of scan": lambda f, x, w: jax.grad(functools.partial(stacked, f, x))(jnp.stack([w, w])),
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_transformations_compose_as_they_do_for_xlas_convolution(name, platform):
    found, expected = (COMPOSITIONS[name](layer, *image_and_weight()) for layer in (ours, xla))
    assert_trees_close(found, expected)


def test_vmap_of_a_convolution_is_one_call():
    x, weight = image_and_weight()
    program = str(jax.make_jaxpr(jax.vmap(ours, (0, None)))(x[:, None], weight))
    assert program.count("polykern[") == 1
    assert "scan" not in program


def test_vmap_over_no_examples(platform):
    assert jax.vmap(lambda x: energy(x, 2.0))(jnp.ones((0, 4, 3))).shape == (0, 4)


def mesh_of(platform, kind):
    devices = jax.devices(platform)
    return jax.make_mesh((len(devices),), ("batch",), (kind,), devices=devices)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_sums_the_gradient_of_a_shared_weight(check_vma, platform):
    specs = {"in_specs": (P("batch"), P()), "out_specs": P("batch"), "check_vma": check_vma}
    sharded = jax.shard_map(ours, mesh=mesh_of(platform, AxisType.Auto), **specs)
    x, weight = image_and_weight()
    step = jax.jit(jax.grad(cubes(sharded), (0, 1)))
    assert_trees_close(step(x, weight), jax.grad(cubes(xla), (0, 1))(x, weight))
    assert_close(sharded(x, weight), xla(x, weight))
    assert "all-gather" not in step.lower(x, weight).compile().as_text()


@pytest.mark.parametrize("name", CALLS)
def test_each_shard_gets_its_own_results(name, platform):
    function, *arrays = CALLS[name]
    mesh = mesh_of(platform, AxisType.Auto)
    firsts = [arrays[0], np.flip(arrays[0]).copy()][: mesh.size]

    def on_shard(first, *shared):
        return jax.tree.map(lambda result: result[None], function(first[0], *shared))

    specs = {"in_specs": (P("batch"), *[P()] * len(arrays[1:])), "out_specs": P("batch")}
    found = jax.jit(jax.shard_map(on_shard, mesh=mesh, **specs))(np.stack(firsts), *arrays[1:])
    expected = [function(first, *arrays[1:]) for first in firsts]
    assert_trees_close(on_host(found), jax.tree.map(lambda *each: np.stack(each), *expected))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_array_is_gathered_outside_shard_map(kind, on_cpu):
    x, weight = image_and_weight()
    expected = xla(x, weight), jax.grad(cubes(xla), (0, 1))(x, weight)
    mesh = mesh_of("cpu", kind)
    x = jax.device_put(x, NamedSharding(mesh, P("batch")))
    assert_close(ours(x, weight), expected[0])
    with jax.set_mesh(mesh):
        assert_trees_close(jax.jit(jax.grad(cubes(ours), (0, 1)))(x, weight), expected[1])
        looped = jax.vmap(lambda image: energy(image[0], 1.0))(x)
    assert_close(looped, energy(np.asarray(x)[:, 0].reshape(-1, 3), 1.0).reshape(2, -1))


def test_an_unused_result_and_an_integer_argument_have_no_gradient(platform):
    mask, x, y = map(jnp.asarray, CALLS["elementwise"][1:])
    found = jax.grad(lambda *given: gate(*given, 2)[0].sum(), (0, 1), allow_int=True)(mask, x, y)
    assert found[0].dtype == jax.dtypes.float0
    assert_close(found[1], jnp.where(mask, 2 * y / jnp.cosh(x) ** 2, 0))


def test_draws_carry_no_gradient(platform):
    weights = jnp.array([0.0, 2.0, 0.0])
    assert jax.grad(lambda w: w[pk.categorical(w, seed=1)[0]])(weights).tolist() == [0, 1, 0]


def test_a_missing_or_misshapen_gradient_is_an_error(monkeypatch):
    x, total = jnp.ones((4, 3)), jax.grad(lambda x: energy(x, 1.0).sum())
    monkeypatch.setattr(energy, "gradient_rule", None)
    with pytest.raises(NotImplementedError, match="energy has no gradient"):
        total(x)
    monkeypatch.setattr(energy, "gradient_rule", lambda backward, dy: dy)
    with pytest.raises(ValueError, match=r"energy: the gradient of x must have shape \(4, 3\)"):
        total(x)


def test_the_gradient_rule_of_the_tutorial_serves_jax(on_cpu):
    rms_norm = runpy.run_path(str(paths.ROOT / "examples/rms_norm.py"))["rms_norm"]
    del REGISTRY[rms_norm.name]
    x, weight = jnp.arange(10.0).reshape(2, 5), jnp.arange(5.0)

    def reference(x, weight):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight

    def gradients(function):
        return jax.jit(jax.grad(lambda *both: jnp.sin(function(*both)).sum(), (0, 1)))(x, weight)

    assert_trees_close(gradients(rms_norm), gradients(reference))


@pytest.mark.parametrize("transform", [jax.vmap, lambda f: jax.vmap(jax.vmap(f)), "grad"])
def test_an_eager_vmap_with_no_batching_rule_compiles_once(transform, caplog):
    xs, weight = jnp.ones((2, 2, 3) if callable(transform) else (2, 3)), jnp.ones(3)

    def call(rate):
        def one(x):
            return by_rule(x.reshape(-1)[:3], weight, rate)[1]

        mapped = jax.grad(lambda xs: jax.vmap(one)(xs).sum()) if transform == "grad" else None
        return (mapped or transform(one))(xs)

    with jax.log_compiles():
        first = call(1.0)
        caplog.clear()
        np.testing.assert_array_equal(call(1.0), first)
        if transform != "grad":
            np.testing.assert_allclose(call(2.0), 4, 1e-6)
    assert not caplog.records
