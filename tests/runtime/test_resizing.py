"""Calls whose sizes keep changing, which replay a tape in place of planning."""

import functools
import math
import operator
import random

import numpy as np
import pytest
import torch

import polykern as pk
from polykern import lang as kl
from polykern.core.integers import clamp, common_factor, lesser, size_class
from polykern.core.targets import CPU_TARGETS, cuda_target
from polykern.frontends.torch import FRONTEND
from polykern.frontends.torch.eager import shortcuts
from polykern.runtime import backend, calls, hooks
from polykern.runtime.loose_tapes import LooseTape
from polykern.runtime.preparing import plan_call
from polykern.runtime.resizing import CALLS_TO_RECUR
from polykern.runtime.tapes import Tape
from tests.support.processes import seeds

GRID = [(a, b) for a in range(-9, 26) for b in range(-4, 9)]


@pytest.fixture(autouse=True)
def _afresh():
    calls.forget_calls()
    yield
    calls.forget_calls()


def outcome(function, inputs):
    try:
        return repr(function(*inputs))
    except (ArithmeticError, ValueError):
        return "an error"


def served(function, inputs, grid, make=Tape):
    """How many of the grid a tape of these inputs serves. It must agree on each."""
    tape = make(inputs, [True] * len(inputs))
    replay = tape.close([function(*tape.inputs)])
    alike = [other for other in grid if all(other[at] == inputs[at] for at in replay.fixed)]
    found = {other: replay.function(other) for other in alike}
    assert found[inputs] is not None
    for other, results in found.items():
        assert results is None or repr(results[0]) == outcome(function, other), (inputs, other)
    return sum(results is not None for results in found.values())


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: max(1, min(-(-a // 4), b)) * 1 + 0,
        lambda a, b: (0 - a, 1 // (abs(b) + 1), -7 % (a or 3), a - -2 * b, divmod(a, 5)),
        lambda a, b: [math.gcd(4, a % 4), b, 1 << (a + 20).bit_length()],
        lambda a, b: ({0: "none"}.get(a % 2), b * 1.5, b != None, a * (b > 2)),  # noqa: E711
        lambda a, b: (math.ceil(a / 3), round(b * 0.5), int(a / 8), -(b * 0.0), isinstance(a, int)),
        lambda a, b: (f"{a // 9:02}", np.arange(a // 9).tolist(), int(np.minimum(a // 9, 1)), b),
        lambda a, b: (size_class(abs(a) + 1), a * b),
    ],
)
def test_a_replay_agrees_or_declines(function):
    assert all(served(function, inputs, GRID) > 1 for inputs in GRID[9::29])


STEPS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max),
    lambda a, b: lesser(a, b) + 0,
    lambda a, b: clamp(a, 1, b) + 0,
    lambda a, b: common_factor(12, math.floor(a)),
    *(operator.truediv, operator.lt, operator.le, operator.eq, operator.ne),
    lambda a, b: int(a),
    lambda a, b: 3 << math.floor(a) % 9,
    lambda a, b: math.floor(a),
    lambda a, b: abs(a) if b else -a,
    lambda a, b: math.ceil(a).bit_length(),
]


def random_program(seed, steps=STEPS):
    def program(*inputs):
        rng, values = random.Random(seed), [*inputs]
        for _ in range(rng.randrange(3, 12)):
            pair = [rng.choice(values), rng.choice([rng.choice(values), rng.randrange(-3, 9)])]
            values.append(rng.choice(steps)(*rng.sample(pair, 2)))
        return values[-2:]

    return program


def test_random_arithmetic_is_replayed_exactly_or_not_at_all():
    total = 0
    for seed in seeds(300, 20_000):
        program, rng = random_program(seed), random.Random(seed)
        grid = rng.sample(GRID, 60)
        if outcome(program, grid[0]) != "an error":
            total += served(program, grid[0], grid)
    assert total > 2000


def test_sizes_that_must_agree_are_replayed_exactly_or_not_at_all():
    """As a dense array's strides do, some inputs equal products of others."""
    grid = [(a, b, c) for a in range(-2, 5) for b in range(-2, 5) for c in (a * b, 3 * a, b, 7)]
    steps = [*STEPS, *[operator.add, operator.sub, operator.mul, operator.le] * 3]

    def program(seed, a, b, c):
        return [c == a * b, 3 * a == c, b == c, *random_program(seed, steps)(a, b, c)]

    total = 0
    for seed in seeds(200, 20_000):
        own, inputs = functools.partial(program, seed), random.Random(seed).choice(grid)
        if outcome(own, inputs) != "an error":
            total += served(own, inputs, grid)
    assert total > 1000


def test_a_replay_skips_what_the_algebra_settles():
    tape = Tape([6, 18], [True, True])
    width, pitch = tape.inputs
    assert pitch == 3 * width > 0
    assert 4 * (pitch * 9 + (width - 1) * 3 + 2 + 1) == 120 * width
    replay = tape.close((-(0 - pitch) // 3,)).function
    assert [replay(sizes) for sizes in ([7, 21], [7, 22], [0, 0])] == [(7,), None, None]
    assert not {9, 120} & {*replay.__code__.co_consts}


def test_a_loose_tape_replays_products_and_quotients_exactly_or_not_at_all():
    steps, total = [*STEPS[:9], *STEPS[10:], *[operator.mul, operator.floordiv] * 5], 0
    for seed in seeds(300, 20_000):
        program, rng = random_program(seed, steps), random.Random(seed)
        grid = rng.sample(GRID, 60)
        if outcome(program, grid[0]) != "an error":
            total += served(program, grid[0], grid, functools.partial(LooseTape, typical=grid[1]))
    assert total > 2000


def test_a_loose_tape_puts_no_condition_on_a_choice_or_on_equal_products():
    tape = LooseTape([8, 12], [True, True], [20, 30])
    n, m = tape.inputs
    assert 6 * n * m == m * 2 * (n * 3) > m and (6 * n * m) % (2 * m) == 0
    assert (size_class(n * m), common_factor(16, n), common_factor(16, 4 * n + 24 * m)) == (
        768,
        1,
        4,
    )
    assert tape.replaying((6 * n * m // (2 * m),))([1001, 7]) == (3003,)


def test_a_taped_number_that_a_cache_kept_is_only_its_value():
    same = functools.cache(lambda n: n)
    first, second = Tape([5], [True]), Tape([7], [True])
    assert first.close(same(first.inputs[0])).fixed == (0,)
    assert type(same(5) + 1) is int
    assert second.close(same(5) * second.inputs[0]).function([8]) == 40


class _Listing(backend.Backend):
    """Its runners list their launches, with every parameter."""

    def __init__(self, target):
        self.target = target

    def bind(self, steps, memory):
        def run(values, stream):
            for function, tasks, places, numbers in steps:
                stream.append((function, tasks, [values[at] for at in places] + numbers))

        return run

    def bind_any_size(self, steps):
        def run(values, stream, sizes):
            for step, (tasks, *numbers) in zip(steps, sizes, strict=True):
                self.bind([step._replace(tasks=tasks, numbers=numbers)], None)(values, stream)

        return run


def empty(*shape, dtype=torch.float32, last=False):
    order = torch.channels_last if last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, memory_format=order)


def _convolution(n, m, taps, **how):
    x = empty(2, 32, *(n, m)[: len(taps)], **how)
    weight = empty(32, 1, *taps, dtype=x.dtype)
    pk.depthwise_conv(x, weight, padding="same")
    pk.depthwise_conv_backward(x, x, weight, padding="same")


def _repeat(n, m):
    counts, how = empty(n, dtype=torch.int64), {"check": False}
    pk.repeat_interleave(empty(2, n, 72), counts, 1, output_size=3 * n + m, **how)
    pk.repeat_interleave_grad(empty(2, 3 * n + m, 72), counts, 1, **how)


add = pk.elementwise(lambda x, y: x + y)
WORK = {
    "1-D": lambda n, m: _convolution(9 * n + m, 0, (31,)),
    "NCHW": lambda n, m: _convolution(n, m, (3, 3)),
    "NHWC": lambda n, m: _convolution(n, m, (5, 5), last=True, dtype=torch.bfloat16),
    "elementwise": lambda n, m: add.backward(empty(n, m), empty(n, m), empty(m)),
    "repeat": _repeat,
    "categorical": lambda n, m: pk.categorical(empty(n, 9 * m), seed=1, check=False),
    "to_tensor": lambda n, m: pk.to_tensor(empty(n, m, 3, dtype=torch.uint8)),
    "preprocess": lambda n, m: pk.preprocess(empty(2, 70, 90, 3, dtype=torch.uint8), (n, m)),
    "listed images": lambda n, m: pk.preprocess([empty(70, 90, 3, dtype=torch.uint8)], (n, m)),
}


@pytest.mark.parametrize("target", [CPU_TARGETS["avx2"], cuda_target(90)], ids=["cpu", "gpu"])
@pytest.mark.parametrize("name", WORK)
def test_a_replayed_plan_is_the_planners_own(monkeypatch, name, target):
    engine, replayed = _Listing(target), []

    def checked(prepared, arguments, values):
        if callable(prepared.declaration):
            template = prepared.declaration.func.__self__
            described, options = template.filled(*prepared.declaration.args)
            assert described == FRONTEND.describe(template.op, arguments)
            choose = functools.partial(template.op.choose, target=target)
            planned = plan_call(template.op, described, options, engine, choose)
            buffers = [*map(str, range(len(values + prepared.allocations + prepared.tables)))]
            prepared.run(buffers, found := [])
            engine.bind(planned.steps, None)(buffers, wanted := [])
            assert found == wanted
            assert prepared.allocations == [*map(FRONTEND.recipe, planned.allocated)]
            replayed.append(prepared)
        made = [
            torch.empty_strided(*layout, dtype=dtype) for *layout, dtype in prepared.allocations
        ]
        return prepared.select([*arguments, *made])

    monkeypatch.setattr(shortcuts, "add", lambda *_: None)
    monkeypatch.setattr(backend, "get", lambda *_: engine)
    monkeypatch.setattr("polykern.frontends.torch.eager.calls.launch", checked)
    for seed in seeds(24, 400):
        rng = random.Random(seed)
        sizes = [rng.randrange(49, 65) if seed < 24 else rng.randrange(5, 300) for _ in "nm"]
        for _ in range(1 if seed % 4 else CALLS_TO_RECUR):
            WORK[name](*sizes)
        calls.CALLS.empty()
    assert len(replayed) >= 8


@kl.kernel
def _scale_head(x, y, factor):
    for at in kl.each(y.shape[0]):
        y.store(at, x.load(at) * factor.to(x.dtype))


@pytest.fixture
def head():
    def declare(x, *, count, factor=1.0):
        if not isinstance(count, int) or not 0 <= count <= x.shape[0] or factor < 0:
            raise ValueError(f"head: got {count} and {factor}")
        return pk.Call(pk.View.dense("y", x.dtype, [count]), x=x, factor=factor)

    def plan(call, target):
        kernel = _scale_head(call.x, call.outputs, call.factor)
        return pk.Plan([pk.Launch.over(call.outputs.size, kernel, target)])

    def rule(backward, dy):
        call = backward.call
        return torch.cat([dy * call.factor, dy.new_zeros(call.x.shape[0] - len(dy))])

    op = pk.Operator(declare, listed=False)
    op.planner()(plan)
    op.gradient(saves=())(rule)
    return op


@pytest.fixture
def planned():
    found = []
    with hooks.observe_planning(lambda *call: found.append(call)):
        yield found


def test_a_user_s_operator_takes_new_sizes_and_numbers_without_planning(head, planned, device):
    for n in range(10, 40):
        x = torch.rand(n, device=device, requires_grad=True)
        y, wanted = head(x, count=n - 3, factor=n / 4), x[:-3] * (n / 4)
        torch.testing.assert_close(y, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, wanted)))
        steps = np.arange(2.0 * n)[::2]
        assert head(steps, count=n - 1).tolist() == steps[:-1].tolist()
    assert len(planned) <= 8
    for options in ({"count": 41}, {"count": -1}, {"count": 9, "factor": -2.0}):
        with pytest.raises(ValueError, match="head: got"):
            head(x, **{"count": 9, "factor": 2.0} | options)


def test_a_new_size_is_not_mistaken_for_another_kind_of_call(head, device):
    kinds = {
        "plain": lambda x: x,
        "wide": lambda x: x.double(),
        "negated": lambda x: x._neg_view(),
        "misaligned": lambda x: x[1:],
        "stepped": lambda x: x[::2],
        "tracked": lambda x: x.requires_grad_(),
    }
    for n in range(20, 40):
        for name, kind in kinds.items():
            x = kind(torch.rand(n, device=device))
            y = head(x, count=5, factor=2.0)
            assert torch.equal(y, x[:5] * 2) and y.requires_grad == x.requires_grad, name
    assert head.resizers
    assert head(torch.rand(41, device="meta"), count=5, factor=2.0).is_meta


def test_a_write_of_a_new_size_keeps_pytorch_s_rules(device):
    weight = torch.rand(4, 1, 3, device=device)
    for n in range(2, 12):
        x, state = torch.rand(n, 4, device=device), torch.rand(n, 4, 2, device=device)
        expected = torch.cat([state[..., 1:], x[..., None]], 2)
        assert pk.depthwise_conv_step(x, state, weight, inplace=True)[1] is state
        assert torch.equal(state, expected) and state._version == 1
    with torch.inference_mode():
        x, state = torch.rand(13, 4, device=device), torch.rand(13, 4, 2, device=device)
    with pytest.raises(RuntimeError, match="inference tensor"):
        pk.depthwise_conv_step(x.clone(), state, weight, inplace=True)
    state = torch.rand(14, 4, 2, device=device)
    with pytest.raises(ValueError, match="must not share memory"):
        pk.depthwise_conv_step(state[..., 0], state, weight, inplace=True)


def test_a_planner_that_treats_taped_sizes_differently_is_always_asked(head, planned):
    def odd(call, target):
        kernel = _scale_head(call.x, call.outputs, 2.0 if type(call.x.size) is int else 3.0)
        return pk.Plan([pk.Launch.over(call.outputs.size, kernel, target)])

    head.planner("cpu")(odd)
    assert {head(np.ones(n), count=2)[0] for n in range(3, 12)} == {2}
    assert len(planned) == 9


def test_changing_sizes_of_preprocessed_images_are_seldom_planned(planned):
    image = torch.randint(256, (40, 50, 3), dtype=torch.uint8)
    sizes = [(height, width) for height in range(52, 60) for width in range(66, 74)]
    found = [pk.preprocess([image], size, crop=size[0], dtype="uint8")[0] for size in sizes]
    assert len(planned) < 24
    for (height, width), result in zip(sizes, found, strict=True):
        expected = pk.resize(image, (height, width)).narrow(1, round((width - height) / 2), height)
        assert torch.equal(result.permute(1, 2, 0), expected)


def test_changing_counts_are_seldom_planned(device, planned):
    rng = np.random.default_rng(0)
    for _ in range(50):
        counts = torch.tensor(rng.integers(0, 8, rng.integers(300, 400)), device=device)
        x = torch.rand(len(counts), device=device, requires_grad=True)
        y = pk.repeat_interleave(x, counts)
        assert torch.equal(y, x.repeat_interleave(counts))
        assert y.untyped_storage().nbytes() == y.nbytes
        assert torch.equal(torch.autograd.grad(y, x, torch.ones_like(y))[0], counts.float())
        assert torch.equal(pk.repeats_to_index(counts), torch.repeat_interleave(counts))
    assert len(planned) < 40


def test_a_replay_keeps_the_checks():
    for total in range(20, 30):
        assert (
            len(pk.repeats_to_index(np.int32([total, 1]), output_size=total, check=False)) == total
        )
    assert pk.repeats_to_index(np.int32([0, 0]), output_size=0, check=False).shape == (0,)
    with pytest.raises(ValueError, match="an int32 index holds at most"):
        pk.repeats_to_index(np.int32([1, 1]), output_size=1 << 31, check=False)


def test_only_a_size_that_recurs_is_remembered(head):
    for count in (*range(2, 50), *[40] * CALLS_TO_RECUR):
        assert len(head(torch.ones(50), count=count)) == count
    assert len(head.calls) == len(head.shortcuts) == 4
