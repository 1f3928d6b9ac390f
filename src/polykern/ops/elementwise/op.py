"""What applying a formula means: broadcasting, the outputs, `out=` and the gradient.

Every result is computed at the broadcast shape. An output with a smaller shape, as the gradient of
a broadcast argument has, gets the sum over the other axes, taken before the one rounding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from polykern.core.dtypes import KERNEL_DTYPES, DType
from polykern.core.views import Scalar, View
from polykern.lang.formulas.derivatives import differentiate
from polykern.lang.formulas.graph import Formula
from polykern.runtime.batching import Batched
from polykern.runtime.frontend import outputs_of
from polykern.runtime.operators import Backward, operator

Operand = View | Scalar | None
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Application:
    """A checked call."""

    outputs: View | tuple[View | None, ...]
    formula: Formula
    inputs: tuple[Operand, ...]
    """What the formula's input positions refer to."""
    shape: Shape
    order: tuple[int, ...]
    """Of new outputs' axes in memory."""
    buffered: bool = False
    """Whether outputs overlap inputs, so that all results must be computed before any is stored."""

    @property
    def destinations(self) -> tuple[View, ...]:
        """One for each of the formula's results."""
        return tuple(filter(None, outputs_of(self)))


def broadcast_shape(caller: str, views: Sequence[View]) -> Shape:
    rank = max([0, *(view.ndim for view in views)])
    axes = zip(*((1,) * (rank - view.ndim) + view.shape for view in views), strict=True)
    sizes = [[size for size in axis if size != 1] or [1] for axis in axes]
    if any(size != first for first, *others in sizes for size in others):
        shapes = ", ".join(f"{view.buffer} {view.shape}" for view in views)
        raise ValueError(f"{caller}: the shapes must broadcast together, got {shapes}")
    return tuple(choices[0] for choices in sizes)


def memory_order(views: Sequence[View], shape: Shape) -> tuple[int, ...]:
    """That of the first of the views that are broadcast along the fewest axes."""
    spread = [view.broadcast_to(shape) for view in views]
    if not spread:
        return tuple(range(len(shape)))
    return min(spread, key=lambda view: view.strides.count(0)).order


def new_outputs(results: Sequence[tuple[DType, Shape]], order: Sequence[int]) -> tuple[View, ...]:
    outputs = []
    for number, (dtype, own) in enumerate(results):
        lacking = len(order) - len(own)
        own_order = [axis - lacking for axis in order if axis >= lacking]
        outputs.append(View.dense(f"result {number}", dtype, own, own_order))
    return tuple(outputs)


@operator(name="elementwise", dtypes=KERNEL_DTYPES)
def evaluate(
    *inputs: Operand,
    formula: Formula,
    results: tuple[tuple[DType, Shape], ...],
    shape: Shape,
    order: tuple[int, ...],
) -> Application:
    """Apply a formula that is already recorded. `results` has each output's dtype and shape."""
    return Application(new_outputs(results, order), formula, inputs, shape, order)


def float_positions(inputs: Sequence[Operand]) -> tuple[int, ...]:
    return tuple(at for at, x in enumerate(inputs) if isinstance(x, View) and x.dtype.is_float)


def gradient_options(
    call: Application, seeded: Sequence[bool], wanted: tuple[int, ...]
) -> dict[str, Any]:
    """The options of `evaluate` that give gradients, from the inputs and then the seeds."""
    seeds = tuple(at if given else None for at, given in enumerate(seeded, len(call.inputs)))
    views: list[Any] = [call.inputs[at] for at in wanted]
    return {
        "formula": differentiate(call.formula, seeds, wanted),
        "results": tuple((view.dtype, view.shape) for view in views),
        "shape": call.shape,
        "order": call.order,
    }


@evaluate.gradient(zeros_for_unused=False)
def gradient_rule(backward: Backward, *seeds: Any) -> tuple[Any, ...]:
    call: Application = backward.call
    seeds = tuple(seed for seed, output in zip(seeds, outputs_of(call), strict=True) if output)
    seeded = tuple(seed is not None for seed in seeds)
    wanted = tuple(at for at, needed in enumerate(backward.needed) if needed)
    if not any(seeded):
        return ()
    if not set(wanted) <= set(float_positions(call.inputs)):
        raise NotImplementedError("an elementwise function has gradients only for real floats")
    arguments = backward.arguments[: len(call.inputs)]
    gradients = evaluate(*arguments, *seeds, **gradient_options(call, seeded, wanted))
    found = dict(zip(wanted, gradients, strict=True))
    return tuple(found.get(at) for at in range(len(arguments)))


@evaluate.batching
def batching_rule(batched: Batched) -> Any:
    """One example's formula over one more axis, so that each example keeps its promotion."""
    call: Application = batched.call
    if len(call.inputs) != len(batched.arguments):  # it reads complex numbers in parts
        return None

    def padded(shape: Shape) -> Shape:
        return batched.size, *(1,) * (len(call.shape) - len(shape)), *shape

    pairs = zip(batched.arguments, batched.mapped, strict=True)
    results = iter(
        evaluate(
            *[x.reshape(padded(x.shape[1:])) if mapped else x for x, mapped in pairs],
            formula=call.formula,
            results=tuple((view.dtype, padded(view.shape)) for view in call.destinations),
            shape=padded(call.shape),
            order=(0, *(axis + 1 for axis in call.order)),
        )
    )
    found = [
        view and next(results).reshape((batched.size, *view.shape)) for view in outputs_of(call)
    ]
    return found[0] if isinstance(call.outputs, View) else tuple(found)
