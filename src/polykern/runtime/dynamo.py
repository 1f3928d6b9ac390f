"""The way out for calls that torch.compile is reading as bytecode.

It must not read a look-up in one of our tables, or it would compile again whenever that grew.
"""

from __future__ import annotations

import sys
from typing import Any


def is_reading() -> bool:
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def call_unread(owner: Any, method: str, arguments: Any, named: dict[str, Any]) -> Any:
    """`owner.method(*arguments, **named)`, as one node of the graph."""
    # Only an import statement is carried out while being read, and this may be the first call.
    from polykern.frontends.torch.dynamo import call_as_node

    return call_as_node(owner, method, arguments, named)
