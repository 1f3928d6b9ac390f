"""Random kernels give the same bits on the interpreter, each CPU level, OpenCL and the GPU."""

import numpy as np
import pytest
from catalogue_checks import require
from processes import seeds
from random_kernels import Recipe, difference, results_of

import polykern as pk
from polykern import lang as kl
from polykern.backends.cpu import machines
from polykern.ir.nodes import walk
from polykern.ir.operations import OPERATIONS
from polykern.runtime import backend
from polykern.testing import Engine, engines

INTERPRETER = "interpreter:sm_90"


def assert_agree(recipe, *names):
    expected = results_of(recipe, Engine(INTERPRETER))
    assert any(array.view("u1").any() for array in expected)
    for name in names:
        assert not (fault := difference(results_of(recipe, Engine(name)), expected)), (name, fault)


@pytest.mark.parametrize("seed", seeds(9, 200))
def test_each_cpu_level(seed):
    recipe = Recipe(seed)
    levels = [level for level in machines.host_levels() if level != "sse2" or not recipe.fuses]
    assert_agree(recipe, "interpreter:avx512", *(f"cpu:{level}" for level in levels))


@pytest.mark.parametrize("seed", seeds(4, 100))
def test_opencl(seed):
    require(backend.device_count("opencl"), "pyopencl and a driver, such as pocl-opencl-icd")
    assert_agree(Recipe(seed, cooperative=seed % 4 > 0, statements=12), "opencl")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(24, 300))
def test_gpu(seed):
    assert_agree(Recipe(seed, cooperative=seed % 4 > 0), "gpu")


def test_the_kernels_use_every_operation_that_all_gpus_have():
    engines._stand_in.cache_clear()
    engine = Engine(INTERPRETER)
    for seed in (2, 5, 8):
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
