"""Arithmetic, activations, comparisons and casts, with PyTorch's values and slopes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from polykern import lang
from polykern.core.dtypes import DType, as_dtype, boolean
from polykern.ops.stages.activations import NAMED
from polykern.torch.compiling import values, variables
from polykern.torch.compiling.examples import example_of, tensors_of
from polykern.torch.compiling.rules.table import Role, Site, require, rule
from polykern.torch.compiling.variables import Variable

kl: Any = lang  # its functions take elements while they are being recorded
Operand = Variable | float

fusible = functools.partial(rule, Role.FUSIBLE)


def apply(site: Site, function: Callable[..., Any], *operands: Operand) -> Variable:
    require(site.dtype.is_float, "its result is not a float")
    require(all(isinstance(each, Variable | int | float) for each in operands), "not real")
    return variables.compute(function, *map(_as_number, operands), dtype=site.dtype)


def _as_number(operand: Operand) -> Operand:
    """Formulas read bools as conditions, but arithmetic takes them for 0 and 1."""
    if isinstance(operand, Variable) and operand.dtype is boolean:
        return Variable(values.compute(_one_or_zero, operand.value))
    return operand


def _one_or_zero(condition: Any) -> Any:
    return kl.where(condition, 1.0, 0.0)


def _of_one_tensor(function: Callable[[Any], Any]) -> Callable[..., Variable]:
    return lambda site, input, inplace=False: apply(site, function, input)


for _name in ("silu", "hardswish", "hardsigmoid", "sigmoid", "tanh", "mish"):
    fusible(_name)(_of_one_tensor(NAMED[_name]))
for _name in "exp exp2 expm1 log log2 log1p sqrt rsqrt erf sin cos".split():  # noqa: SIM905
    fusible(_name)(_of_one_tensor(getattr(kl, _name)))
fusible("abs", operator.abs)(_of_one_tensor(kl.abs))
fusible("neg", operator.neg)(_of_one_tensor(operator.neg))
fusible("square")(_of_one_tensor(lambda x: x * x))
fusible("reciprocal")(_of_one_tensor(lambda x: 1 / x))


def _scaled(site: Site, x: Operand, factor: float) -> Operand:
    if factor == 1:
        return x
    return apply(site, operator.mul, x, factor) if isinstance(x, Variable) else x * factor


def counted_in(node: torch.fx.Node) -> list[Any]:
    """The counter that a node adds a number to, if it does."""
    counter, step = (*node.args, None, None)[:2]
    if node.target not in ("add_", operator.iadd) or node.users or type(step) is not int:
        return []
    example = example_of(counter) if isinstance(counter, torch.fx.Node) else None
    is_counter = isinstance(example, torch.Tensor) and example.dtype is torch.int64
    return [counter] if is_counter and example.ndim == 0 and not node.kwargs else []  # type: ignore[union-attr]


@fusible("add", operator.add, operator.iadd, writes=counted_in)
def _add(site: Site, input: Any, other: Any, *, alpha: float = 1) -> Variable:
    if not counted_in(site.node):
        return apply(site, operator.add, input, _scaled(site, other, alpha))
    counter, step = input.value, values.number(other)
    formula = values.formula_of(operator.add, (counter.dtype, step.dtype))
    total = values.mapped(formula, [counter, step], counter.layout)
    site.effects.append(values.Write(counter.layout, (total, counter), is_counted=True))
    return Variable(total)


@fusible("sub", "subtract", operator.sub, operator.isub)
def _subtract(site: Site, input: Operand, other: Operand, *, alpha: float = 1) -> Variable:
    return apply(site, operator.sub, input, _scaled(site, other, alpha))


@fusible("mul", "multiply", operator.mul, operator.imul)
def _multiply(site: Site, input: Operand, other: Operand) -> Variable:
    return apply(site, operator.mul, input, other)


@fusible("div", "divide", "true_divide", operator.truediv, operator.itruediv)
def _divide(site: Site, input: Operand, other: Operand, *, rounding_mode: Any = None) -> Variable:
    require(rounding_mode is None, "it rounds")
    return apply(site, operator.truediv, input, other)


@fusible("addcmul")
def _add_product(
    site: Site, input: Variable, tensor1: Variable, tensor2: Variable, *, value: float = 1
) -> Variable:
    return apply(site, kl.fma, _scaled(site, tensor1, value), tensor2, input)


@functools.cache
def _raising_to(exponent: float) -> Callable[[Any], Any]:
    return lambda x: x**exponent


@fusible("pow", operator.pow, operator.ipow)
def _power(site: Site, input: Variable, exponent: Any) -> Variable:
    is_fixed = not isinstance([*site.node.args, *site.node.kwargs.values()][1], torch.fx.Node)
    require(is_fixed, "its exponent is not a constant")
    return apply(site, _raising_to(exponent), input)


@fusible("gelu")
def _gelu(site: Site, input: Variable, approximate: str = "none") -> Variable:
    return apply(site, NAMED["gelu" if approximate == "none" else "gelu_tanh"], input)


def _at_least_zero(x: Any) -> Any:
    return kl.where(x < 0, 0, x)


def _from_zero_to_six(x: Any) -> Any:
    positive = _at_least_zero(x)
    return kl.where(positive > 6, 6, positive)


def _needs_no_slope(site: Site, x: Variable) -> bool:
    """Then a CPU takes one instruction for each bound, where the slope at a corner takes two."""
    return site.target.model == "simd" and not x.requires_grad


@fusible("relu")
def _relu(site: Site, input: Variable, inplace: bool = False) -> Variable:
    return apply(site, _at_least_zero if _needs_no_slope(site, input) else NAMED["relu"], input)


@fusible("relu6")
def _relu6(site: Site, input: Variable, inplace: bool = False) -> Variable:
    return apply(site, _from_zero_to_six if _needs_no_slope(site, input) else NAMED["relu6"], input)


def _limited(x: Any, low: Any, high: Any) -> Any:
    return kl.where(x <= low, low, kl.where(x >= high, high, x))


@fusible("hardtanh")
def _hardtanh(
    site: Site, input: Variable, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Variable:
    if (min_val, max_val) == (0, 6):
        return _relu6(site, input)
    return apply(site, _limited, input, min_val, max_val)


@torch.inference_mode(False)
def _clamp_has_slope_at_bounds() -> bool:
    """Releases of PyTorch differ in this."""
    x = torch.zeros((), device="cpu", requires_grad=True)
    return bool(torch.autograd.grad(x.clamp(min=0), x)[0])


_BELOW, _ABOVE = (
    (operator.lt, operator.gt) if _clamp_has_slope_at_bounds() else (operator.le, operator.ge)
)


def _at_least(x: Any, low: Any) -> Any:
    return kl.where(_BELOW(x, low), low, x)


def _at_most(x: Any, high: Any) -> Any:
    return kl.where(_ABOVE(x, high), high, x)


@fusible("clamp", "clip", "clamp_min")
def _clamp(site: Site, input: Variable, min: Any = None, max: Any = None) -> Variable:
    require(not isinstance(min, Variable) and not isinstance(max, Variable), "a bound is a tensor")
    for limit, bound in ((_at_least, min), (_at_most, max)):
        input = input if bound is None else apply(site, limit, input, bound)
    return input


fusible("clamp_max")(lambda site, input, max: _clamp(site, input, max=max))
fusible("maximum")(lambda site, input, other: apply(site, kl.maximum, input, other))
fusible("minimum")(lambda site, input, other: apply(site, kl.minimum, input, other))


def _leaky(x: Any, slope: Any) -> Any:
    return kl.where(x > 0, x, x * slope)


@fusible("leaky_relu")
def _leaky_relu(
    site: Site, input: Variable, negative_slope: float = 0.01, inplace: bool = False
) -> Variable:
    return apply(site, _leaky, input, negative_slope)


@fusible("prelu")
def _prelu(site: Site, input: Variable, weight: Variable) -> Variable:
    shape = [weight.value.size if axis == 1 else 1 for axis in range(input.ndim)]
    return apply(site, _leaky, input, variables.reshaped(weight, shape))


@fusible("elu")
def _elu(site: Site, input: Variable, alpha: float = 1.0, inplace: bool = False) -> Variable:
    require(site.has_fixed_options and alpha == 1, "alpha is not 1")
    return apply(site, NAMED["elu"], input)


@fusible("softplus")
def _softplus(site: Site, input: Variable, beta: float = 1, threshold: float = 20) -> Variable:
    require(
        site.has_fixed_options and (beta, threshold) == (1, 20),
        "beta or the threshold is not the default",
    )
    return apply(site, NAMED["softplus"], input)


def _gated(value: Any, gate: Any) -> Any:
    return value * kl.sigmoid(gate)


@fusible(F.glu)
def _glu(site: Site, input: Variable, dim: int = -1) -> Variable:
    axis, half = dim % input.ndim, input.shape[dim] // 2
    halves = (variables.sliced(input, axis, start, start + half) for start in (0, half))
    return apply(site, _gated, *halves)


@functools.cache
def _comparing(relation: Callable[[Any, Any], Any], dtype: DType) -> Callable[[Any, Any], Any]:
    """Fusion skips roundings, but a comparison must see the values that PyTorch would."""
    return lambda left, right: relation(left.to(dtype), right.to(dtype))


def _comparison(relation: Callable[[Any, Any], Any]) -> Callable[..., Variable]:
    def lower(site: Site, input: Operand, other: Operand) -> Variable:
        # A variable may be held in a wider dtype than PyTorch's.
        dtypes = {as_dtype(t.dtype) for n in site.node.all_input_nodes for t in tensors_of(n)}
        dtype = dtypes.pop()
        require(dtype.is_float and not dtypes, "it does not compare floats of one dtype")
        require(site.dtype is boolean, "it is in place")
        return variables.compute(_comparing(relation, dtype), input, other, dtype=boolean)

    return lower


for _relation in (operator.lt, operator.le, operator.gt, operator.ge):
    fusible(_relation.__name__, _relation)(_comparison(_relation))


@fusible(torch.where)
def _choose(site: Site, condition: Variable, input: Operand, other: Operand) -> Variable:
    require(site.dtype.is_float and condition.dtype is boolean, "it does not choose among floats")
    operands = condition, _as_number(input), _as_number(other)
    return variables.compute(kl.where, *operands, dtype=site.dtype)


fusible("masked_fill")(lambda site, input, mask, value: _choose(site, mask, value, input))


@functools.cache
def _rounding_to(dtype: DType) -> Callable[[Any], Any]:
    return lambda x: x.to(dtype)


@fusible("clone")
def _clone(site: Site, input: Variable, *, memory_format: Any = None) -> Variable:
    copy = apply(site, _rounding_to(site.dtype), input)
    if isinstance(values.base_of(input.value), values.Input):
        # The caller may overwrite the original, so a backward pass must not recompute from it.
        assert isinstance(copy.value, values.Map)
        copy.value.is_opaque = True
    return copy


@rule(Role.BOOKKEEPING, "to", "type", "type_as", "float", "double", "half", "bfloat16")
def _convert(site: Site, input: Variable, *arguments: Any, **options: Any) -> Variable:
    if example_of(site.node) is example_of(site.node.args[0]):  # type: ignore[arg-type]
        return input
    if options.get("copy"):
        return _clone(site, input)
    return apply(site, _rounding_to(site.dtype), input)
