"""What is past a limit is refused, what is at it works, and names are never trusted."""

import contextlib
import re

import numpy as np
import pytest
import torch

import polykern as pk
from polykern import lang as kl
from polykern.backends import ahead
from polykern.core.targets import cuda_target
from polykern.runtime import backend, hooks
from polykern.testing import Engine
from tests.support.processes import LONG
from tests.support.system import require_opencl


def operator_of(body, name="user", threads=1):
    """y = body(x, y), as one task."""
    kernel = kl.kernel(body)

    def declare(x):
        return pk.Call(pk.View.dense(f"{name} y", x.dtype, x.shape), x=x)

    op = pk.Operator(declare, name=name, listed=False)
    op.planner()(lambda call, _: pk.Plan([pk.Launch(kernel(call.x, call.outputs), 1, threads)]))
    return op


@contextlib.contextmanager
def refused(error, message):
    compiled = []
    with hooks.observe_compiles(compiled.append), pytest.raises(error, match=message):
        yield
    assert not compiled


ANY_RANK = {
    "logical_and": lambda x: pk.logical_and(x, x),
    "repeat_interleave": lambda x: pk.repeat_interleave(x, 1, 3),
    "multinomial": lambda x: pk.multinomial(x[..., 0].long(), x),
    "categorical": lambda x: pk.categorical(x, temperature=x[..., 0]) + 1,
}


@pytest.mark.parametrize("name", ANY_RANK)
def test_an_array_has_up_to_64_axes(name):
    result = ANY_RANK[name](torch.ones((1,) * 64))
    assert (result.ndim, result.item()) == (64, 1)
    with refused(ValueError, f"{name}: an array has at most 64 axes, but .* has 65"):
        ANY_RANK[name](torch.ones((1,) * 65))


def test_a_result_has_up_to_64_axes():
    with refused(ValueError, "at most 64 axes, but counts has 65"):
        pk.multinomial(1, [1.0], (1,) * 64)


def test_a_filter_has_up_to_2_to_the_30_taps():
    x, one = np.ones((1, 1, 2, 2), np.float32), np.float32(1)
    largest = np.broadcast_to(one, (1, 1, 2**15, 2**15))
    assert (pk.depthwise_conv(x[: 1 if LONG else 0], largest, padding="same") == 4).all()
    assert (pk.depthwise_conv(x, largest[..., : 2**10, : 2**10], padding="same") == 4).all()
    shape = 1, 1, 2**15, 2**15 + 1
    for function in (pk.depthwise_conv, pk.depthwise_conv_transpose):
        with refused(ValueError, r"a filter has at most 2\^30 taps"):
            function(x, np.broadcast_to(one, shape), padding="same")
    with refused(ValueError, r"a filter has at most 2\^30 taps"):
        pk.depthwise_conv_grad_weight(x, x, shape, padding="same")


@pytest.mark.parametrize("name", ["stride", "dilation", "padding"])
def test_a_step_is_below_2_to_the_31(name):
    x, weight, most = np.ones((1, 1, 1)), np.ones((1, 1, 1)), 2**31 - 1
    y = pk.depthwise_conv(x, weight, stride=most, dilation=most, padding=most)
    assert y.ravel().tolist() == [0, 1, 0]
    with refused(ValueError, f"{name} must be at most {most}"):
        pk.depthwise_conv(x, weight, **{name: most + 1})


def test_an_integer_has_up_to_64_bits():
    add, zero = pk.elementwise(lambda x, n: x + n), np.zeros(1)
    assert [add(zero, n)[0] for n in (-(2**63), 2**64 - 1)] == [-(2.0**63), 2.0**64]
    for n in (-(2**63) - 1, 2**64):
        with refused(ValueError, "must fit 64 bits"):
            add(zero, n)


def test_a_cpu_has_up_to_1024_threads():
    pk.set_num_threads(1024)
    with refused(ValueError, "count must be 1 to 1024"):
        pk.set_num_threads(1025)
    assert pk.get_num_threads() == 1024


def test_a_gpu_task_has_up_to_1024_threads():
    def count(x, y):
        y.store(kl.thread_id(), kl.thread_id().to(y.dtype))

    engine = Engine("interpreter:sm_90")
    assert engine(operator_of(count, threads=1024), np.zeros(1024)).tolist() == [*range(1024)]
    with refused(pk.KernelError, "1025 threads a task, but .* 1 to 1024"):
        engine(operator_of(count, threads=1025), np.zeros(1025))


def test_a_gpu_kernel_has_up_to_544_parameters(assemble):
    @kl.kernel
    def last(y, *numbers):
        y.store(numbers[-1].to(y.dtype))

    def assembled(parameters):
        kernel = last(pk.View.dense("y", kl.i64, ()), *[1] * (parameters - 2))  # y takes two
        return assemble(pk.Launch(kernel, 1).trace(target).function, target)

    target = cuda_target(90)
    assert "Compiling entry function" in assembled(544)
    with pytest.raises(pk.DeviceError, match=r"last takes 545 .* can have 544"):
        assembled(545)


