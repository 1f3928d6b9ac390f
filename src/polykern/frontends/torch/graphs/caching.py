"""Keeping graphs that call polykern, and no others, out of AOTAutograd's cache on disk.

That cache knows a node, but not its declaration or gradient rule, which may have been edited. It
passes over any graph whose top level calls a Python function.
"""

from __future__ import annotations

import torch

from polykern.frontends.torch import private


@torch.fx.has_side_effect
def _not_to_be_cached() -> None:
    pass


def exempt_current_graph() -> None:
    """Give such a call to the graph that dynamo is building, if it is running one of our nodes."""
    node = private.current_node()
    if node is None or torch.compiler.is_exporting():
        return
    graph = private.InstructionTranslator.current_tx().output.root_tracer.graph
    is_exempt = node.graph is graph and type(node.target) is type(_not_to_be_cached)
    if not is_exempt and not graph.find_nodes(op="call_function", target=_not_to_be_cached):
        graph.call_function(_not_to_be_cached)
