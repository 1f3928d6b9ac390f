"""The suite of random calls."""

import itertools

import pytest
import torch

from polykern.bench.cliffs import awkward, crews, trials
from polykern.bench.cliffs.draws import Draw
from polykern.bench.cliffs.kinds import KINDS
from polykern.bench.cliffs.trials import Trial
from polykern.bench.suites import cliffs
from polykern.bench.tables import BadSettingError, Settings, WrongResultError


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_a_seed_gives_one_call_whose_sizes_grow_by_steps(kind):
    call, again = (kind(Draw(3, "cpu", 1000)) for _ in range(2))
    assert call.label == again.label
    first, later = (call.arguments(step)[0] for step in (0, 5))
    assert torch.equal(first, again.arguments(0)[0])
    assert later.numel() > first.numel()


def timed_as(monkeypatch, times, error=None):
    def rows(tickets, progress):
        for at, (ours, peer, over_warm) in enumerate(times):
            figures = {"peer us": peer, "polykern us": ours, "speed-up": peer / ours}
            yield at, {"kind": "to_tensor", **figures, "new over warm": over_warm}
        if error:
            raise error

    monkeypatch.setattr(crews, "rows", rows)
    return cliffs.run(Settings("cpu", only="to_tensor"))


def test_calls_that_miss_the_target_come_first(monkeypatch):
    warm = [(10, 5, None), (100, 60, None), (30, 60, None), (90, 40, None)]
    worst, summary = timed_as(monkeypatch, [*warm, (50, 20, 3.0), (51, 60, 5.0)])
    assert [row["polykern us"] for row in worst.rows] == [90, 100, 51, 50, 10, 30]
    assert (summary.rows[0]["calls"], summary.rows[0]["misses"]) == ("6", "3")
    with pytest.raises(BadSettingError, match="--only must be one of depthwise_conv"):
        next(cliffs.run(Settings("cpu", only="training")))


def test_an_interrupted_run_gives_what_it_measured(monkeypatch):
    tables = timed_as(monkeypatch, [(10, 5, None)], KeyboardInterrupt)
    assert [len(next(tables).rows) for _ in range(2)] == [1, 1]
    with pytest.raises(KeyboardInterrupt):
        next(tables)


def test_a_call_that_its_peer_refuses_is_drawn_again(monkeypatch):
    def kind(draw):
        seed = draw.getstate()
        call = KINDS[-1](draw)
        refused.setdefault(seed, not refused)
        return (
            call._replace(peers={"PyTorch": lambda x, _: x.view(-1, 0)}) if refused[seed] else call
        )

    refused = {}
    monkeypatch.setattr(trials, "KINDS", [kind])
    assert trials.Ticket(True, 0, 0, "cpu", 1000).trial().row()["peer us"] > 0
    assert [*refused.values()] == [True, False]


def test_workers_time_each_call_once_and_pass_errors_on(monkeypatch):
    monkeypatch.setattr(crews, "available_cores", lambda: 2)
    monkeypatch.setattr(crews, "_TRIALS_OF_A_ROUND", 2)
    tickets = cliffs.tickets(Settings("cpu", quick=True, only="to_tensor"), 4)
    rows = crews.rows([*tickets, tickets[0]._replace(number=len(KINDS))], print)
    found = {at: row["call"] for at, row in itertools.islice(rows, 4)}
    assert found == {at: ticket.trial().row()["call"] for at, ticket in enumerate(tickets)}
    with pytest.raises(IndexError):
        next(rows)


@pytest.mark.parametrize("is_new", [False, True])
def test_a_call_is_checked_before_it_is_timed(is_new):
    call = next(k for k in KINDS if k.__name__ == "to_tensor")(Draw(0, "cpu", 1000))
    row = Trial("to_tensor", call, "NumPy", "cpu", is_new=is_new).row()
    assert (row["speed-up"] > 0, row["new over warm"] is not None) == (True, is_new)
    wrong = call._replace(ours=lambda x: call.ours(x) * 2)
    with pytest.raises(WrongResultError):
        Trial("to_tensor", wrong, "NumPy", "cpu", is_new=is_new)


def test_the_awkward_calls_have_their_peers():
    for each in awkward.CALLS:
        assert each.library in each.make(Draw(0, "cpu", 1000)).peers
