"""Cutting a graph into spans that the back end runs, and the nodes between them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

import torch
from torch.fx import Graph, Node

from polykern.core.dtypes import as_dtype
from polykern.frontends.torch import private
from polykern.torch.compiling import examples
from polykern.torch.compiling.examples import example_of, memory_in, operation_of, tensors_of
from polykern.torch.compiling.lowering import Exit, Span
from polykern.torch.compiling.matching import (
    is_call,
    is_view,
    match,
    role_of,
    takes_apart,
    writes_of,
)
from polykern.torch.compiling.rules.layers import is_depthwise
from polykern.torch.compiling.rules.table import Role

# These give the same elements whatever the memory order of their arguments, and never fail for it.
_INDIFFERENT = frozenset(
    [
        f"{kind}_pool{rank}d"
        for kind in ("max", "avg", "adaptive_avg", "adaptive_max")
        for rank in "123"
    ]
    + "interpolate pad cat concat chunk split getitem size getattr".split()  # noqa: SIM905
)
_READERS = frozenset({"scaled_dot_product_attention", "matmul", "bmm", "normalize", "softmax"})
_AUTOCAST = private.enter_autocast, private.exit_autocast
_LOOK_UPS = frozenset({"getitem", "index_select"})


def partition(graph: Graph) -> tuple[list[Span | Node], dict[Node, str]]:
    """Spans and nodes in the order that they run, and why PyTorch runs each of those nodes.

    A view that is used outside its span is taken again after it, so that it aliases as in eager
    PyTorch. Such a node, and a node that is no call, has no reason. But a part, such as attention's
    queries, leaves by itself if it is only read.
    """
    left = match(graph)
    stretches = list(_stretches(graph, left))
    inside = {node for stretch in stretches if isinstance(stretch, list) for node in stretch}
    repeated: set[Node] = set()
    exits: set[Node] = set()
    ordered: set[Node] = set()  # those whose memory order could be told
    for stretch in reversed(stretches):
        members = set(stretch) if isinstance(stretch, list) else {stretch}
        for node in reversed(stretch if isinstance(stretch, list) else [stretch]):
            outer = [user for user in node.users if user not in members or user in repeated]
            in_pytorch = (user for user in outer if user not in inside or user in repeated)
            if any(operation_of(u) not in _INDIFFERENT or u in ordered for u in in_pytorch):
                ordered.add(node)
            if outer and node in inside:
                is_tuple = tensors_of(node) and not isinstance(example_of(node), torch.Tensor)
                is_alias = is_view(node) and not (
                    _is_part_with_gradient(node, members)
                    and all(_only_reads(user, inside, repeated) for user in outer)
                )
                (repeated if is_tuple or is_alias else exits).add(node)

    pieces: list[Span | Node] = []
    for stretch in stretches:
        if isinstance(stretch, Node):
            pieces.append(stretch)
            continue
        members = set(stretch)
        inputs = {each: None for n in stretch for each in n.all_input_nodes if each not in members}
        leaving = [_exit(node, node in ordered) for node in stretch if node in exits]
        pieces.append(
            Span(stretch, list(inputs), leaving, next(filter(None, map(_device, stretch))))
        )
        pieces += [node for node in stretch if node in repeated]
    return pieces, left


def _is_part_with_gradient(view: Node, span: Collection[Node]) -> bool:
    """Autograd would put the gradient of each such part in zeros, and add up those arrays."""
    whole = view
    while whole in span and is_view(whole):
        whole = whole.all_input_nodes[0]
    if whole not in span or not tensors_of(view)[0].requires_grad:
        return False
    own, all_of_it = (examples.traced_layout(tensors_of(each)[0]).size for each in (view, whole))
    return own < all_of_it


def _only_reads(user: Node, inside: Collection[Node], repeated: Collection[Node]) -> bool:
    """Whether it could not tell a view from a copy."""
    if user in inside:
        return user not in repeated
    return operation_of(user) in _READERS and not examples.written_in_place(user)


def _exit(node: Node, is_ordered: bool) -> Exit:
    example = example_of(node)
    if not isinstance(example, torch.Tensor):
        return Exit(node, None, None, isinstance(example, torch.Size))
    order = examples.traced_layout(example).order if is_ordered else None
    return Exit(node, as_dtype(example.dtype), order, is_part=is_view(node))


def _device(node: Node) -> torch.device | None:
    tensors = [tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)]
    return tensors[0].device if tensors else None


def _stretches(graph: Graph, left: dict[Node, str]) -> Iterator[list[Node] | Node]:
    """Adds to `left` the nodes that would gain nothing."""
    stretch: dict[Node, None] = {}
    device = None
    touched, written = set[object](), set[object]()
    for node in graph.nodes:
        if node.op in ("placeholder", "get_attr") or examples.reads_a_number(node):
            yield node  # needs nothing from the stretch, so need not end it
            continue
        if stretch and node.target in _AUTOCAST:
            stretch[node] = None
            continue
        reads = memory_in(node.all_input_nodes)
        is_taken = is_call(node) and node not in left
        writes = memory_in(writes_of(node)) if is_taken else set()
        # Values are lazy, so a buffer that one node updates may have no other reader in its span.
        clashes = reads & written or writes & touched or _device(node) not in (None, device)
        if not (is_taken or clashes) and (views := _needed_to_go_first(node, stretch)) is not None:
            stretch = {each: None for each in stretch if each not in views}
            yield from (*views, node)
            continue
        if stretch and (clashes or not is_taken):
            yield from _settled(list(stretch), left)
            stretch, touched, written = {}, set(), set()
        if is_taken and takes_apart(node) and node.args[0] not in stretch:
            yield from _settled(list(stretch), left)
            stretch, touched, written, is_taken = {}, set(), set(), False
        if is_taken:
            stretch[node], device = None, _device(node) or device
            touched |= reads
            written |= writes
        else:
            yield node


def _needed_to_go_first(node: Node, stretch: Collection[Node]) -> list[Node] | None:
    """A look-up in a table, such as attention's biases, need not cut a stretch that it ignores.

    Gives the stretch's views that it reads, or None if it must keep its place.
    """
    if not is_call(node) or operation_of(node) not in _LOOK_UPS or node.kwargs:
        return None
    views = [each for each in node.all_input_nodes if each in stretch]
    are_views = all(is_view(each) and torch.is_tensor(example_of(each)) for each in views)
    is_free = not any(source in stretch for each in views for source in each.all_input_nodes)
    return views if are_views and is_free else None


def _settled(nodes: Sequence[Node], left: dict[Node, str]) -> Iterator[list[Node] | Node]:
    """A span knows its dtypes, so autocast may be switched ahead of it."""
    stretch = [node for node in nodes if node.target not in _AUTOCAST]
    roles = [role for node in stretch if (role := role_of(node)) is not Role.BOOKKEEPING]
    overwritten = memory_in(each for node in stretch for each in examples.written_in_place(node))
    earlier = (each for node in stretch for each in node.all_input_nodes if each not in stretch)
    if (
        Role.KERNEL in roles
        or (Role.FUSIBLE in roles and len(roles) > 1)
        or any(is_depthwise(node) for node in stretch)
        # In PyTorch's hands it could overwrite what an earlier span has saved.
        or (roles and overwritten & memory_in(earlier))
    ):
        yield from (node for node in nodes if node.target in _AUTOCAST)
        yield stretch
        return
    for node in stretch:
        if role_of(node) is not Role.BOOKKEEPING or operation_of(node) == "dropout":
            left[node] = "it has no neighbour to be fused with"
    yield from nodes
