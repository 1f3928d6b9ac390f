"""One decoding step of a causal convolution."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import polykern as pk
from polykern import testing
from polykern.core.dtypes import FLOATS, bf16, f32, f64
from polykern.core.targets import cuda_target
from polykern.ops.depthwise.decoding import op as step
from polykern.ops.depthwise.reference import gradients
from polykern.testing.cases import arranged
from polykern.testing.comparison import assert_agrees
from tests.support import sequence_references as reference


def arrays(batch, channels, taps, dtype=f32, multiplier=1):
    draw, features = testing.Draw(dtype, 0), channels * multiplier
    x, state = draw(batch, channels), draw(batch, channels, taps - 1)
    return x, state, draw(features, 1, taps), draw(features)


def step_in_place(x, state, *parameters, **options):
    y, same = pk.depthwise_conv_step(x, state, *parameters, inplace=True, **options)
    assert same is state
    return y, state


@pytest.mark.parametrize("function", [pk.depthwise_conv_step, step_in_place])
def test_steps_give_the_columns_of_the_causal_convolution(engine, function):
    _, state, weight, bias = arrays(2, 12, 4)
    x, state[...] = testing.Draw(f32, 1)(2, 12, 7), 0
    whole = engine(pk.depthwise_conv, x, weight, bias, padding="causal", activation="silu")
    for instant in range(7):
        y, state = engine(function, x[..., instant], state, weight, bias, activation="silu")
        np.testing.assert_allclose(y, whole[..., instant], 1e-6, 1e-6)
    np.testing.assert_array_equal(state, x[..., -3:])


@settings(max_examples=15)
@given(
    size=st.tuples(st.integers(1, 9), st.sampled_from([1, 5, 16, 300, 1024])),
    taps=st.sampled_from([4, 1, 2, 3, 7, 31, 70]),
    dtype=st.sampled_from(FLOATS),
    multiplier=st.sampled_from([1, 1, 2, 3]),
    layout=st.sampled_from([None, "channels_last", "transposed", "sliced", "reversed"]),
    function=st.sampled_from([pk.depthwise_conv_step, step_in_place]),
)
def test_any_step_matches_the_reference(engine, size, taps, dtype, multiplier, layout, function):
    x, state, weight, bias = arrays(*size, taps, dtype, multiplier)
    expected = reference.step(x, state, weight, bias)
    state = arranged(state, layout)
    state.flags.writeable = True
    assert_agrees(engine(function, x, state, weight, bias), expected, None)


@pytest.mark.parametrize("layout", [None, "channels_last"])
def test_threads_take_several_channels_of_a_large_step(engine, layout):
    x, state, weight, _ = arrays(600 if engine.name == "gpu" else 9, 1024, 4, bf16)
    results = engine(pk.depthwise_conv_step, x, arranged(state, layout), weight, activation="silu")
    assert_agrees(results, reference.step(x, state, weight, activation="silu"), None)


@pytest.mark.parametrize("function", [pk.depthwise_conv_step, step_in_place])
@pytest.mark.parametrize(("channels", "taps", "dtype"), [(136, 31, bf16), (131, 9, f32)], ids=str)
def test_long_filters(engine, channels, taps, dtype, function):
    arguments = arrays(3, channels, taps, dtype)
    expected = reference.step(*arguments)
    assert_agrees(engine(function, *arguments), expected, None)


def test_the_step_conforms(engine):
    def sample(draw, size):
        return testing.Case(draw(2, size), draw(2, size, 2), draw(size, 1, 3), draw(size))

    options = {"engines": engine, "dtypes": [bf16], "nonfinite": True, "gradients": True}
    testing.check(pk.depthwise_conv_step, reference.step, sample, **options)


@pytest.mark.parametrize("taps", [1, 4])
def test_the_step_s_gradients_are_rounded_once(engine, taps):
    x, state, weight, bias = arrays(3, 5, taps, bf16, multiplier=2)
    draw, options = testing.Draw(bf16, 1), {"activation": "gelu"}
    dy, window = draw(3, 10), np.concatenate([state, x[..., None]], 2)
    dwindow, *for_parameters = gradients(dy[..., None], window, weight, bias, **options)
    for dstate in (None, draw(*state.shape)):
        dwindow[..., 1:] += 0 if dstate is None else dstate.astype(float)
        arguments = dy, dstate, x, state, weight, bias
        results = engine(pk.depthwise_conv_step_backward, *arguments, **options)
        assert [result.dtype for result in results] == [bf16.numpy] * 4
        assert_agrees(results, (dwindow[..., -1], dwindow[..., :-1], *for_parameters), None)


def test_a_16_bit_step_may_keep_float32_state_and_parameters(engine):
    x, (_, state, weight, bias) = arrays(2, 9, 4, bf16)[0], arrays(2, 9, 4)
    expected = reference.step(x, state, weight.astype(x.dtype), bias.astype(x.dtype))
    y, state = engine(pk.depthwise_conv_step, x, state, weight, bias)
    assert (y.dtype, state.dtype) == (x.dtype, np.float32)
    assert_agrees((y, state), expected, None)


def test_a_step_is_one_tuned_launch_with_no_scratch(assemble):
    (choice,) = pk.explain(step_in_place, *arrays(2, 16, 4), activation="silu").choices
    assert (choice.general, len(choice.plan.launches), choice.plan.scratch_bytes) == (False, 1, 0)
    shapes = {"x": (256, 4096), "state": (256, 4096, 3), "weight": (4096, 1, 4)}
    views = [pk.View.dense(name, bf16, shape) for name, shape in shapes.items()]
    target = cuda_target(90)
    (launch,) = step.step.choose(step.step.declare(*views, inplace=True), target).plan.launches
    assert " 0 bytes spill stores" in assemble(launch.trace(target).function, target)


def test_a_step_s_arrays_may_interleave_in_one_buffer():
    buffer = testing.Draw(f32, 0)(5, 9).copy()
    arguments = buffer[None, :, 0], buffer[None, :, 1:4], buffer[:, None, 4:8], buffer[:, 8]
    expected = reference.step(*arguments)
    assert_agrees(step_in_place(*arguments), expected, None)


def test_several_tokens_in_a_step(engine):
    x, state, taps = (np.float32([[values]]) for values in ([3, 4], [1, 2], [100, 10, 1]))
    y, state = engine(step_in_place, x, state, taps)
    assert (y.ravel().tolist(), state.ravel().tolist()) == ([123, 234], [3, 4])


@pytest.mark.parametrize("function", [pk.depthwise_conv_step, step_in_place])
@pytest.mark.parametrize(("tokens", "length"), [(1, 4), (2, 3), (5, 7), (13, 4)])
@pytest.mark.parametrize("uses", ["", "state_indices", "positions", "state_indices positions"])
def test_long_pooled_and_ring_states(engine, uses, tokens, length, function):
    draw, (*_, weight, bias) = testing.Draw(f32, 2), arrays(3, 11, 4)
    options = {"state_indices": np.int32([4, -1, 0]), "positions": np.int32([0, 5, 1002])}
    options = {name: options[name] for name in uses.split()}
    x, state = draw(3, 11, tokens), draw(5 if "state_indices" in uses else 3, 11, length).copy()
    expected = reference.step(x, state, weight, bias, **options)
    assert_agrees(engine(function, x, state, weight, bias, **options), expected, None)


def test_an_unchecked_index_past_the_pool_gives_nan_and_writes_nothing(engine):
    x, state, *parameters = arrays(3, 11, 4)
    options = {"state_indices": np.int64([3, 2**40, -9]), "positions": np.int64([-1, 2**62, 0])}
    y, after = engine(step_in_place, x, state.copy(), *parameters, check=False, **options)
    assert np.isnan(y[:2]).all() and not y[2].any()
    np.testing.assert_array_equal(after, state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state_indices": np.int32([0, 2])}, "below the pool's size of 2, .* got 2"),
        ({"state_indices": np.int32([1, 1])}, "must not repeat, but has 1 twice"),
        ({"state_indices": np.int32([1])}, r"must have shape \(2,\)"),
        ({"positions": np.int32([0, -1])}, "must not be negative, got -1"),
    ],
)
def test_bad_indices(options, message):
    with pytest.raises(ValueError, match=f"depthwise_conv_step: {next(iter(options))} .*{message}"):
        step_in_place(*arrays(2, 5, 4), **options)


X, STATE, WEIGHT, _ = arrays(2, 5, 4, f64)


@pytest.mark.parametrize(
    ("arguments", "inplace", "error", "message"),
    [
        ((X[0], STATE, WEIGHT), False, ValueError, r"x must have shape \(N, C\) or \(N, C, T\)"),
        ((X, STATE[..., 1:], WEIGHT), False, ValueError, r"state must have shape \(2, 5, 3\)"),
        ((X, STATE, WEIGHT[:, 0]), False, ValueError, r"\(5 \* M, 1, k\), got \(5, 4\)"),
        ((X, STATE, WEIGHT[1:]), False, ValueError, r"\(5 \* M, 1, k\), got \(4, 1, 4\)"),
        ((X, STATE.astype("f4"), WEIGHT), False, TypeError, "state must be float64 like x"),
        ((X, None, WEIGHT), True, TypeError, "state must be an array, got None"),
        ((X, STATE, WEIGHT), "yes", TypeError, "inplace must be True or False, got 'yes'"),
        ((STATE[..., 0], STATE, WEIGHT), True, ValueError, "x must not share memory with"),
        ((X, STATE, STATE.reshape(5, 1, 6)[..., :4]), True, ValueError, "weight must not share"),
        ((X, STATE, WEIGHT, STATE[1, :, 2]), True, ValueError, "bias must not share"),
        ((X, arranged(STATE, None), WEIGHT), True, ValueError, "state .*(read-only|writ)"),
        ((X, arranged(STATE, "broadcast_first"), WEIGHT), True, ValueError, "must not repeat"),
    ],
)
def test_bad_steps(arguments, inplace, error, message):
    with pytest.raises(error, match=f"depthwise_conv_step: .*{message}"):
        pk.depthwise_conv_step(*arguments, inplace=inplace)


def test_bad_gradients_of_a_step():
    with pytest.raises(ValueError, match=r"step_backward: dy must be .* \(2, 5\), .* \(1, 5\)"):
        pk.depthwise_conv_step_backward(X[1:], None, X, STATE, WEIGHT)
    with pytest.raises(TypeError, match=r"step_backward: dstate must be float64 .* got float32"):
        pk.depthwise_conv_step_backward(X, STATE.astype("f4"), X, STATE, WEIGHT)
