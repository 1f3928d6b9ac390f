"""Random kernels give the same bits on the interpreter, each CPU level, OpenCL and the GPU."""

import re

import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl
from polykern.backends.cpu import machines
from polykern.backends.cuda import ptx
from polykern.ir.nodes import walk
from polykern.ir.operations import OPERATIONS
from polykern.runtime import hooks
from polykern.testing import Engine, engines
from tests.support.kernel_calls import run_kernel
from tests.support.processes import seeds
from tests.support.random_kernels import Recipe, difference, results_of

INTERPRETER = "interpreter:sm_90"


def assert_agree(recipe, *names):
    expected = results_of(recipe, Engine(INTERPRETER))
    assert any(array.view("u1").any() for array in expected)
    for name in names:
        assert not (fault := difference(results_of(recipe, Engine(name)), expected)), (name, fault)


@pytest.mark.parametrize("seed", seeds(4, 200))
def test_each_cpu_level(seed):
    recipe = Recipe(seed, sweeps=seed % 9 == 0)
    levels = [level for level in machines.host_levels() if level != "sse2" or not recipe.fuses]
    assert_agree(recipe, "interpreter:avx512", *(f"cpu:{level}" for level in levels))


@pytest.mark.parametrize("seed", sorted({*seeds(0, 300), 21, 43, 89, 121}))
def test_opencl(seed, opencl):
    """In kernel 89, threads diverge after a barrier inside a branch. PoCL 3.1 breaks the others."""
    assert_agree(Recipe(seed, seed % 4 > 0, statements=12, sweeps=seed % 9 == 0), "opencl")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(24, 300))
def test_gpu(seed):
    assert_agree(Recipe(seed, cooperative=seed % 4 > 0), "gpu")


def test_the_kernels_use_every_operation_that_all_gpus_have():
    engines._stand_in.cache_clear()
    engine = Engine(INTERPRETER)
    for seed in (2, 5, 11):
        results_of(Recipe(seed, cooperative=True, statements=150), engine)
    used = {node.op for function in engine.stand_in.functions for node in walk(function.body)}
    wanted = {name for name, op in OPERATIONS.items() if op.model != "simd" and not op.feature}
    assert wanted - used == {"param", "pointer"}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_interpreter_rounds_an_fma_once(dtype):
    """A tie that only the addend breaks, and a product's own rounding error."""
    eps = np.finfo(dtype).eps
    rows = [(1 + eps, 1.5, -1e-30, 1.5 + eps), (1 + eps, 1 + eps, -1 - 2 * eps, eps**2)]
    *operands, expected = np.array(rows, dtype).T
    assert (Engine(INTERPRETER)(pk.elementwise(kl.fma), *operands) == expected).all()


@kl.kernel
def low_bits(x, result):
    for i in kl.each(x.shape[0]):
        doubled = (x.load(i).to(kl.compute_dtype(x.dtype)) * 2).to(x.dtype)
        low = doubled.bitcast(result.dtype)[0]
        result.store(0, i, low)
        result.store(1, i, low, mask=i >= x.shape[0] - 100)


@pytest.mark.parametrize(
    ("dtype", "part"),
    [("float16", "uint8"), ("float32", "uint8"), ("float32", "uint16"), ("float64", "uint32")],
)
def test_the_low_bits_of_a_float_are_stored_as_they_are(engine, dtype, part):
    x, choices = np.linspace(1, 9, 37, dtype=dtype), []
    with hooks.observe_calls(choices.append):
        found = engine(run_kernel, low_bits, x, out=(part, (2, 37)), threads=64)
    assert (found == (x + x).view(part).reshape(37, -1)[:, 0]).all()
    if engine.device == "cuda":  # where ptxas would convert a register that is wider than its store
        target, (launch,) = choices[0].target, choices[0].plan.launches
        wider = r"st\.global\.[bu](8\s.*, %r|16\s.*, %rd?\d|32\s.*, %rd)"
        assert not re.search(wider, ptx.ptx(launch.trace(target).function, target))
