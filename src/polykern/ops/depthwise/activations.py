"""Functions of a convolution's total, applied in its kernel before the one rounding."""

from __future__ import annotations

from dataclasses import dataclass

from polykern.core.dtypes import DType
from polykern.core.views import View
from polykern.lang.formulas.derivatives import differentiate
from polykern.lang.formulas.graph import Formula
from polykern.ops.stages.activations import activation_formula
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
    formula = activation_formula(caller, given, real)
    return Activation(formula) if formula else None
