"""The number systems that the recursions run in.

A message has the shape `[..., states, lanes]`. Lanes are the minor axis so that they fill the
processor's vector registers however few states there are.

| arithmetic  | holds         | when underflow may have mattered              |
|-------------|---------------|-----------------------------------------------|
| `Strict`    | probabilities | gives NaN as soon as a state becomes too rare |
| `Bracketed` | probabilities | gives NaN if a lower and an upper bound part  |
| `Leaky`     | probabilities | the backward pass finds mass on its leak      |
| `Log`       | logarithms    | never                                         |
| `MaxPlus`   | logarithms    | never; it keeps the best path, not the sum    |
"""

import abc
import functools
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from jaxhmm.host import namespace
from jaxhmm.idioms import (
    MANY_STATES,
    SLAB,
    UNROLLED_STATES,
    larger,
    reduce_states,
    semiring_product,
    stored,
    sum_in_stages,
)

# Two messages that differ by less than this many roundings are the same message.
ROUNDINGS = 16
FEWEST_MULTIPLIED = 4096  # fewer logarithms than this cost less than the branch that saves them

Message = Float[Array, "*layers states lanes"]
Total = Float[Array, "*layers lanes"]
Matrix = Float[Array, "states states #lanes"]


def safe_log(x: Array) -> Array:
    """The logarithm, with a derivative of 0 at 0."""
    return jnp.where(x == 0, -jnp.inf, _log(jnp.where(x == 0, 1, x)))


@jax.custom_jvp
def _log(x: Array) -> Array:
    return jnp.log(x)


@_log.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """JAX 0.10 differentiates `t / x` by way of `x ** -2`, which overflows for a rare state."""
    (x,), (tangent,) = primals, tangents
    scale = lax.stop_gradient(1 / x)  # XLA would cancel a division
    return _log(x), tangent * scale / (x * scale)


def _log_of_shifted(total: Array) -> Array:
    """`safe_log` for a sum that is 0 or at least 1, whose derivatives need no rule."""
    return jnp.where(total == 0, -jnp.inf, jnp.log(jnp.where(total == 0, 1, total)))


def zero_if_impossible(log_total: Any) -> Any:
    """A logarithm that can be subtracted from its own terms without giving NaN."""
    return namespace(log_total).where(log_total == -jnp.inf, 0, log_total)


def softmax(logits: Message) -> Message:
    """Logits that are all `-inf` give zeros."""
    shift = zero_if_impossible(MaxPlus().sum(lax.stop_gradient(logits)))
    weights = stored(jnp.exp(logits - shift[..., None, :]))
    total = reduce_states(jnp.add, weights, -2)
    return weights * (1 / jnp.where(total == 0, 1, total))[..., None, :]


@jax.custom_jvp
def log_softmax(logits: Message) -> Message:
    """Unlike JAX's, it leaves logits that are all `-inf` as they are."""
    return Log().divide(logits, Log().sum(logits))


@log_softmax.defjvp
def _(primals: tuple[Message], tangents: tuple[Message]) -> tuple[Message, Message]:
    """Left to itself, XLA takes a logarithm for every entry of the gradient, one at a time."""
    (logits,), (tangent,) = primals, tangents
    return log_softmax(logits), tangent - (softmax(logits) * tangent).sum(-2, keepdims=True)


class Weights(eqx.Module):
    """Non-negative numbers in the form they were given, so that no conversion loses them early."""

    values: Any
    is_log: bool = eqx.field(static=True, default=False)

    def encoded(self, arithmetic: "AbstractArithmetic") -> Array:
        return (arithmetic.from_log if self.is_log else arithmetic.from_linear)(self.values)


class BothWays(Weights):
    """Logarithms, and the numbers themselves where those are cheaper than their exponentials.

    Whichever an arithmetic does not use is never computed.
    """

    plain: Any = None

    def encoded(self, arithmetic: "AbstractArithmetic") -> Array:
        return self.plain if isinstance(arithmetic, AbstractScaled) else self.values


