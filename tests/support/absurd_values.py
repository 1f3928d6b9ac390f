"""Arguments that a careless caller might pass, and valid calls spoiled with them."""

import decimal
import fractions
import inspect

import ml_dtypes
import numpy as np

from polykern.testing import Case

_NUMBERS = (
    *(0, 1, -1, 2, 3, -3, 255, 2**31, -(2**31) - 1, 2**32, 2**50, 2**62, 2**63, -(2**63), 2**64),
    *(10**400, 0.0, -0.0, 0.5, 2.0, -1.5, 1e-320, 1e308, np.nan, np.inf, -np.inf, 1j, True, False),
    *(np.int8(2), np.uint64(2**64 - 1), np.float16(1), np.float32("nan"), np.True_),
    *(fractions.Fraction(1, 2), decimal.Decimal(2)),
)
_WORDS = "", "same", "SAME", "causal", "float16", "int8", "channels_last", "relu", "\0\n'\"{}%s"
_OTHERS = None, ..., b"3", object(), len, int, np.float32, slice(2), range(3), {1}, {"a": 1}, {}
_DTYPES = (
    *("bool", "int8", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64"),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, "longdouble", "complex64", ">f4", ">i8"),
    *("object", "U2", "S1", "datetime64[s]", "timedelta64[s]", "i1,f4", "V0"),
)
_SHAPES = (), (0,), (1,), (3,), (2, 0), (3, 3), (1, 1, 1), (2, 3, 4), (2, 3, 4, 3), (1,) * 64


def absurd(dice, depth=0):
    kind = dice.pick(*["number"] * 4, "word", "other", "array", *["sequence"] * 2 * (depth < 2))
    if kind == "array":
        return np.ones(dice.choice(_SHAPES), dice.choice(_DTYPES))
    if kind == "sequence":
        first, count = absurd(dice, depth + 1), dice.pick(0, 1, 2, 2, 3, 4, 70)
        items = [first] * count
        if items and dice.random() < 0.4:
            items[-1] = absurd(dice, depth + 1)
        return dice.pick(list, tuple)(items)
    return dice.choice({"number": _NUMBERS, "word": _WORDS, "other": _OTHERS}[kind])


def _damaged(dice, array):
    way = dice.pick("dtype", "dtype", "value", "value", "cut", "empty", "rank", "kind")
    if way == "dtype":
        return np.ones(array.shape, dice.choice(_DTYPES))
    if way == "kind" or not array.size or not array.ndim:
        return dice.pick(np.ma.array, np.ndarray.tolist, np.transpose, _read_only)(array)
    if way == "value":
        array = array.copy()
        with np.errstate(all="ignore"):
            odd = np.array(dice.pick(np.nan, np.inf, -np.inf, -1, 0, 2.0**62)).astype(array.dtype)
        array.flat[dice.randrange(array.size)] = odd
        return array
    if way == "rank":
        return dice.pick(array[0], array[None], array[..., None], array.ravel())
    axis = dice.randrange(array.ndim)
    return array.take(range(0 if way == "empty" else array.shape[axis] - 1), axis)


def _read_only(array):
    return np.broadcast_to(array, array.shape)


def _changed(dice, value, other):
    if isinstance(value, np.ndarray) and value.dtype.kind != "O" and dice.random() < 0.7:
        return _damaged(dice, value)
    if isinstance(value, list | tuple) and value and dice.random() < 0.6:
        items, at = list(value), dice.randrange(len(value))
        items[at] = _changed(dice, items[at], other)
        return items
    return other(dice)


def spoiled(dice, function, case, other=absurd):
    """The call with one or two of its parameters changed, whether or not it gave them."""
    arguments, options = list(case.arguments), dict(case.options)
    parameters = list(inspect.signature(function).parameters.values())[len(arguments) :]
    names = {*options, *(p.name for p in parameters if not p.kind.name.startswith("VAR"))}
    places = [*range(len(arguments)), *sorted(names)]
    for place in dice.sample(places, min(len(places), dice.pick(1, 1, 1, 2))):
        if isinstance(place, int):
            arguments[place] = _changed(dice, arguments[place], other)
        else:
            options[place] = _changed(dice, options.get(place), other)
    return Case(*arguments, **options)
