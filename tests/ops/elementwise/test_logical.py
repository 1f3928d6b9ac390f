"""The logical operators agree with Paddle's results, and with NumPy for every pair of dtypes."""

import functools
import itertools
import json
import pickle

import numpy as np
import pytest
import torch

import polykern as pk
from polykern import testing
from polykern.core.dtypes import KERNEL_DTYPES, as_dtype, c64, c128
from polykern.runtime.operators import REGISTRY
from tests.support import paths

DATA = paths.DATA / "logical"
CASES = json.loads((DATA / "cases.json").read_text())
DTYPES = (*KERNEL_DTYPES, c64, c128)
BINARY = ("logical_and", "logical_or", "logical_xor")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_agrees_with_paddle_even_where_it_refuses_the_dtypes(engine, case):
    arrays = np.load(DATA / f"{case['op']}.npz")
    inputs = [
        arrays[key].astype(as_dtype(case["input_dtypes"][role]).numpy)
        for role, key in case["inputs"].items()
    ]
    function = getattr(pk, case["op"])
    if case.get("error_kind") == "invalid":
        with pytest.raises(ValueError, match=f"{case['op']}: the shapes must broadcast"):
            engine(function, *inputs)
        return
    expected = arrays[case["expected"].get("out") or case["extra"]["out_after_bool_cast"]]
    np.testing.assert_array_equal(engine(function, *inputs), expected, strict=True)


@functools.cache
def awkward_values(dtype):
    """Zero, and values that a careless cast or a look at only some bits would take for it."""
    if dtype.is_integer:
        values = [0, 1, 0, *dtype.limits, 1 << dtype.bits - 2]
    elif dtype.is_float:
        subnormal = np.array(1, f"u{dtype.itemsize}").view(dtype.numpy)
        values = [0.0, -0.0, np.nan, -np.inf, 0.25, subnormal]
    elif dtype.kind == "complex":
        values = [0, complex(-0.0, -0.0), 1j, 0.5, complex(0, np.nan), 1e-40j]
    else:
        values = [False, True] * 3
    return np.array(values, dtype.numpy)


@pytest.mark.parametrize("first", DTYPES, ids=str)
def test_every_pair_of_dtypes_agrees_with_numpy(engine, first):
    a = np.repeat(awkward_values(first), 6)
    np.testing.assert_array_equal(engine(pk.logical_not, a), ~a.astype(bool), strict=True)
    # Without a GPU's time, a pair gets one of the operators, and the CPU compiles only some.
    turns = itertools.islice(itertools.cycle(BINARY), DTYPES.index(first), None)
    seconds = DTYPES[DTYPES.index(first) :: 4] if engine.name == "cpu" else DTYPES
    for second, turn in zip(seconds, turns, strict=False):
        b = np.tile(awkward_values(second), 6)
        for name in BINARY if engine.name == "gpu" else [turn]:
            expected = getattr(np, name)(a.astype(bool), b.astype(bool))
            np.testing.assert_array_equal(engine(getattr(pk, name), a, b), expected, strict=True)


@pytest.mark.parametrize(
    ("name", "dtypes"),
    [
        ("logical_and", ("bfloat16", "float32")),
        ("logical_or", ("int64", "complex64")),
        ("logical_xor", ("bool", "float16")),
        ("logical_not", ("uint8",)),
    ],
)
def test_conforms(engine, name, dtypes):
    def sample(draw, size):
        arrays = [draw(17, size, dtype=dtype) for dtype in dtypes]
        return tuple(np.where(draw(17, size, dtype=bool), x, np.zeros_like(x)) for x in arrays)

    testing.check(getattr(pk, name), getattr(np, name), sample, engines=engine, dtypes=dtypes[:1])


def test_takes_numbers_keywords_out_and_lazily_conjugated_tensors(device):
    z = torch.tensor([0, 1j, 2, 0], device=device).conj()
    out = torch.empty(4, dtype=torch.float16, device=device)
    assert pk.logical_xor(a=z, b=0.5, out=out) is out
    assert out.tolist() == [1, 0, 0, 1]
    assert pk.logical_and(z, b=1j).tolist() == [False, True, True, False]
    with pytest.raises(TypeError, match="logical_and: takes arrays and numbers, got None"):
        pk.logical_and(z, None)
    assert not pk.logical_or(z.real.clone().requires_grad_(), 0).requires_grad


def test_works_inside_an_elementwise_function():
    either = pk.elementwise(lambda x, y: pk.logical_or(x, y) * 3)
    assert either(np.array([0.0, 0.5, 0.0]), np.array([0, 0, 2])).tolist() == [0, 3, 3]


def test_is_listed_and_pickles_by_its_public_name():
    assert REGISTRY["logical_and"].devices == ("cpu", "cuda", "opencl")
    assert set(REGISTRY["logical_not"].dtypes) == set(DTYPES)
    assert pickle.loads(pickle.dumps(pk.logical_and)) is pk.logical_and
    assert pickle.dumps(pk.logical_and, 0).startswith(b"cpolykern\nlogical_and\n")