def softmax_weights(logits: Message, offset: Array | float = 0.0) -> Weights:
    """The softmax, with a zero offset on its logarithms whose gradient can count the moves."""
    return BothWays(log_softmax(logits) + offset, True, softmax(logits))


class AbstractArithmetic(eqx.Module):
    """A semiring, and the means to tell whether its rounding can be trusted."""

    one: eqx.AbstractClassVar[float]
    zero: eqx.AbstractClassVar[float]
    # Whether a NaN, once it appears, means that the rest of the run is wasted.
    gives_up: ClassVar[bool] = False

    @abc.abstractmethod
    def from_log(self, x: Array) -> Array: ...
    @abc.abstractmethod
    def from_linear(self, x: Array) -> Array: ...
    @abc.abstractmethod
    def to_log(self, x: Array) -> Array: ...
    @abc.abstractmethod
    def to_linear(self, x: Array) -> Array: ...
    @abc.abstractmethod
    def times(self, x: Array, y: Array) -> Array: ...
    @abc.abstractmethod
    def divide(self, x: Message, total: Total) -> Message: ...
    @abc.abstractmethod
    def sum(self, x: Array, axis: int = -2) -> Array: ...

    @abc.abstractmethod
    def add(self, terms: list[Array]) -> Array:
        """The sum of arrays, entry by entry."""

    @abc.abstractmethod
    def by_logarithm(self, x: Array, derivative: Array) -> Array:
        """Turn a derivative by an encoded weight into that by the weight's logarithm."""

    @abc.abstractmethod
    def agree(self, x: Array, y: Array) -> Bool[Array, "..."]:
        """Entry by entry, whether two messages are equal but for rounding, in relative terms."""

    def encode(self, tree: PyTree) -> PyTree:
        """Replace all `Weights` in a pytree by arrays in this arithmetic."""
        return jax.tree.map(
            lambda weights: weights.encoded(self),
            tree,
            is_leaf=lambda node: isinstance(node, Weights),
        )

    def merge(self, terms: list[Array]) -> Array:
        """Add the weights of several ways to make one move, even where paths are not added."""
        return self.add(terms)

    def contract(self, matrix: Matrix, message: Message) -> Message:
        """The product of a row vector and a matrix, in every lane."""
        return self.sum(self.times(message[..., None, :], matrix), axis=-3)

    def count(self, matrix: Array, before: Array, after: Array) -> Array:
        """Sum `before[i] * matrix[i, j] * after[j]` over steps and chunks, as plain numbers.

        The messages are `[steps, states, sequences, chunks]`; the matrix broadcasts against
        `[steps, states, states, sequences, chunks]`.
        """
        pairs = self.times(self.times(before[:, :, None], matrix), after[:, None])
        return self.to_linear(pairs).sum((0, -1))

    def log_product(self, scales: Float[Array, "steps lanes"]) -> Float[Array, " lanes"]:
        return sum_in_stages(stored(self.to_log(scales)), 0)

    def start(self, message: Message) -> Message:
        """The message as this arithmetic carries it through a forward pass."""
        return message

    def weigh(self, predicted: Message, density: Message) -> Message:
        return self.times(predicted, density)

    def guard(self, predicted: Message, scale: Total) -> Message:
        """Make NaN of what underflow may have spoilt in a step's prediction."""
        return predicted

    def certify(self, filtered: Array, scales: Array) -> tuple[Array, Array]:
        """A block's filtered messages and their scales, the latter NaN where they are in doubt."""
        return filtered, scales

    def rebalance(
        self, filtered: Message, beta: Message, ahead: Message
    ) -> tuple[Message, Message]:
        """Rescale a backward step's messages, if rounding lets the posterior's sum drift from 1."""
        return beta, ahead

    def leaked(self, beta: Message, scales: Total) -> Total:
        """The posterior mass of paths that this arithmetic made up, in each row.

        It is in units of the leak, as sums of numbers near underflow are slow.
        """
        return jnp.zeros_like(scales)

    def most_leaked(self, like: Message) -> float:
        """How much of that may be taken for none."""
        return 0.0

    def denoise(self, probs: Array) -> Array:
        """Posteriors in which what only the leak reaches is exactly 0."""
        return probs


