"""Whole networks, for `polykern compare` and for the suites that time them."""
