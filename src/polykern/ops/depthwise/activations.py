"""Functions of a convolution's total, applied in its kernel before the one rounding."""

from __future__ import annotations

from dataclasses import dataclass

from polykern.core import options
from polykern.core.dtypes import DType
from polykern.core.views import View
from polykern.lang.formulas.derivatives import differentiate
from polykern.lang.formulas.graph import Formula
from polykern.lang.formulas.promotion import Kind
from polykern.lang.formulas.recording import record_function
from polykern.ops.elementwise.declaration import Declaration
from polykern.ops.elementwise.function import Elementwise
from polykern.ops.stages.activations import NAMED
from polykern.ops.stages.passes import Application
from polykern.ops.stages.stage import Result, Stage


@dataclass(frozen=True)
class Activation:
    """A compile-time value. Its formula reads the total, and a gradient's reads dy as well."""

    formula: Formula

    @property
    def gradient(self) -> Activation:
        """dy * f'(total)."""
        return Activation(differentiate(self.formula, (1,), (0,)))

    def on(self, result: View, *operands: View) -> Application:
        """As the stage after a pass that writes `result`, of (batch, channels, *size)."""
        stage = Stage(self.formula, (Result(result.dtype),), approximate=result.dtype.is_half)
        return Application((result,), stage, (result, *operands), result.shape)


def read_activation(caller: str, given: object, real: DType) -> Activation | None:
    """The `activation` option of a call that computes in `real`."""
    if given is None:
        return None
    given = given.snapshot() if isinstance(given, Elementwise) else given
    if isinstance(given, str):
        function = NAMED[options.choice(caller, "activation", given, list(NAMED))]
        recording = record_function(lambda z: function(*z), [Kind(real)], function)
    elif isinstance(given, Declaration):
        recording = given.recording((Kind(real),))
    else:
        raise TypeError(
            f"{caller}: activation must be None, one of {', '.join(map(repr, NAMED))} or a "
            f"pk.elementwise function of one argument, got {given!r}"
        )
    if recording.is_tuple:
        raise TypeError(f"{caller}: activation must return one value, but {given!r} gives a tuple")
    return Activation(recording.formula)
