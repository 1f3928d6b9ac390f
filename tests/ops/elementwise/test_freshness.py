"""A function computes with the Python values of the moment, and keeps none of them alive."""

import collections
import copy
import dataclasses
import enum
import functools
import gc
import io
import math
import os
import types
import weakref

import numpy as np
import pytest
import torch

import polykern as pk
from polykern import lang as kl
from polykern.runtime import hooks

X = np.ones(3, np.float32)
K = 2.0
SETTINGS = types.ModuleType("settings")
FAST, SLOW = object(), object()


def read_global():
    return K


def apply_to(function, x):
    return function(x)


def itself(value):
    return value


class Holder:
    shared = 2.0

    def __init__(self):
        self.k = 2.0

    @property
    def doubled(self):
        return 2 * self.k

    def scale(self, x):
        return x * self.k

    def __call__(self, x):
        return self.scale(x)

    def __float__(self):
        return float(self.k)


class Mode(enum.Enum):
    GLOBAL = 0

    def scale(self, x):
        return x * K


# Each gives a function that multiplies by 2, and a way to make it multiply by another number.


def of_global(body):
    return body, lambda k: globals().update(K=k)


def of_holder(make):
    holder = Holder()
    return make(holder), lambda k: setattr(holder, "k", k)


def of_item(table, key, make):
    return make(table), lambda k: table.__setitem__(key, k)


def of_cell():
    k = 2.0

    def change(new):
        nonlocal k
        k = new

    return lambda x: x * k, change


def of_default(attribute, pack, body):
    return body, lambda k: setattr(body, attribute, pack(k))


def of_helper():
    helpers = [lambda x: x * 2]
    changes = {2: helpers[0], 3: lambda x: x * 3}
    return lambda x: +helpers[0](x), lambda k: helpers.__setitem__(0, changes[k])


def of_training():
    module = torch.nn.Identity()
    return lambda x: x * (2 if module.training else 3), lambda k: module.train(k == 2)


def of_module():
    module = torch.nn.Linear(1, 1)
    module.k = 2

    def body(x):
        own = itself(module)
        return sum([x.to(x.dtype) * own.k for _ in range(1)])

    return body, lambda k: setattr(module, "k", k)


def of_sentinel():
    state = {"mode": FAST}

    def body(x):
        return x * (2 if state["mode"] is FAST else 3 if state["mode"] is SLOW else 0)

    return body, lambda k: state.update(mode=FAST if k == 2 else SLOW)


def of_late_attribute():
    space = types.SimpleNamespace()

    def body(x):
        try:
            return x * space.k
        except AttributeError:
            return x * 2

    return body, lambda k: setattr(space, "k", k)


def of_attribute(owner, name, body):
    setattr(owner, name, 2.0)
    return body, lambda k: setattr(owner, name, k)


def of_environment():
    def body(x):
        return x * float(os.environ.get("ELEMENTWISE_FACTOR", "2"))

    def change(k):
        os.environ["ELEMENTWISE_FACTOR"] = str(k)
        if k == 2:
            del os.environ["ELEMENTWISE_FACTOR"]

    return body, change


inner = pk.elementwise(lambda x: x * K)

