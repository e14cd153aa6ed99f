"""What all families that modify another have in common."""

from typing import Any, Self

import numpy as np
from jaxtyping import Array

from jaxhmm.data import Table
from jaxhmm.distributions.base import AbstractDistribution
from jaxhmm.host import replace

LIMITS = "limits"
"""Stands for the atoms of a censored family, wherever they are."""


class AbstractWrapper(AbstractDistribution):
    """It reads its data as its first part does, and lends out that part's parameters."""

    def __init__(self, parts: tuple[Any, ...], *values: Any, takes_vectors: bool = False):
        for part in parts:
            if not isinstance(part, AbstractDistribution) or part.event_ndim is None:
                raise TypeError(
                    f"{type(self).__name__} wraps a family like jh.Gamma(), not {part!r}."
                )
            if part.event_ndim and not takes_vectors:
                raise TypeError(f"{type(self).__name__} wraps only families of single numbers.")
        super().__init__(*values)
        self.parts = parts

    @property
    def base(self) -> AbstractDistribution:
        return self.parts[0]

    @property
    def event_ndim(self) -> int | None:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.base.event_ndim

    @property
    def atoms(self) -> frozenset[Any]:
        return self.base.atoms

    def __getattr__(self, name: str) -> Any:
        parts = self.__dict__.get("parts", ())
        if len(parts) == 1 and any(name in family.declared for family in parts[0].walk()):
            return getattr(parts[0], name)
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")

    def columns_read(self, name: str) -> tuple[str, ...]:
        return self.base.columns_read(name)

    def read(self, table: Table, columns: tuple[str, ...]) -> tuple[Self, Any]:
        pairs = [part.read(table, columns) for part in self.parts]
        return replace(self, parts=tuple(part for part, _ in pairs)), pairs[0][1]

    def features(self, x: Any) -> tuple[Any, ...]:
        return tuple(part.prepared(x) for part in self.parts)

    def decode(self, x: np.ndarray) -> np.ndarray:
        return self.base.decode(x)

    def location(self) -> Any:
        return self.base.location() if len(self.parts) == 1 else self.means()

    def summary(self, x: np.ndarray) -> np.ndarray:
        return self.base.summary(x)

    def log_tails(self, x: Array) -> tuple[Array, Array]:
        return self.tails(x)
