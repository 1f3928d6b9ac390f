"""Defining an operator as a user would: devices, errors, notebooks, and pickles."""

import copy
import os
import pickle
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch

import polykern as pk
from polykern import lang as kl
from polykern.runtime.operators import REGISTRY
from polykern.testing import Engine
from tests.support import paths

X = np.arange(4, dtype=np.float32)
ON_GPU_KERNELS = Engine("interpreter:sm_90")


@kl.kernel
def add_constant(x, y, *, amount):
    for i in kl.each(x.shape[0]):
        y.store(i, x.load(i) + amount)


def adding(amount):
    def plan(call, target):
        kernel = add_constant(call.x, call.outputs, amount=amount)
        return pk.Plan([pk.Launch.over(call.x.size, kernel, target)])

    return plan


@pk.elementwise
def double(x):
    return 2 * x


@pytest.fixture
def shift():
    @pk.operator(dtypes=["float32", np.int64])
    def shift(x, out=None):
        y = pk.View.dense("y", x.dtype, x.shape)
        return pk.Call(out or y, x=x)

    yield shift
    del REGISTRY["shift"]


def test_a_gpu_only_operator_names_its_devices_and_runs_on_the_interpreter(shift):
    shift.planner("cuda")(adding(1))
    assert (REGISTRY["shift"].devices, shift.dtypes) == (("cuda",), (kl.f32, kl.i64))
    for array in (X, torch.from_numpy(X), X[:0]):
        with pytest.raises(pk.NoKernelError, match=r"shift has no kernel for cpu; .* for cuda$"):
            shift(array)
    assert ON_GPU_KERNELS(shift, X).tolist() == [1, 2, 3, 4]


def test_one_device_overrides_the_general_planner_and_may_decline(shift):
    shift.planner()(adding(1))
    assert shift(X)[0] == 1

    @shift.planner("cpu")
    def dense_only(call, target):
        return adding(2)(call, target) if call.x.is_dense(0) else pk.Decline("x is strided")

    assert (shift(X)[0], shift(X[::2])[0], ON_GPU_KERNELS(shift, X)[0]) == (2, 1, 1)
    assert "dense_only declined: x is strided" in str(pk.explain(shift, X[::2]))


def test_arguments_may_be_named_and_one_may_be_the_output(shift):
    shift.planner()(adding(1))
    out = np.empty_like(X)
    assert shift(out=out, x=X) is out
    assert out.tolist() == [1, 2, 3, 4]


def test_mistakes_in_a_definition_say_what_to_write(shift):
    with pytest.raises(ValueError, match=r"a planner is for cpu, cuda.*got .'gpu'"):
        shift.planner("gpu")
    with pytest.raises(TypeError, match=r'write @shift.planner\("cpu"\)'):
        shift.planner(adding(1))
    with pytest.raises(TypeError, match=r"write @shift.gradient\(\)"):
        shift.gradient(lambda backward, dy: dy)
    with pytest.raises(ValueError, match="saves must list names of its arguments"):
        shift.gradient(saves=["y"])
    shift.planner()(adding([1]))
    with pytest.raises(TypeError, match="shift: x must be an array, got a number"):
        shift(2.0, X)
    with pytest.raises(pk.KernelError, match=r"test_user_operators.py:\d+: .*a tuple for a list"):
        shift(X)
    with pytest.raises(pk.KernelError, match="takes views, not arrays; launch it from a planner"):
        add_constant(X, X, amount=1)
    with pytest.raises(pk.KernelError, match=r"write pk.elementwise\(function\)\(x\)"):
        kl.exp(X)
    with pytest.raises(TypeError, match=r"written with operators and pk\.lang, got <ufunc 'exp'"):
        pk.elementwise(np.exp)


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (lambda x, y: y.store(0, np.exp(x.load(0))), r"write kl\.exp\(x\)"),
        (lambda x, y: y.store(0, x.load(0).sqrt()), r"write kl\.sqrt\(x\)"),
        (lambda x, y: y.store(0, x * 2), r"array\.load"),
        (lambda x, y: y.store(0, kl.exp(x)), r"array\.load"),
        (lambda x, y: y.store(0, kl.var(0.0) + 1), r"\.get\(\)"),
        (lambda x, y: y.store(0, x[1:].load(0)), "slice the view in the planner"),
        (lambda x, y: add_constant(x, y, amount=1), r"take @kl\.kernel off"),
        (lambda x, y: y.store(len(x) - 1, 0), r"write array\.shape\[0\]"),
        (lambda x, y: x.load(0), "store results in an array"),
    ],
)
def test_a_mistake_in_a_kernel_names_its_line_and_what_to_write(shift, body, advice):
    kernel = kl.kernel(body)
    shift.planner()(lambda call, target: pk.Plan([pk.Launch(kernel(call.x, call.outputs), 1)]))
    line = f"test_user_operators.py:{body.__code__.co_firstlineno}: "
    with pytest.raises((pk.KernelError, AttributeError), match=f"{line}.*{advice}"):
        shift(X)