WATCHED = {
    "global": lambda: of_global(lambda x: x * K),
    "helper's global": lambda: of_global(lambda x: x * read_global()),
    "comprehension": lambda: of_global(lambda x: sum([x * K for _ in range(1)])),
    "elementwise": lambda: of_global(lambda x: inner(x) + 0 * math.sqrt(np.exp(1))),
    "enum's method": lambda: of_global(lambda x: next(iter([Mode.GLOBAL])).scale(x)),
    "cell": of_cell,
    "attribute": lambda: of_holder(lambda h: lambda x: x * h.k),
    "property": lambda: of_holder(lambda h: lambda x: x * (h.doubled / 2)),
    "method": lambda: of_holder(lambda h: h.scale),
    "callable": lambda: of_holder(lambda h: h),
    "partial": lambda: of_holder(lambda h: functools.partial(Holder.scale, h)),
    "conversion": lambda: of_holder(lambda h: lambda x: x * float(h)),
    "handed on": lambda: of_holder(lambda h: lambda x: x * (lambda given: given.k)(h)),
    "either": lambda: of_holder(lambda h: lambda x: x * (h if K else SETTINGS).k),
    "in a list": lambda: of_holder(lambda h: lambda x, all=[h]: sum(x * a.k for a in all)),
    "callable handed on": lambda: of_holder(lambda h: lambda x: +apply_to(h, x)),
    "callable in a list": lambda: of_holder(lambda h: lambda x, at=0, all=[h]: all[at](x)),
    "callable mapped": lambda: of_holder(lambda h: lambda x: +sum(map(h, [x]))),
    "callable returned": lambda: of_holder(lambda h: lambda x: +itself(h)(x)),
    "callable chosen": lambda: of_holder(lambda h: lambda x: +(h if K else abs)(x)),
    "module handed on": of_module,
    "default object": lambda: of_holder(lambda h: lambda x, h=h: x * h.k),
    "class": lambda: of_attribute(Holder, "shared", lambda x: x * Holder().shared),
    "module": lambda: of_attribute(SETTINGS, "k", lambda x: x * SETTINGS.k),
    "item": lambda: of_item([2.0], 0, lambda t: lambda x: x * t[0]),
    "items": lambda: of_item([2.0], 0, lambda t: lambda x: x * sum(t)),
    "get": lambda: of_item({}, "k", lambda t: lambda x: x * t.get("k", 2)),
    "array's item": lambda: of_item(np.array([2.0]), 0, lambda t: lambda x: x * t[0]),
    "array": lambda: of_item(np.array([2.0]), 0, lambda t: lambda x: x * t.sum()),
    "default": lambda: of_default("__defaults__", lambda k: (k,), lambda x, k=2: x * k),
    "keyword": lambda: of_default("__kwdefaults__", lambda k: {"k": k}, lambda x, *, k=2: x * k),
    "helper": of_helper,
    "training": of_training,
    "sentinel": of_sentinel,
    "late attribute": of_late_attribute,
}
UNWATCHED = {
    "tensor": lambda: of_item(torch.tensor([2.0]), 0, lambda t: lambda x: x * t.item()),
    "getattr": lambda: of_holder(lambda h: lambda x: x * getattr(h, "k", 1)),
    "globals()": lambda: of_global(lambda x: x * globals()["K"]),
    "deque": lambda: of_item(collections.deque([2]), 0, lambda t: lambda x: x * sum(t)),
    "long list": lambda: of_item([2] + [0] * 20_000, 0, lambda t: lambda x: x * sum(t)),
    "environment": of_environment,
}


@pytest.fixture(autouse=True)
def _restore_global():
    yield
    globals().update(K=2.0)


@pytest.mark.parametrize("name", [*WATCHED, *UNWATCHED])
def test_every_way_of_reading_gives_the_present_value(name, monkeypatch):
    body, change = (WATCHED | UNWATCHED)[name]()
    function = pk.elementwise(body)
    assert function(X)[0] == function(X)[0] == 2
    for k in (3, 2):
        change(k)
        assert function(X)[0] == function(X, out=X.copy())[0] == k
        assert function(X.astype(np.float64))[0] == function.backward(X, X)[0][0] == k
    if name in WATCHED:
        function(X)
        monkeypatch.setattr("polykern.ops.elementwise.versions.record_function", None)
        assert function(X)[0] == 2


def test_equal_numbers_that_differ_are_told_apart():
    function, whole = pk.elementwise(lambda x: x * K), np.ones(1, np.int32)
    for k, dtype in ((0.0, np.float32), (-0.0, np.float32), (0, np.int32)):
        globals().update(K=k)
        assert (function(whole).dtype, np.signbit(function(whole)[0])) == (dtype, np.signbit(k))


def test_a_function_is_traced_once_though_it_counts_and_an_old_value_plans_nothing():
    traces, count = [], [0]

    @pk.elementwise
    def function(x):
        traces.append(x.dtype)
        count[0] += 1
        return x * K

    assert [function(X)[0] for _ in range(3)] == [2, 2, 2]
    assert len(traces) == count[0] == 1
    globals().update(K=3.0)
    function(X)
    compiled = []
    with hooks.observe_compiles(compiled.append):
        globals().update(K=2.0)
        assert function(X)[0] == 2
    assert not compiled


