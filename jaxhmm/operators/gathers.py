"""Any pattern of moves, applied by gathering each state's sources. A scatter would be slower."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxhmm.arithmetic import AbstractArithmetic, Message
from jaxhmm.idioms import stored
from jaxhmm.operators.base import AbstractStep, Moves
from jaxhmm.operators.pattern import Pattern

MOST_PADDING = 0.2  # as a share of a table
FREE_PADDING = 1024  # this many entries cost less than another table
UNROLLED_SOURCES = 32


class Table(NamedTuple):
    """The same number of incoming moves for some states, padded where a state has fewer."""

    states: Pattern | None
    """None for all of them."""
    sources: Pattern
    """`[width, states]`."""
    moves: Pattern
    """Each entry's place in the list of moves; in the padding, the place after the last."""


def _tabulate(sources: np.ndarray, targets: np.ndarray, n_states: int) -> Iterator[Table]:
    """A first table takes the moves that most states have, and further ones what is left.

    So a hub has a table to itself, and does not widen that of the others.
    """
    order = np.argsort(targets, kind="stable").astype(np.int32)
    left = np.bincount(targets, minlength=n_states)
    ends = np.cumsum(left)
    while (states := np.flatnonzero(left)).size:
        if len(states) >= (1 - MOST_PADDING) * n_states:
            states = np.arange(n_states)
        widths = np.sort(left[states])
        sizes = widths * len(states)
        padding = widths * np.arange(1, len(states) + 1) - np.cumsum(widths)
        width = widths[padding <= MOST_PADDING * sizes + FREE_PADDING][-1]
        places = ends[states] - left[states] + np.arange(width)[:, None]
        is_real = places < ends[states]
        moves = order.take(places, mode="clip")
        yield Table(
            None if len(states) == n_states else Pattern(states.astype(np.int32)),
            Pattern(sources[moves]),
            Pattern(np.where(is_real, moves, np.int32(len(order)))),
        )
        left = np.maximum(left - width, 0)


def _reordering(old: tuple[Table, ...], new: tuple[Table, ...], n_moves: int) -> list[Pattern]:
    """Where each entry of the new tables lies in the old ones, laid end to end."""
    moves = np.concatenate([table.moves.host.ravel() for table in old] + [[n_moves]])
    places = np.empty(n_moves + 1, np.int32)
    places[moves] = np.arange(len(moves))
    return [Pattern(places[table.moves.host]) for table in new]


@dataclasses.dataclass(frozen=True)
class Tables:
    """A list of moves, and its tables in both directions."""

    sources: Pattern
    targets: Pattern
    n_states: int
    incoming: tuple[Table, ...] = dataclasses.field(compare=False, repr=False)
    outgoing: tuple[Table, ...] = dataclasses.field(compare=False, repr=False)

    @classmethod
    def of(cls, sources: Pattern, targets: Pattern, n_states: int) -> Self:
        pairs = np.sort(sources.host.astype(np.int64) * n_states + targets.host)
        if (repeated := pairs[1:][pairs[1:] == pairs[:-1]]).size:
            source, target = divmod(repeated[0], n_states)
            raise ValueError(f"The move from {source} to {target} is listed more than once.")
        incoming = tuple(_tabulate(sources.host, targets.host, n_states))
        outgoing = tuple(_tabulate(targets.host, sources.host, n_states))
        return cls(sources, targets, n_states, incoming, outgoing)

    def reversed(self) -> Self:
        return type(self)(self.targets, self.sources, self.n_states, self.outgoing, self.incoming)


def _take(x: Array, indices: Array) -> Array:
    """Index the axis before the lanes."""
    return x.at[..., indices, :].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _with_zero(arithmetic: AbstractArithmetic, weights: list[Array]) -> Array:
    """Arrays laid end to end, and then the weight of the padding."""
    rows = [x.reshape(-1, x.shape[-1]) for x in weights]
    return stored(jnp.concatenate([*rows, jnp.full_like(rows[0][:1], arithmetic.zero)]))


class Gathers(AbstractStep):
    weights: tuple[Float[Array, "width states lanes"], ...]
    """One array for each incoming table."""
    tables: Tables = eqx.field(static=True)

    @classmethod
    def from_list(cls, arithmetic: AbstractArithmetic, weights: Array, tables: Tables) -> Self:
        weights = _with_zero(arithmetic, [weights])
        return cls(tuple(_take(weights, table.moves.load()) for table in tables.incoming), tables)

    @property
    def n_states(self) -> int:
        return self.tables.n_states

    def apply(self, arithmetic: AbstractArithmetic, message: Message) -> Message:
        if message.ndim > 2:  # XLA gathers from several layers at once far more slowly
            return jnp.stack([self.apply(arithmetic, layer) for layer in message])
        moved = jnp.full_like(message, arithmetic.zero)
        for k, (table, weights) in enumerate(zip(self.tables.incoming, self.weights, strict=True)):
            sources = table.sources.load()
            if len(sources) > UNROLLED_SOURCES:
                part = arithmetic.sum(arithmetic.times(_take(message, sources), weights), axis=-3)
            else:
                gathered = [_take(message, row) for row in sources]
                part = arithmetic.add(list(map(arithmetic.times, gathered, weights)))
            if table.states is None:
                moved = arithmetic.add([moved, part]) if k else part
            else:
                states = table.states.load()
                part = arithmetic.add([_take(moved, states), part])
                moved = moved.at[..., states, :].set(part, unique_indices=True)
        return moved

    def transpose(self, arithmetic: AbstractArithmetic) -> Self:
        tables, weights = self.tables, _with_zero(arithmetic, list(self.weights))
        places = _reordering(tables.incoming, tables.outgoing, len(tables.sources.host))
        return type(self)(tuple(_take(weights, p.load()) for p in places), tables.reversed())

    def count_once(self, arithmetic: AbstractArithmetic, before: Message, after: Message) -> Self:
        def in_table(table: Table, weights: Array) -> Array:
            ahead = after if table.states is None else _take(after, table.states.load())
            moved = arithmetic.times(_take(before, table.sources.load()), weights)
            return arithmetic.to_linear(arithmetic.times(moved, ahead))

        return type(self)(tuple(map(in_table, self.tables.incoming, self.weights)), self.tables)

    def into(self, arithmetic: AbstractArithmetic, states: Int[Array, " lanes"]) -> Message:
        lanes = jnp.arange(len(states))
        column = jnp.full((self.n_states, len(states)), arithmetic.zero, self.weights[0].dtype)
        for table, weights in zip(self.tables.incoming, self.weights, strict=True):
            listed = jnp.arange(self.n_states) if table.states is None else table.states.load()
            place = jnp.minimum(jnp.searchsorted(listed, states), len(listed) - 1)
            own = weights[:, place, lanes % weights.shape[-1]]
            own = jnp.where(listed[place] == states, own, arithmetic.zero)
            # Zero is the least weight in any arithmetic, so the padding changes nothing.
            column = column.at[table.sources.load()[:, place], lanes].max(own)
        return column

    def moves(self) -> Moves:
        tables = self.tables
        places = np.concatenate([table.moves.host.ravel() for table in tables.incoming])
        real = np.flatnonzero(places < len(tables.sources.host))
        weights = jnp.concatenate([x.ravel() for x in self.weights])[Pattern(real).load()]
        return Moves(tables.sources.host[places[real]], tables.targets.host[places[real]], weights)
