"""Running an operator beside its reference on every engine, dtype, layout and edge size."""

from __future__ import annotations

import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from polykern.backends.cuda import ptx
from polykern.backends.interpreter import Interpreter
from polykern.core.dtypes import FLOATS, DType, as_dtype
from polykern.core.errors import NoKernelError
from polykern.runtime import hooks
from polykern.runtime.plans import Choice
from polykern.testing.cases import EDGE_SIZES, LAYOUTS, Case, Draw, arranged
from polykern.testing.comparison import as_results, assert_agrees, is_float, widened
from polykern.testing.engines import Engine, NDArray, available_engines, map_arrays, to_numpy
from polykern.testing.gradients import check_gradients

Sample = Callable[[Draw, int], Case | tuple[Any, ...] | NDArray | None]

_TYPICAL_SIZES = (33, 64)  # one that leaves a tail, and one that allows wide accesses


def check(
    function: Callable[..., Any],
    reference: Callable[..., Any],
    sample: Sample,
    *,
    engines: Sequence[str | Engine] | str | Engine | None = None,
    dtypes: Sequence[Any] | None = None,
    sizes: Sequence[int] = EDGE_SIZES,
    layouts: Sequence[str] = tuple(LAYOUTS),
    tolerance: float | None = None,
    nonfinite: bool = False,
    gradients: bool = False,
) -> dict[str, int]:
    """Raise AssertionError, naming the call, unless `function` always agrees with `reference`.

    For each engine and dtype, every size is tried as drawn, and every layout at two sizes: once
    for all the arrays and once for one of them. A call must also leave its inputs alone and repeat
    its bits. Returns the number of calls that each engine checked.

    Args:
        function: An operator, or any function that calls operators.
        reference: Takes the same arguments, with float arrays as float64. Its results must have
            the function's shapes and dtypes, except that float64 stands for any float that is
            no narrower than every float input, or that an option names.
        sample: `sample(draw, size)` gives a `Case`, a tuple of arguments, or None to skip one.
        engines: Names of `Engine`s; by default this machine's CPU and GPU, and the interpreter. On
            a device that an operator has no kernel for, it must raise NoKernelError.
        dtypes: What `draw` draws; by default the operator's `dtypes`, or the four floats.
        sizes: What `sample` is given.
        layouts: Keys of `LAYOUTS`.
        tolerance: For floats, the error allowed before the last rounding, as a fraction of the
            largest value (4e-6, or 1e-13 in float64). For integers, the difference allowed (0).
        nonfinite: Also put a NaN, and then an infinity, in each float array.
        gradients: Also check the gradient of each positional float array. This needs PyTorch, or
            on its engines JAX, so it leaves out CuPy and plug-in devices.
    """
    __tracebackhide__ = True
    if unknown := set(layouts) - set(LAYOUTS):
        raise ValueError(f"check: layouts are {', '.join(LAYOUTS)}, got {sorted(unknown)}")
    if dtypes is None:
        dtypes = getattr(function, "dtypes", FLOATS)
    if isinstance(dtypes, str):
        dtypes = [dtypes]
    if isinstance(engines, str | Engine):
        engines = [engines]
    named: Sequence[str | Engine] = available_engines() if engines is None else engines
    chosen = [each if isinstance(each, Engine) else Engine(each) for each in named]
    counts: Counter[str] = Counter()
    for dtype in map(as_dtype, dtypes):
        typical = _typical_cases(sample, dtype, sizes)
        for case in _all_cases(sample, dtype, sizes, layouts, typical, nonfinite):
            arguments, options = map_arrays(widened, (case.arguments, case.options))
            with np.errstate(all="ignore"):
                expected = reference(*arguments, **options)
            for engine in chosen:
                with _naming(function, case, engine):
                    counts[engine.name] += _check_call(engine, function, case, expected, tolerance)
        for engine in chosen:
            for case in typical[:1] if _has_kernel(function, engine) else ():
                with _naming(function, case, engine):
                    _compile_without_device(engine, function, case)
                    if gradients and not engine.plugin and engine.name != "cupy":
                        check_gradients(engine, function, reference, case)
    if not any(counts.values()):
        raise AssertionError("nothing was checked: there is no case, or no engine with a kernel")
    return dict(counts)


def drawn(sample: Sample, dtype: DType, size: int) -> Case | None:
    case = sample(Draw(dtype, size), size)
    if case is None or isinstance(case, Case):
        return case
    return Case(*case) if isinstance(case, tuple) else Case(case)


def _typical_cases(sample: Sample, dtype: DType, sizes: Sequence[int]) -> list[Case]:
    cases: list[Case] = []
    for wanted in _TYPICAL_SIZES:
        nearest = sorted(filter(None, sizes), key=lambda size: abs(size - wanted))
        cases += itertools.islice(filter(None, (drawn(sample, dtype, n) for n in nearest)), 1)
    return cases


