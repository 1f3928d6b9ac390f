"""Any call of a public function gives a right result or an exception, and the process lives."""

import contextlib
import faulthandler
import importlib
import inspect
import pkgutil
import resource
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import polykern as pk
from polykern import lang as kl
from polykern.backends import ahead
from polykern.core.dtypes import KERNEL_DTYPES
from polykern.core.targets import CPU_TARGETS, cuda_target
from polykern.ir.verifier import verify
from polykern.testing import Case, Engine
from tests.support.absurd_values import absurd, spoiled
from tests.support.call_references import judge_of
from tests.support.every_kernel import run_and_judge
from tests.support.processes import LONG, run_apart, seeds
from tests.support.random_calls import FUNCTIONS, Dice, least_times, random_call

DOCUMENTED = ValueError, TypeError, MemoryError, pk.NoKernelError, pk.KernelError
MODULES = "", ".lang", ".testing", ".devices", ".torch", ".transforms", ".flax", ".causal_conv1d"

# Any other error of a reference means that the operator took a call that it should have refused.
_BEYOND_A_REFERENCE = NotImplementedError, MemoryError
_SECONDS_A_CALL = 60
_SPARE_BYTES = 1 << 30


def public_functions(suffix):
    module = importlib.import_module(f"polykern{suffix}")
    found = {name: getattr(module, name) for name in module.__all__}
    return {name: value for name, value in found.items() if callable(value)}


def survive(attempts, *arguments):
    """Make each attempt, in a process that has little memory to spare and ends if one hangs."""
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = pages * resource.getpagesize() + _SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)  # its threads did not survive the fork
    warnings.simplefilter("ignore")
    faults = 0
    for label, attempt in attempts(*arguments):
        print(f"{label:.400}", flush=True)  # for after a crash
        faulthandler.dump_traceback_later(_SECONDS_A_CALL, exit=True, file=sys.__stderr__)
        try:
            attempt()
        except Exception:
            faults += 1
            print(f"FAULT {label:.400}\n{traceback.format_exc(-2):.1200}", file=sys.stderr)
    sys.exit(faults > 0)


# Operators


def right_or_refused(engine, name, case):
    judge = judge_of(name, case)
    try:
        result = engine(FUNCTIONS[name], *case.arguments, **case.options)
    except DOCUMENTED as error:
        if type(error) is pk.KernelError:  # only for what reaches the caller's own function
            assert "random_calls.py" in str(error) and ": in " not in str(error), error
        return
    except RuntimeError as error:  # PyTorch's own, for no memory or for a tensor as a flag
        if "can't allocate memory" in str(error) or "Boolean value of Tensor" in str(error):
            return
        raise
    with contextlib.suppress(*_BEYOND_A_REFERENCE):
        judge(result)


