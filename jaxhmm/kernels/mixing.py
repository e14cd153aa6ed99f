"""The balance equations of a sparse chain, solved on an accelerator by running it until it mixes.

They are those of `balance.py`. The chain that is run jumps to another state with a fixed
probability, so it has no period and is not slowed by a state that is hardly ever left.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

JUMPING = 0.75
MOST_SQUARED_STATES = 2048  # up to here the matrix is squared, so that steps double every round
MOST_SQUARINGS, MOST_STEPS = 60, 100_000
ROUNDINGS = 512  # two runs that differ by less in every state have mixed

Vectors = Float[Array, "... states"]


def _highest_reached(values: Array, sources: Array, targets: Array, is_move: Array) -> Array:
    """For each state, the highest of these non-negative integers at any that it leads to."""

    def spread(state: tuple[Array, Array]) -> tuple[Array, Array]:
        new = state[0].at[sources].max(jnp.where(is_move, state[0][targets], 0))
        return new, (new != state[0]).any()

    start = values.astype(jnp.int32), jnp.bool(True)
    return lax.while_loop(lambda state: state[1], spread, start)[0]


@dataclasses.dataclass(frozen=True)
class Mixing:
    probs: Float[Array, " moves"]
    sources: Int[Array, " moves"]
    targets: Int[Array, " moves"]
    n: int
    most_lost: float

    def _by_source(self, values: Array) -> Array:
        return jnp.zeros(self.n, values.dtype).at[self.sources].add(values)

    @functools.cached_property
    def lasting(self) -> Bool[Array, " states"]:
        """The one group of states that lead to each other and keep all their mass, or none."""
        states, is_move = jnp.arange(self.n, dtype=jnp.int32), self.probs != 0
        ahead = functools.partial(
            _highest_reached, sources=self.sources, targets=self.targets, is_move=is_move
        )
        keeps = ahead(~(self._by_source(self.probs) >= 1 - self.most_lost)) == 0
        # The lowest of the highest states in reach belongs to a group that is never left.
        anchor = states == jnp.where(keeps, ahead(states), self.n).min()
        is_only_group = jnp.all((ahead(anchor) > 0) | ~keeps)
        return is_only_group & (_highest_reached(anchor, self.targets, self.sources, is_move) > 0)

    @functools.cached_property
    def _rates(self) -> tuple[Array, Array, Array]:
        """Each state's rate of leaving, and the running chain's weights of staying and moving."""
        is_flow = self.lasting[self.sources] & (self.sources != self.targets)
        flows = jnp.where(is_flow, self.probs, 0)
        total = self._by_source(flows)
        leaving = jnp.where(total > 0, total, 1)
        return leaving, 1 - JUMPING * total / leaving, JUMPING * flows / leaving[self.sources]

    def _matrix(self) -> Array | None:
        if self.n > MOST_SQUARED_STATES:
            return None
        _, stays, moves = self._rates
        return jnp.diag(stays).at[self.sources, self.targets].add(moves)

    def _move(
        self, x: Vectors, power: Array | None, transposed: bool
    ) -> tuple[Vectors, Array | None]:
        """Apply a power of the matrix and square it, or without one take a single step."""
        if power is None:
            _, stays, moves = self._rates
            origins, ends = (self.sources, self.targets)[:: -1 if transposed else 1]
            return (stays * x).at[..., ends].add(x[..., origins] * moves), None
        squared = jnp.matmul(power, power, precision="highest")
        moved = jnp.matmul(x, power.T if transposed else power, precision="highest")
        return moved, squared / squared.sum(1, keepdims=True)

    def _stationary(self) -> tuple[Vectors, Array]:
        """π or NaN, and the rounds that it took for runs from two starts to agree."""
        limits, matrix, leaving = jnp.finfo(self.probs.dtype), self._matrix(), self._rates[0]
        most = MOST_STEPS if matrix is None else MOST_SQUARINGS

        def agree(runs: Vectors) -> Bool[Array, ""]:
            one, every = runs / runs.sum(1, keepdims=True)
            allowed = ROUNDINGS * limits.eps * every + limits.tiny / limits.eps
            return ~jnp.any(jnp.abs(one - every) > allowed)

        one = jnp.arange(self.n) == jnp.argmax(self.lasting)
        rounds, runs, _ = lax.while_loop(
            lambda state: (state[0] < most) & ~agree(state[1]),
            lambda state: (state[0] + 1, *self._move(state[1], state[2], False)),
            (jnp.int32(0), jnp.stack([one, self.lasting]).astype(self.probs.dtype), matrix),
        )
        weights = runs[1] / leaving
        return jnp.where(agree(runs), weights / weights.sum(), jnp.nan), rounds

    def _series(self, b: Vectors, rounds: Array, transposed: bool) -> Vectors:
        """The sum of b after every number of steps, until the chain has mixed twice over."""
        matrix = self._matrix()

        def extend(_: Array, state: tuple[Vectors, Array | None]) -> tuple[Vectors, Array | None]:
            moved, power = self._move(*state, transposed)
            return moved + (b if matrix is None else state[0]), power

        rounds = jnp.where(b.any(), 2 * rounds if matrix is None else rounds + 1, 0)
        return JUMPING * lax.fori_loop(0, rounds, extend, (b, matrix))[0]

    def solve(self, b: Array, transposed: bool) -> Array:
        """Solve `(xA, x·1) = b` on the lasting states, or the transposed system."""
        (probs, rounds), leaving = self._stationary(), self._rates[0]
        within = jnp.where(self.lasting, b[:-1], 0)
        if transposed:
            mean = (probs * within).sum()
            centred = jnp.where(self.lasting, within - mean, 0)
            return jnp.append(self._series(centred / leaving, rounds, True), mean)
        x = self._series(within, rounds, False) / leaving
        return jnp.pad(x + (b[-1] - x.sum()) * probs, (0, 1))
