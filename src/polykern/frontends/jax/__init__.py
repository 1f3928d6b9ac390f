"""Operators on JAX arrays, as primitives that XLA runs through its foreign function interface."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import concrete_or_error, get_opaque_trace_state
from jax.interpreters import batching

from polykern.core.errors import TracedError
from polykern.core.views import View
from polykern.frontends.jax import lowering, passing, primitives
from polykern.frontends.jax.sites import Site
from polykern.frontends.strided import dtype_of
from polykern.runtime import frontend, hooks
from polykern.runtime.batching import apply_rule
from polykern.runtime.frontend import Frontend
from polykern.runtime.keys import frozen_options, split_options
from polykern.runtime.operators import Operator

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


class JaxFrontend(Frontend):
    name = "JAX"
    has_addresses = False

    def call(self, op: Operator, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        kinds, sizes = split_options(options)
        kinds += self, jax.enable_x64.value
        given, arrays, numbers = list(arguments), [], []
        for position, argument in enumerate(arguments):
            if isinstance(argument, jax.Array):
                if not isinstance(argument.dtype, np.dtype):
                    argument = given[position] = _seeds_of_keys(op, position, argument)
                kinds += argument.ndim, argument.dtype
                sizes += argument.shape
                arrays.append(argument)
                continue
            number = given[position] = frontend.plain_scalar(argument)
            kinds.append(type(number))
            if number is not None:
                numbers.append(frontend.slot_value(op, number) if type(number) is int else number)
        try:
            site = op.calls.get(key := (tuple(kinds), tuple(sizes)))
        except TypeError:
            return self.call(op, arguments, frozen_options(op, options))
        is_eager = get_opaque_trace_state() == _EAGER
        if site is None:
            tally = op.families.get(key[0]) or passing.Tally()
            may_pass = is_eager and not hooks.active and tally.is_passing(key[1])
            if may_pass and passing.is_plain(arrays):
                return passing.run(op, given, options, tally)
            site = Site(op, self.describe(op, given), options)
            op.calls.keep(key, site, options.values())
            if is_eager:
                tally.sites, tally.keeps_dtypes = tally.sites + 1, site.keeps_dtypes
                op.families.keep(key[0], tally, options.values())
        if hooks.active:
            hooks.announce_call(op.choose(site.call, lowering.likely_target(op, arrays)))
        run = primitives.run if is_eager else primitives.bind
        return site.outputs(run(*arrays, site=site, numbers=site.numbers.pack(*numbers)))

    def owns(self, argument: object) -> bool:
        return isinstance(argument, jax.Array)

    def view(self, name: str, array: Any) -> View:
        """XLA gives a custom call its operands dense and in row-major order."""
        native = array.dtype
        if not isinstance(native, np.dtype) or jax.dtypes.itemsize_bits(native) % 8:
            raise TypeError(f"must hold plain data in whole bytes, got dtype {native}")
        if not all(isinstance(size, int) for size in array.shape):
            raise TypeError(f"must have a known shape, got {array.shape}")
        dense = View.dense(name, dtype_of(native), array.shape)
        return dense.restride(dense.shape, dense.strides)

    def device(self, array: Any) -> tuple[str, int]:
        """JAX places a computation itself, and refuses arrays that are on different devices."""
        return "jax", 0

    def address(self, array: Any) -> int:
        raise NotImplementedError("XLA decides where an array lies")

    def locate(self, op: Operator, arrays: Sequence[Any]) -> tuple[list[Any], list[int]]:
        return list(arrays), [fact for array in arrays for fact in (0, *array.shape, 0, 0, 0)]

    def recipe(self, view: View) -> Any:
        raise NotImplementedError("XLA allocates the results")

    @property
    def largest_integer(self) -> int:
        return int(np.iinfo(jax.dtypes.canonicalize_dtype(np.int64)).max)

    def from_host(self, array: np.ndarray[Any, Any], like: Any, *, wait: bool = True) -> Any:
        """Kernels get 64-bit tables and lists whole, even without x64."""
        with jax.enable_x64(True):
            return jnp.array(array)

    def to_host(self, array: Any) -> np.ndarray[Any, Any]:
        try:
            return np.asarray(concrete_or_error(None, array))
        except jax.errors.ConcretizationTypeError:
            raise TracedError(
                "the values of a traced array cannot be read, as under jax.jit or vmap; a call "
                "that checks its data needs check=False there, check_pvals belongs outside, and "
                "what decides a shape or a box must be Python numbers"
            ) from None

    def random_seed(self, like: Any) -> int:
        if get_opaque_trace_state() != _EAGER:
            raise TracedError(
                "under jax.jit or another transformation, a call needs a seed, or it would draw "
                "the same every time; pass seed=jax.random.key(...)"
            )
        return int.from_bytes(os.urandom(8), "little")


def _seeds_of_keys(op: Operator, position: int, keys: jax.Array) -> jax.Array:
    name = op.argument_name(position)
    convert: Any = functools.partial(_seed_of_key, op)
    for _ in keys.shape if name == "row_seeds" else ():
        convert = jax.vmap(convert)
    return convert(keys) if name in ("seed", "row_seeds") else keys


def _seed_of_key(op: Operator, key: jax.Array) -> jax.Array:
    """`jax.random.key(n)` is the seed n, unless its generator has keys of another size."""
    if key.shape:
        raise ValueError(
            f"{op.name}: seed must be one key, got shape {key.shape}; use jax.vmap, or row_seeds"
        )
    words = jax.random.key_data(key)
    return words if words.shape == (2,) else jax.random.bits(key, (2,), np.uint32)


def _map_operator(
    operands: Any, axes: Any, *, site: Site, numbers: bytes | None
) -> tuple[Any, list[int]]:
    """One call for all the examples if the operator's batching rule has one, and else a loop."""
    operands = primitives.whole_and_alike([*map(jnp.asarray, operands)])
    if numbers is not None:
        arguments = site.arguments(zip(site.arrays, operands, strict=True), numbers)
        axis_of = dict(zip(site.arrays, axes, strict=True))
        mapped = [axis_of.get(at) for at in range(len(arguments))]
        outputs = apply_rule(site.op, jnp, FRONTEND, arguments, mapped, site.options, site.call)
        if outputs is not None:
            return jax.tree.leaves(outputs), [0] * len(site.results)
    if numbers and all(map(_is_only_mapped, operands)):  # so that new numbers compile nothing
        operands, axes, numbers = [*operands, lowering.words(numbers)], [*axes, None], None
    return primitives.loop(site, tuple(axes), numbers)(*operands), [0] * len(site.results)


def _is_only_mapped(array: Any) -> bool:
    """Whether no other transformation, which may need a call's numbers, has a hold on it."""
    while isinstance(array, jax.core.Tracer) and hasattr(array, "batch_dim"):
        array = array.val
    return not isinstance(array, jax.core.Tracer)


batching.primitive_batchers[primitives.operator_p] = _map_operator

FRONTEND = JaxFrontend()
