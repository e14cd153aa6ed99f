"""Which entries of a parameter have a coefficient, and which share one."""

import dataclasses
import enum
import functools
from typing import Any

import numpy as np

from jaxhmm.host import Frozen, namespace


class Kind(enum.IntEnum):
    """What an entry is on the link scale."""

    FREE = 0
    HELD = 1
    ZERO = 2
    LOWEST = 3  # -inf: a structural zero
    HIGHEST = 4
    REFERENCE = 5  # the logit of a row that is 0


_CONSTANTS = (0.0, -np.inf, np.inf, 0.0)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A map from vectors of free and of held numbers to an array. All may have first axes more."""

    frozen_kinds: Frozen
    ties: Frozen | None = None
    """Free entries with the same label share a coefficient."""
    anchored: bool = True
    """If not, references are free too.

    A search does better so: the information is then close to diagonal, whichever entry of a row
    goes to 0. And traced probabilities can have no reference, as any may turn out to be 0.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        return self.frozen_kinds.shape

    @functools.cached_property
    def kinds(self) -> np.ndarray:
        kinds = self.frozen_kinds.array
        return kinds if self.anchored else np.where(kinds == Kind.REFERENCE, Kind.FREE, kinds)

    @functools.cached_property
    def slots(self) -> np.ndarray:
        """Each entry's coefficient, or -1."""
        is_free, slots = self.kinds == Kind.FREE, np.full(self.shape, -1)
        labels = np.arange(is_free.sum()) if self.ties is None else self.ties.array[is_free]
        slots[is_free] = np.unique(labels, return_inverse=True)[1]
        return slots

    @functools.cached_property
    def n_free(self) -> int:
        return int(self.slots.max(initial=-1)) + 1

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether every entry has its own coefficient."""
        return bool((self.slots.ravel() == np.arange(self.slots.size)).all())

    @functools.cached_property
    def members(self) -> np.ndarray:
        """`[coefficients, most]`: the flat entries that share each, padded with -1."""
        entries = np.argsort(self.slots.ravel(), kind="stable")[(self.slots < 0).sum() :]
        slots = self.slots.ravel()[entries]
        ranks = np.arange(len(slots)) - np.searchsorted(slots, slots)
        members = np.full((self.n_free, ranks.max(initial=0) + 1), -1, np.int32)
        members[slots, ranks] = entries
        return members

    @functools.cached_property
    def shares(self) -> np.ndarray:
        """1 for an estimated entry, divided among those that are tied, and 0 for the others."""
        is_open = np.isin(self.kinds, (Kind.FREE, Kind.REFERENCE))
        labels = self.ties.array if self.ties else None
        return is_open / (1 if labels is None else np.bincount(labels.ravel())[labels])

    @functools.cached_property
    def _index(self) -> np.ndarray:
        is_held = self.kinds == Kind.HELD
        held = self.n_free + np.cumsum(is_held).reshape(self.shape) - 1
        constant = self.n_free + is_held.sum() + self.kinds - Kind.ZERO
        # In 32 bits, as JAX remembers how it narrowed an array, even once 64 are enabled.
        return np.select([self.slots >= 0, is_held], [self.slots, held], constant).astype(np.int32)

    def expand(self, free: Any, held: Any = None) -> Any:
        first_axes = free.shape[:-1]
        if self.is_plain:
            return free.reshape((*first_axes, *self.shape))
        xp = namespace(free, held)
        parts = [free, *([] if held is None else [held]), np.array(_CONSTANTS, free.dtype)]
        parts = [xp.broadcast_to(part, (*first_axes, part.shape[-1])) for part in parts]
        return xp.concatenate(parts, -1)[..., self._index]

    def _flat(self, entries: Any) -> Any:
        first_axes = entries.shape[: entries.ndim - len(self.shape)]
        return entries.reshape((*first_axes, self.slots.size))

    def total(self, entries: Any) -> Any:
        """For each coefficient, the sum over the entries that share it."""
        flat = self._flat(entries)
        if self.is_plain:
            return flat
        return namespace(flat).where(self.members >= 0, flat[..., self.members], 0).sum(-1)

    def average(self, entries: Any) -> Any:
        sizes = (self.members >= 0).sum(-1).astype(entries.dtype)
        return self.total(entries) if self.ties is None else self.total(entries) / sizes

    def held(self, entries: Any) -> Any:
        positions = np.flatnonzero(self.kinds == Kind.HELD)
        return self._flat(entries)[..., positions] if len(positions) else None

    def relative(self, logits: Any) -> Any:
        """The same probabilities, with each row's reference at 0."""
        is_reference = self.kinds == Kind.REFERENCE
        if not is_reference.any():
            return logits
        column = np.argmax(is_reference, -1, keepdims=True)
        is_first = is_reference & (np.arange(self.shape[-1]) == column)
        return logits - namespace(logits).where(is_first, logits, 0).sum(-1, keepdims=True)

    def floating(self) -> "Layout":
        """Without references, if that leaves the same set of models."""
        can = self.ties is None and self.n_free and not (self.kinds == Kind.ZERO).any()
        can = can and (self.kinds == Kind.REFERENCE).any()
        return dataclasses.replace(self, anchored=False) if can else self


def references(is_open: np.ndarray, ties: np.ndarray | None, prefer_diagonal: bool) -> np.ndarray:
    """One open entry of each row, and all that are tied to it: the diagonal, or else the first."""
    merit = is_open * (1 + np.eye(len(is_open)) if prefer_diagonal else 1)
    chosen = (np.arange(is_open.shape[-1]) == np.argmax(merit, -1, keepdims=True)) & is_open
    if ties is None:
        return chosen
    pinned = np.zeros_like(is_open)
    for row in np.ndindex(is_open.shape[:-1]):
        if not pinned[row].any():
            pinned |= np.isin(ties, ties[row][chosen[row]]) & is_open
    return pinned
