"""Exact binomial draws in float64, in a time that does not grow with the number of trials.

Every lane is a draw of its own, with a chance of at most a half, and depends on no other lane.
"""

from __future__ import annotations

import math

from polykern import lang as kl
from polykern.core.dtypes import f64
from polykern.ops.sampling.exact import LN2, any_lane, exp2, log2, log2_of_one_plus, polynomial

MOST_TRIALS = 1 << 53
LEAST_MEAN_FOR_REJECTION = 16.0

_STIRLING_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)
_STIRLING_TABLE = (
    0.08106146679532726,
    0.04134069595540929,
    0.02767792568499834,
    0.02079067210376509,
    0.01664469118982119,
    0.01387612882307075,
)


def by_inversion(trials: kl.Value, chance: kl.Value, seed: kl.Value, counter: kl.Value) -> kl.Value:
    """For small means: walk up the probabilities until they cover a uniform number."""
    odds = chance / (1 - chance)
    left = kl.var(kl.uniform(kl.random_bits(seed, counter)[0], f64))
    term = kl.var(exp2(trials * log2_of_one_plus(-chance)))
    successes, step = kl.var(kl.zeros(f64, trials.lanes)), kl.var(kl.zeros(f64))

    def unfinished() -> kl.Value:
        # Rounding can leave a sliver that no term covers, so negligible terms end the walk too.
        return (left.get() > term.get()) & (step.get() < trials) & (term.get() > 2.0**-64)

    for _ in kl.loop_while(lambda: any_lane(unfinished())):
        going = unfinished()
        successes.add(kl.where(going, kl.constant(1.0, f64), 0.0))
        left.set(kl.where(going, left.get() - term.get(), 0.0))
        ratio = (trials - step.get()) * odds * (1 / (step.get() + 1))
        term.set(kl.where(going, term.get() * ratio, 0.0))
        step.add(1.0)
    return successes.get()


def _floor(x: kl.Value) -> kl.Value:
    """For |x| < 2^51. Larger numbers give something as far out."""
    nearest = x + 1.5 * 2**52 - 1.5 * 2**52
    return kl.where(nearest > x, nearest - 1, nearest)


def _stirling_rest(count: kl.Value, small: bool = True) -> kl.Value:
    """ln(count!) less Stirling's formula in count + 1."""
    inverse = 1 / (count + 1)
    rest = inverse * polynomial(inverse * inverse, _STIRLING_SERIES)
    for whole, value in enumerate(_STIRLING_TABLE if small else ()):
        rest = kl.where(count == whole, value, rest)
    return rest


def by_rejection(trials: kl.Value, chance: kl.Value, seed: kl.Value, counter: kl.Value) -> kl.Value:
    """For large means: Hörmann's transformed rejection with squeeze (BTRS).

    The exact test is arranged around the mode, so that its terms grow with the square root of the
    number of trials and their rounding stays harmless up to MOST_TRIALS.
    """
    spread = kl.sqrt(trials * chance * (1 - chance))
    b = 1.15 + 2.53 * spread
    a = -0.0873 + 0.0248 * b + 0.01 * chance
    squeeze, height = 0.92 - 4.2 / b, (2.83 + 5.1 / b) * spread
    mode = (trials + 1) * chance + 2.0**52 - 2.0**52
    mode = kl.where(mode > (trials + 1) * chance, mode - 1, mode)
    centre = trials * chance - mode + 0.5

    result, attempt = kl.var(kl.constant(math.nan, f64, trials.lanes)), kl.var(kl.zeros(kl.i64))
    for _ in kl.loop_while(lambda: any_lane(result.get() != result.get())):
        u, v = (kl.uniform(bits, f64) for bits in kl.random_bits(seed, counter, attempt.get()))
        edge = 0.5 - abs(u - 0.5)
        offset = _floor((2 * a / edge + b) * (u - 0.5) + centre)
        k = mode + offset
        open_ = (result.get() != result.get()) & (k >= 0) & (k <= trials)
        accepted = kl.var(open_ & (edge >= 0.07) & (v <= squeeze))
        with kl.when(any_lane(open_ & ~accepted.get())):
            below, above = mode + 1, trials - mode + 1
            log_ratio = (
                offset * log2(chance * above / ((1 - chance) * below))
                - (k + 0.5) * log2_of_one_plus(offset / below)
                - (trials - k + 0.5) * log2_of_one_plus(-offset / above)
            )
            rests = _stirling_rest(mode, False) + _stirling_rest(trials - mode, False)
            rests -= _stirling_rest(k) + _stirling_rest(trials - k)
            under = log2(v * height / (a / (edge * edge) + b)) <= log_ratio + rests * (1 / LN2)
            accepted.set(accepted.get() | (open_ & under))
        result.set(kl.where(accepted.get(), k, result.get()))
        attempt.add(1)
    return result.get()
