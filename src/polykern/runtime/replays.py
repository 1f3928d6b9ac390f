"""Writing a tape as a Python function, with as little arithmetic and as few tests as will do.

Planners work out the same extents in many ways, and compare them. As polynomials, most of those are
one number. A comparison is then a bound on a difference, and is tested only if no other implies it.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from polykern.runtime import polynomials
from polykern.runtime.bounds import ANY, Bounds, floored, of_result
from polykern.runtime.polynomials import Polynomial, as_constant, combined, factored

if TYPE_CHECKING:
    from polykern.runtime.tapes import Taped

_MOST_TERMS, _LONGEST_INLINED = 5, 120
_DIFFERENCES: dict[str, Bounds] = {
    **{"<": (-math.inf, -1), "<=": (-math.inf, 0), "==": (0, 0)},
    **{">": (1, math.inf), ">=": (0, math.inf)},
}
_TEMPLATES = {
    **{"min": "{0} if {0} < {1} else {1}", "max": "{0} if {0} > {1} else {1}"},
    "input": "inputs[{0}]",
}


class _Code:
    """Straight-line code. Nothing is computed twice, and what is read once gets no variable."""

    def __init__(self) -> None:
        self._lines: list[list[Any]] = []
        self._names: dict[tuple[str, ...], str] = {}

    def define(self, template: str, *operands: str) -> str:
        if (name := self._names.get((template, *operands))) is None:
            name = self._names[template, *operands] = f"v{len(self._lines):04}"
            self._lines.append([template, operands, name])
        return name

    def test(self, template: str, *operands: str) -> list[Any]:
        """Gives the line, whose first item is its template."""
        self._lines.append(line := [template, operands, None])
        return line

    def source(self, template: str, operands: Sequence[str]) -> str:
        """The function that returns this."""
        reads = collections.Counter(operands)
        for own, its_operands, name in reversed(self._lines):
            if name is None or name in reads:
                for at, operand in enumerate(its_operands):
                    reads[operand] += own.count(f"{{{at}}}")
        body, inlined = ["def replay(inputs):"], dict[str, str]()
        for own, its_operands, name in self._lines:
            if name is None or name in reads:
                text = own.format(*[inlined.get(each, each) for each in its_operands])
                if name is None:
                    body.append(f"if not {text}: return None")
                elif reads[name] == 1 and len(text) <= _LONGEST_INLINED:
                    inlined[name] = f"({text})"
                else:
                    body.append(f"{name} = {text}")
        returned = template.format(*[inlined.get(each, each) for each in operands])
        return "\n    ".join([*body, f"return {returned}"])


class _Writer:
    def __init__(self, values: Sequence[Taped]) -> None:
        self.code = _Code()
        self._forms: dict[str, Any] = {}
        """By a taped number's name: an integer's polynomial, or a float's variable."""
        self._names: dict[Polynomial, str] = {}
        self._known: dict[Polynomial, Bounds] = {}
        """By core. These follow from the tests so far."""
        self._tests: dict[Polynomial, tuple[list[Any], Bounds]] = {}
        self._equals = _defined_inputs(values)
        for value in values:
            self._require_all(value)

    def name(self, number: Any) -> str:
        if not hasattr(number, "tape"):
            return f"({number!r})"
        form = self._form(number)
        return form if type(form) is str else self._name(form)

    def _form(self, number: Any) -> Any:
        if type(number) is int:
            return polynomials.constant(number)
        if (form := self._forms.get(number.name)) is None:
            form = self._forms[number.name] = self._derived(number)
        return form

    def _derived(self, value: Taped) -> Any:
        sign, operands = value.sign, value.operands
        if sign == "input" and value.is_fixed and type(value.value) is int:
            return polynomials.constant(value.value)  # the replay's caller sees to it
        if value.name in self._equals:
            return self._form(self._equals[value.name])
        bounds = ANY
        if sign != "input" and _are_integers(value, *operands):
            forms = [*map(self._form, operands)]
            bounds = of_result(sign, *map(self._bounds, forms))
            if len(forms) == 2 and (form := self._simplified(sign, *forms)) is not None:
                self._learn(form, bounds)
                return form
        template = _TEMPLATES.get(sign) or (
            f"{{0}} {sign} {{1}}" if len(operands) == 2 else f"{{0}}.{sign}()"
        )
        name = self.code.define(template, *map(self.name, operands))
        if type(value.value) is not int:
            return name
        if bounds[0] == bounds[1]:
            return polynomials.constant(bounds[0])
        self._learn(form := polynomials.unknown(name), bounds)
        return form

    def _simplified(self, sign: str, left: Polynomial, right: Polynomial) -> Polynomial | None:
        if sign in ("min", "max"):
            low, high = self._difference(left, right)[1]
            if low < 0 < high:
                return None
            return left if (high <= 0) == (sign == "min") else right
        form = combined(sign, left, right)
        return None if form is None or len(form) > _MOST_TERMS else form

    def _name(self, form: Polynomial) -> str:
        if (name := self._names.get(form)) is None:
            name = self._names[form] = self._computed(form)
        return name

    def _computed(self, form: Polynomial) -> str:
        define = self.code.define
        if (number := as_constant(form)) is not None:
            return f"({number})"
        scale, core, offset = factored(form)
        if offset:
            scaled = self._name(tuple([(monomial, abs(scale) * n) for monomial, n in core]))
            return define(f"{offset} {'+' if scale > 0 else '-'} {{0}}", scaled)
        if scale != 1:
            return define("-{0}" if scale == -1 else f"{{0}} * {scale}", self._name(core))
        monomial, times = form[-1]
        if len(form) > 1:
            rest, last = self._name(form[:-1]), self._name(((monomial, abs(times)),))
            return define("{0} + {1}" if times > 0 else "{0} - {1}", rest, last)
        if len(monomial) == 1:
            return monomial[0]
        return define("{0} * {1}", self._name(((monomial[:-1], 1),)), monomial[-1])

    def _bounds(self, form: Polynomial) -> Bounds:
        if (number := as_constant(form)) is not None:
            return number, number
        scale, core, offset = factored(form)
        low, high = self._known.get(core, ANY)
        low, high = (low, high) if scale > 0 else (high, low)
        return low * scale + offset, high * scale + offset

    def _difference(self, left: Polynomial, right: Polynomial) -> tuple[Polynomial, Bounds]:
        form = combined("-", left, right) or ()
        total: Bounds = 0, 0
        for monomial, times in form:
            term: Bounds = times, times
            for name in monomial:
                term = of_result("*", term, self._known.get(polynomials.unknown(name), ANY))
            total = of_result("+", total, term)
        self._learn(form, total)
        self._learn(form, of_result("-", self._bounds(left), self._bounds(right)))
        return form, self._bounds(form)

    def _learn(self, form: Polynomial, bounds: Bounds, *, must_test: bool = False) -> None:
        if bounds == ANY or as_constant(form) is not None:
            return
        scale, core, offset = factored(form)
        low, high = bounds[0] - offset, bounds[1] - offset
        low, high = (low, high) if scale > 0 else (-high, -low)
        low, high = -floored(-low, abs(scale)), floored(high, abs(scale))
        least, most = self._known.get(core, ANY)
        self._known[core] = max(low, least), min(high, most)
        if must_test and (low > least or high < most):
            line, tested = self._tests.get(core) or (self.code.test("", self._name(core)), ANY)
            low, high = low if low > least else tested[0], high if high < most else tested[1]
            self._tests[core] = line, (low, high)
            span = f"{low} <= " * (low > -math.inf) + "{0}" + f" <= {high}" * (high < math.inf)
            line[0] = f"{{0}} == {low}" if low == high else span

    def _require_all(self, value: Taped) -> None:
        form, test = self._form(value), self.code.test
        if value.name in self._equals:
            test(f"inputs[{value.operands[0]}] == {{0}}", self._name(form))
        if type(form) is not str:
            self._learn(form, value.bounds, must_test=True)
        elif value.is_fixed and value.sign != "input":
            test(f"{{0}}.hex() == {value.value.hex()!r}", form)
        # A != comes last, when the others may have made it a bound.
        for (sign, _), other in sorted(value.conditions.items(), key=lambda it: "!=" in it[0]):
            if not _are_integers(value, other):
                test(f"{{0}} {sign} {{1}}", self.name(value), self.name(other))
                continue
            difference, (low, high) = self._difference(form, self._form(other))
            if sign == "!=" and low < 0 < high:
                test("{0} != 0", self._name(difference))
            else:
                side = sign if sign != "!=" else ">" if low >= 0 else "<"
                self._learn(difference, _DIFFERENCES[side], must_test=True)