class AbstractScaled(AbstractArithmetic):
    """Sums and products of probabilities that are rescaled at every step."""

    one: ClassVar[float] = 1.0
    zero: ClassVar[float] = 0.0

    def from_log(self, x: Array) -> Array:
        return jnp.exp(x)

    def from_linear(self, x: Array) -> Array:
        return x

    def to_log(self, x: Array) -> Array:
        return jnp.log(x)

    def to_linear(self, x: Array) -> Array:
        return x

    def times(self, x: Array, y: Array) -> Array:
        return x * y

    def divide(self, x: Message, total: Total) -> Message:
        return x * (1 / total)[..., None, :]

    def sum(self, x: Array, axis: int = -2) -> Array:
        return reduce_states(jnp.add, x, axis)

    def add(self, terms: list[Array]) -> Array:
        return functools.reduce(jnp.add, terms)

    def by_logarithm(self, x: Array, derivative: Array) -> Array:
        return x * derivative

    def agree(self, x: Array, y: Array) -> Bool[Array, "..."]:
        return jnp.abs(x - y) <= ROUNDINGS * jnp.finfo(x.dtype).eps * y

    def contract(self, matrix: Matrix, message: Message) -> Message:
        if len(matrix) > UNROLLED_STATES and matrix.shape[-1] == 1 and message.shape[-1] > 1:
            return jnp.matmul(matrix[..., 0].T, message, precision="highest")
        return semiring_product(jnp.add, jnp.multiply, message, matrix)

    def count(self, matrix: Array, before: Array, after: Array) -> Array:
        steps, n_states, _, chunks = before.shape
        if len(matrix) > 1 or matrix.shape[-1] > 1 or steps * chunks == 1:
            return super().count(matrix, before, after)
        if chunks >= n_states:  # a product for each step needs no transposed copies
            pairs = stored(jnp.einsum("sibc,sjbc->sbij", before, after, precision="highest")).sum(0)
        else:
            pairs = jnp.einsum("sibc,sjbc->bij", before, after, precision="highest")
        pairs = jnp.moveaxis(pairs, 0, -1)
        return pairs * matrix[0, ..., 0]

    def log_product(self, scales: Float[Array, "steps lanes"]) -> Float[Array, " lanes"]:
        # A logarithm costs more than a whole step, so take one of several scales multiplied.
        one_by_one, whole = super().log_product, len(scales) - len(scales) % SLAB
        if scales.size < FEWEST_MULTIPLIED or not whole:
            return one_by_one(scales)
        products = stored(functools.reduce(jnp.multiply, jnp.split(scales[:whole], SLAB)))
        return lax.cond(
            jnp.all(products >= jnp.finfo(scales.dtype).tiny),
            lambda: one_by_one(jnp.concatenate([products, scales[whole:]])),
            lambda: one_by_one(scales),
        )

    @staticmethod
    def underflow(message: Message) -> float:
        """More than one step can lose from one entry of a message by flushing products to zero."""
        return 4 * message.shape[-2] * float(jnp.finfo(message.dtype).tiny)


class Strict(AbstractScaled):
    """Plain scaling, for as long as every state is predicted far above what underflow takes."""

    gives_up: ClassVar[bool] = True

    def _floor(self, message: Message) -> float:
        return self.underflow(message) / float(jnp.finfo(message.dtype).eps)

    def guard(self, predicted: Message, scale: Total) -> Message:
        unscaled = predicted * scale[..., None, :]
        return jnp.where(unscaled >= self._floor(predicted), predicted, jnp.nan)

    def certify(self, filtered: Array, scales: Array) -> tuple[Array, Array]:
        return filtered, jnp.where(scales >= self._floor(filtered), scales, jnp.nan)


class Leaky(AbstractScaled):
    """Scaling that rounds underflow up, as if a trickle of mass leaked into every state.

    The result is an upper bound, and is exact if the posterior puts no mass on the leak.
    """

    def weigh(self, predicted: Message, density: Message) -> Message:
        return predicted * density + self.underflow(predicted)

    def leaked(self, beta: Message, scales: Total) -> Total:
        return self.sum(beta) / scales

    def _noise(self, like: Array) -> float:
        return float(jnp.finfo(like.dtype).tiny) ** 0.5

    def most_leaked(self, like: Message) -> float:
        return self._noise(like) / 2 / self.underflow(like)

    def denoise(self, probs: Array) -> Array:
        return jnp.where(probs < self._noise(probs), 0, probs)