def spoiled_calls(engine, name, numbers):
    for seed in numbers:
        # Many spoil the same valid call, so that few need a new kernel.
        case = spoiled(Dice(f"{name} {seed}"), FUNCTIONS[name], random_call(name, seed // 100))
        yield f"{name} {seed} {case}", partial(right_or_refused, engine, name, case)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("engine", ["cpu", *["torch", "interpreter:sm_90"] * LONG])
def test_an_operator(engine, name):
    if engine == "torch":
        importlib.import_module("polykern.frontends.torch")  # before memory is limited
    assert run_apart(survive, spoiled_calls, Engine(engine), name, seeds(20, 200)) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", FUNCTIONS)
def test_valid_calls_on_a_gpu(name):
    """test_guard_pages.py makes them on a CPU."""
    for seed in seeds(2, 12):
        run_and_judge(Engine("gpu"), name, seed)


# The language


def _operand(dice, arrays):
    kind, array = (
        dice.pick(*["value"] * 5, "small", "small", "dtype", "array", None),
        dice.choice(arrays),
    )
    if kind == "value":
        return array.load(0, 0, lanes=dice.pick(1, 1, 4))
    if kind == "small":
        return dice.pick(0, 1, 2, 4, 0.5, 300)
    return {"dtype": array.dtype, "array": array}[kind] if kind else absurd(dice)


def _of(arrays, dtype, lanes=1):
    return next(a for a in arrays if a.dtype is dtype).load(0, 0, lanes=lanes)


def _staging(dtype):
    return kl.local(dtype, 8, 16, aligned=8)


# Random operands would never suit these. Each is given one of the arrays, and then all of them.
_SUITABLE = {
    kl.Array.atomic: lambda x, every: Case(x, "max", 0, 1, x.load(0, 0)),
    kl.Array.store: lambda x, every: Case(x, 0, kl.Span(1, 4, _of(every, kl.i32)), x.load(0, 0)),
    kl.Value.__getitem__: lambda x, every: Case(x.load(0, 0, lanes=4), slice(1, 3)),
    kl.Value.pick: lambda x, every: Case(x.load(0, 0, lanes=4), [3, 0, 0]),
    kl.array_at: lambda x, every: Case(_of(every, kl.i64), x.dtype, [2, 8], [8, 1], 2),
    kl.constant: lambda x, every: Case([0, 1], x.dtype),
    kl.copy_async: lambda x, every: Case(_staging(x.dtype), x, 8, _of(every, kl.boolean)),
    kl.interleave: lambda x, every: Case([x.load(row, 0, lanes=2) for row in (0, 1)]),
    kl.iota: lambda x, every: Case(x.dtype, 2),
    kl.load_matrices: lambda x, every: Case(_staging(kl.f16), 0, 0, count=2, transposed=True),
    kl.local: lambda x, every: Case(x.dtype, 2, 8, aligned=4),
    kl.loop_while: lambda x, every: Case(lambda: _of(every, kl.boolean)),
    kl.mma: lambda x, every: Case(*map(partial(_of, every), (kl.f16, kl.f16, kl.f32), (8, 4, 4))),
    kl.philox: lambda x, every: Case([_of(every, kl.u32, 4), 0, 1, 2], [_of(every, kl.u32), 3]),
}


def _random_case(dice, function, few):
    least = sum(p.default is p.empty for p in inspect.signature(function).parameters.values())
    operands = [_operand(dice, few) for _ in range(least + dice.pick(0, 0, 0, 1))]
    if inspect.isclass(owner := getattr(kl, function.__qualname__.partition(".")[0], None)):
        operands[:1] = {kl.Array: few[:1], kl.Value: [few[0].load(0, 0)]}.get(owner, operands[:1])
    return Case(*operands)


@kl.kernel
def misuse(*arrays, function, seed):
    """With no seed, the call is a suitable one."""
    dice = Dice(seed or 0)
    few = dice.sample(arrays, dice.pick(1, 1, 2))
    if seed is None:
        case = _SUITABLE[function](next(a for a in arrays if a.dtype is kl.i32), arrays)
    elif function in _SUITABLE:
        case = spoiled(
            dice, function, _SUITABLE[function](few[0], arrays), partial(_operand, arrays=few)
        )
    else:
        case = _random_case(dice, function, few)
    result = function(*case.arguments, **case.options)
    if isinstance(result, kl.Array):
        result = result.load(*[0] * result.ndim, lanes=2)
    if inspect.isgenerator(result):
        list(result)
    elif hasattr(result, "__enter__"):
        with result:
            pass
    elif type(result) is kl.Value and isinstance(result.node, type(few[0].pointer(0, 0))):
        next(a for a in arrays if a.dtype is result.dtype).store(1, 0, result)


def compiles_or_is_refused(function, seed, compiler):
    """Whatever passes the verifier must compile, since LLVM may end the process over the rest."""
    views = [pk.View.dense(d.name, d, (2, 256)).aligned(8).pin(sizes=[0, 1]) for d in KERNEL_DTYPES]
    target = compiler.target
    try:
        kernel = misuse(*views, function=function, seed=seed)
        traced = kernel.trace(target, 64 if target.model == "simt" else 1, 1).function
        verify(traced, target)
    except Exception:
        if seed is None:
            raise
        return
    compiler.compile(traced)


def misuses(numbers):
    compilers = [ahead.compiler_for(t, None) for t in (CPU_TARGETS["avx2"], cuda_target(90))]
    functions = public_functions(".lang")
    for owner in (kl.Array, kl.Value):
        methods = inspect.getmembers(owner, inspect.isfunction)
        functions |= {method.__qualname__: method for _, method in methods}
    for function in _SUITABLE:
        yield function.__name__, partial(compiles_or_is_refused, function, None, compilers[1])
    for turn, (name, function) in enumerate(functions.items()):
        for seed in numbers:
            given = function, f"{name} {seed}", compilers[(turn + seed) % 2]
            yield given[1], partial(compiles_or_is_refused, *given)


def test_the_language():
    assert run_apart(survive, misuses, seeds(2, 60)) == 0


@pytest.mark.parametrize(
    "body",
    [
        lambda: kl.zeros(kl.f32, 4).pick([3, 0.5]),
        lambda: kl.load_matrices(_staging(kl.f16), 0, 0, count=2.0),
    ],
)
def test_a_float_for_an_integer_does_not_reach_llvm(body):
    with pytest.raises(TypeError, match="integer"):
        kl.kernel(body)().trace(cuda_target(90), 32, 1)


# Everything else


def _transform(*arguments, **options):
    from polykern.transforms import Preprocess

    return Preprocess(*arguments, **options)(np.zeros((9, 8, 3), np.uint8))


def valid_calls():
    """Of the functions that users of operators call. Those for authors take Python's own errors."""
    import torch

    import polykern.torch
    from polykern import causal_conv1d as stand_in
    from polykern.transforms import Augment, Preprocess, collate

    layer = torch.nn.Conv2d(2, 2, 3, groups=2)
    config = {"input_size": (3, 4, 4), "interpolation": "bilinear", "mean": 0.5, "std": 0.5}
    x, taps, index = np.ones((1, 2, 5)), np.ones((2, 3)), np.zeros(1, np.int32)
    return {
        stand_in.causal_conv1d_fn: Case(x, taps, None, np.zeros((1, 5), int), x[..., :2], True),
        stand_in.causal_conv1d_update: Case(x, x.copy(), taps, None, "silu", index, index),
        stand_in.causal_conv1d_varlen_states: Case(x[0], np.array([0, 2]), 3),
        pk.set_num_threads: Case(1),
        pk.set_autotune: Case(False),
        pk.get_num_threads: Case(),
        pk.elementwise: Case(lambda x: x),
        pk.explain: Case(least_times, np.ones(2), np.ones(2)),
        polykern.torch.accelerate: Case(layer),
        polykern.torch.report: Case(layer),
        polykern.torch.restore: Case(layer),
        Preprocess: Case((6, 6), crop=4),
        Preprocess(4): Case(np.zeros((9, 8, 3), np.uint8)),
        Preprocess.from_timm: Case(config),
        Augment: Case(4, color_jitter=0.4),
        Augment.from_timm: Case(config),
        collate: Case([(np.zeros((9, 8, 3), np.uint8), 1)]),
        _transform: Case((6, 6), crop=4, fit="contain", pad=True, mean=0.5, std=[1, 2, 3]),
    }


def refused_or_not(function, case, errors):
    with contextlib.suppress(errors):
        function(*case.arguments, **case.options)


def other_calls(valid, others, numbers):
    for function in [*valid, *others]:
        for seed in numbers:
            dice = Dice(f"{getattr(function, '__name__', '')} {seed}")
            if function in valid:
                given = function, spoiled(dice, function, valid[function]), DOCUMENTED
            else:
                given = function, Case(*(absurd(dice) for _ in range(seed % 6))), Exception
            yield f"{function} {seed} {given[1]}", partial(refused_or_not, *given)


def test_every_other_public_function():
    valid = valid_calls()
    for function, case in valid.items():
        function(*case.arguments, **case.options)
    pk.set_autotune(None)
    modules = [suffix for suffix in MODULES if suffix != ".lang"]
    public = [function for suffix in modules for function in public_functions(suffix).values()]
    others = [function for function in public if function not in [*valid, *FUNCTIONS.values()]]
    functions = {function.__name__ for function in others if inspect.isfunction(function)}
    assert functions == {
        "operator",
        "check",
        "example",
        "walk",
        "unpickle_module",
        "install",
        "freeze",
    }
    assert run_apart(survive, other_calls, valid, others, seeds(12, 300)) == 0


def test_no_public_module_is_left_out():
    names = {f".{module.name}" for module in pkgutil.iter_modules(pk.__path__)} - {".__main__"}
    private = {".backends", ".bench", ".cli", ".core", ".frontends", ".ir", ".ops", ".runtime"}
    assert names - private == set(MODULES[1:])