def _are_integers(*numbers: Any) -> bool:
    return all([isinstance(each, int) for each in numbers])


def _defined_inputs(values: Sequence[Taped]) -> dict[str, Any]:
    """The inputs that must equal a product of others, as a dense array's strides do."""
    equals: dict[str, Any] = {}

    def is_product_without(number: Any, unwanted: Taped) -> bool:
        if type(number) is int or number is unwanted:
            return number is not unwanted
        if number.name in equals:
            return is_product_without(equals[number.name], unwanted)
        if number.sign == "*" and _are_integers(number):
            return all([is_product_without(each, unwanted) for each in number.operands])
        return bool(number.sign == "input")

    for value in values:
        for (sign, _), other in value.conditions.items():
            if sign == "==" and _are_integers(value, other):
                for one, another in ((value, other), (other, value)):
                    is_free = one.sign == "input" and not one.is_fixed and one.name not in equals
                    if is_free and is_product_without(another, one):
                        equals[one.name] = another
                        break
    return equals


def write(values: Sequence[Taped], template: str, results: Sequence[Taped], scope: Any) -> Any:
    """The function of the inputs that gives `template` with these results in it, or else None."""
    needed = {each.name for each in results}
    for value in reversed(values):
        if value.conditions or value.bounds != ANY or value.is_fixed or value.name in needed:
            read = value, *value.operands, *value.conditions.values()
            needed.update([each.name for each in read if hasattr(each, "tape")])
    writer = _Writer([each for each in values if each.name in needed])
    scope |= {"inf": math.inf, "nan": math.nan}
    exec(writer.code.source(template, [*map(writer.name, results)]), scope)
    replay: Callable[[Sequence[Any]], Any] = scope["replay"]
    return replay
