"""What repeating means: the checks that need no data, the shapes and the gradients.

Repeating moves bits. Its gradient sums in float32, or float64 for float64, and rounds once.
"""

from __future__ import annotations

from typing import Any

from polykern.core import options
from polykern.core.dtypes import FLOATS, INTEGERS, KERNEL_DTYPES, c64, c128, i32, i64
from polykern.core.errors import TooLargeError
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.repeat.counts import ENDLESS, Counts, summarise, summarised, summary_view
from polykern.ops.repeat.layout import Layout, arrange
from polykern.runtime.operators import Backward, Call, Operator, operator
from polykern.runtime.plans import Launch, Plan
from polykern.runtime.reports import ReportingCall

# Each operator takes an array of `repeats`, with its `summary` if `add_counts` has made one, or
# else None, when the lengths alone say what the one count is.


@operator(name="repeat_interleave", dtypes=(*KERNEL_DTYPES, c64, c128))
def forward(
    x: View, repeats: View | None, summary: View | None, *, axis: int | None, size: int
) -> Call:
    shape = _resized(x, axis, size)
    y = View.dense("y", x.dtype, shape, None if axis is None else x.order)
    layout = arrange(x, y, axis, as_words=True, uniform=repeats is None)
    call = _call("repeat_interleave", y, layout, _length(x, axis), size, repeats, summary)
    call.read_shape = x.shape
    return call


@operator(name="repeat_interleave_grad")
def gradient(
    dy: View,
    repeats: View | None,
    summary: View | None,
    *,
    axis: int | None,
    length: int,
    shape: tuple[int, ...] | None = None,
) -> Call:
    """`shape` is that of an x that was flattened."""
    caller = "repeat_interleave_grad"
    options.dtype(caller, "the dtype of dy", dy.dtype, FLOATS)
    if shape is None:
        shape = _resized(dy, axis, length)
    dx = View.dense("dx", dy.dtype, shape, None if axis is None else dy.order)
    layout = arrange(dy, dx, axis, uniform=repeats is None)
    call = _call(caller, dx, layout, length, _length(dy, axis), repeats, summary, summing=True)
    call.read_shape = dy.shape
    return call


@operator(name="repeats_to_index", dtypes=INTEGERS)
def to_index(repeats: View, summary: View | None, *, size: int) -> Call:
    caller = "repeats_to_index"
    length = _flat_counts(caller, repeats).size
    index = View.dense("index", i32 if repeats.dtype is i32 else i64, [size])
    if max(size, length - 1) > index.dtype.limits[1]:
        raise ValueError(
            f"{caller}: an int32 index holds at most {i32.limits[1]} entries and values, got "
            f"{size} entries for {length} counts; use int64 repeats"
        )
    return _call(caller, index, Layout(index, index, 0), length, size, repeats, summary)


def _declare_total(repeats: View, *, caller: str) -> Call:
    """Gives the total, which stops at ENDLESS, and the summary."""
    flat = _flat_counts(caller, repeats)
    total, summary = View.dense("total", i64, [1]), summary_view(flat.size)
    counts = summarised(flat, summary, 0)
    return ReportingCall((total, summary), counts=counts, report=total, keeps_dtypes=True)


add_counts = Operator(
    _declare_total, name="repeat_interleave_counts", dtypes=INTEGERS, listed=False
)


@add_counts.planner("simd", "simt")
def by_tiles(call: Call, target: Target) -> Plan:
    return Plan(summarise(call.counts, call.outputs[0], target))


def with_counts(call: Call, target: Target, *launches: Launch, scratch: Any = ()) -> Plan:
    """A plan that first summarises the counts, unless that is done or needless."""
    if call.scratch_summary is None:
        return Plan(launches, scratch)
    return Plan(
        [*summarise(call.counts, None, target), *launches], [call.scratch_summary, *scratch]
    )


def _length(array: View, axis: int | None) -> int:
    return array.size if axis is None else array.shape[axis]


def _resized(array: View, axis: int | None, length: int) -> tuple[int, ...]:
    return (length,) if axis is None else (*array.shape[:axis], length, *array.shape[axis + 1 :])


def _flat_counts(caller: str, repeats: View) -> View:
    options.dtype(caller, "the dtype of repeats", repeats.dtype, INTEGERS)
    return repeats.restride([repeats.size], repeats.strides[:1] or [1])


def _call(
    caller: str,
    output: View,
    layout: Layout,
    length: int,
    size: int,
    repeats: View | None,
    summary: View | None,
    summing: bool = False,
) -> Call:
    if output.nbytes >= ENDLESS:
        raise TooLargeError(f"{caller}: a result of shape {output.shape} overflows any memory")
    scratch = None
    if repeats is None:
        each, joined = size // max(length, 1), layout.written.shape[layout.depth]
        slices = joined if summing else joined // max(each, 1)
        counts = Counts(slices, slices * each, each)
    else:
        scratch = summary_view(length) if summary is None else None
        counts = summarised(_flat_counts(caller, repeats), summary or summary_view(length), size)
    return Call(
        output, layout=layout, counts=counts, scratch_summary=scratch, lengths=(length, size)
    )


# Repeating is linear, and each of the two passes is the other's gradient.


@forward.gradient(saves=("repeats", "summary"))
def _forward_gradient(backward: Backward, dy: Any) -> Any:
    axis, length = backward.options["axis"], backward.call.lengths[0]
    shape = backward.call.read_shape if axis is None else None
    return gradient(dy, *backward.arguments[1:], axis=axis, length=length, shape=shape)


@gradient.gradient(saves=("repeats", "summary"))
def _gradient_gradient(backward: Backward, ddx: Any) -> Any:
    axis, size = backward.options["axis"], backward.call.lengths[1]
    ddy = forward(ddx, *backward.arguments[1:], axis=axis, size=size)
    return ddy.reshape(backward.call.read_shape)
