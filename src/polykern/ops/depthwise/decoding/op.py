"""Decoding steps of a causal 1-D convolution: the operator, and its gradient.

The state followed by x is a stretch of one sequence. y is its last outputs, and the new state its
last inputs. A state is one of a pool if there are `slots`, and a ring if there are `positions`.
"""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any, cast

from polykern.core.targets import Target
from polykern.core.views import View, repeats_elements
from polykern.lang.formulas.graph import Formula
from polykern.ops.depthwise.checks import check_dtypes
from polykern.ops.depthwise.decoding.histories import overwrite
from polykern.ops.depthwise.sequences import op as sequences
from polykern.ops.depthwise.sequences.layer import Layer
from polykern.ops.elementwise.overlap import Overlap, find_overlap
from polykern.ops.stages.op import apply
from polykern.ops.stages.stage import Result, Stage
from polykern.runtime import dynamo, frontend
from polykern.runtime.calls import CallCache
from polykern.runtime.chains import chain
from polykern.runtime.operators import Backward, operator
from polykern.runtime.plans import Decline, Plan

_SHORTCUTS = CallCache()
_READ = "x", "weight", "bias", "the state indices", "the positions"


@operator(name="depthwise_conv_step", autocast="autocast")
def step(
    x: View,
    state: View,
    weight: View,
    bias: View | None = None,
    slots: View | None = None,
    positions: View | None = None,
    *,
    autocast: Any = None,
    activation: object = None,
    inplace: bool = False,
    flat: bool = False,
) -> Layer:
    """Gives y and the new state, which in place is `state` itself."""
    caller, names = _names(flat)
    check_dtypes(caller, {"state": state}, {}, (), False)
    layer = sequences.checked_layer(
        caller, x, weight, bias, state, dtype=autocast, activation=activation, flat=flat
    )
    for name, indices in zip(names, (slots, positions), strict=True):
        sequences.check_indices(caller, name, indices, x.shape[:1])
    sequences.check_state(caller, "state", layer, None if slots else x.shape[0])
    if inplace and repeats_elements(state):
        raise ValueError(
            f"{caller}: a state that is written in place must not repeat elements, as a broadcast "
            f"array does, got shape {state.shape} with strides {state.strides}"
        )
    new = state if inplace else View.dense("new_state", state.dtype, state.shape, state.order)
    return replace(layer, outputs=(layer.outputs, new), final=new, slots=slots, positions=positions)


def copied_pool(layer: Layer, target: Target) -> Plan | Decline:
    """Kernels write only what changes in a pool or a ring, so a new one is first filled."""
    state, new = cast(View, layer.state), cast(View, layer.final)
    if state is new or not (layer.slots or layer.positions):
        return Decline("is for a pool or a ring that is not written in place")
    stage = Stage(Formula.identity(state.dtype), (Result(state.dtype),))
    copy = replace(apply.declare(state, stage=stage, shape=state.shape), outputs=(new,))
    return chain([apply.choose(copy, target), step.choose(replace(layer, state=new), target)])


def _names(flat: bool) -> tuple[str, tuple[str, str]]:
    if flat:
        return "causal_conv1d_update", ("conv_state_indices", "cache_seqlens")
    return step.name, ("state_indices", "positions")


def in_place(arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The step, for options in which `inplace` is True."""
    state, key = arguments[1], None
    front: Any = None
    if not (is_read := dynamo.is_reading()):
        # The host bounds a step, so one that repeats on tensors has a key that is quick to make.
        front, activation = frontend.BY_TYPE.get(type(state)), options["activation"]
        if hasattr(front, "recall") and (activation is None or type(activation) is str):
            key = (
                activation,
                "flat" in options,
                len(arguments),
                getattr(arguments[0], "shape", None),
            )
            if (results := front.recall(_SHORTCUTS, key, arguments)) is not None:
                return results
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(state, torch.Tensor):
        traced = is_read or frontend.find(step.name, [state]).is_abstract(*arguments)
        if traced or (torch.is_grad_enabled() and any([_is_tracked(each) for each in arguments])):
            # The gradient reads the old state, so the step is given a copy of it.
            copied = arguments[0], state.clone(), *arguments[2:]
            y, new_state = step(*copied, **{**options, "inplace": False})
            return y, state.copy_(new_state) if traced else overwrite(state, new_state)[0]
    others = arguments[0], *arguments[2:]
    if shares_memory(state, *others):
        pairs = zip(_READ, others, strict=False)
        name = next(name for name, other in pairs if shares_memory(state, other))
        caller = _names(options.get("flat", False))[0]
        raise ValueError(f"{caller}: {name} must not share memory with a state that is written")
    results = frontend.dispatch(step, arguments, options)
    if key and front.with_autocast(step, arguments, options) is options:
        front.remember(_SHORTCUTS, key, step, arguments, options, apart=True)
    return results


def _is_tracked(argument: Any) -> bool:
    return getattr(argument, "requires_grad", False)


def shares_memory(state: Any, *others: Any) -> bool:
    if not (hasattr(state, "stride") or hasattr(state, "strides")):
        return False  # it is no array, or one that cannot be written
    arrays = *others, state
    front = frontend.find(step.name, arrays)
    return find_overlap(step.name, front, arrays, len(others)) != Overlap()


def gradients(dy: Any, dstate: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Those of x, the state, the weight and the bias."""
    x, state, weight, bias = (*arguments, None)[:4]
    given = dy, dstate, x, weight, bias, state
    dx, dw, db, dstate = frontend.dispatch(sequences.backward, given, options)
    return dx, dstate, dw, db


@step.gradient()
def _step_gradient(context: Backward, dy: Any, dstate: Any) -> Any:
    if context.options.get("inplace"):
        raise ValueError(f"{step.name}: inplace=True overwrote the state that the gradient needs")
    if context.call.slots or context.call.positions:
        raise NotImplementedError(f"{step.name} has no gradient with a pool or a ring of states")
    return gradients(dy, dstate, context.arguments, sequences.backward_options(context))
