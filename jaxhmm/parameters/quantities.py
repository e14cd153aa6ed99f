"""What is reported of a model, each on the scale where its uncertainty is closest to normal."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.parameters import names
from jaxhmm.parameters.blocks import Block, blocks_of
from jaxhmm.parameters.layout import Kind
from jaxhmm.parameters.links import ANGLE, POSITIVE, PROBABILITY, REAL, SIMPLEX, Link, log, wrap
from jaxhmm.parameters.parameter import Parameter


@dataclasses.dataclass(frozen=True)
class Quantities:
    """Named numbers that share a link. It is a pytree of the values."""

    labels: Sequence[str]
    link: Link
    """The scale on which their intervals are symmetric."""
    values: Any
    """On that scale."""

    def natural(self, values: Any) -> Any:
        """From that scale. An angle is not wrapped, so that an interval stays in one piece."""
        return values if self.link == ANGLE else self.link.from_real(values)

    def nearest(self, others: Any) -> Any:
        """Other values of the same quantities, with angles turned to lie beside these."""
        return self.values + wrap(others - self.values) if self.link == ANGLE else others


jax.tree_util.register_pytree_node(
    Quantities,
    lambda own: ((own.values,), (tuple(own.labels), own.link)),
    lambda static, values: Quantities(*static, *values),
)


def logits(logs: Any) -> Any:
    """Of probabilities along the last axis, from their logarithms. One near 1 keeps its digits."""
    probs = jnp.exp(logs)
    is_largest = jnp.arange(logs.shape[-1]) == jnp.argmax(logs, -1, keepdims=True)
    rest = jnp.where(is_largest, 0, probs).sum(-1, keepdims=True)
    return logs - log(jnp.where(is_largest, rest, 1 - probs))


def of_parameter(parameter: Parameter, states: names.Names) -> Iterator[Quantities]:
    """Its estimated entries, or if it varies its coefficients."""

    def entries(chosen: np.ndarray, link: Link, values: Any) -> Quantities:
        indices = np.argwhere(chosen).tolist()
        labels = [names.entry_name(parameter, tuple(index), states) for index in indices]
        return Quantities(labels, link, jnp.ravel(values)[np.flatnonzero(chosen)])

    if parameter.slope_effects:
        plain = parameter.unshrunk
        own = names.coefficients(plain, states)
        arrays = [plain.coefficients, *(effect.slopes for effect in plain.slope_effects)]
        yield Quantities(list(own), REAL, jnp.concatenate([x.ravel() for x in arrays]))
    for block in blocks_of(parameter):
        if block.is_random:
            yield Quantities(block.labels(states, "sd of "), POSITIVE, block.shrinkage.log_sd)
    if parameter.effects or parameter.shrinkage or not parameter.layout.n_free:
        return
    is_free, link = np.isin(parameter.layout.kinds, (Kind.FREE, Kind.REFERENCE)), parameter.link
    if link == SIMPLEX:
        has_rival = is_free.sum(-1, keepdims=True) > 1
        yield entries(is_free & has_rival, PROBABILITY, logits(parameter.working))
    elif link.event_ndim:
        is_variance = np.eye(is_free.shape[-1], dtype=bool)
        yield entries(is_free & is_variance, POSITIVE, log(jnp.abs(parameter.value)))
        yield entries(is_free & ~is_variance, REAL, parameter.value)
    else:
        yield entries(is_free, link, parameter.value if link == ANGLE else parameter.eta)


def random_effects(model: Any, _: Any) -> list[Quantities]:
    """Each level's effect, on its parameter's link scale."""
    blocks = [block for block in blocks_of(model) if block.is_random]
    if not blocks:
        raise ValueError("The model has no random effects: no formula has a term re(...).")

    def of_block(block: Block) -> Quantities:
        entries = block.entries(model.state_names)
        labels = [f"{entry}: {column}" for entry in entries for column in block.effect.columns]
        return Quantities(labels, REAL, block.coefficients.T.ravel())

    return list(map(of_block, blocks))


def of_result(result: Any) -> Iterator[Quantities]:
    """What a user's function gave: an array, or a dict of them."""
    for name, values in (result if isinstance(result, Mapping) else {"value": result}).items():
        labels = [f"{name}{list(index) or ''}" for index in np.ndindex(jnp.shape(values))]
        yield Quantities(labels, REAL, jnp.ravel(jnp.asarray(values, float)))
