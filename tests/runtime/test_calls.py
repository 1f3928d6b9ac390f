"""What call sites remember is bounded, and keeps nothing of the user's alive."""

import gc
import weakref

import numpy as np
import pytest
import torch

import polykern as pk
from polykern.runtime import calls
from tests.support.torch_calls import scale_rows


def made():
    def declare(x, weight, *, owner=None):
        return scale_rows.declare(x, weight)

    op = pk.operator(declare)
    op.planner()(scale_rows._planners[0].plan)
    return op


def test_prepared_calls_are_bounded(monkeypatch):
    monkeypatch.setattr(calls.CALLS, "entries", 5)
    monkeypatch.setattr(calls.PLANS, "entries", 5)
    op = made()
    for name in "abcdefghijkl":
        op(np.ones((2, 2)), np.ones(2), owner=name)
        assert len(op.calls) <= 5 >= len(op.families)


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_neither_an_operator_nor_an_option_is_kept_alive(ones):
    lasting, passing, owner = made(), made(), torch.nn.Identity()
    for rows in (2, 3, 4, 5, 5, 5):
        passing(ones((rows, 2)), ones(2))
        lasting(ones((rows, 2)), ones(2), owner=(1, owner))
    references = weakref.ref(passing), weakref.ref(owner)
    del passing, owner
    gc.collect()
    assert [each() for each in references] == [None, None]