def test_a_result_must_fit_the_device():
    with refused(pk.TooLargeError, "too large to allocate"):
        pk.repeat_interleave(np.ones(4), 2**38)
    with refused(pk.TooLargeError, "overflows any memory"):
        pk.repeat_interleave(np.ones(4), 2**45)


def endless(x):
    while True:
        x = x + x


def test_an_endless_trace_is_stopped(monkeypatch):
    limit = 200_000 if LONG else 2000
    for module in ("tracer", "formulas.graph") * (not LONG):
        monkeypatch.setattr(f"polykern.lang.{module}.MAX_OPERATIONS", limit)
    for function in (operator_of(lambda x, y: endless(x.load(0))), pk.elementwise(endless)):
        with refused(pk.KernelError, rf"test_limits.py:\d+: .* has at most {limit} operations"):
            function(np.ones(1))


@pytest.mark.parametrize(
    "make",
    [lambda x, n: kl.iota(kl.f64, n), lambda x, n: kl.splat(x.load(0), n)],
    ids=["iota", "splat"],
)
def test_a_vector_has_up_to_256_lanes(make):
    def last_of(lanes):
        return operator_of(lambda x, y: y.store(0, make(x, lanes)[-1]))(np.array([255.0]))

    assert last_of(256) == 255
    for lanes in (257, 2**62):
        with refused(pk.KernelError, "1 to 256 lanes"):
            last_of(lanes)


def nested(depth):
    def body(x, y):
        with contextlib.ExitStack() as blocks:
            for level in range(depth):
                blocks.enter_context(kl.when(x.load(0) > level))
            y.store(0, 7.0)

    return operator_of(body)


def test_blocks_nest_up_to_256_deep(engine):
    assert engine(nested(256), np.array([1e3])) == 7
    with refused(pk.KernelError, "nest at most 256 deep"):
        engine(nested(257), np.array([1e3]))


HOSTILE = [
    'hazard"() {\n} ; @llvm.trap */ #error \\ \0 %s {0} ../../',
    "hazard::(Tensor a) -> ()",
    "hazard" + "x" * 5000,
    "hazard ünï 名前",
]


def hostile_functions(name):
    """An operator and an elementwise function that double, with `name` wherever one may stand."""
    keyword = name if name.isidentifier() else "hazard_名前"

    def body(x, y):
        y.store(0, x.load(0) * 2)

    def double(**named):
        return named[keyword] * 2

    body.__name__ = body.__qualname__ = double.__name__ = double.__qualname__ = name
    doubling = pk.elementwise(double)
    return operator_of(body, name), lambda x: doubling(**{keyword: x})


@pytest.mark.parametrize("name", HOSTILE, ids=range(len(HOSTILE)))
def test_a_name_reaches_no_code_or_path_unescaped(name, tmp_path, monkeypatch):
    monkeypatch.setenv("POLYKERN_CACHE_DIR", str(cache := tmp_path / "a" / "b" / "cache"))
    require_opencl()
    engines = {
        "cpu": backend.get("cpu"),
        "interpreter:sm_90": ahead.compiler_for(cuda_target(90), None),
        "opencl": backend.get("opencl"),
    }
    escaped = "polykern_" + re.sub("[^A-Za-z0-9]", "_", name)[:64]
    for engine, compiler in engines.items():
        choices = []
        with hooks.observe_calls(choices.append):
            for function in hostile_functions(name):
                assert Engine(engine)(function, np.array([3.0], np.float32)) == 6
        for choice in choices:
            traced = choice.plan.launches[0].trace(choice.target).function
            for form in compiler.forms(traced).values():
                for found in re.findall(r"\w*hazard[^\s(,]*", form()):
                    assert escaped.startswith(re.sub(r"_param_\d.*", "", found))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files
    assert all(cache in path.parents and "hazard" not in path.name for path in files)


@pytest.mark.parametrize("name", HOSTILE, ids=range(len(HOSTILE)))
def test_a_name_is_only_data_in_a_pytorch_graph(name):
    from torch.fx.experimental.proxy_tensor import make_fx

    for function in hostile_functions(name):
        graph = make_fx(function, tracing_mode="fake")(torch.ones(1))
        assert graph(torch.tensor([3.0])) == 6
    assert not any("hazard" in known for known in torch._C._dispatch_get_all_op_names())


def test_an_argument_is_named_by_an_identifier():
    with refused(ValueError, "is not a valid parameter name"):
        pk.elementwise(lambda **named: 1)(**{HOSTILE[0]: np.ones(1)})


@pytest.mark.gpu
@pytest.mark.parametrize("name", HOSTILE, ids=range(len(HOSTILE)))
def test_a_hostile_name_on_a_gpu(name):
    for function in hostile_functions(name):
        assert Engine("gpu")(function, np.array([3.0])) == 6


@pytest.mark.parametrize(
    "call",
    [lambda x, n: pk.to_tensor(x, scale=n), lambda x, n: pk.normalize(x, n, 1)],
    ids=["scale", "mean"],
)
def test_an_integer_too_large_for_a_float_is_refused(call):
    with refused(ValueError, "finite"):
        call(np.ones((1, 1, 1)), 10**400)
