"""sin and cos, over the whole range. Huge arguments take a branch of their own."""

from __future__ import annotations

import math
import operator

from polykern.core.dtypes import f32, f64, i32, u32, u64, unsigned
from polykern.lang import polynomials
from polykern.lang.arithmetic import FRACTION_BITS, fma, real
from polykern.lang.control import loop, var, when
from polykern.lang.exponentials import nearest_multiple
from polykern.lang.polynomials import horner
from polykern.lang.tracer import current, lanewise
from polykern.lang.values import Operand, Value, constant, select
from polykern.lang.vectors import concat, reduce

# All parts but the last are short: below the limit, their products with a quadrant are exact.
_HALF_PI = {
    f32: (1.57080078125, -4.453584551811218e-06, -8.706138032721356e-10, 6.223371969669989e-14),
    f64: (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32),
}
_MODERATE = {f32: 6400.0, f64: 1.6e6}

_TWO_OVER_PI = bytes.fromhex(
    "0000000000000000"  # room for a window that starts before the point
    "a2f9836e4e441529fc2757d1f534ddc0db6295993c439041fe5163abdebbc561b7246e3a424dd2e0"
    "06492eea09d1921cfe1deb1cb129a73ee88235f52ebb4484e99c7026b45f7e413991d639835339f4"
    "9c845f8bbdf9283b1ff897ffde05980fef2f118b5a0a6d1f6d367ecf27cb09b74f463f669e5fea2d"
    "7527bac7ebe5f17b3d0739f78a5292ea6bfb5fb11f8d5d0856033046fc7b6bab"
)
_WINDOW_WORDS = {f32: 3, f64: 6}
_WORD = (1 << 32) - 1


@lanewise
def sin(value: Operand) -> Value:
    x = real(value)
    r, quadrant = _reduced(abs(x))
    bits = quadrant.dtype
    return _flipped(_sine(r, quadrant), x.bitcast(bits))


@lanewise
def cos(value: Operand) -> Value:
    r, quadrant = _reduced(abs(real(value)))
    return _sine(r, quadrant + 1)


def _flipped(value: Value, top_bit: Value) -> Value:
    sign = top_bit & 1 << top_bit.dtype.bits - 1
    return (value.bitcast(sign.dtype) ^ sign).bitcast(value.dtype)


def _sine(r: Value, quadrant: Value) -> Value:
    """sin(r + quadrant * pi / 2)."""
    square = r * r
    sine = fma(r * square, horner(square, polynomials.SIN[r.dtype]), r)
    cosine = fma(square, horner(square, polynomials.COS[r.dtype]), 1.0)
    return _flipped(select(quadrant & 1 == 0, sine, cosine), quadrant << r.dtype.bits - 2)


def _reduced(x: Value) -> tuple[Value, Value]:
    """r within about pi / 4 of zero, and n, such that x = r + n pi / 2, for x >= 0."""
    n, count = nearest_multiple(x, 2 / math.pi)
    r = x
    for part in _HALF_PI[x.dtype]:
        r = fma(n, -part, r)
    remainder, quadrant = var(r), var(count.bitcast(unsigned(x.dtype.itemsize)))
    with when(reduce(x > _MODERATE[x.dtype], operator.or_)):
        # A register at a time, turning the vectors, so that this long code is compiled once.
        target = current().target
        width = math.gcd(x.lanes, target.lanes(x.dtype)) if target.model == "simd" else 1
        waiting = var(x)
        for _ in loop(x.lanes // width):
            part_of_x = waiting.get()[:width]
            huge = (part_of_x > _MODERATE[x.dtype]) & (part_of_x < math.inf)
            results = (*_reduced_exactly(part_of_x), part_of_x)
            for variable, result in zip((remainder, quadrant, waiting), results, strict=True):
                old = variable.get()
                new = select(huge, result, old[:width])
                variable.set(concat([old[width:], new]) if width < x.lanes else new)
    return remainder.get(), quadrant.get()


def _reduced_exactly(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's way: multiply, in integers, by just those bits of 2 / pi that matter."""
    fraction, bits = FRACTION_BITS[x.dtype], unsigned(x.dtype.itemsize)
    pattern, bias = x.bitcast(bits), (1 << x.dtype.bits - fraction - 2) - 1
    significand = ((pattern & (1 << fraction) - 1) | 1 << fraction).to(u64)
    # Earlier bits would add only whole turns.
    start = (pattern >> fraction).to(u32) - (bias + fraction + 2 - 64)
    window = _window(start, _WINDOW_WORDS[x.dtype], (bias + 64 - fraction) // 32)

    product = [constant(0, u64)] * len(window)  # least word first, and modulo the window's size
    for place, digit in enumerate(
        [significand & _WORD, significand >> 32][: x.dtype.itemsize // 4]
    ):
        carry = constant(0, u64)
        for i, word in enumerate(window[::-1][: len(window) - place], place):
            total = digit * word.to(u64) + product[i] + carry
            product[i], carry = total & _WORD, total >> 32

    top = product[-1].to(u32) + (1 << 29)  # two bits of quadrant, rounded to the nearest
    turn = ((top & (1 << 30) - 1).bitcast(i32) - (1 << 29)).to(f64)
    for place, word in enumerate(product[-2::-1][:3], 1):
        turn = fma(word.to(u32).to(f64), 2.0 ** (-32 * place), turn)
    return (turn * (math.pi / 2 * 2.0**-30)).to(x.dtype), (top >> 30).to(bits)


def _window(start: Value, count: int, last_start_word: int) -> list[Value]:
    """`count` words of the table from bit `start`. Selects do the look-up, with no memory."""
    steps = [1 << bit for bit in reversed(range(last_start_word.bit_length()))]
    table = [_TWO_OVER_PI[4 * i : 4 * i + 4] for i in range(sum(steps) + count + 1)]
    words = [constant(int.from_bytes(word, "big"), u32) for word in table]
    for step in steps:
        moved = start & 32 * step != 0
        words = [select(moved, words[i + step], words[i]) for i in range(len(words) - step)]
    shift = start & 31
    return [words[i] << shift | words[i + 1] >> 1 >> 31 - shift for i in range(count)]