class Bracketed(AbstractScaled):
    """Two layers, one plain and one leaky. The truth lies between, so it needs no backward pass."""

    def start(self, message: Message) -> Message:
        return jnp.stack([message, message])

    def weigh(self, predicted: Message, density: Message) -> Message:
        leak = jnp.array([0, self.underflow(predicted)], predicted.dtype)
        return predicted * density + leak[:, None, None]

    def certify(self, filtered: Array, scales: Array) -> tuple[Array, Array]:
        lower, upper = filtered[:, 0], filtered[:, 1]
        gaps = jnp.abs(upper - lower)
        gaps = stored(gaps) if gaps.shape[-2] >= MANY_STATES else gaps
        gap = self.sum(gaps) + jnp.abs(scales[:, 1] / scales[:, 0] - 1)
        return lower, jnp.where(gap <= ROUNDINGS * jnp.finfo(gap.dtype).eps, scales[:, 0], jnp.nan)


class AbstractLogarithmic(AbstractArithmetic):
    """Products as sums of logarithms, which nothing underflows."""

    one: ClassVar[float] = 0.0
    zero: ClassVar[float] = -jnp.inf

    def from_log(self, x: Array) -> Array:
        return x

    def from_linear(self, x: Array) -> Array:
        return safe_log(x)

    def to_log(self, x: Array) -> Array:
        return x

    def to_linear(self, x: Array) -> Array:
        return jnp.exp(x)

    def times(self, x: Array, y: Array) -> Array:
        return x + y

    def divide(self, x: Message, total: Total) -> Message:
        return x - zero_if_impossible(total)[..., None, :]

    def by_logarithm(self, x: Array, derivative: Array) -> Array:
        return derivative

    def agree(self, x: Array, y: Array) -> Bool[Array, "..."]:
        tolerance = ROUNDINGS * jnp.finfo(x.dtype).eps
        return jnp.isclose(x, y, rtol=tolerance, atol=tolerance)


class Log(AbstractLogarithmic):
    """Log-sum-exp: always right, and safe to differentiate beside `-inf`."""

    def sum(self, x: Array, axis: int = -2) -> Array:
        shift = zero_if_impossible(MaxPlus().sum(lax.stop_gradient(x), axis))
        return shift + _log_of_shifted(
            reduce_states(jnp.add, jnp.exp(x - jnp.expand_dims(shift, axis)), axis)
        )

    def add(self, terms: list[Array]) -> Array:
        shift = zero_if_impossible(MaxPlus().add(lax.stop_gradient(terms)))
        return shift + _log_of_shifted(
            functools.reduce(jnp.add, [jnp.exp(x - shift) for x in terms])
        )

    def rebalance(
        self, filtered: Message, beta: Message, ahead: Message
    ) -> tuple[Message, Message]:
        drift = lax.stop_gradient(self.sum(filtered + beta))
        return self.divide(beta, drift), self.divide(ahead, drift)


class MaxPlus(AbstractLogarithmic):
    """The best path in place of the sum over paths."""

    def sum(self, x: Array, axis: int = -2) -> Array:
        return reduce_states(larger, x, axis)

    def add(self, terms: list[Array]) -> Array:
        return functools.reduce(larger, terms)

    def merge(self, terms: list[Array]) -> Array:
        return self.encode(Weights(Log().add(terms), is_log=True))

    def encode(self, tree: PyTree) -> PyTree:
        # `larger` may drop a NaN, but never an infinity, which becomes NaN when it is rescaled.
        return jax.tree.map(lambda x: jnp.where(jnp.isnan(x), jnp.inf, x), super().encode(tree))

    def contract(self, matrix: Matrix, message: Message) -> Message:
        return semiring_product(larger, jnp.add, message, matrix)
