"""The suite of random calls."""

import pytest
import torch

from polykern.bench.cliffs.draws import Draw
from polykern.bench.cliffs.kinds import KINDS
from polykern.bench.suites import cliffs
from polykern.bench.tables import BadSettingError, Settings, WrongResultError


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_a_seed_gives_one_call_whose_sizes_grow_by_steps(kind):
    call, again = (kind(Draw(3, "cpu", 1000)) for _ in range(2))
    assert call.label == again.label
    first, later = (call.arguments(step)[0] for step in (0, 5))
    assert torch.equal(first, again.arguments(0)[0])
    assert later.numel() > first.numel()


def test_calls_that_miss_the_target_come_first(monkeypatch):
    times = iter([(10, 5), (100, 60), (30, 60), (90, 40)])
    monkeypatch.setattr(cliffs, "_times", lambda *_, **__: next(times))
    worst, summary = cliffs.run(Settings("cpu", quick=True, only="to_tensor"))
    assert [row["polykern us"] for row in worst.rows] == [90, 100, 10, 30]
    assert (summary.rows[0]["calls"], summary.rows[0]["misses"]) == ("4", "2")
    with pytest.raises(BadSettingError, match="--only must be one of depthwise_conv"):
        next(cliffs.run(Settings("cpu", only="training")))


@pytest.mark.parametrize("is_new", [False, True])
def test_a_call_is_checked_before_it_is_timed(is_new):
    call = next(k for k in KINDS if k.__name__ == "to_tensor")(Draw(0, "cpu", 1000))
    assert min(cliffs._times(call, "NumPy", "cpu", is_new=is_new)) > 0
    wrong = call._replace(ours=lambda x: call.ours(x) * 2)
    with pytest.raises(WrongResultError):
        cliffs._times(wrong, "NumPy", "cpu", is_new=is_new)
