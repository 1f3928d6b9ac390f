"""The language that kernels are written in, usually imported as `kl`."""

from polykern.core.dtypes import (
    DType,
    bf16,
    boolean,
    compute_dtype,
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u32,
    u64,
)
from polykern.lang.arithmetic import (
    abs,
    divmod,
    fma,
    maximum,
    minimum,
    sqrt,
    unravel,
    where,
    within,
)
from polykern.lang.control import Span, Variable, loop, loop_while, otherwise, spans, var, when
from polykern.lang.kernels import kernel
from polykern.lang.memory import Array, In, Out, array_at, local
from polykern.lang.parallel import (
    barrier,
    block_reduce,
    each,
    exchange,
    target,
    task_id,
    thread_count,
    thread_id,
    warp_reduce,
)
from polykern.lang.values import Condition, Index, Value, constant, splat
from polykern.lang.vectors import concat, interleave, iota, reduce, sum, vector, zeros

__all__ = [
    "Array", "Condition", "DType", "In", "Index", "Out", "Span", "Value", "Variable", "abs",
    "array_at", "barrier", "bf16", "block_reduce", "boolean", "compute_dtype", "concat", "constant",
    "divmod", "each", "exchange", "f16", "f32", "f64", "fma", "i8", "i16", "i32", "i64",
    "interleave", "iota", "kernel", "local", "loop", "loop_while", "maximum", "minimum",
    "otherwise", "reduce", "spans", "splat", "sqrt", "sum", "target", "task_id", "thread_count",
    "thread_id", "u8", "u16", "u32", "u64", "unravel", "var", "vector", "warp_reduce", "when",
    "where", "within", "zeros",
]  # fmt: skip
