"""A bounded cache, for values that take more than their key to make."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any


def recent_slots(most: int) -> Callable[[Hashable], list[Any]]:
    """Gives each key a list, which is empty at first. The least recently used list is dropped.

    `lru_cache` is written in C, so neither other threads nor Ctrl-C can catch it half updated.
    """
    return functools.lru_cache(most)(lambda key: [])
