"""Each norm's kernels, forward and backward, against PyTorch in float64."""

# ruff: noqa: E501

import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl
from polykern.testing.cases import LAYOUTS
from tests.support import torch_norms as references

LAST = {"data_format": "channels_last"}
# The norm, x's shape and layout, its dtype, the parameters that it has, and options.
CASES = [
    ("layer_norm", (70, 96), None, kl.bf16, "wb", {}),
    ("layer_norm", (2, 40, 5, 7), "channels_last", kl.f32, "wbr", {"axis": 1, "activation": "gelu"}),
    ("layer_norm", (3, 5, 33), "sliced", kl.f16, "br", {}),
    ("layer_norm", (19, 1000), None, kl.f32, "w", {}),
    ("layer_norm", (5, 8192), None, kl.bf16, "wb", {}),
    ("layer_norm", (3, 4, 6), None, kl.f64, "wb", {"axis": (1, 2), "activation": "silu"}),
    ("layer_norm", (2, 12, 5, 7), None, kl.f32, "wbr", {"axis": 1, "activation": "silu"}),
    ("layer_norm", (2, 20001), None, kl.f32, "wb", {}),
    ("layer_norm", (4, 1), None, kl.f32, "wb", {}),
    ("layer_norm", (7,), None, kl.f32, "", {}),
    ("rms_norm", (37, 768), None, kl.bf16, "w", {}),
    ("rms_norm", (3, 58), None, kl.f32, "r", {"activation": "relu"}),
    ("rms_norm", (9, 6), "transposed", kl.f64, "w", {}),
    ("group_norm", (2, 12, 9, 8), None, kl.f32, "wb", {"groups": 3}),
    ("group_norm", (2, 24, 6, 5), "channels_last", kl.bf16, "wbr", {"groups": 4, "activation": "silu"}),
    ("group_norm", (2, 3, 4, 3, 8), None, kl.f64, "w", {"groups": 8, **LAST}),
    ("group_norm", (5, 6), None, kl.f32, "wb", {"groups": 2}),
    ("group_norm", (1, 6, 11), "reversed", kl.f16, "", {"groups": 1}),
    ("batch_norm", (3, 24, 20, 21), "channels_last", kl.bf16, "wb", {"training": True, "activation": "silu"}),
    ("batch_norm", (3, 5, 7, 7), None, kl.f32, "wbr", {"training": True, "activation": "relu"}),
    ("batch_norm", (4, 9, 10), None, kl.f64, "b", {"training": True, **LAST}),
    ("batch_norm", (6, 3), None, kl.f16, "r", {"training": True}),
    ("batch_norm", (2, 16, 3, 4, 5), "channels_last", kl.f32, "wbr", {"activation": "hardswish"}),
    ("batch_norm", (1, 4), None, kl.f32, "wb", {}),
]  # fmt: skip


def drawn(name, shape, layout, dtype, has, options):
    rng, options = np.random.default_rng(0), dict(options)

    def array(shape, dtype=dtype, layout=layout):
        values = rng.normal(0.5, 1.5, shape).astype(dtype.numpy)
        return LAYOUTS[layout](values) if layout else values

    axis = options.get("axis", -1 if name[0] in "lr" or "data_format" in options else 1)
    sizes, real = [shape[at] for at in np.atleast_1d(axis)], kl.compute_dtype(dtype)
    parameters = [array(sizes, real, None) if letter in has else None for letter in "wb"]
    leading = [options.pop("groups")] if name == "group_norm" else []
    if name == "batch_norm":
        leading = [array(sizes, real, None), abs(array(sizes, real, None)) + 0.5]
    if "r" in has:
        options["residual"] = array(shape)
    return array(shape), (array(shape), *leading, *parameters[: 1 + (name != "rms_norm")]), options


def assert_close(found, expected):
    unit = {"bfloat16": 2.0**-7, "float16": 2.0**-10}.get(found.dtype.name, 0)
    slack = (1e-12 if found.itemsize == 8 else 2e-5) * max(abs(expected).max(), 1)
    np.testing.assert_allclose(found.astype(np.float64), expected, rtol=unit, atol=slack)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}{case[1]}".replace(" ", ""))
def test_results_and_gradients(engine, case):
    name, (dy, arguments, options) = case[0], drawn(*case)
    expected = references.forward(name, *arguments, **options)
    gradients = references.backward(name, dy, *arguments, **options)
    y = engine(getattr(pk, name), *arguments, **options)
    assert y.dtype == dy.dtype
    assert y.strides == dy.strides or case[2] in ("sliced", "reversed")
    assert_close(y, expected)
    found = engine(getattr(pk, f"{name}_backward"), dy, *arguments, **options)
    for ours, theirs in zip(found, gradients, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert_close(ours, theirs)
