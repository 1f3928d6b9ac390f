"""Dropout and drop path. PyTorch draws each mask, so that a seed gives those of the stock model."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
import torch.nn.functional as F

from polykern.core.dtypes import boolean
from polykern.torch.compiling import values
from polykern.torch.compiling.examples import example_of, traced_layout, traced_value
from polykern.torch.compiling.rules.elementwise import apply
from polykern.torch.compiling.rules.table import Role, Site, require, rule
from polykern.torch.compiling.variables import Variable

_REASON = "its mask must be the one that PyTorch draws"


def _keeps_all(site: Site, p: float, training: bool) -> bool:
    return not training or (site.has_fixed_options and p == 0)


@rule(Role.BOOKKEEPING, torch.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout)
def _idle_dropout(
    site: Site, input: Variable, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Variable:
    require(_keeps_all(site, p, training), _REASON)
    return input


def _fused_mask(p: float, like: torch.Tensor) -> torch.Tensor:
    """PyTorch gives this mask only beside a result."""
    return torch.native_dropout(like, p, True)[1]


def _plain_mask(p: float, like: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(like).bernoulli_(1 - p)


@rule(Role.BOOKKEEPING, F.dropout)
def _dropout(
    site: Site, input: Variable, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Variable:
    if _keeps_all(site, p, training):
        return input
    # A mask depends on the array's layout and alignment.
    example = example_of(site.node.all_input_nodes[0])
    seen = traced_layout(example)
    is_dense = values.same_places(seen, values.dense(seen.dtype, seen.shape, seen.order))
    is_whole = is_dense and traced_value(example.storage_offset()) == 0
    require(site.has_fixed_options and p < 1 and is_whole and site.dtype.is_float, _REASON)
    like = values.dense(site.dtype, input.shape, seen.order)
    is_fused = site.device.type == "cuda" and not inplace
    draw = functools.partial(_fused_mask if is_fused else _plain_mask, p)
    layout = values.dense(boolean if is_fused else site.dtype, input.shape, seen.order)
    (mask,) = values.call_torch(draw, [values.Blank(like)], [layout], _REASON)
    mask.has_chosen_order = False
    site.effects.append(mask)
    return apply(site, operator.mul, input, apply(site, operator.mul, Variable(mask), 1 / (1 - p)))


@rule(Role.BOOKKEEPING, torch.empty, "new_empty", torch.empty_like)
def _empty(site: Site, *arguments: Any, size: Any = None, **options: Any) -> Variable:
    """Drop path draws its mask in one."""
    require(all(user.target == "bernoulli_" for user in site.node.users), "no rule knows it")
    if site.node.target is torch.empty_like:
        size = arguments[0].shape
    elif size is None:
        sizes = [each for each in arguments if not isinstance(each, Variable)]
        size = sizes if isinstance(sizes[0], int) else sizes[0]
    order = traced_layout(example_of(site.node)).order
    return Variable(values.Blank(values.dense(site.dtype, size, order)))


@rule(Role.BOOKKEEPING, "bernoulli_")
def _bernoulli(site: Site, input: Variable, p: float = 0.5) -> Variable:
    require(isinstance(p, int | float) and not input.requires_grad, "no rule knows this form")
    example, rank, device = example_of(site.node), input.ndim, site.device
    layout = values.dense(site.dtype, input.shape, traced_layout(example).order)
    dtype = example.dtype

    def draw(p: float, *sizes: int) -> torch.Tensor:
        mask = torch.empty_strided(sizes[:rank], sizes[rank:], dtype=dtype, device=device)
        return mask.bernoulli_(p)

    numbers = [*map(values.number, (p, *layout.shape, *layout.strides))]
    (mask,) = values.call_torch(draw, numbers, [layout], _REASON)
    site.effects.append(mask)
    return Variable(mask)