def test_a_float_that_keeps_changing_compiles_nothing():
    function, compiled = pk.elementwise(lambda x: x * K), []
    globals().update(K=0.1)
    function(X), function.backward(X, X)
    with hooks.observe_compiles(compiled.append):
        for k in (0.25, -7.0, 1024.0):
            globals().update(K=k)
            assert function(X)[0] == function.backward(X, X)[0][0] == k
    assert not compiled


@dataclasses.dataclass(frozen=True)
class Frozen:
    k: float


def test_an_object_passed_by_keyword_is_read_afresh_and_let_go():
    function, holder = pk.elementwise(lambda x, by: x * by.k), Holder()
    assert function(X, by=holder)[0] == 2
    holder.k = 3.0
    assert function(X, by=holder)[0] == function.backward(X, X, by=holder)[0][0] == 3
    assert [function(X, by=Frozen(k))[0] for k in (2, 3, 2)] == [2, 3, 2]
    assert function(X.astype(np.float64), by=Frozen(3))[0] == 3
    nested = pk.elementwise(lambda x, by: x * by[0].k * by[1])
    assert nested(X, by=(holder, 2))[0] == 6
    alive = weakref.ref(holder)
    del holder
    assert alive() is None


def convolve(function, x):
    return pk.depthwise_conv(x[None, None], torch.ones(1, 1, 1), activation=function)[0, 0]


def step(function, x):
    state, weight = torch.zeros(3, 1, 0), torch.ones(1, 1, 1)
    return pk.depthwise_conv_step(x[:, None], state, weight, activation=function)[0][:, 0]


def plainly(function, x):
    return function(x)


@pytest.mark.parametrize("apply", [plainly, convolve, step])
def test_a_gradient_belongs_to_the_value_that_its_call_used(apply):
    function, x = pk.elementwise(lambda x: x * K), torch.ones(3, requires_grad=True)
    first = apply(function, x)
    globals().update(K=3.0)
    second = apply(function, x)
    for y, k in ((first, 2), (second, 3)):
        assert y[0] == torch.autograd.grad(y.sum(), x)[0][0] == k


class Model(torch.nn.Module):
    def __init__(self, apply):
        super().__init__()
        self.k, self.steps, self.run = 2.0, {"seen": 0}, apply
        self.function = pk.elementwise(lambda x: x * (self.k + 0 * len(self.steps)))

    def forward(self, x):
        return self.run(self.function, x)


@pytest.mark.parametrize("apply", [plainly, convolve])
def test_a_compiled_model_follows_and_compiles_only_for_a_new_formula(apply):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    model, x = Model(apply), torch.ones(3, requires_grad=True)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for k in (2.0, 3.0, 2.0):
        model.k = k
        model.steps["seen"] += 1
        y = compiled(x)
        assert y[0] == torch.autograd.grad(y.sum(), x)[0][0] == k
    assert counter.frame_count == 2
    alive = weakref.ref(model)
    del model, compiled, counter, y
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("apply", [plainly, convolve])
def test_an_exported_program_follows_the_function_and_outlives_it(apply):
    model, x = Model(apply), torch.ones(3)
    program = torch.export.export(model, (x,), strict=False).module()
    assert program(x)[0] == 2
    model.k = 3.0
    assert program(x)[0] == 3
    alive = weakref.ref(model.function)
    model.function = None
    gc.collect()
    assert alive() is None
    assert program(x)[0] == 2


def test_a_model_is_freed_whichever_way_it_was_called():
    models, x = [Model(apply) for apply in (plainly, convolve, step)], torch.ones(3)
    results = [model(x.requires_grad_()) for model in models]
    models[0].function(X, out=X.copy())
    alive = [*map(weakref.ref, models)]
    del models
    gc.collect()
    assert not any(each() for each in alive)
    assert torch.autograd.grad(sum(results).sum(), x)[0][0] == 6


def test_a_copy_of_an_object_has_a_method_that_reads_the_copy():
    holder = Holder()
    holder.function = pk.elementwise(holder.scale)
    other = copy.deepcopy(holder)
    other.k = 3.0
    assert (holder.function(X)[0], other.function(X)[0]) == (2, 3)


