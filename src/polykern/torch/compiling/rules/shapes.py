"""Views, concatenation, and what a graph asks about sizes."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from polykern.core.integers import ceil_div, clamp, keeps_changing
from polykern.frontends.torch import private
from polykern.torch.compiling import variables
from polykern.torch.compiling.rules.table import Role, Site, require, rule
from polykern.torch.compiling.variables import Variable

bookkeeping = functools.partial(rule, Role.BOOKKEEPING)


def _listed(given: Sequence[Any], named: dict[str, Any]) -> list[int]:
    """Integers that were passed one by one, as a sequence, or by keyword."""
    given = given or list(named.values())
    items = list(given if isinstance(given[0], int) else given[0])
    require(all(isinstance(item, int) for item in items), "no rule knows this form")
    return items


@bookkeeping("view", "reshape")
def _reshape(site: Site, input: Variable, *given: Any, **named: Any) -> Variable:
    require(not any(isinstance(each, torch.dtype) for each in (*given, *named.values())), "a cast")
    return _with_shape(input, _listed(given, named))


def _with_shape(x: Variable, shape: Sequence[int]) -> Variable:
    rest = x.value.size // math.prod(size for size in shape if size != -1)
    return variables.reshaped(x, [rest if size == -1 else size for size in shape])


@bookkeeping("view_as", "reshape_as")
def _reshape_as(site: Site, input: Variable, other: Variable) -> Variable:
    return variables.reshaped(input, other.shape)


@bookkeeping("flatten")
def _flatten(site: Site, input: Variable, start_dim: int = 0, end_dim: int = -1) -> Variable:
    shape, rank = input.shape, max(input.ndim, 1)
    return _with_shape(input, [*shape[: start_dim % rank], -1, *shape[end_dim % rank + 1 :]])


@bookkeeping("unflatten")
def _unflatten(site: Site, input: Variable, dim: int, sizes: Sequence[int]) -> Variable:
    axis = dim % input.ndim
    return _with_shape(input, [*input.shape[:axis], *sizes, *input.shape[axis + 1 :]])


@bookkeeping("permute")
def _permute(site: Site, input: Variable, *given: Any, **named: Any) -> Variable:
    return variables.with_axes(input, [axis % input.ndim for axis in _listed(given, named)])


@bookkeeping("transpose", "swapaxes")
def _transpose(site: Site, input: Variable, dim0: int, dim1: int) -> Variable:
    axes = list(range(input.ndim))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return variables.with_axes(input, axes)


@bookkeeping("unsqueeze")
def _unsqueeze(site: Site, input: Variable, dim: int) -> Variable:
    axes: list[int | None] = list(range(input.ndim))
    axes.insert(dim % (input.ndim + 1), None)
    return variables.with_axes(input, axes)


@bookkeeping("squeeze")
def _squeeze(site: Site, input: Variable, dim: Any = None) -> Variable:
    listed = range(input.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    dropped = {axis % input.ndim for axis in listed if input.shape[axis] == 1}
    return variables.with_axes(input, [axis for axis in range(input.ndim) if axis not in dropped])


@bookkeeping("expand")
def _expand(site: Site, input: Variable, *given: Any, **named: Any) -> Variable:
    shape = _listed(given, named)
    x = variables.with_rank(input, len(shape))
    return variables.expanded(
        x, [own if n == -1 else n for n, own in zip(shape, x.shape, strict=True)]
    )


@bookkeeping("expand_as")
def _expand_as(site: Site, input: Variable, other: Variable) -> Variable:
    return _expand(site, input, other.shape)


@bookkeeping("contiguous")
def _contiguous(site: Site, input: Variable, memory_format: Any = None) -> Variable:
    """Whatever reads it next chooses the order."""
    return input


@bookkeeping("detach")
def _detach(site: Site, input: Variable) -> Variable:
    return Variable(input.value)


@bookkeeping("split")
def _split(site: Site, input: Variable, *given: Any, dim: int = 0, **named: Any) -> tuple[Any, ...]:
    sizes, *rest = *given, *named.values()
    axis = (rest[0] if rest else dim) % input.ndim
    whole = input.shape[axis]
    if isinstance(sizes, int):
        edges = [*(piece * sizes for piece in range(ceil_div(whole, sizes))), whole]
    else:
        edges = [0, *itertools.accumulate(sizes)]
    return tuple(variables.sliced(input, axis, *pair) for pair in itertools.pairwise(edges))


@bookkeeping("chunk")
def _chunk(site: Site, input: Variable, chunks: int, dim: int = 0) -> tuple[Any, ...]:
    return _split(site, input, -(-input.shape[dim] // chunks), dim)


@bookkeeping("unbind")
def _unbind(site: Site, input: Variable, dim: int = 0) -> tuple[Any, ...]:
    return tuple(_squeeze(site, each, dim) for each in _split(site, input, 1, dim))


@bookkeeping(operator.getitem)
def _getitem(site: Site, input: Any, index: Any) -> Any:
    if not isinstance(input, Variable):
        return input[index]
    items = list(index) if isinstance(index, tuple) else [index]
    is_basic = all(item.__class__ in (int, slice, type(None), type(...)) for item in items)
    require(is_basic, "it indexes with a tensor or a list")
    written: Any = site.node.args[1]  # a step that is computed from sizes may be 1 only for now
    slices = written if isinstance(written, tuple) else [written]
    require(all(getattr(it, "step", 1) in (None, 1) for it in slices), "it slices with a step")
    whole = [slice(None)] * (input.ndim - sum(item.__class__ in (int, slice) for item in items))
    at = next((at for at, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = whole
    kept: list[int | None] = []
    axes = iter(range(input.ndim))
    for item in items:
        axis = None if item is None else next(axes)
        if axis is not None:
            size = input.shape[axis]
            if not isinstance(item, slice):
                start = _position(item, size, 0)
                input = variables.sliced(input, axis, start, start + 1)
                continue
            start, stop = _position(item.start, size, 0), _position(item.stop, size, size)
            input = variables.sliced(input, axis, start, stop)
        kept.append(axis)
    return variables.with_axes(input, kept)


def _position(index: int | None, size: int, default: int) -> int:
    return default if index is None else clamp(index + size if index < 0 else index, 0, size)


@rule(Role.FUSIBLE, torch.cat, torch.concat)
def _concatenate(site: Site, tensors: Sequence[Variable], dim: int = 0) -> Variable:
    require(site.dtype.is_float, "its result is not a float")
    require(all(each.dtype.is_float for each in tensors), "it does not join floats")
    return variables.joined(tensors, dim % tensors[0].ndim, site.dtype)


@rule(Role.FUSIBLE, torch.stack)
def _stack(site: Site, tensors: Sequence[Variable], dim: int = 0) -> Variable:
    return _concatenate(site, [_unsqueeze(site, each, dim) for each in tensors], dim)


@rule(Role.FUSIBLE, "roll")
def _roll(site: Site, input: Variable, shifts: Any, dims: Any) -> Variable:
    require(site.dtype.is_float, "its result is not a float")
    for shift, dim in zip(_listed([shifts], {}), _listed([dims], {}), strict=True):
        axis, size = dim % input.ndim, input.shape[dim]
        if cut := -shift % size:
            parts = [variables.sliced(input, axis, *ends) for ends in ((cut, size), (0, cut))]
            input = variables.joined(parts, axis, site.dtype)
    return input


@rule(Role.FUSIBLE, F.pad, private.pad)
def _pad(
    site: Site, input: Variable, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Variable:
    require(mode == "constant", "it does not pad with a constant")
    require(site.dtype.is_float, "its result is not a float")
    pads = [(0, 0)] * input.ndim
    for number, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        axis = input.ndim - 1 - number
        if before < 0 or after < 0:
            start, stop = max(-before, 0), input.shape[axis] + min(after, 0)
            if start > stop:
                raise ValueError(f"pad: {tuple(pad)} crops more than all of {input.shape}")
            input = variables.sliced(input, axis, start, stop)
            before, after = max(before, 0), max(after, 0)
        pads[axis] = before, after
    fill = 0.0 if value is None else float(value)
    is_idle = not any(keeps_changing(each) or each for pair in pads for each in pair)
    return input if is_idle else variables.Padded(input, tuple(pads), fill)


@bookkeeping("size")
def _size(site: Site, input: Variable, dim: int | None = None) -> Any:
    return input.shape if dim is None else input.shape[dim]


@bookkeeping("numel")
def _numel(site: Site, input: Variable) -> int:
    return input.value.size


@bookkeeping(getattr)
def _attribute(site: Site, input: Variable, name: str) -> Any:
    require(name == "shape" and isinstance(input, Variable), f"no rule knows .{name}")
    return input.shape
