"""Planning a call for JAX's devices, and writing it as one custom call of XLA."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from polykern.core.targets import Target
from polykern.core.views import View
from polykern.frontends.jax import programs
from polykern.frontends.jax.sites import Site
from polykern.frontends.strided import native_dtype
from polykern.ir.indirection import loading
from polykern.ir.printer import format_function
from polykern.runtime import backend, preparing
from polykern.runtime.backend import Backend, Step
from polykern.runtime.operators import Operator
from polykern.runtime.plans import Plan

_NUMBERS = "the numbers"

Bound = tuple[Step, list[tuple[str | None, int]]]
"""A step, and for each of its parameters the name of a buffer or None, and a number to add."""


def words(numbers: bytes) -> np.ndarray[Any, Any]:
    """A call's numbers as an operand. JAX would narrow 64-bit ones."""
    return np.frombuffer(numbers, np.uint32)


def likely_target(op: Operator, arrays: Sequence[Any]) -> Target:
    """That of the first array that is not traced, or else of JAX's default back end."""
    placed = (d for a in arrays if not isinstance(a, jax.core.Tracer) for d in a.devices())
    platform = next(placed, jax.local_devices()[0]).platform
    return _targets(_backends(op, "cuda" if platform == "gpu" else platform))[0]


def _backends(op: Operator, kind: str) -> dict[int, Backend]:
    """This process's devices, by number. JAX chooses among them only after lowering."""
    if not op.serves(kind):
        raise op.no_kernel(kind)
    if kind == "cpu":
        return {0: backend.get(kind)}
    numbers = [device.local_hardware_id for device in jax.local_devices(backend=kind)]
    return {number: backend.get(kind, number) for number in numbers}


def lower(kind: str, context: Any, *operands: Any, site: Site, numbers: bytes | None) -> Any:
    """With None for `numbers`, the last operand holds them."""
    devices = _backends(site.op, kind)
    for view in site.results:
        preparing.require_room(site.op, view, max(devices.values(), key=lambda e: e.memory_bytes))
    plans = {target: site.op.choose(site.call, target).plan for target in _targets(devices)}
    constants = {_NUMBERS: words(numbers)} if numbers else {}
    scratch: dict[str, int] = {}
    for target, plan in plans.items():
        scratch |= {_private(target, view): view.nbytes for view in plan.scratch}
        for view, data in plan.tables.items():
            table = np.array(data, view.dtype.numpy, order="C")
            constants[_private(target, view)] = table.reshape(-1).view(np.uint8)

    names = [site.op.argument_name(at) for at in site.arrays] + [_NUMBERS] * (numbers is None)
    names += [*constants, *[view.buffer for view in site.results], *scratch]
    bound = {target: _bind(site, plan, target) for target, plan in plans.items()}
    key = _key(names, bound)
    for number, engine in devices.items():
        launches = [_native(engine, each, names) for each in bound[engine.target]]
        programs.add(key, (kind, number), launches, context.module_context.module)

    outputs = [jax.core.ShapedArray(view.shape, native_dtype(view.dtype)) for view in site.results]
    extra_in = [jax.core.ShapedArray(array.shape, array.dtype) for array in constants.values()]
    extra_out = [jax.core.ShapedArray((size,), np.uint8) for size in scratch.values()]
    layouts = [view.order[::-1] for view in site.results] + [(0,)] * len(scratch)
    results = jax.ffi.ffi_lowering(programs.TARGET, result_layouts=layouts)(
        context.replace(avals_in=[*context.avals_in, *extra_in], avals_out=[*outputs, *extra_out]),
        *operands,
        *map(mlir.ir_constant, constants.values()),
        key=np.int64(key),
    )
    return [*map(_narrowed, results, site.dtypes)]


def _narrowed(result: Any, dtype: np.dtype[Any]) -> Any:
    wanted = mlir.ir.RankedTensorType.get(result.type.shape, mlir.dtype_to_ir_type(dtype))
    return result if result.type == wanted else stablehlo.convert(wanted, result)


def _targets(devices: dict[int, Backend]) -> list[Target]:
    return list(dict.fromkeys(engine.target for engine in devices.values()))


def _private(target: Target, view: View) -> str:
    """The name of a plan's scratch or table. Unlike GPUs in one machine each have their own."""
    return f"{view.buffer} of {target.name} x {target.processors}"


def _bind(site: Site, plan: Plan, target: Target) -> list[Bound]:
    steps = preparing.steps_of(site.op, site.described, site.results, plan, target)
    sources = [(site.op.argument_name(at), 0) for at in range(len(site.described))]
    for count, at in enumerate(site.scalars):
        sources[at] = _NUMBERS, 8 * count
    sources += [(view.buffer, 0) for view in site.results]
    sources += [(_private(target, view), 0) for view in (*plan.scratch, *plan.tables)]
    bound: list[Bound] = []
    for step in steps:
        fixed = struct.unpack(f"{len(step.numbers)}q", step.packing("")[2])
        parameters = [*[sources[at] for at in step.places], *[(None, value) for value in fixed]]
        stored = tuple(count for count, at in enumerate(step.places) if at in site.scalars)
        bound.append((step._replace(function=loading(step.function, stored)), parameters))
    return bound


def _key(names: Sequence[str], bound: dict[Target, list[Bound]]) -> int:
    """The same in every process, and different for programs that do different things."""
    digest = hashlib.sha256(repr(names).encode())
    for target, steps in bound.items():
        digest.update(f"{target.name} x {target.processors}".encode())
        for step, parameters in steps:
            digest.update(f"{format_function(step.function)}{step.tasks}{parameters}".encode())
    return int.from_bytes(digest.digest()[:8]) >> 1


def _native(engine: Any, bound: Bound, names: list[str]) -> programs.NativeLaunch:
    step, parameters = bound
    pairs = [
        (programs.NO_BUFFER if name is None else names.index(name), addend)
        for name, addend in parameters
    ]
    kernel = engine.entry(step.function)
    if engine.target.device == "cuda":
        function, fixed = engine.native_launch(kernel, step)
        return programs.NativeLaunch(function, fixed, pairs, kernel)
    return programs.NativeLaunch(kernel, step.tasks, pairs, kernel)
