"""A model that the user writes as three functions of the parameters and one row."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from jaxhmm.arithmetic import Weights
from jaxhmm.data import VALUES, Sequences, Table, covariates
from jaxhmm.data.ordering import as_list
from jaxhmm.host import replace
from jaxhmm.kernels.chain import Chain, Term
from jaxhmm.kernels.rowwise import PerRow, density_term, varying_transition_term
from jaxhmm.kernels.stationary import log_stationary_of
from jaxhmm.kernels.transitions import Logits, as_operator, as_weights, operator_term
from jaxhmm.models.base import KNOWN_STATES, AbstractModel, Key, StreamTails, at_least, check_states
from jaxhmm.models.row_functions import DENSITY, Needs, RowFunction, encode_rows, find_needs
from jaxhmm.parameters import Parameter
from jaxhmm.parameters.description import as_param
from jaxhmm.parameters.links import REAL, Link

Function = Callable[[Any, Any], Any]


class CustomHMM(AbstractModel):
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
    """What each function reads. None until the model has seen data."""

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

    def __getattr__(self, name: str) -> Any:
        for parameter in self.__dict__.get("own", ()):
            if parameter.name == name:
                return parameter.value
        raise AttributeError(f"CustomHMM has no attribute or parameter {name!r}.")

    @property
    def event_ndim(self) -> None:
        return None

    @property
    def has_extra_term(self) -> bool:
        return "extra" in dict(self.functions)

    def encode(self, table: Table) -> tuple[Self, Sequences]:
        if self.observations == (VALUES,) and VALUES not in table.columns:
            raise ValueError("Say which of the table's columns are observed, with observations=.")
        model = self if self.needs else self._having_seen(table)
        encoded = encode_rows(dict(model.needs or ()), model.parameters, table, self.observations)
        rows = encoded.by_function
        heads = {"first": jax.tree.map(table.first_rows, rows.get("initial", rows["transition"]))}
        moves = jax.tree.map(table.next_rows, rows["transition"])
        in_rows = {DENSITY: rows[DENSITY], "transition": moves}
        model = replace(model, own=encoded.parameters)
        return model, self.sequences(table, (encoded.marks,), in_rows, heads)

    def _having_seen(self, table: Table) -> Self:
        own = tuple(_sized_by_data(parameter, table) for parameter in self.own)
        functions = {
            name: f for name, f in self.functions if name in ("initial", "transition", DENSITY)
        }
        needs = find_needs(functions, own, table, self.n_states, VALUES in self.observations)
        return replace(self, own=own, needs=tuple(needs.items()))

    def covariates_in_use(self, data: Sequences) -> dict[str, tuple[np.ndarray, ...]]:
        parts = (
            (data.heads["first"][1], data.lengths > 0),
            (data.covariates["transition"][1], data.continues()),
            (data.covariates[DENSITY][1], data.observed(0)),
        )
        return {
            name: tuple(x[used] for x in own) for rows, used in parts for name, own in rows.items()
        }

    def _per_row(
        self, part: str, rows: PyTree, data: Sequences, key: Key, n_axes: int | None = None
    ) -> tuple[RowFunction, PyTree, PyTree]:
        """One of the functions as `function(params, row)`, its params, and its rows."""
        source = part if part in dict(self.needs or ()) else DENSITY
        need, parameters = dict(self.needs or ())[source], at_least(data.dtype, self).parameters
        names = (
            need.parameters
            if part == source
            else [p.name for p in self.own if not p.effects or p.name in need.varying]
        )
        params = {name: parameters[name].for_engine() for name in names}
        n_axes = 1 + data.is_padded if n_axes is None else n_axes
        varying = {
            name: parameters[name].rows(own, n_axes, data.dtype, key)
            for name, own in rows[1].items()
        }
        return (
            RowFunction(dict(self.functions)[part], VALUES in self.observations),
            params,
            (rows[0], varying),
        )

    def chain(self, data: Sequences, key: Key = None) -> Chain:
        function, params, rows = self._per_row(
            "transition", data.covariates["transition"], data, key
        )
        per_row = functools.partial(PerRow, batched=data.is_padded)
        if jax.tree.leaves(rows):
            moves, _ = varying_transition_term(per_row(function, params, rows), data.dtype)
        else:
            moves = operator_term(function(params, rows), data.dtype)
        function, params, rows = self._per_row(DENSITY, data.covariates[DENSITY], data, key)
        rows = data.observations[0], data.covariates.get(KNOWN_STATES), rows
        densities, _ = density_term(per_row(_Scores(function), params, rows), data.dtype)
        return data.chain(self._initial_term(data, key), moves, densities, self.n_states)

    def _initial_term(self, data: Sequences, key: Key) -> Term:
        part = "initial" if "initial" in dict(self.functions) else "transition"
        function, params, rows = self._per_row(part, data.heads["first"], data, key, n_axes=1)

        def of_row(row: PyTree) -> Any:
            value = function(params, row)
            if part == "transition":
                return Weights(log_stationary_of(as_operator(value, data.dtype)), is_log=True)
            return value if isinstance(value, Logits) else jnp.asarray(value, data.dtype)

        if not jax.tree.leaves(rows) or data.batch is None:
            return Term(as_weights, of_row(jax.tree.map(lambda x: x[0], rows)))
        return Term(as_weights, jax.vmap(of_row)(rows), batched_params=True)

    def encode_unobserved(self, table: Table) -> tuple[Self, Sequences]:
        if "draw" not in dict(self.functions):
            raise ValueError("To simulate, a CustomHMM needs the function draw.")
        covariates.refuse_own_lags(table, self.inputs, self.observations)
        stand_ins = {name: np.ones(table.shape) for name in self.observations}
        model, data = self.encode(
            replace(
                table,
                computed=dict(table.computed) | stand_ins,
                columns=stand_ins | dict(table.columns),
            )
        )
        return model, dataclasses.replace(data, observations=(np.full(table.shape, np.nan),))

    def draw(self, key: PRNGKeyArray, data: Sequences, states: Array) -> dict[str, Any]:
        function, params, rows = self._per_row("draw", data.covariates[DENSITY], data, None)

        def one(key: PRNGKeyArray, row: PyTree, state: Array) -> Any:
            return function.function(key, *function.arguments(params, row), state)

        drawn = jax.jit(jax.vmap(one))(jax.random.split(key, len(states)), rows, states)
        return jax.tree.map(
            np.array, drawn if isinstance(drawn, dict) else {self.observations[0]: drawn}
        )

    def tails(self, data: Sequences) -> dict[str, StreamTails]:
        if "cdf" not in dict(self.functions):
            raise ValueError("For residuals, a CustomHMM needs the function cdf.")
        function, params, rows = self._per_row("cdf", data.covariates[DENSITY], data, None)
        cdfs = jax.jit(jax.vmap(functools.partial(function, params)))(rows)
        cdfs = [
            x + data.observations[0][:, None]
            for x in (cdfs if isinstance(cdfs, tuple) else [cdfs] * 2)
        ]
        before, at = ((jnp.log(x), jnp.log1p(-jnp.minimum(x, 1))) for x in cdfs)
        return {
            self.observations[0]: StreamTails(before, at, data.covariates.get(KNOWN_STATES, 0.0))
        }

    def extra_log_likelihood(self, data: Sequences) -> Array | None:
        if not self.has_extra_term:
            return None
        extra, constant = dict(self.functions)["extra"], at_least(data.dtype, self.own)
        params = {p.name: p.for_engine() for p in constant if not p.effects}
        return jnp.asarray(RowFunction(lambda p, _: extra(p), False)(params, ({}, {})), data.dtype)


@dataclasses.dataclass(frozen=True)
class _Scores:
    """The user's log-densities, but for missing observations and known states."""

    function: RowFunction

    def __call__(self, params: PyTree, rows: PyTree) -> Array:
        mark, known, row = rows
        logs = jnp.where(jnp.isnan(mark), 0, jnp.asarray(self.function(params, row), mark.dtype))
        return logs if known is None else logs + known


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
