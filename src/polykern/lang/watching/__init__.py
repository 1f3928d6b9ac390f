"""Noticing that a traced function would now read other Python values than it did."""

from polykern.lang.watching.values import SIMPLE, is_constant, is_own_module
from polykern.lang.watching.walk import Watch, watch

__all__ = ["SIMPLE", "Watch", "is_constant", "is_own_module", "watch"]