@pytest.mark.parametrize(
    ("launch", "advice"),
    [
        (pk.Launch(add_constant, 1), r"write Launch\(kernel\(arguments\), tasks\)"),
        (pk.Launch(add_constant(), 4 / 2), "must be integers, got 2.0"),
    ],
)
def test_a_mistake_in_a_launch_says_what_to_write(shift, launch, advice):
    shift.planner()(lambda call, target: pk.Plan([launch]))
    with pytest.raises(TypeError, match=advice):
        shift(X)


DEFINITIONS = """
import multiprocessing, pickle, numpy as np, polykern as pk
from polykern import lang as kl

@pk.elementwise
def affine(x):
    return x * FACTOR + 1

FACTOR = 2

@pk.operator
def twice(x):
    return pk.Call(pk.View.dense("y", x.dtype, x.shape), x=x)

@kl.kernel
def body(x, y):
    for i in kl.each(x.shape[0]):
        y.store(i, affine(x.load(i)) - 1)

@twice.planner()
def plan(call, target):
    return pk.Plan([pk.Launch.over(call.x.size, body(call.x, call.outputs), target)])

@twice.gradient(saves=())
def rule(backward, dy):
    return twice(dy)

"""
IN_WORKERS = """
if __name__ == "__main__":
    assert all(pickle.loads(pickle.dumps(each)) is each for each in (affine, twice, body))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        functions = affine, twice, pk.elementwise(lambda x: affine(x) * FACTOR)
        print("got", [pool.apply(f, [np.arange(3.0)]).tolist() for f in functions])

"""


@pytest.mark.parametrize("place", ["script", "repl"])
def test_definitions_reach_spawned_workers(tmp_path, place):
    script = tmp_path / "script.py"
    script.write_text(DEFINITIONS + IN_WORKERS)
    result = subprocess.run(
        [sys.executable, script if place == "script" else "-i"],
        input=script.read_text(),
        capture_output=True,
        text=True,
        check=True,
        timeout=120,
        env={**os.environ, "PYTHON_BASIC_REPL": "1"},
    )
    assert "got [[1.0, 3.0, 5.0], [0.0, 2.0, 4.0], [2.0, 6.0, 10.0]]" in result.stdout, (
        result.stderr
    )


def test_running_a_cell_again_replaces_its_kernel_or_planner():
    notebook = {"__name__": "notebook"}

    def run(cell):
        exec(textwrap.dedent(cell), notebook)
        return notebook["twice"](X)[1]

    try:
        assert run(DEFINITIONS) == 2
        _, _, _, _, kernel, planner, *_ = DEFINITIONS.split("\n\n")
        assert run(kernel.replace("- 1", "+ 1")) == 4
        assert run(planner.replace("call.x,", "call.x.restride([4], [0]),")) == 2
        x = torch.ones(4, requires_grad=True)
        pickle.loads(pickle.dumps(notebook["twice"]))(x).sum().backward()
        assert x.grad.tolist() == [4] * 4
    finally:
        del REGISTRY["twice"]


def test_importable_definitions_pickle_by_name_and_are_never_copied():
    for definition in (double, add_constant):
        assert pickle.loads(pickle.dumps(definition)) is definition
        assert len(pickle.dumps(definition)) < 80
        assert copy.deepcopy(definition) is definition
    assert pickle.loads(pickle.dumps(pk.elementwise(kl.abs)))(-X).tolist() == X.tolist()


def test_a_pickle_from_the_first_release_opens():
    """Its functions are importable ones, since bytecode belongs to one version of Python."""
    stored = paths.DATA / "definitions" / "format-1.pickle"
    function, kernel, op = pickle.loads(stored.read_bytes())
    try:
        assert function(-X).tolist() == X.tolist()
        assert (kernel.name, op.name, op.devices, op.dtypes) == ("abs", "old", ("cuda",), (kl.f32,))
        assert op.saves == frozenset()
    finally:
        REGISTRY.pop("old", None)
