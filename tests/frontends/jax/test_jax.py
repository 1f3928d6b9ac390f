"""JAX arrays: dtypes, numbers, checks of the data, seeds, errors and the conformance suite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl
from polykern import testing
from polykern.core import extras
from polykern.runtime import hooks
from tests.support.operator_calls import energy

pytest_plugins = ["tests.support.jax_setup"]

ENGINES = ["jax", pytest.param("jax:gpu", marks=pytest.mark.gpu)]
WEIGHTS = np.random.default_rng(0).random((6, 40), np.float32)


@pk.elementwise
def scaled(x, factor):
    return x * factor


@pytest.mark.parametrize("engine", ENGINES)
def test_the_conformance_suite_runs_in_every_dtype(engine):
    def sample(draw, size):
        return draw(3, size), draw(size)

    options = {"engines": engine, "sizes": [0, 33], "layouts": ["reversed", "unaligned"]}
    counts = testing.check(scaled, np.multiply, sample, nonfinite=True, gradients=True, **options)
    assert counts == {engine: 40}


def test_the_suite_catches_a_wrong_gradient_through_jax(monkeypatch):
    def reference(x):
        return (x @ np.arange(1.0, 4)) ** 2

    right = energy.gradient_rule
    monkeypatch.setattr(energy, "gradient_rule", lambda *given: 1.001 * right(*given))
    options = {"engines": "jax", "dtypes": "float64", "sizes": [4], "layouts": []}
    with pytest.raises(AssertionError, match="the gradient of argument 0 is wrong"):
        testing.check(
            lambda x: energy(x, 1.0),
            reference,
            lambda draw, n: draw(n, 3),
            gradients=True,
            **options,
        )


@pytest.mark.parametrize(
    ("engine", "extra"), [("jax", "jax"), ("jax:gpu", "jax"), ("cupy", "cupy")]
)
def test_an_engine_names_its_missing_extra(engine, extra, monkeypatch):
    monkeypatch.setattr(extras.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'polykern\[{extra}\]'"):
        testing.Engine(engine)


def test_without_x64_results_have_32_bits(platform):
    weights, pixels = jnp.asarray(WEIGHTS), jnp.ones((2, 2, 3), jnp.uint8)
    for call in (lambda function: function, jax.jit):
        draws = call(lambda w: pk.categorical(w, 3, seed=5, check=False))(weights)
        assert draws.dtype == jnp.int32
        assert (draws == pk.categorical(WEIGHTS, 3, seed=5)).all()
    counts = pk.multinomial(2**31 - 1, [0.1, 0.2, 0.7], seed=jnp.array(4))
    assert counts.dtype == jnp.int32
    assert (counts == pk.multinomial(2**31 - 1, [0.1, 0.2, 0.7], seed=4)).all()
    assert pk.repeats_to_index(jnp.array([2, 0, 1], jnp.uint8)).dtype == jnp.int32
    assert pk.to_tensor(pixels, dtype="float64").dtype == jnp.float32
    for n in (2**31, [2**31], jnp.ones(1, jnp.uint32)):
        with pytest.raises(ValueError, match="multinomial: without x64, n must fit"):
            pk.multinomial(n, weights[:1] / 100)


def test_without_x64_a_total_past_32_bits_is_not_wrapped(platform):
    counts = jnp.array([2**31 - 1, 2**31 - 1, 5])
    with pytest.raises(ValueError, match=r"they total 4294967299"):
        pk.repeat_interleave(jnp.ones(3), counts, output_size=3)


def test_numbers_keep_64_bits_and_new_ones_compile_nothing(platform):
    x, exact = jnp.ones(5), pk.elementwise(lambda x, n: x + (n % 1000).to(kl.f32))
    assert exact(x, 2**40 + 7)[0] == 1 + (2**40 + 7) % 1000
    scaled(x, 2.0)
    compiles = []

    def note(event, seconds, **details):
        compiles.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        with hooks.observe_compiles(compiles.append):
            found = [np.asarray(scaled(x, factor))[0] for factor in (3.5, 0.0, -0.0)]
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert (found, np.signbit(found).tolist(), compiles) == ([3.5, 0, 0], [False, False, True], [])
    zeros = jax.jit(lambda x: jnp.stack([scaled(x, 0.0), scaled(x, -0.0)]))(x)
    assert np.signbit(zeros[:, 0]).tolist() == [False, True]


def test_a_traced_number_does_not_widen_an_array(platform):
    result = jax.jit(scaled)(jnp.ones(3, jnp.bfloat16), 2.5)
    assert (result.dtype, result.tolist()) == (jnp.bfloat16, [2.5] * 3)


def test_a_float32_weight_beside_bfloat16_gets_a_float32_gradient(platform):
    x, weight = jnp.full((2, 3, 5), 0.5, jnp.bfloat16), jnp.ones((3, 1, 2))
    dx, dw = jax.grad(lambda *given: pk.depthwise_conv(*given).sum(), (0, 1))(x, weight)
    assert (dx.dtype, dx[0, 0].tolist()) == (jnp.bfloat16, [1, 2, 2, 2, 1])
    assert (dw.dtype, dw.ravel().tolist()) == (jnp.float32, [4] * 6)


def test_data_that_is_only_moved_may_have_any_dtype_of_whole_bytes(platform):
    for dtype in (jnp.float8_e4m3fn, jnp.complex64, bool):
        x = jnp.array([0, 1], dtype)
        found = pk.repeat_interleave(x, 2)
        assert (found.dtype, found.tolist()) == (x.dtype, [0, 0, 1, 1])
    for refused in (jnp.ones(4, jnp.int4), jax.random.split(jax.random.key(0))):
        with pytest.raises(TypeError, match="x must hold plain data in whole bytes"):
            pk.repeat_interleave(refused, 2)


CHECKED = {
    "categorical": (lambda w: pk.categorical(w, seed=0), [1.0, -1.0], r"weights\[1\] = -1"),
    "multinomial": (lambda p: pk.multinomial(3, p, seed=0), [0.5, np.nan], r"pvals\[1\] = nan"),
    "check_pvals": (pk.check_pvals, [0.75, 0.75], r"1.5 by pvals\[1\]"),
    "repeats_to_index": (pk.repeats_to_index, [1, -2], r"repeats\[1\] = -2"),
    "repeat_interleave": (lambda n: pk.repeat_interleave(n, n), [1, -2], r"repeats\[1\] = -2"),
}


@pytest.mark.parametrize("name", CHECKED)
def test_data_is_checked_eagerly_and_tracing_asks_for_check_false(name, platform):
    function, values, fault = CHECKED[name]
    data = jnp.array(values)
    with pytest.raises(ValueError, match=fault):
        function(data)
    for traced in (jax.jit(function), jax.jit(lambda _: function(data))):
        with pytest.raises(ValueError, match=rf"{name}: .* under jax.jit .* needs check=False"):
            traced(data)
    with pytest.raises(ValueError, match="check=False"):
        jax.vmap(function)(data[None])


def test_checked_counts_work_under_eager_grad(platform):
    counts = jnp.array([2, 0, 3])
    assert jax.grad(lambda x: pk.repeat_interleave(x, counts).sum())(jnp.ones(3)).tolist() == [
        2,
        0,
        3,
    ]


def test_a_key_is_a_seed(platform):
    weights, expected = jnp.asarray(WEIGHTS), pk.categorical(WEIGHTS, 3, seed=7)
    draw = jax.jit(lambda seed: pk.categorical(weights, 3, seed=seed, check=False))
    for seed in (jax.random.key(7), jax.random.PRNGKey(7), 7):
        assert (draw(seed) == expected).all()
    assert (pk.categorical(weights, 3, seed=jax.random.key(7)) == expected).all()
    assert (draw(jax.random.key(1, impl="rbg")) != draw(jax.random.key(2, impl="rbg"))).any()
    keys = jax.random.split(jax.random.key(0))
    assert (jax.vmap(draw)(keys) == jnp.stack([draw(key) for key in keys])).all()
    with pytest.raises(ValueError, match=r"seed must be one key, got shape \(2,\)"):
        draw(keys)


def test_no_seed_is_fresh_eagerly_and_refused_when_traced(platform):
    weights = jnp.asarray(WEIGHTS)
    assert (pk.categorical(weights, 3) != pk.categorical(weights, 3)).any()
    for traced in (
        jax.jit(lambda w: pk.categorical(w, check=False)),
        jax.jit(lambda _: pk.multinomial(5, weights / 100, check=False)),
        jax.vmap(lambda w: pk.categorical(w, check=False)),
    ):
        with pytest.raises(ValueError, match=r"under jax\.jit .* needs a seed"):
            traced(weights)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: scaled(x, 2, out=x), TypeError, "scaled: out would be written, but JAX arrays"),
        (
            lambda x: pk.depthwise_conv_step(x[..., 0], x[..., :2], x[0, :, None], inplace=True),
            TypeError,
            "state would be written",
        ),
        (lambda x: scaled(x, np.ones(3)), TypeError, "factor must be a JAX array like the others"),
        (lambda x: pk.depthwise_conv(x, x), ValueError, "weight must have shape"),
        (lambda x: pk.repeat_interleave(x, 2**40), MemoryError, "too large to allocate"),
    ],
)
def test_a_bad_call_raises_the_usual_error(call, error, message):
    for function in (call, jax.jit(call)):
        with pytest.raises(error, match=message):
            function(jnp.ones((3, 3, 3)))


def test_boxes_that_decide_the_size_must_be_known_while_tracing(platform):
    images, box = jnp.ones((1, 6, 6, 3), jnp.uint8), jnp.array([0, 0, 4, 4])
    assert pk.preprocess(images, 2, boxes=box).shape == (1, 3, 2, 2)
    with pytest.raises(ValueError, match=r"preprocess: .* must be Python numbers"):
        jax.jit(lambda box: pk.preprocess(images, 2, boxes=box))(box)


def test_a_device_without_a_kernel_is_named(on_cpu):
    gpu_only = pk.Operator(lambda x: energy.declare(x, None), name="gpu_only", listed=False)
    gpu_only.planner("cuda")(lambda call, target: pk.Plan([]))
    for function in (gpu_only, jax.jit(gpu_only)):
        with pytest.raises(pk.NoKernelError, match="no kernel for cpu; it has kernels for cuda"):
            function(jnp.ones((2, 2)))
    with pytest.raises(pk.NoKernelError, match="scaled has no kernel for tpu"):
        jax.jit(scaled).trace(jnp.ones(2), 2.0).lower(lowering_platforms=("tpu",))


def test_results_stay_on_their_inputs_device():
    first, second = jax.devices("cpu")
    x = jax.device_put(np.ones((5, 4, 3), np.float32), second)
    assert pk.preprocess([x, x], 2, flip=True, scale=1).devices() == {second}
    with pytest.raises(ValueError, match="incompatible devices"):
        scaled(x, jax.device_put(x, first))


def test_explain_names_the_kernel(platform):
    (choice,) = pk.explain(energy, jnp.ones((4, 3)), 1.0).choices
    assert (choice.operator, choice.target.device) == ("energy", platform)


def test_it_runs_with_jit_disabled(platform):
    with jax.disable_jit():
        assert jax.jit(lambda x: scaled(x, 3))(jnp.ones(2)).tolist() == [3, 3]


def test_debug_nans_names_the_operator(platform):
    x = jnp.full(2, np.inf)
    for function in (scaled, jax.jit(scaled)):
        with jax.debug_nans(True), pytest.raises(FloatingPointError, match=r"\(nan\) .* in scaled"):
            function(x, 0.0)


@pytest.mark.parametrize("offset", [0, 16, 2])
def test_borrowed_bfloat16_memory_is_read_at_any_alignment_and_left_alone(offset, on_cpu):
    raw = np.zeros(512, np.uint8)
    start = -raw.ctypes.data % 64 + offset
    lent = raw[start : start + 200].view(jnp.bfloat16)
    lent[:] = range(100)
    x = jnp.from_dlpack(lent.view(np.int16)).view(jnp.bfloat16)
    assert scaled(x, 2).tolist() == [*range(0, 200, 2)]
    assert lent.tolist() == [*range(100)]
