"""The two primitives that every operator becomes, and how JAX transforms them.

`operator_p` is a call. `tangent_p` is its derivative, which is linear in the tangents. An operator
has only a reverse rule, and that is the transpose of `tangent_p`; forward mode transposes it back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from polykern.frontends.jax import lowering
from polykern.frontends.jax.sites import Site
from polykern.runtime.operators import Backward

operator_p, tangent_p = Primitive("polykern"), Primitive("polykern_tangent")
operator_p.multiple_results = tangent_p.multiple_results = True


def bind(*arrays: Any, site: Site, numbers: bytes | None) -> list[Any]:
    """With None for `numbers`, the last array holds them."""
    return list(operator_p.bind(*whole_and_alike(arrays), site=site, numbers=numbers))


def whole_and_alike(arrays: Sequence[Any]) -> list[Any]:
    """Gathered, if their types say that they are sharded, and varying over the same manual axes.

    These steps are visible to JAX so that it transposes them: under shard_map, the gradient of a
    weight that all shards share is summed over them.
    """
    types = [jax.typeof(array) for array in arrays]
    varying = frozenset().union(*[each.manual_axis_type.varying for each in types])
    changed = []
    for array, its in zip(arrays, types, strict=True):
        if any(its.sharding.spec):
            array = jax.sharding.reshard(array, NamedSharding(its.sharding.mesh, PartitionSpec()))
        if lacking := varying - its.manual_axis_type.varying:
            array = jax.lax.pcast(array, tuple(sorted(lacking, key=str)), to="varying")
        changed.append(array)
    return changed


def _result_types(*operands: Any, site: Site, **_: Any) -> list[Any]:
    like = max(operands, key=lambda operand: not operand.sharding.mesh.empty)
    whole = NamedSharding(like.sharding.mesh, PartitionSpec())
    return [
        like.update(shape=view.shape, dtype=dtype, weak_type=False, sharding=whole)
        for view, dtype in zip(site.results, site.dtypes, strict=True)
    ]


def _tangent_types(*operands: Any, site: Site, **_: Any) -> list[Any]:
    return [*compress(_result_types(*operands, site=site), site.has_tangent)]


def run(*operands: Any, site: Site, numbers: bytes | None) -> Any:
    """An eager call. Its numbers become one more array, so that new ones compile nothing."""
    compiled = site.compiled.get(None) or site.keep(None, _compiled(site))
    with jax.disable_jit(False):
        return compiled(*operands, *[lowering.words(numbers)] if numbers else ())


def _compiled(site: Site) -> Callable[..., Any]:
    def call(*operands: Any) -> Any:
        return bind(*operands, site=site, numbers=None if site.scalars else b"")

    call.__name__ = call.__qualname__ = site.op.name
    # So that jax_debug_nans blames this call, and does not run it again in search of the culprit.
    call._apply_primitive = True  # type: ignore[attr-defined]
    return jax.jit(call)


def loop(site: Site, axes: tuple[int | None, ...], numbers: bytes | None) -> Callable[..., Any]:
    """Makes the call for each example. It is kept, since JAX compiles every loop that is new."""

    def each_example(*operands: Any) -> Any:
        def one(own: dict[int, Any]) -> Any:
            mixed = [own.get(at, operand) for at, operand in enumerate(operands)]
            return bind(*mixed, site=site, numbers=numbers)

        mapped = {at: axis for at, axis in enumerate(axes) if axis is not None}
        return jax.lax.map(one, {at: jnp.moveaxis(operands[at], mapped[at], 0) for at in mapped})

    key = axes, numbers
    return site.compiled.get(key) or site.keep(key, jax.jit(each_example))


def _refuse_platform(context: Any, *operands: Any, site: Site, **_: Any) -> Any:
    raise site.op.no_kernel(", ".join(context.platforms or context.module_context.platforms))


operator_p.def_abstract_eval(_result_types)
operator_p.def_impl(run)
mlir.register_lowering(operator_p, _refuse_platform)
for _kind in ("cpu", "cuda"):
    mlir.register_lowering(operator_p, functools.partial(lowering.lower, _kind), platform=_kind)


# In the derivative, `saved` and `moving` are the positions of the arguments that the gradient rule
# reads and of those that have tangents. The operands are the former's values, then the tangents.
# Saved outputs are numbered after the arguments.


def _differentiate(primals: Any, tangents: Any, *, site: Site, numbers: bytes) -> tuple[Any, Any]:
    results = operator_p.bind(*primals, site=site, numbers=numbers)
    live = {at: t for at, t in zip(site.arrays, tangents, strict=True) if type(t) is not ad.Zero}
    found = iter(())
    if any(site.has_tangent):
        values = site.saved(primals, results)
        saved, operands = tuple(values), (*values.values(), *live.values())
        found = iter(
            tangent_p.bind(*operands, site=site, numbers=numbers, saved=saved, moving=tuple(live))
        )
    return results, [
        next(found) if has_tangent else ad.Zero(jax.typeof(result).to_tangent_aval())
        for result, has_tangent in zip(results, site.has_tangent, strict=True)
    ]


def _pull_back(
    site: Site, numbers: bytes, saved: dict[int, Any], moving: dict[int, Any], cotangents: Any
) -> list[Any]:
    """Run the gradient rule. `moving` has the type of each argument whose gradient is wanted."""
    given, seeds = iter(cotangents), []
    for view, dtype, has_tangent in zip(site.results, site.dtypes, site.has_tangent, strict=True):
        seed = next(given) if has_tangent else ad.Zero(ShapedArray(view.shape, dtype))
        unused = type(seed) is ad.Zero and not site.op.zeros_for_unused
        seeds.append(None if unused else jnp.asarray(ad.instantiate_zeros(seed)))
    saved = {at: jnp.asarray(array) for at, array in saved.items()}
    arguments, spread = site.arguments(saved.items(), numbers), site.spread(seeds)
    outputs = tuple(saved.get(len(arguments) + number) for number in range(len(spread)))
    needed = tuple(at in moving for at in range(len(arguments)))
    backward = Backward(site.call, arguments, site.options, needed, outputs)
    gradients = site.op.gradients(backward, site.op.with_gradient(spread))
    return [_fitted(site, at, gradients[at], wanted) for at, wanted in moving.items()]


def _fitted(site: Site, position: int, gradient: Any, wanted: Any) -> Any:
    if gradient is None:
        return ad.Zero(wanted)
    site.op.check_gradient(position, gradient.shape, wanted.shape)
    return gradient.astype(wanted.dtype)


def _transpose_tangent(
    cotangents: Any, *operands: Any, site: Site, numbers: bytes, saved: Any, moving: Any
) -> list[Any]:
    tangents = dict(zip(moving, operands[len(saved) :], strict=True))
    wanted = {at: each.aval for at, each in tangents.items() if ad.is_undefined_primal(each)}
    values = dict(zip(saved, operands, strict=False))
    gradients = dict(
        zip(wanted, _pull_back(site, numbers, values, wanted, cotangents), strict=True)
    )
    return [None] * len(saved) + [gradients.get(at) for at in moving]


def _transpose(cotangents: Any, *operands: Any, site: Site, numbers: bytes) -> list[Any]:
    """A call that is linear in some arguments is its own derivative, at zero as anywhere else."""
    given = dict(zip(site.arrays, operands, strict=True))
    moving = {at: each for at, each in given.items() if ad.is_undefined_primal(each)}
    at_zero = [ad.zeros_like_aval(given[at].aval) if at in moving else given[at] for at in given]
    results = operator_p.bind(*at_zero, site=site, numbers=numbers) if site.op.saved_outputs else ()
    known = site.saved(at_zero, results)
    saved, values, floats = [*known], known.values(), [*compress(cotangents, site.has_tangent)]
    found = _transpose_tangent(
        floats, *values, *moving.values(), site=site, numbers=numbers, saved=saved, moving=[*moving]
    )
    gradients = dict(zip(moving, found[len(saved) :], strict=True))
    return [gradients.get(at) for at in site.arrays]


def _push_forward(*operands: Any, site: Site, numbers: bytes, saved: Any, moving: Any) -> Any:
    values, tangents = dict(zip(saved, operands, strict=False)), operands[len(saved) :]
    wanted = dict(zip(moving, map(jax.typeof, tangents), strict=True))

    def pull_back(*cotangents: Any) -> list[Any]:
        return [*map(ad.instantiate_zeros, _pull_back(site, numbers, values, wanted, cotangents))]

    zeros = map(ad.zeros_like_aval, _tangent_types(*map(jax.typeof, operands), site=site))
    return list(jax.vjp(pull_back, *zeros)[1]([*tangents]))


def _differentiate_tangent(primals: Any, tangents: Any, **parameters: Any) -> Any:
    live = {at: tangent for at, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}

    def push_forward(moving: dict[int, Any]) -> Any:
        return _push_forward(*[moving.get(at, x) for at, x in enumerate(primals)], **parameters)

    return jax.jvp(push_forward, [{at: primals[at] for at in live}], [live])


def _map_tangent(operands: Any, axes: Any, **parameters: Any) -> tuple[Any, list[int]]:
    results = jax.vmap(functools.partial(_push_forward, **parameters), tuple(axes))(*operands)
    return results, [0] * len(results)


ad.primitive_jvps[operator_p] = _differentiate
ad.primitive_transposes[operator_p] = _transpose
ad.primitive_jvps[tangent_p] = _differentiate_tangent
ad.primitive_transposes[tangent_p] = _transpose_tangent
batching.primitive_batchers[tangent_p] = _map_tangent
tangent_p.def_abstract_eval(_tangent_types)
tangent_p.def_impl(_push_forward)
mlir.register_lowering(tangent_p, mlir.lower_fun(_push_forward, multiple_results=True))
