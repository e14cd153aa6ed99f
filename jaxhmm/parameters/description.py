"""What users say about a parameter."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxhmm.data.formulas import parse
from jaxhmm.data.ordering import as_list
from jaxhmm.host import Frozen
from jaxhmm.parameters.effects import AbstractEffect, Column, Network

Entry = int | str | tuple[int | str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Prior:
    """A log-density, compared by identity so that it can be part of a compilation key."""

    density: Any

    def __call__(self, value: Any) -> Any:
        return getattr(self.density, "log_prob", self.density)(value)


@dataclasses.dataclass(frozen=True)
class Rules:
    """All that is said of a parameter but its numbers."""

    formulas: tuple[tuple[Entry, str], ...] = ()
    """Each with the first indices of the entries that it is for."""
    fixed: Frozen = dataclasses.field(default_factory=lambda: Frozen.of(False))
    tied: Frozen | bool = False
    bounds: tuple[float, float] | None = None
    increasing: bool = False
    link: str | None = None
    prior: Prior | None = None
    directions: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Param:
    """A parameter as the user describes it."""

    value: Any = None
    rules: Rules = dataclasses.field(default_factory=Rules)
    source: AbstractEffect | None = None
    """What gives its whole value in each row."""


def param(
    value: Any = None,
    *,
    formula: str | Mapping[Entry, str] | None = None,
    fixed: Any = False,
    tied: Any = None,
    bounds: tuple[float | None, float | None] | None = None,
    increasing: bool = False,
    link: str | None = None,
    prior: Callable[[Any], Any] | Any = None,
) -> Param:
    """Describe a parameter. Without a value, a fit chooses its start from the data.

    Args:
        value: On the natural scale; with a formula, where all its terms are 0. It may also be
            `jh.network(...)` or `jh.towards(...)`, to give those a link or a prior.
        formula: One for all states, or `{state: formula}`, or `{(i, j): formula}`.
        fixed: Whether it is not estimated: one flag, or a mask.
        tied: True if all states share it, or labels that are equal where entries share it.
        bounds: `(lower, upper)`, either of which may be None.
        increasing: Whether it rises from each state to the next.
        link: The name of the scale on which it is estimated and on which a formula acts.
        prior: A distribution, or a function that gives a log-density. It is of the value, or
            with a formula or network of the slopes or weights.
    """
    inner = (
        value
        if isinstance(value, Param)
        else as_param(value)
        if isinstance(value, str)
        else Param(value)
    )
    mask = np.asarray(fixed)
    if mask.dtype != bool:
        raise TypeError(f"fixed must be True, False or a mask of them, not {fixed!r}.")
    if mask.any() and isinstance(inner.source, Network):
        raise ValueError("To hold a network's weights, give a function: lambda x: module(x).")
    if mask.any() and inner.value is None:
        raise ValueError("A fixed parameter needs a value.")
    formulas: Any = (
        formula.items() if isinstance(formula, Mapping) else [((), formula)] * bool(formula)
    )
    for _, text in formulas:
        if not isinstance(text, str):
            raise TypeError(f"A formula must be text such as '~ temp', not {text!r}.")
        parse(text)
    if prior is not None and not callable(getattr(prior, "log_prob", prior)):
        raise TypeError(f"prior must be a distribution or a function, not {prior!r}.")
    if bounds is not None and link is not None:
        raise ValueError("Give bounds or a link, not both: bounds choose the link.")
    if increasing and (mask.any() or np.any(tied is not None and tied is not False)):
        raise ValueError("An increasing parameter cannot also be fixed or tied.")
    if inner.source is not None and (formulas or tied is not None or increasing):
        raise ValueError("A network or a column gives the whole value: it takes no constraint.")
    rules = Rules(
        tuple(formulas) or inner.rules.formulas,
        Frozen.of(mask | inner.rules.fixed.array),
        _ties(tied),
        None if bounds is None else _bounds(bounds),
        bool(increasing),
        link,
        None if prior is None else Prior(prior),
        inner.rules.directions,
    )
    return dataclasses.replace(inner, rules=rules)


def _ties(tied: Any) -> Frozen | bool:
    if np.ndim(tied) == 0:
        return bool(tied)
    if np.asarray(tied).dtype == bool:
        raise TypeError("tied takes labels, equal where entries are tied, such as [0, 0, 1].")
    return Frozen.of(np.unique(tied, return_inverse=True)[1].reshape(np.shape(tied)))


def _bounds(bounds: Any) -> tuple[float, float]:
    if len(bounds) != 2 or any(np.ndim(bound) for bound in bounds):
        raise ValueError(f"bounds must be two numbers, (lower, upper), not {bounds!r}.")
    lower, upper = bounds
    return -np.inf if lower is None else float(lower), np.inf if upper is None else float(upper)


def fixed(value: Any) -> Param:
    """A parameter that is not estimated."""
    return param(value, fixed=True)


def column(name: str | Sequence[str]) -> Param:
    """A parameter that is known in each row: one column for all states, or one for each."""
    return Param(source=Column(tuple(as_list(name))))


def network(module: Any, inputs: str | Sequence[str]) -> Param:
    """A parameter that an Equinox module computes, on the link scale, from one row's `inputs`.

    The module gets those columns as one vector. It is trained with everything else.
    """
    if not as_list(inputs):
        raise ValueError("A network needs the names of its input columns.")
    return Param(source=Network(module, tuple(as_list(inputs))))


def towards(*directions: str) -> Param:
    """An angle's mean that is drawn from 0 towards these columns' directions, in radians.

    It is the direction of `(1, 0) + Σ β (cos θ, sin θ)`, with a β for each column and state.
    """
    if not directions:
        raise ValueError("towards needs the name of a column of directions.")
    return Param(0.0, Rules(fixed=Frozen.of(True), directions=directions))


def as_param(description: Any) -> Param:
    if isinstance(description, str):
        if not description.lstrip().startswith("~"):
            raise ValueError(
                f"{description!r} is no parameter. A formula starts with '~', and a value that is "
                "known in each row is jh.column(name)."
            )
        return param(formula=description)
    if isinstance(description, Mapping):
        return param(formula=description)
    return description if isinstance(description, Param) else Param(description)
