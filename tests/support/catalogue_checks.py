"""What the tests of devices and targets share: the example calls, and their references."""

import os

import numpy as np
import pytest

from polykern import testing
from polykern.ops.depthwise import reference
from polykern.testing.catalogue import CATALOGUE
from tests.support import norm_references, sequence_references
from tests.support.processes import LONG

USUAL = list({example.name: example for example in reversed(CATALOGUE)}.values())[::-1]
EXAMPLES = CATALOGUE if LONG else USUAL


def require(present, what):
    """CI installs everything, so there a missing tool fails the test."""
    assert present or not os.environ.get("CI"), f"CI needs {what}"
    if not present:
        pytest.skip(f"needs {what}")
    return present


def _grad_input(dy, weight, shape, **options):
    return reference.gradients(dy, np.zeros(shape), weight, **options)[0]


def _grad_weight(x, dy, shape, **options):
    return reference.gradients(dy, x, np.zeros(shape), **options)[1]


def _repeat_grad(dy, counts, axis, **options):
    return dy @ np.repeat(np.eye(len(counts)), counts, axis=0)


def _to_index(counts, **options):
    index = np.repeat(np.arange(len(counts)), counts.astype(np.int64))
    return index.astype(np.int32 if counts.dtype == np.int32 else np.int64)


_REFERENCES = {
    "depthwise_conv": reference.convolve,
    "depthwise_conv_backward": reference.gradients,
    "depthwise_conv_grad_input": _grad_input,
    "depthwise_conv_grad_weight": _grad_weight,
    "depthwise_conv_transpose": reference.transpose,
    "depthwise_conv_transpose_backward": reference.transpose_gradients,
    **sequence_references.BY_NAME,
    **norm_references.BY_NAME,
    "elementwise": lambda x, y: np.where(x < y, x, y) * y,
    **{f"logical_{name}": getattr(np, f"logical_{name}") for name in ("and", "or", "xor", "not")},
    "repeat_interleave": lambda x, counts, axis, **options: np.repeat(x, counts, axis),
    "repeat_interleave_grad": _repeat_grad,
    "repeats_to_index": _to_index,
    "normalize_grad": lambda dy, std: dy / std,
}


def conforms(engine, example, dtype, *, sizes=(12,), layouts=()):
    def sample(draw, size):
        case = example.sample(draw, size)
        if isinstance(case, testing.Case):
            case.options.pop("inplace", None)  # `check` wants its inputs left alone
        return case

    counts = testing.check(
        example.function,
        _reference_of(example, dtype),
        sample,
        engines=engine,
        dtypes=[dtype],
        sizes=sizes,
        layouts=layouts,
    )
    return counts[engine.name] == len(sizes) + 2 * len(layouts)


def _reference_of(example, dtype):
    """NumPy where that is short, and otherwise the CPU's kernels, which other tests check."""
    if example.name in (
        "categorical",
        "filtered_probabilities",
        "multinomial",
        "check_pvals",
    ):  # which depend on the dtype

        def narrowed(value):
            return value.astype(dtype.numpy) if isinstance(value, np.ndarray) else value

        return lambda *given, **options: example.function(*map(narrowed, given), **options)
    return _REFERENCES.get(example.name, example.function)
