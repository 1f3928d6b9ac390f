"""A small call of every operator, for the tests of array libraries to compare with NumPy's."""

import functools

import numpy as np

import polykern as pk
from polykern import lang as kl

LAST = {"data_format": "channels_last"}


@pk.elementwise
def gate(mask, x, y, scale):
    return kl.where(mask, kl.tanh(x) * y * scale, 0), x + y


@kl.kernel
def weigh_rows(x, weights, partial, power):
    for row in kl.each(x.shape[0]):
        total = kl.var(kl.zeros(kl.f64))
        for column in kl.loop(x.shape[1]):
            total.add(x.load(row, column).to(kl.f64) * weights.load(column))
        partial.store(row, total.get() * power)


@kl.kernel
def square(partial, y):
    for row in kl.each(y.shape[0]):
        y.store(row, (partial.load(row) * partial.load(row)).to(y.dtype))


@functools.partial(pk.Operator, listed=False)
def energy(x, gain):
    """A user's operator with a number, a table, scratch and two launches: (gain * x @ ramp)^2."""
    return pk.Call(pk.View.dense("y", x.dtype, x.shape[:1]), x=x, gain=gain)


@energy.planner()
def _two_launches(call, target):
    rows, columns = call.x.shape
    ramp, partial = pk.View.dense("ramp", kl.f64, [columns]), pk.View.dense("sums", kl.f64, [rows])
    kernels = weigh_rows(call.x, ramp, partial, call.gain), square(partial, call.outputs)
    launches = [pk.Launch.over(rows, kernel, target) for kernel in kernels]
    return pk.Plan(launches, [partial], {ramp: np.arange(1.0, columns + 1)})


@energy.gradient()
def _energy_gradient(backward, dy):
    x, gain = backward.arguments
    ramp = np.arange(1.0, x.shape[1] + 1)
    return 2 * gain**2 * (dy * (x @ ramp))[:, None] * ramp


def _calls():
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape)

    x, weight, bias = normal(2, 6, 5, 3), normal(3, 3, 3, 1), normal(3)
    line, taps, rows = normal(2, 3, 7), normal(3, 1, 3), normal(4, 3)
    mask, counts = normal(4, 3) > 0, np.array([2, 0, 1, 3], np.int32)
    photo, chances = rng.integers(0, 256, (2, 9, 8, 3), np.uint8), rng.dirichlet([1] * 5, 3)
    same, unchecked = {"padding": "same", **LAST}, {"check": False}
    partial = functools.partial
    return {
        "depthwise_conv": (partial(pk.depthwise_conv, **same), x, weight, bias),
        "depthwise_conv, activated": (
            partial(pk.depthwise_conv, padding="causal", activation="silu"),
            *(line, taps, bias),
        ),
        "depthwise_conv, 3-D": (
            partial(pk.depthwise_conv, stride=2),
            *(normal(1, 2, 4, 4, 4), normal(4, 1, 2, 2, 2)),
        ),
        "depthwise_conv_grad_input": (
            partial(pk.depthwise_conv_grad_input, input_shape=x.shape, **same),
            *(x, weight),
        ),
        "depthwise_conv_grad_weight": (
            partial(pk.depthwise_conv_grad_weight, weight_shape=weight.shape, **same),
            *(x, x[::-1].copy()),
        ),
        "depthwise_conv_backward": (
            partial(pk.depthwise_conv_backward, **same),
            *(x[::-1].copy(), x, weight, bias),
        ),
        "depthwise_conv_transpose": (
            partial(pk.depthwise_conv_transpose, stride=2),
            *(line, taps, bias),
        ),
        "depthwise_conv_transpose_backward": (
            partial(pk.depthwise_conv_transpose_backward, stride=2),
            *(normal(2, 3, 15), line, taps, bias),
        ),
        "depthwise_conv_causal": (
            lambda x, w, state: pk.depthwise_conv_causal(
                x, w, initial_state=state, return_final_state=True, activation="silu"
            ),
            *(line, taps, normal(2, 3, 2)),
        ),
        "depthwise_conv_causal_backward": (
            pk.depthwise_conv_causal_backward,
            *(line[::-1].copy(), normal(2, 3, 2), line, taps, bias),
        ),
        "depthwise_conv_step": (pk.depthwise_conv_step, normal(2, 3), normal(2, 3, 2), taps, bias),
        "depthwise_conv_step_backward": (
            pk.depthwise_conv_step_backward,
            *(normal(2, 3), normal(2, 3, 2), normal(2, 3), normal(2, 3, 2), taps, bias),
        ),
        "layer_norm": (pk.layer_norm, rows, bias),
        "batch_norm": (partial(pk.batch_norm, training=True), line),
        "to_tensor": (partial(pk.to_tensor, dtype="float64"), x),
        "normalize": (partial(pk.normalize, mean=0.5, std=(1, 2, 3), **LAST), x),
        "normalize_grad": (partial(pk.normalize_grad, std=(1, 2, 3), **LAST), x),
        "resize": (partial(pk.resize, size=(4, 7)), x),
        "resize_grad": (partial(pk.resize_grad, input_shape=(2, 4, 7, 3)), x),
        "preprocess": (partial(pk.preprocess, size=6, crop=4, channels_last=True), photo),
        "preprocess, a list": (
            lambda *images: pk.preprocess(
                images, (4, 4), boxes=(1, 0, 4, 4), flip=[True, False], dtype="float64", scale=1
            ),
            *(x[0], normal(7, 4, 3)),
        ),
        "elementwise": (lambda mask, x, y: gate(mask, x, y, 0.1), mask, rows, bias),
        "logical_and": (pk.logical_and, mask, bias),
        "logical_or": (pk.logical_or, mask, (rows > 1) * 1j),
        "logical_xor": (lambda mask: pk.logical_xor(mask, True), mask),
        "logical_not": (pk.logical_not, counts),
        "repeat_interleave": (
            partial(pk.repeat_interleave, axis=0, output_size=6, **unchecked),
            *(rows, counts),
        ),
        "repeat_interleave, a list": (lambda x: pk.repeat_interleave(x, [1, 0, 2], 1), rows),
        "repeat_interleave_grad": (
            partial(pk.repeat_interleave_grad, axis=0, **unchecked),
            *(normal(6, 3), counts),
        ),
        "repeats_to_index": (partial(pk.repeats_to_index, output_size=6, **unchecked), counts),
        "multinomial": (lambda p: pk.multinomial(1000, p, seed=2**63 + 5, **unchecked), chances),
        "categorical": (
            lambda p: pk.categorical(p, 2, temperature=0.7, seed=3, **unchecked),
            chances,
        ),
        "filtered_probabilities": (
            partial(pk.filtered_probabilities, temperature=0.7, top_k=2, **unchecked),
            chances,
        ),
        "a user's": (lambda x: energy(x, 0.3), rows),
    }


CALLS = _calls()
"""By name, a function of arrays and then the arrays."""


def assert_same(found, expected):
    """The same dtypes, shapes and values, in results that may be tuples."""
    found, expected = (each if isinstance(each, tuple) else (each,) for each in (found, expected))
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)
