"""The way out for calls that torch.compile is reading as bytecode.

It must not read a look-up in one of our tables, or it would compile again whenever that grew.
"""

from __future__ import annotations

import pkgutil
import sys
from typing import Any

_CALL_AS_NODE = "polykern.frontends.torch.graphs.dynamo:call_as_node"


def is_reading() -> bool:
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def __getattr__(name: str) -> Any:
    """`call_unread(owner, method, arguments, named)` makes a call as one node of the graph.

    It belongs to the front end, which may not be loaded yet. Dynamo cannot read importlib's
    functions, but it does run this one.
    """
    if name != "call_unread":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = pkgutil.resolve_name(_CALL_AS_NODE)
    return found
