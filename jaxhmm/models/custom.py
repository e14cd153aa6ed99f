"""A model that the user writes as three functions of the parameters and one row."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxhmm.data import VALUES, Sequences, Table
from jaxhmm.data.ordering import as_list
from jaxhmm.host import replace
from jaxhmm.models.base import at_least, check_states
from jaxhmm.models.row_functions import DENSITY, Needs, RowFunction
from jaxhmm.models.rows import AbstractRowModel
from jaxhmm.parameters import Parameter
from jaxhmm.parameters.description import as_param
from jaxhmm.parameters.links import REAL, Link

Function = Callable[[Any, Any], Any]


class CustomHMM(AbstractRowModel):
    """A model from functions `f(p, row)`, written with `jax.numpy`.

    `p` has the parameters' natural values, as attributes or items; one with a formula has that of
    the row. `row` has the row's numbers by column, or is the row itself if the data are an array.

    Args:
        parameters: By name, numbers or any `jh.param`. Its bounds or link say what range it has.
        initial: Gives `[N]` probabilities or `Logits` for a first row; or `"stationary"`.
        transition: Gives `[N, N]` probabilities, `Logits` or an operator, for the move into a row.
        log_density: Gives `[N]` log-densities. A row with no observation at all is skipped.
        observations: The columns that are observed, and may be missing. All others are covariates.
        draw: `draw(key, p, row, state)` gives a random observation, or a dict of them by column.
        cdf: Gives `[N]` values of Pr(X ≤ x), or for counts the pair Pr(X < x), Pr(X ≤ x).
        extra: `extra(p)` gives a term to add to the total log-likelihood.
    """

    n_states: int = eqx.field(static=True)
    state_names: tuple[str, ...] | None = eqx.field(static=True)
    own: tuple[Parameter, ...]
    functions: tuple[tuple[str, Any], ...] = eqx.field(static=True)
    observations: tuple[str, ...] = eqx.field(static=True)
    needs: tuple[tuple[str, Needs], ...] | None = eqx.field(static=True)

    def __init__(
        self,
        n_states: int,
        parameters: Mapping[str, Any],
        initial: Function | Literal["stationary"],
        transition: Function,
        log_density: Function,
        *,
        observations: str | Sequence[str] | None = None,
        draw: Callable[[Any, Any, Any, Any], Any] | None = None,
        cdf: Function | None = None,
        extra: Callable[[Any], Any] | None = None,
        state_names: Sequence[str] | None = None,
    ):
        self.n_states, self.state_names = check_states(n_states, state_names)
        self.own = tuple(_parameter(name, given) for name, given in parameters.items())
        functions: dict[str, Any] = {"transition": transition, DENSITY: log_density}
        if not isinstance(initial, str) or initial != "stationary":
            functions["initial"] = initial
        optional = {"draw": draw, "cdf": cdf, "extra": extra}
        functions |= {name: function for name, function in optional.items() if function is not None}
        for name, function in functions.items():
            if not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r:.60}.")
        self.functions, self.needs = tuple(functions.items()), None
        self.observations = tuple(as_list(observations)) or (VALUES,)

    def function(self, part: str) -> Callable[..., Any] | None:
        return dict(self.functions).get(part)

    def sized_by(self, table: Table) -> Self:
        return replace(self, own=tuple(_sized_by_data(parameter, table) for parameter in self.own))

    def encode(self, table: Table) -> tuple[Self, Sequences]:
        if self.observations == (VALUES,) and VALUES not in table.columns:
            raise ValueError("Say which of the table's columns are observed, with observations=.")
        return super().encode(table)

    @property
    def has_extra_term(self) -> bool:
        return "extra" in dict(self.functions)

    def extra_log_likelihood(self, data: Sequences) -> Array | None:
        if not self.has_extra_term:
            return None
        extra, constant = dict(self.functions)["extra"], at_least(data.dtype, self.own)
        params = {p.name: p.for_engine() for p in constant if not p.effects}
        return jnp.asarray(RowFunction(lambda p, _: extra(p), False)(params, ({}, {})), data.dtype)


def _parameter(name: str, description: Any) -> Parameter:
    given = as_param(description)
    usual = REAL if given.rules.link is None else Link.named(given.rules.link)
    parameter = Parameter.described(name, usual, given, state_axes=0)
    if usual.event_ndim and parameter.given_shape is None:
        raise ValueError(f"{name} needs a value, to say how many probabilities it has.")
    return parameter if given.source else parameter.sized(parameter.given_shape or ())


def _sized_by_data(parameter: Parameter, table: Table) -> Parameter:
    """A column or a network has the shape of its values in one row."""
    if parameter.spec.layout is not None:
        return parameter
    (effect,) = parameter.effects
    inputs = effect.encode(table, effect.read(table), table.is_real, REAL)[1]
    shape = inputs.shape[len(table.shape) :]
    if parameter.network:
        shape = jax.eval_shape(
            eqx.nn.inference_mode(parameter.network.module), jnp.zeros(shape)
        ).shape
    return parameter.sized(() if shape == (1,) else shape)
