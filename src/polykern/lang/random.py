"""Counter-based random numbers: the same key and counter give the same bits on every device."""

from __future__ import annotations

from collections.abc import Sequence

from polykern.core.dtypes import DType, f32, f64, u32, u64
from polykern.lang.tracer import kernel_error
from polykern.lang.values import Index, Value, as_value, unify

__all__ = ["philox", "random_bits", "uniform"]

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def philox(counter: Sequence[Index], key: Sequence[Index]) -> tuple[Value, ...]:
    """Philox4x32-10: four random uint32 words from a counter of four words and a key of two.

    Any word may be a vector, which gives each lane a generator of its own.
    """
    if (len(counter), len(key)) != (4, 2):
        raise kernel_error(
            f"kl.philox needs 4 counter words and 2 key words, got {len(counter)} and {len(key)}"
        )
    words = unify(*(_integer(word, u32) for word in counter))
    keys = [_integer(word, u32) for word in key]
    for _ in range(_ROUNDS):
        (low0, high0), (low1, high1) = (
            _halves(word.to(u64) * multiplier)
            for word, multiplier in zip(words[::2], _MULTIPLIERS, strict=True)
        )
        words = [high1 ^ (words[1] ^ keys[0]), low1, high0 ^ (words[3] ^ keys[1]), low0]
        keys = [word + step for word, step in zip(keys, _KEY_STEPS, strict=True)]
    return tuple(words)


def random_bits(seed: Index, index: Index, stream: Index = 0) -> tuple[Value, Value]:
    """Two random uint64 values for each distinct seed, index and stream, which have 64 bits each.

    This is `philox` with the key `seed` and the counter (index, stream), low words first.
    """
    counter = [*_halves(_integer(index, u64)), *_halves(_integer(stream, u64))]
    words = [word.to(u64) for word in philox(counter, _halves(_integer(seed, u64)))]
    return words[0] | words[1] << 32, words[2] | words[3] << 32


def uniform(bits: Value, dtype: DType = f32) -> Value:
    """A float strictly between 0 and 1, from the high bits of a random uint32 or uint64.

    It is the middle of one of 2^23 equal steps for float32, or of 2^52 for float64.
    """
    if dtype not in (f32, f64) or bits.dtype not in (u32, u64) or bits.dtype.bits < dtype.bits:
        raise kernel_error(
            "kl.uniform makes float32 from uint32 or uint64, and float64 from uint64, "
            f"not {dtype} from {bits.dtype}"
        )
    word, digits = (u32, 23) if dtype is f32 else (u64, 52)
    fraction = (bits >> bits.dtype.bits - digits).to(word)
    from_one_to_two = (fraction | as_value(1.0, dtype).bitcast(word)).bitcast(dtype)
    return from_one_to_two - (1 - 2.0 ** -(digits + 1))


def _integer(operand: Index, dtype: DType) -> Value:
    value = as_value(operand % (1 << dtype.bits) if isinstance(operand, int) else operand, dtype)
    if not value.dtype.is_integer:
        raise kernel_error(f"seeds and counters are integers, not {value.dtype}")
    return value.to(dtype)


def _halves(wide: Value) -> tuple[Value, Value]:
    return wide.to(u32), (wide >> 32).to(u32)
