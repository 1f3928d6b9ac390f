"""Checks a whole function before lowering, because LLVM ends the process on bad input."""

from __future__ import annotations

from polykern.core.dtypes import bf16, f16, f32
from polykern.core.errors import KernelError
from polykern.core.targets import MAX_THREADS, Target
from polykern.ir.nodes import Function, Node
from polykern.ir.operations import OPERATIONS, result_type


def verify(function: Function, target: Target) -> None:
    """Raise KernelError, naming the kernel's line, unless `target` can run `function`."""
    most_threads = MAX_THREADS if target.model == "simt" else 1
    if function.model != target.model or not 1 <= function.threads <= most_threads:
        raise KernelError(
            f"{function.name} is a {function.model} kernel of {function.threads} threads a task, "
            f"but {target.name} runs {target.model} kernels of 1 to {most_threads}"
        )
    _verify_region(function.body, set(function.params), "", target)
    most_bytes = max(target.local_bytes, target.most_local_bytes)
    if function.local_bytes > most_bytes:
        raise KernelError(
            f"{function.name} takes {function.local_bytes} bytes of local memory, "
            f"but {target.name} allows {most_bytes}"
        )


def _verify_region(region: list[Node], outer: set[Node], parent: str, target: Target) -> None:
    visible = set(outer)
    for node in region:
        try:
            _verify_node(node, visible, parent, target)
        except KernelError as error:
            raise KernelError(f"{node.location}: {error}") from None
        for inner in node.regions:
            _verify_region(inner, visible | {node}, node.op, target)
        if not node.regions:
            visible.add(node)


def _verify_node(node: Node, visible: set[Node], parent: str, target: Target) -> None:
    if not visible.issuperset(node.args):
        raise KernelError(f"{node.op} uses a value outside the block that made it")
    types = tuple(arg.type for arg in node.args)
    if result_type(node.op, types, node.attr, target.model) != node.type:
        raise KernelError(f"{node.op} does not yield {node.type}")
    if len(node.regions) != OPERATIONS[node.op].regions:
        raise KernelError(f"{node.op} has {len(node.regions)} regions")
    feature, is_shared = OPERATIONS[node.op].feature, OPERATIONS[node.op].model is None
    if feature and not (is_shared and target.model == "simd") and feature not in target.features:
        raise KernelError(f"{node.op} needs the feature {feature!r}, which {target.name} lacks")
    if node.op == "leave_unless" and parent != "repeat":
        raise KernelError("leave_unless must lie directly inside repeat")
    if node.op in ("load", "store") and target.model == "simt":
        size = node.attr.lanes * node.args[0].type.dtype.itemsize
        if node.attr.counted or size not in (1, 2, 4, 8, 16) or node.attr.alignment < size:
            raise KernelError("a GPU access is 1 to 16 bytes, aligned to its size, with no count")
    if node.op == "convert":
        pair = (node.args[0].type.dtype, node.type.dtype)
        # Widening bfloat16 is a shift, which every target has.
        for half in (f16, bf16):
            if half in pair and pair != (bf16, f32) and half.name not in target.features:
                raise KernelError(f"{target.name} has no instruction to convert {half}")
