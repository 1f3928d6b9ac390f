"""Autotuning: opt-in, on memory of its own, and remembered on disk."""

import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl
from polykern.runtime import autotune, frontend
from tests.conftest import GPU, get_engine


@kl.kernel
def add_rounds(total: kl.Out, addend: kl.In, step: kl.f32, *, rounds: int):
    """Each plan leaves its own mark, so that a test can tell which one ran, and how often."""
    for at in kl.each(total.shape[0]):
        total.store(at, total.load(at) + addend.load(at) * step * float(rounds))


@pk.operator
def accumulate(total, step):
    return pk.Call(total, step=step)


@accumulate.planner()
def three_ways(call, target):
    size = call.outputs.size
    ones = pk.View.dense("ones", "float32", [size])

    def plan(rounds, **more):
        kernel = add_rounds(call.outputs, ones, call.step, rounds=rounds)
        return pk.Plan([pk.Launch.over(size, kernel, target)], [], {ones: np.ones(size)}, **more)

    return plan(1, alternatives=lambda: [plan(2), plan(3)])


@pytest.fixture(autouse=True)
def _fresh_start(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYKERN_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.delenv("POLYKERN_AUTOTUNE", raising=False)
    pk.set_autotune(None)
    yield
    pk.set_autotune(None)


@pytest.fixture
def times(monkeypatch):
    """Trials really run, but are said to have taken the next of these times."""
    told, measure = [], autotune._time

    def scripted(plans, *rest):
        measured = measure(plans, *rest)
        assert len(measured) == len(plans)
        assert min(measured) > 0
        return told.pop(0)

    monkeypatch.setattr(autotune, "_time", scripted)
    return told


def winner(size=5):
    return accumulate(np.zeros(size, np.float32), 1.0)[0]


def test_it_is_off_unless_asked_for(times, monkeypatch):
    times.append([3.0, 1.0, 2.0])
    assert winner() == 1
    monkeypatch.setenv("POLYKERN_AUTOTUNE", "1")
    pk.set_autotune(False)
    assert winner() == 1
    pk.set_autotune(None)
    assert winner() == 2


@pytest.mark.parametrize("name", ["cpu", "torch", GPU])
def test_trials_leave_the_callers_arrays_alone(times, name):
    pk.set_autotune(True)
    times.append([3.0, 2.0, 1.0])
    total = np.arange(40, dtype=np.float32)[::-2]
    expected = total + 3 * 0.5
    assert get_engine(name)(accumulate, total, 0.5).tolist() == expected.tolist()


def test_a_choice_is_kept_on_disk_for_its_own_shape(times):
    pk.set_autotune(True)
    times += [[3.0, 2.0, 1.0], [3.0, 1.0, 2.0]]
    assert [winner(5), winner(6)] == [3, 2]
    frontend.forget_calls()
    assert [winner(5), winner(6)] == [3, 2]
    pk.set_autotune(False)
    assert winner(5) == 1


def test_a_near_tie_goes_to_the_planners_own_choice(times):
    pk.set_autotune(True)
    times.append([1.0, 0.99, 0.98])
    assert winner() == 1


def test_the_setting_must_be_a_bool():
    with pytest.raises(TypeError, match="True, False or None"):
        pk.set_autotune("no")


@pytest.mark.gpu
def test_nothing_is_timed_during_graph_capture(times):
    import torch

    x, weight = torch.randn(4, 32, 14, 14, device="cuda"), torch.randn(32, 1, 3, 3, device="cuda")
    expected = pk.depthwise_conv(x, weight, padding=1)
    pk.set_autotune(True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = pk.depthwise_conv(x, weight, padding=1)  # a trial would find `times` empty
    graph.replay()
    assert torch.equal(y, expected)
