"""Checks that wait only for a kernel's report."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import polykern as pk
from polykern.frontends.torch.eager import mailboxes

pytestmark = pytest.mark.gpu


def _weights(rows, bad=None):
    weights = torch.ones(rows, 300, device="cuda")
    if bad is not None:
        weights[bad, 5] = -1
    return weights


@pytest.mark.parametrize("rows", [1, 4096, 4097])
@pytest.mark.parametrize("samples", [1, 2, 200])
def test_each_call_reads_its_own_report(rows, samples):
    good, bad = _weights(rows), _weights(rows, rows - 1)
    for _ in range(20):
        pk.categorical(good, samples)
        with pytest.raises(ValueError, match=rf"weights\[{rows - 1}, 5\]"):
            pk.categorical(bad, samples)


def test_a_report_behind_long_work_is_waited_for():
    counts = torch.tensor([255, 0, 65280], device="cuda")  # a total with all its low bits set
    pk.repeats_to_index(counts)
    torch.cuda._sleep(20_000_000)
    assert len(pk.repeats_to_index(counts)) == 65535


def test_an_interrupted_call_does_not_mislead_the_next(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    good, bad = _weights(2), _weights(2, 1)
    pk.categorical(good)
    torch.cuda._sleep(1_000_000)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(mailboxes.Mailbox, "read", interrupt)
        pk.categorical(bad)
    pk.categorical(good)


def test_threads_and_streams_have_their_own_reports():
    def totals(count):
        with torch.cuda.stream(torch.cuda.Stream()):
            counts = torch.full((100,), count, device="cuda")
            return {len(pk.repeats_to_index(counts)) for _ in range(200)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(totals, range(1, 5))) == [{100}, {200}, {300}, {400}]


def test_a_wrong_size_is_named_although_the_work_was_queued():
    x, counts = torch.ones(3, device="cuda"), torch.tensor([1, 2, 3], device="cuda")
    with pytest.raises(ValueError, match="which is 6, got 1099511627776"):
        pk.repeat_interleave(x, counts, output_size=1 << 40)
    with pytest.raises(ValueError, match=r"dy's length 3 \(they total 6\) at repeats\[2\]"):
        pk.repeat_interleave_grad(x, counts)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_an_error():
    counts = torch.tensor([1, 2], device="cuda")
    pk.repeats_to_index(counts)
    if (child := os.fork()) == 0:
        try:
            pk.repeats_to_index(counts)
        except RuntimeError as error:
            os._exit(int("forked" not in str(error)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert pk.repeats_to_index(counts).tolist() == [0, 1, 1]
