"""Stages written as Python functions, which NumPy can run too."""

import functools

import numpy as np

from polykern.core.dtypes import as_dtype
from polykern.lang.formulas.elements import Element
from polykern.lang.formulas.graph import computed_as
from polykern.lang.formulas.promotion import Kind, Standing
from polykern.lang.formulas.recording import record_function
from polykern.ops.stages.op import apply
from polykern.ops.stages.recording import reduced
from polykern.ops.stages.stage import Stage


def reduce(kind, value, axes):
    if isinstance(value, Element):
        return reduced(kind, value, axes)
    return getattr(np, "var" if kind == "variance" else kind)(value, axes, keepdims=True)


total, mean, variance = (functools.partial(reduce, kind) for kind in ("sum", "mean", "variance"))


def stage_of(function, operands, results, approximate=False):
    kinds = [
        Kind(computed_as(as_dtype(x.dtype)))
        if hasattr(x, "dtype")
        else Kind(as_dtype("float64"), Standing.NUMBER)
        for x in operands
    ]
    formula = record_function(lambda elements: function(*elements), kinds, function).formula
    return Stage(formula, tuple(results), approximate)


def run_stage(engine, function, operands, results, approximate=False):
    shape = np.broadcast_shapes(*map(np.shape, operands))
    stage = stage_of(function, operands, results, approximate)
    return engine(apply, *operands, stage=stage, shape=shape)


def in_float64(function, operands):
    return function(*[np.asarray(x).astype(np.float64) for x in operands])
