"""Calls whose kernels tell the host something, such as which rows are bad."""

from __future__ import annotations

from polykern.core.views import View
from polykern.runtime.operators import Call

QUICK_BYTES = 4096
"""A longer report is always an ordinary array."""


class ReportingCall(Call):
    """One output, `report`, is only for `Frontend.read_bytes`.

    It holds integers that are not negative, and each is written exactly once. A front end may
    return something other than an array for it, which lets the host wait for those writes alone.
    That must be read before the thread makes another such call.
    """

    is_reporting = True
    report: View | None