def test_a_global_that_is_deleted_is_freed():
    globals()["HOLDER"] = Holder()
    function, alive = pk.elementwise(lambda x: x * HOLDER.k), weakref.ref(HOLDER)  # noqa: F821
    function(X)
    del globals()["HOLDER"]
    assert alive() is None
    with pytest.raises(NameError):
        function(X)


def test_jax_follows_at_each_call_and_each_new_trace():
    jax = pytest.importorskip("jax")
    function, x = pk.elementwise(lambda x: x * K), jax.numpy.ones(3)
    y, pull_back = jax.vjp(function, x)
    globals().update(K=3.0)
    assert y[0] == pull_back(x)[0][0] == 2
    assert function(x)[0] == jax.jit(function)(x)[0] == 3


def test_under_jit_a_value_is_kept_just_as_a_plain_function_keeps_it():
    jax = pytest.importorskip("jax")
    x = jax.numpy.ones(3)

    def results(wrap):
        globals().update(K=2.0)
        compiled = jax.jit(wrap(lambda x: x * x * K))
        compiled(x)
        globals().update(K=3.0)
        slope = jax.grad(lambda x: compiled(x).sum())
        return [float(y[0]) for y in (compiled(x), compiled(x[:2]), slope(x), slope(x[:2]))]

    assert results(pk.elementwise) == results(lambda plain: plain) == [2, 3, 4, 6]


Pair = collections.namedtuple("Pair", "slope shift")


@pk.elementwise
def line(x, by):
    (slope, shift), name = by
    return x * slope + shift if name == "line" else x


def test_numbers_and_arrays_in_a_tuple_are_run_time_values():
    line(X, by=((1.0, 2), "line"))
    compiled = []
    with hooks.observe_compiles(compiled.append):
        assert [line(X, by=((k, 5), "line"))[0] for k in (0.5, 7.0)] == [5.5, 12]
        assert line(X, by=(Pair(np.float32(2), 1), "line"))[0] == 3
    assert not compiled
    assert line(X, by=((1.0, 2), "other"))[0] == 1
    assert line.backward(X, X, by=((4.0, 2), "line"))[1] is None
    dx, ((dslope, dshift), _) = line.backward(X, 3 * X, by=((2 * X, 2), "line"))
    assert (dx[0], dslope[0], dshift) == (2, 3, None)


def test_a_function_that_must_look_at_a_tuple_gets_its_numbers():
    function = pk.elementwise(lambda x, counts: sum(x for n in counts for _ in range(n)))
    assert [function(X, counts=(n, 1))[0] for n in (1, 2, 1)] == [2, 3, 2]
    with pytest.raises(TypeError, match="float"):
        function(X, counts=(1.5, 1))


def test_a_tuple_is_exported_with_its_numbers():
    class Line(torch.nn.Module):
        def forward(self, x):
            return line(x, by=((2.0, 1), "line"))

    file = io.BytesIO()
    torch.export.save(torch.export.export(Line(), (torch.ones(3),)), file)
    assert torch.export.load(file).module()(torch.ones(3))[0] == 3


def test_an_operator_follows_what_its_planner_kernel_and_options_read():
    planned, shift, holder = [0], [0.0], Holder()

    @kl.kernel
    def scale(x, y, extra, *, by):
        for i in kl.each(x.shape[0]):
            y.store(i, inner(x.load(i)) * by.k + extra.to(x.dtype))

    def declare(x, *, by):
        return pk.Call(pk.View.dense("y", x.dtype, x.shape), x=x, by=by)

    op = pk.Operator(declare, listed=False)

    @op.planner()
    def plan(call, target):
        planned[0] += 1
        return pk.Plan(
            [pk.Launch.over(3, scale(call.x, call.outputs, shift[0], by=call.by), target)]
        )

    assert op(X, by=holder)[0] == op(X, by=holder)[0] == 4
    assert planned == [1]
    globals().update(K=3.0)
    assert op(X, by=holder)[0] == 6
    holder.k = 5.0
    assert op(X, by=holder)[0] == 15
    shift[0] = 1.0
    assert op(X, by=holder)[0] == 16
