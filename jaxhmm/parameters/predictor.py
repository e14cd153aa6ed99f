"""A parameter inside the engine, where arrays have a last axis of lanes."""

import dataclasses
import math
from typing import Any

import jax
from jaxtyping import Array

from jaxhmm.host import STATIC, namespace, to_rank
from jaxhmm.parameters.effects import AbstractEffect, AbstractSlopes, Learned, Network
from jaxhmm.parameters.spec import Spec


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Evaluated:
    """A parameter's values, in the place of the parameter itself."""

    working: Any
    spec: Spec = dataclasses.field(metadata=STATIC)

    @property
    def value(self) -> Any:
        return self.spec.natural(self.working)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Predictor:
    """The numbers from which a parameter that varies is computed in each row."""

    base: Any
    weights: tuple[Any, ...]
    effects: tuple[type[AbstractEffect], ...] = dataclasses.field(metadata=STATIC)
    spec: Spec = dataclasses.field(metadata=STATIC)

    def at(self, rows: tuple[Any, ...], used: Array | None = None) -> Any:
        """The working values `[steps, *shape, lanes]`, taking rows that are not `used` for 0."""
        return self.spec.working(self.eta(rows, used))

    def eta(self, rows: tuple[Any, ...], used: Array | None = None) -> Any:
        eta = self.base[None]
        for effect, weights, own in zip(self.effects, self.weights, rows, strict=True):
            own = own.values if isinstance(own, Learned) else own
            own = own if used is None else namespace(own).where(used[:, None], own, 0)
            is_whole = not issubclass(effect, AbstractSlopes)
            if effect is Network and own.shape[1] != math.prod(eta.shape[1:-1]):
                raise ValueError(
                    f"{self.spec.name} has the shape {list(eta.shape[1:-1])}, so its network must "
                    f"give {math.prod(eta.shape[1:-1])} values a row, not {own.shape[1]}."
                )
            if is_whole and self.spec.link.event_ndim and own.shape[1] % eta.shape[-2]:
                raise ValueError(
                    f"{self.spec.name} needs {eta.shape[-2]} values a row, not {own.shape[1]}."
                )
            eta = effect.apply(eta, weights, own)
        return eta


def with_lane(tree: Any) -> Any:
    """Params as a term's function sees them when all lanes share them."""
    return jax.tree.map(lambda x: to_rank(x, x.ndim + 1), tree)


def rows_as_lanes(rows: Any) -> Any:
    """`[rows, ...]` as one step of that many lanes, to run a term's function outside the engine."""
    return jax.tree.map(lambda x: namespace(x).moveaxis(x, 0, -1)[None], rows)


def lanes_as_rows(values: Any) -> Any:
    return jax.tree.map(lambda x: namespace(x).moveaxis(x[0], -1, 0), values)
