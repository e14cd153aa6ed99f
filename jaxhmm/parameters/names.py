"""The names of coefficients, by which they are read and set."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxhmm.host import namespace, replace
from jaxhmm.parameters.layout import Layout
from jaxhmm.parameters.parameter import Parameter

Names = tuple[str, ...] | None


def entry_name(parameter: Parameter, index: tuple[int, ...], states: Names) -> str:
    """Such as `transition[rest, move]`."""
    parts = [
        states[k] if states and axis < parameter.spec.state_axes else str(k)
        for axis, k in enumerate(index)
    ]
    return f"{parameter.name}[{', '.join(parts)}]" if parts else parameter.name


def slot_names(parameter: Parameter, layout: Layout, states: Names) -> list[str]:
    """Tied entries go by the name of the first."""
    firsts = [np.unravel_index(entry, layout.shape) for entry in layout.members[:, 0]]
    return [entry_name(parameter, tuple(map(int, index)), states) for index in firsts]


def _groups(parameter: Parameter, states: Names) -> Iterator[tuple[list[str], Any]]:
    """Each array of coefficients, with the names of its flattened entries."""
    parameter.for_engine()  # raises if a value is lacking
    yield slot_names(parameter, parameter.layout, states), parameter.coefficients
    for effect in parameter.slope_effects:
        entries = slot_names(parameter, effect.layout, states)
        yield [f"{entry}: {x}" for x in effect.columns for entry in entries], effect.slopes


def coefficients(parameter: Parameter, states: Names) -> dict[str, Any]:
    return {
        name: value
        for names, array in _groups(parameter, states)
        for name, value in zip(names, array.ravel(), strict=True)
    }


def with_coefficients(parameter: Parameter, values: Mapping[str, Any], states: Names) -> Parameter:
    """The parameter with those of the values that are its own."""

    def updated(names: list[str], array: Any) -> Any:
        new = [values.get(name, old) for name, old in zip(names, array.ravel(), strict=True)]
        return namespace(array, *new).array(new, array.dtype).reshape(array.shape)

    own, *slopes = (updated(*group) for group in _groups(parameter, states))
    return replace(parameter, coefficients=own).with_slopes(lambda _: slopes.pop(0))


def check_known(kind: str, name: str, known: Any) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, list(known), 3, 0)
        raise ValueError(f"The model has no {kind} {name!r}. The nearest are {close}.")
