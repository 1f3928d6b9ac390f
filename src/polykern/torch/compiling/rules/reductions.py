"""Sums, means, variances and Euclidean norms: global pooling, GRN and norms written by hand."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F

from polykern import lang
from polykern.core.dtypes import compute_dtype
from polykern.torch.compiling import values, variables
from polykern.torch.compiling.rules.table import Role, Site, require, rule
from polykern.torch.compiling.values import Value
from polykern.torch.compiling.variables import Variable

kl: Any = lang  # its functions take elements while they are being recorded


def _axes(site: Site, x: Variable, dim: Any) -> list[int]:
    require(x.dtype.is_float and site.dtype.is_float, "it does not reduce floats")
    require(x.ndim, "it has no axis")
    listed = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return [axis % x.ndim for axis in listed]


def _kept(x: Variable, axes: list[int], keepdim: bool) -> Variable:
    return x if keepdim else variables.with_axes(x, [a for a in range(x.ndim) if a not in axes])


@rule(Role.FUSIBLE, "sum")
def _sum(
    site: Site, input: Variable, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Variable:
    axes = _axes(site, input, dim)
    return _kept(variables.total(input, axes, site.dtype, mean=False), axes, keepdim)


@rule(Role.FUSIBLE, "mean")
def _mean(
    site: Site, input: Variable, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Variable:
    axes = _axes(site, input, dim)
    return _kept(variables.total(input, axes, site.dtype, mean=True), axes, keepdim)


def _global_pooling(rank: int) -> Any:
    def lower(site: Site, input: Variable, output_size: Any) -> Variable:
        sizes = [output_size] if isinstance(output_size, int) else output_size
        is_global = all(size == 1 for size in sizes) and site.has_fixed_options
        require(is_global, "only global pooling is fused")
        return _mean(site, input, range(-rank, 0), keepdim=True)

    return lower


for _rank in (1, 2, 3):
    rule(Role.FUSIBLE, getattr(F, f"adaptive_avg_pool{_rank}d"))(_global_pooling(_rank))


def _deviation_slope(g: Any, x: Any, mean: Any, factor: Any) -> Any:
    return (x - mean) * (g * factor)


@rule(Role.FUSIBLE, "var")
def _variance(
    site: Site,
    input: Variable,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Variable:
    require(not isinstance(dim, bool), "no rule knows this form")
    axes, x = _axes(site, input, dim), input.value
    count = math.prod(x.shape[axis] for axis in axes)
    freedom = count - (int(unbiased) if correction is None else correction)
    share = 1 / freedom if freedom > 0 else math.inf
    mean, biased = (values.reduced(kind, x, axes) for kind in ("mean", "variance"))
    variance = values.compute(operator.mul, biased, count * share, dtype=site.dtype)

    def pullback(g: Value) -> list[Value]:
        return [values.compute(_deviation_slope, g, x, mean, 2 * share, like=x.layout)]

    return _kept(Variable(variance, [input], pullback), axes, keepdim)


def _square(x: Any) -> Any:
    return x * x


def _length_slope(g: Any, x: Any, length: Any) -> Any:
    return x * kl.where(length == 0, 0, g / length)


@rule(Role.FUSIBLE, "norm")
def _norm(
    site: Site, input: Variable, p: Any = "fro", dim: Any = None, keepdim: bool = False, **rest: Any
) -> Variable:
    require(p in (2, "fro") and site.has_fixed_options, "it is not the Euclidean norm")
    require(all(each is None for each in rest.values()), "no rule knows this form")
    axes, x = _axes(site, input, dim), input.value
    squares = values.compute(_square, x, dtype=compute_dtype(x.dtype))
    length = values.compute(kl.sqrt, values.reduced("sum", squares, axes))

    def pullback(g: Value) -> list[Value]:
        return [values.compute(_length_slope, g, x, length, like=x.layout)]

    return _kept(Variable(length, [input], pullback), axes, keepdim)


def _over_length(x: Any, length: Any, eps: Any) -> Any:
    return x * (1 / kl.where(length < eps, eps, length))


@rule(Role.FUSIBLE, F.normalize)
def _unit_length(
    site: Site, input: Variable, p: float = 2.0, dim: Any = 1, eps: float = 1e-12
) -> Variable:
    length = _norm(site, input, p, dim, keepdim=True)
    return variables.compute(_over_length, input, length, eps, dtype=site.dtype)


@rule(Role.FUSIBLE, torch.linalg.vector_norm)
def _vector_norm(
    site: Site, x: Variable, ord: Any = 2, dim: Any = None, keepdim: bool = False
) -> Variable:
    return _norm(site, x, ord, dim, keepdim)
