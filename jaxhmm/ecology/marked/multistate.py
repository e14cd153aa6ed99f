"""Marked animals that move between sites or conditions, which may be recorded with doubt."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxhmm.data import Sequences, Table
from jaxhmm.data.cells import as_label
from jaxhmm.data.ordering import as_list
from jaxhmm.ecology.base import parameter
from jaxhmm.ecology.marked.recapture import (
    DEAD,
    IS_FIRST,
    RELEASED,
    AbstractRecaptureModel,
    with_death,
)
from jaxhmm.ecology.marked.study import Study
from jaxhmm.models.base import check_states
from jaxhmm.models.row_functions import DENSITY
from jaxhmm.parameters import Parameter
from jaxhmm.parameters.description import as_param
from jaxhmm.parameters.links import PROBABILITY, SIMPLEX


class AbstractMultistate(AbstractRecaptureModel):
    """An animal survives as in the state that it leaves, and then moves."""

    def transition(self, p: Any, row: Any) -> Array:
        living, dying = self.surviving(p.log_of("survival")[0], row)
        return with_death(living[:, None] * p.movement, dying)

    def guesses(self, data: Sequences) -> dict[str, Any]:
        n_alive = self.n_states - 1
        movement = (np.eye(n_alive) + 1 / n_alive) / 2
        return {"survival": self.study.per_unit(0.65), "movement": movement}


class Multistate(AbstractMultistate):
    """The Arnason-Schwarz model: a capture shows the animal's state without error.

    Args:
        states: The symbols of the living states in the histories, such as `"ABC"`.
        survival: `[states]`, over one unit of time.
        detection: `[states]`. Fix it at 0 for a state in which no animal can be seen.
        movement: `[states, states]`, over one interval of any length, given survival.

    The other arguments, and what formulas read, are those of `CormackJollySeber`.
    """

    def __init__(
        self,
        states: Sequence[Any],
        survival: Any = None,
        detection: Any = None,
        movement: Any = None,
        *,
        intervals: Sequence[float] | None = None,
        first_time: float = 1,
        occasions: Any = None,
    ):
        self.symbols = _symbols("states", states)
        self.n_states, self.state_names = check_states(len(states) + 1, (*self.symbols, DEAD))
        self.study = Study.of(intervals, first_time, occasions)
        self.own = _parameters(self.symbols, survival, detection, movement)

    def initial(self, p: Any, row: Any) -> Array:
        return jnp.where(jnp.arange(1, self.n_states + 1) == row[RELEASED], 1.0, 0.0)

    def log_density(self, p: Any, row: Any) -> Array:
        seen, missed = p.log_of("detection")
        seen = jnp.where(jnp.arange(1, self.n_states) == row.ch, seen, -jnp.inf)
        return jnp.where(row.ch > 0, jnp.append(seen, -jnp.inf), jnp.append(missed, 0.0))

    def draw_row(self, key: PRNGKeyArray, p: Any, row: Any, state: Array) -> Array:
        return jax.random.bernoulli(key, jnp.append(p.detection, 0.0)[state]) * (state + 1.0)


class Multievent(AbstractMultistate):
    """A capture records an event, which several states may give.

    Args:
        events: For each symbol in the histories, the states that can give it, such as
            `{"B": "breeder", "N": "skipper", "U": ["breeder", "skipper"]}`. States are numbered
            as they first appear here.
        assignment: `[states, events]`, what is recorded of an animal that is caught.
        first_state: `[states]`, their shares among the animals that are first caught.

    The other arguments are those of `Multistate`.
    """

    models_first_event: ClassVar[bool] = True

    def __init__(
        self,
        events: Mapping[Any, str | Sequence[str]],
        survival: Any = None,
        detection: Any = None,
        movement: Any = None,
        assignment: Any = None,
        first_state: Any = None,
        *,
        intervals: Sequence[float] | None = None,
        first_time: float = 1,
        occasions: Any = None,
    ):
        if not isinstance(events, Mapping) or not all(map(as_list, events.values())):
            raise TypeError(f"events must give the states behind each symbol, but is {events!r}.")
        self.symbols = _symbols("events", list(events))
        alive = tuple(dict.fromkeys(state for own in events.values() for state in as_list(own)))
        self.n_states, self.state_names = check_states(len(alive) + 1, (*alive, DEAD))
        self.study = Study.of(intervals, first_time, occasions)
        allowed = np.array([[state in as_list(own) for own in events.values()] for state in alive])
        self.own = (
            *_parameters(alive, survival, detection, movement),
            _assignment(assignment, allowed, alive),
            parameter("first_state", SIMPLEX, first_state, (len(alive),), 1, alive),
        )

    def initial(self, p: Any, row: Any) -> Array:
        return jnp.append(p.first_state, 0.0)

    def log_density(self, p: Any, row: Any) -> Array:
        seen, missed = p.log_of("detection")
        is_event = jnp.arange(1, len(self.symbols) + 1) == row.ch
        recorded = jnp.where(is_event, p.log_of("assignment"), 0).sum(1)
        seen = jnp.where(row[IS_FIRST] > 0, 0, seen) + recorded
        return jnp.where(row.ch > 0, jnp.append(seen, -jnp.inf), jnp.append(missed, 0.0))

    def draw_row(self, key: PRNGKeyArray, p: Any, row: Any, state: Array) -> Array:
        first, second = jax.random.split(key)
        is_caught = jax.random.bernoulli(first, jnp.append(p.detection, 0.0)[state])
        event = jax.random.categorical(second, p.log_of("assignment")[state]) + 1.0
        return jnp.where(is_caught | (row[IS_FIRST] > 0), event, 0)

    def rows_used(self, table: Table, usual: dict[str, Any]) -> dict[str, Any]:
        return usual | {"detection": usual[DENSITY] & ~usual["initial"]}


def _symbols(argument: str, given: Sequence[Any]) -> tuple[str, ...]:
    symbols = tuple(str(as_label(symbol)) for symbol in given)
    if not symbols or len(set(symbols)) < len(symbols) or {"", "0", "."} & set(symbols):
        raise ValueError(f"{argument} needs different symbols, none '0' or '.', not {given!r}.")
    return symbols


def _parameters(
    alive: tuple[str, ...], survival: Any, detection: Any, movement: Any
) -> tuple[Parameter, ...]:
    n_alive = len(alive)
    return (
        parameter("survival", PROBABILITY, survival, (n_alive,), 1, alive),
        parameter("detection", PROBABILITY, detection, (n_alive,), 1, alive),
        parameter("movement", SIMPLEX, movement, (n_alive, n_alive), 2, alive),
    )


def _assignment(description: Any, allowed: np.ndarray, alive: tuple[str, ...]) -> Parameter:
    given = as_param(description)
    if given.value is None and given.source is None:
        # An event that few states give is likely to be the usual record of those.
        shares = allowed / allowed.sum(0) * (1 + np.eye(*allowed.shape))
        given = dataclasses.replace(given, value=shares / shares.sum(1, keepdims=True))
    own = parameter("assignment", SIMPLEX, given, allowed.shape, 1, alive)
    if (own.allowed & ~allowed).any():
        raise ValueError("assignment must be 0 where events says that a state cannot give one.")
    return own
