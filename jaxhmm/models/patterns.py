"""Evaluating a formula once for each kind of row, where many rows have the same covariates."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.data import Table
from jaxhmm.host import STATIC, Frozen
from jaxhmm.parameters import Parameter
from jaxhmm.parameters.effects import Read, Regression

MOST_PATTERNS = 2**12
MOST_EXPANDED = 2**22  # numbers; a larger design of factors is kept as a code for each row
TYPICAL_ROWS = 2**20  # enough to tell the scale of a covariate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Coded:
    """A design matrix as its distinct rows, and the place of each row among them."""

    places: Any
    patterns: Frozen = dataclasses.field(metadata=STATIC)

    def expanded(self) -> Any:
        return jnp.asarray(self.patterns.array, self.places.dtype)[self.places.astype(jnp.int32)]

    def typical(self, used: np.ndarray) -> np.ndarray:
        """Fewer rows than are used, but with each pattern's share of them."""
        patterns = self.patterns.array
        counts = np.bincount(self.places[used].astype(np.int32), minlength=len(patterns))
        share = min(1, TYPICAL_ROWS / max(1, counts.sum() * patterns.shape[1]))
        return np.repeat(patterns, np.ceil(share * counts).astype(int), 0)


def typical_rows(covariates: tuple[Any, ...], used: np.ndarray) -> tuple[np.ndarray, ...]:
    """The rows that are used, or of very many a sample, which is the same in every call."""
    chosen, share = used, TYPICAL_ROWS / max(1, np.count_nonzero(used))
    if share < 1:
        chosen = used & (np.random.default_rng(0).random(used.shape, np.float32) < share)
    return tuple(x.typical(used) if isinstance(x, Coded) else x[chosen] for x in covariates)


def expanded(covariates: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.expanded() if isinstance(x, Coded) else x for x in covariates)


@dataclasses.dataclass(frozen=True)
class _Sample(Table):
    """Some rows of another table, whose places are those that they have there."""

    parent: Any = None

    def place(self, index: Any) -> str:
        assert self.source is not None
        return self.parent.place(self.source[index])


def encode_by_pattern(
    parameter: Parameter, table: Table, reads: list[Read], used: np.ndarray
) -> tuple[Parameter, tuple[Any, ...]]:
    """As `Parameter.encode`, for packed rows on the host.

    Of a covariate that never changes within a sequence, `scale` and splines see one value for each.
    """
    values = {name: x for read in reads for name, x in read.values.items()}
    sizes = {name: len(labels) for read in reads for name, labels in read.labels.items()}
    is_formula = all(isinstance(effect, Regression) for effect in parameter.effects)
    if not is_formula or any((np.isnan(x) & used).any() for x in values.values()):
        return parameter.encode(table, reads, used)
    if sizes.keys() == values.keys() and math.prod(sizes.values()) <= MOST_PATTERNS:
        kinds, n_kinds = np.zeros(table.shape, np.int32), math.prod(sizes.values())
        for name, size in sizes.items():
            kinds = kinds * size + np.where(used, values[name], 0).astype(np.int32)
    elif all(_is_constant(table, x) for x in values.values()):
        n_kinds = len(table.lengths)
        kinds = np.repeat(np.arange(n_kinds, dtype=np.int32), table.lengths)
    else:
        return parameter.encode(table, reads, used)

    kinds = np.where(used, kinds, np.int32(n_kinds))  # a last kind for the rows not used
    rows = np.full(n_kinds + 1, -1, np.int32)
    rows[kinds] = np.arange(len(kinds), dtype=np.int32)
    rows[-1] = -1
    sample = _Sample({}, len(rows), source=rows, parent=table)
    own = [Read({name: x[rows] for name, x in read.values.items()}, read.labels) for read in reads]
    parameter, patterns = parameter.encode(sample, own, rows >= 0)
    return parameter, tuple(_for_rows(x, kinds) for x in patterns)


def _is_constant(table: Table, column: np.ndarray) -> bool:
    is_same = np.r_[True, column[1:] == column[:-1]]
    is_same[table.offsets] = True
    return bool(is_same.all())


def _for_rows(patterns: np.ndarray, kinds: np.ndarray) -> Any:
    is_large = len(kinds) * patterns.shape[1] > MOST_EXPANDED
    if is_large and patterns.shape[1] > 1 and len(patterns) <= MOST_PATTERNS + 1:
        return Coded(kinds.astype(np.float64), Frozen.of(patterns))
    return patterns[kinds]
