"""The two kinds of message that a schedule carries: a weight for each state, or one state."""

import abc

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxhmm.arithmetic import AbstractArithmetic, MaxPlus


class AbstractMessages(eqx.Module):
    """What a schedule needs to know of a message. Lanes are the last axis of every array.

    A transfer is what a chunk makes of each message of the basis, which is its first axis.
    """

    @abc.abstractmethod
    def guess(self, like: Array) -> Array:
        """A message to start from when nothing is known."""

    @abc.abstractmethod
    def agree(self, x: Array, y: Array) -> Bool[Array, "... lanes"]: ...

    @abc.abstractmethod
    def basis(self, like: Array) -> Array:
        """One message for each state."""

    @abc.abstractmethod
    def through(self, transfer: Array, message: Array) -> Array:
        """Where a transfer takes a message."""

    @abc.abstractmethod
    def compose(self, earlier: Array, later: Array) -> Array: ...

    def gap(self, x: Array, y: Array) -> Array:
        """The difference of two messages that agree, in relative terms."""
        raise NotImplementedError

    def rescale(self, so_far: Array, log_scales: Array) -> Array:
        """Add a block's scales to those of the basis so far."""
        return so_far

    def transfer(self, exits: Array, log_scales: Array) -> Array:
        return exits


class Vectors(AbstractMessages):
    """Weights of the states.

    Transfers need a logarithmic arithmetic. They have one more column than there are states, for
    the scale: a prediction need not sum to 1, so its scale cannot be recovered from it.
    """

    arithmetic: AbstractArithmetic
    up_to_a_factor: bool = eqx.field(static=True, default=False)

    def guess(self, like: Array) -> Array:
        return jnp.full_like(like, self.arithmetic.one)

    def _comparable(self, x: Array) -> Array:
        return self.arithmetic.divide(x, self.arithmetic.sum(x)) if self.up_to_a_factor else x

    def agree(self, x: Array, y: Array) -> Bool[Array, "... lanes"]:
        return self.arithmetic.agree(self._comparable(x), self._comparable(y))

    def gap(self, x: Array, y: Array) -> Array:
        logs = [self.arithmetic.to_log(self._comparable(message)) for message in (x, y)]
        return jnp.where(y == self.arithmetic.zero, 0, logs[0] - logs[1])

    def basis(self, like: Array) -> Array:
        n_states = len(like)
        identity = self.arithmetic.from_linear(jnp.eye(n_states, dtype=like.dtype))
        return jnp.broadcast_to(identity[..., None], (n_states, *like.shape))

    def through(self, transfer: Array, message: Array) -> Array:
        moved = self.arithmetic.contract(transfer, message)
        return self.arithmetic.divide(moved[:-1], moved[-1])

    def compose(self, earlier: Array, later: Array) -> Array:
        product = self.arithmetic.contract(later, earlier[:, :-1])
        return _relative(product.reshape(-1, product.shape[-1])).reshape(product.shape)

    def rescale(self, so_far: Array, log_scales: Array) -> Array:
        return _relative(so_far + _relative(log_scales))

    def transfer(self, exits: Array, log_scales: Array) -> Array:
        return jnp.pad(exits, ((0, 0), (0, 1), (0, 0))) + log_scales[:, None]


def _relative(logs: Array) -> Array:
    """Drop the factor common to a lane, which would otherwise grow and crowd out the digits."""
    return MaxPlus().divide(logs, MaxPlus().sum(logs))


class States(AbstractMessages):
    """The state that a path is in."""

    n_states: int = eqx.field(static=True)

    def guess(self, like: Array) -> Array:
        return jnp.zeros_like(like)

    def agree(self, x: Array, y: Array) -> Bool[Array, "... lanes"]:
        return x == y

    def basis(self, like: Array) -> Array:
        return jnp.arange(self.n_states, dtype=like.dtype)[:, None] + jnp.zeros_like(like)

    def through(self, transfer: Array, message: Array) -> Array:
        return self.compose(message[None], transfer)[0]

    def compose(self, earlier: Array, later: Array) -> Array:
        return jnp.take_along_axis(later, earlier, axis=0)
