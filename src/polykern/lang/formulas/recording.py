"""Running a user's function on elements, to get its formula."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from polykern.core.dtypes import DType
from polykern.core.errors import KernelError
from polykern.lang.formulas.elements import Element, as_element, held_as, read, record
from polykern.lang.formulas.graph import Builder, Formula
from polykern.lang.formulas.promotion import Kind, Standing, promote
from polykern.lang.tracer import definition_line, trace


class Recording(NamedTuple):
    formula: Formula
    dtypes: tuple[DType, ...]
    """Of the results, as they are stored."""
    is_tuple: bool


def record_function(
    call: Callable[[list[Any]], Any], kinds: Sequence[Kind | None], source: Callable[..., Any]
) -> Recording:
    """`call` is given an element for each kind. Errors that no line caused point at `source`."""
    builder = Builder()
    elements = [kind and read(builder, at, kind) for at, kind in enumerate(kinds)]
    returned = trace(lambda: call(elements), None, functools.partial(record, builder))
    is_tuple = isinstance(returned, tuple | list)
    items = list(returned) if is_tuple else [returned]
    if not items or not all(isinstance(item, Element | int | float) for item in items):
        raise KernelError(
            f"{definition_line(source)}: an elementwise function must return a value, or a tuple "
            f"of values, got {returned!r}"
        )
    results = [as_element(builder, item) for item in items]
    dtypes = [promote([result.kind], Standing.ARRAY).dtype for result in results]
    places = [held_as(result, dtype) for result, dtype in zip(results, dtypes, strict=True)]
    return Recording(builder.formula(places), tuple(dtypes), is_tuple)