def _all_cases(
    sample: Sample,
    dtype: DType,
    sizes: Sequence[int],
    layouts: Sequence[str],
    typical: list[Case],
    nonfinite: bool,
) -> Iterator[Case]:
    for case in filter(None, (drawn(sample, dtype, size) for size in sizes)):
        yield _changed(case, arranged, None)
    for turn, layout in enumerate(layouts if typical else ()):
        yield _changed(typical[0], arranged, layout)
        yield _changed(typical[1], arranged, layout, only=turn % max(len(_arrays(typical[1])), 1))
    if nonfinite and typical:
        for place, value in itertools.product(range(len(_arrays(typical[0]))), (np.nan, np.inf)):
            yield _changed(typical[0], _spoiled, value, only=place)


def _arrays(case: Case) -> list[Any]:
    found: list[Any] = []
    map_arrays(found.append, (case.arguments, case.options))
    return found


def _changed(
    case: Case, change: Callable[[NDArray, Any], NDArray], how: Any, only: int | None = None
) -> Case:
    places = itertools.count()
    arguments, options = map_arrays(
        lambda array: change(array, how) if only in (None, next(places)) else array,
        (case.arguments, case.options),
    )
    return Case(*arguments, **options)


def _spoiled(array: NDArray, value: float) -> NDArray:
    array = array.copy()
    if is_float(array) and array.size:
        array.flat[array.size // 2] = value
    return array


@contextmanager
def _naming(function: Callable[..., Any], case: Case, engine: Engine) -> Iterator[None]:
    call = f"{getattr(function, '__name__', function)}{case} on {engine}"
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{call}: {error}") from None
    except Exception as error:
        error.add_note(f"while checking {call}")
        if isinstance(error, NoKernelError):
            error.add_note("if it is meant to lack this device, name the others with engines=")
        raise


def _has_kernel(function: Callable[..., Any], engine: Engine) -> bool:
    return engine.device in getattr(function, "devices", [engine.device])


def _check_call(
    engine: Engine, function: Callable[..., Any], case: Case, expected: Any, tolerance: float | None
) -> bool:
    """Returns whether a kernel ran."""
    arguments, options = map_arrays(engine.place, (case.arguments, case.options))
    inputs = _arrays(Case(*arguments, **options))
    before = _bits(inputs)

    def run() -> Any:
        with engine.running():
            return map_arrays(to_numpy, function(*arguments, **options))

    if not _has_kernel(function, engine):
        try:
            run()
        except NoKernelError:
            return False
        raise AssertionError(f"it lists no kernel for {engine.device}, yet it ran")
    result = run()
    assert_agrees(result, expected, tolerance)
    _assert_wide_enough(function, case, result, expected)
    if _bits(inputs) != before:
        raise AssertionError("it changed an input")
    repeats = isinstance(engine.stand_in, Interpreter)  # which is slow, and reports races itself
    if not repeats and _bits(as_results(run())) != _bits(as_results(result)):
        raise AssertionError("a second call gave other bits")
    return True


def _assert_wide_enough(
    function: Callable[..., Any], case: Case, result: Any, expected: Any
) -> None:
    """The error allowed depends on the result's dtype, so a narrow one must have a reason."""
    narrowest = min((array.itemsize for array in _arrays(case) if is_float(array)), default=0)
    for array, wanted in zip(as_results(result), as_results(expected), strict=True):
        if not is_float(array) or array.itemsize >= narrowest or array.dtype == wanted.dtype:
            continue
        defaults = [p.default for p in inspect.signature(function).parameters.values()]
        if not any(_names(value, array) for value in (*case.options.values(), *defaults)):
            raise AssertionError(
                f"a result is {array.dtype}, which is narrower than every float input; if that is "
                "meant, return that dtype from the reference"
            )


def _names(option: Any, array: NDArray) -> bool:
    try:
        return as_dtype(option) is as_dtype(array.dtype)
    except (TypeError, ValueError):
        return False


def _bits(arrays: list[Any]) -> list[bytes]:
    return [to_numpy(array).tobytes() for array in arrays if hasattr(array, "shape")]


def _compile_without_device(engine: Engine, function: Callable[..., Any], case: Case) -> None:
    """The interpreter shows that a GPU kernel is right, and this that it becomes PTX."""
    if engine.stand_in is None or engine.device != "cuda":
        return
    choices: list[Choice] = []
    with hooks.observe_calls(choices.append):
        engine(function, *case.arguments, **case.options)
    for choice in choices:
        for launch in choice.plan.launches:
            ptx.ptx(launch.trace(choice.target).function, choice.target)
