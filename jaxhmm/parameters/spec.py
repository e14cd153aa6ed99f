"""All that is static about a parameter: its name, its link, and the layout that its rules give."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxhmm.data.design import Design
from jaxhmm.data.formulas import parse
from jaxhmm.host import Frozen, namespace, to_rank
from jaxhmm.parameters.description import Entry, Rules
from jaxhmm.parameters.effects import AbstractEffect, Attraction, Regression
from jaxhmm.parameters.layout import Kind, Layout, references
from jaxhmm.parameters.links import ANGLE, SIMPLEX, Covariance, Link, log, log_softmax
from jaxhmm.parameters.shrinkage import AbstractShrunk, shrunk_effect
from jaxhmm.precision import is_traced

SUM_TOLERANCE = 1e-5  # admits probabilities rounded to float32 or to six decimals


@dataclasses.dataclass(frozen=True)
class Spec:
    name: str
    usual: Link
    """The link that its family would choose, which says what values it can take."""
    link: Link
    rules: Rules
    state_axes: int = 1
    """How many first axes run over the states."""
    layout: Layout | None = None
    """None until its shape is known."""

    @classmethod
    def of(cls, name: str, usual: Link, rules: Rules, state_axes: int) -> "Spec":
        link = usual if rules.link is None else Link.named(rules.link)
        if usual.event_ndim and (link != usual or rules.bounds or rules.increasing):
            raise ValueError(f"{name} takes no link, bounds or order: it has a link of its own.")
        if link.event_ndim and link != usual:
            raise ValueError(f"{name} cannot have the link {rules.link!r}.")
        if rules.directions and usual != ANGLE:
            raise ValueError(f"Only an angle can be drawn towards a direction, and not {name}.")
        if rules.bounds is not None:
            lower, upper = max(rules.bounds[0], usual.lower), min(rules.bounds[1], usual.upper)
            if not lower < upper:
                raise ValueError(f"{name} must be {usual.range}, so cannot lie in {rules.bounds}.")
            link = Link.between(lower, upper)
        return cls(name, usual, link, rules, state_axes)

    def _with_layout(self, layout: Layout | None) -> "Spec":
        return self if layout == self.layout else dataclasses.replace(self, layout=layout)

    @functools.cached_property
    def anchored(self) -> "Spec":
        """With a reference in each row of probabilities."""
        return self._with_layout(self.layout and dataclasses.replace(self.layout, anchored=True))

    @functools.cached_property
    def floating(self) -> "Spec":
        return self._with_layout(self.layout and self.layout.floating())

    @property
    def has_held_entries(self) -> bool:
        return self.layout is not None and bool((self.layout.kinds == Kind.HELD).any())

    def to_real(self, value: Any) -> Any:
        """A user's value on the link scale, checked if it is concrete."""
        with np.errstate(all="ignore"):
            if value.ndim < self.link.event_ndim:
                raise ValueError(f"{self.name} must have {self.link.event_ndim} axes or more.")
            eta = self.link.to_real(value)
            if is_traced(value):
                return eta
            if self.link == SIMPLEX:
                check_rows(self.name, value)
            for link in (self.usual, self.link):
                real = link.to_real(value)
                is_valid = ~np.isnan(real) if link.is_probability else np.isfinite(real)
                if is_valid.all() and isinstance(link, Covariance):
                    is_valid = np.isclose(
                        link.from_real(real * link.cells(value.shape[-1])),
                        value,
                        1e-6,
                        1e-9 * abs(value).max(),
                    )
                if not is_valid.all():
                    raise ValueError(f"{self.name} must be {link.range}, but is {value.tolist()}.")
        return eta

    def working(self, eta: Any) -> Any:
        """Link-scale values, with a last axis of lanes, in the form that densities use best.

        That is logarithms for probabilities that sum to 1, those of a single probability and of
        its complement, the link scale for a covariance, and the value itself for all else.
        """
        if self.link.lower < self.usual.lower or self.link.upper > self.usual.upper:
            value = self.link.from_real(eta)
            is_inside = (value >= self.usual.lower) & (value <= self.usual.upper)
            eta = eta + namespace(eta).where(is_inside, 0, np.nan).astype(eta.dtype)
        if self.link != SIMPLEX:
            if self.usual.is_probability:
                return self.link.logs(eta)
            return eta if self.link.event_ndim or self.link == ANGLE else self.link.from_real(eta)
        if self.layout is None or not self.has_held_entries:
            return log_softmax(eta)
        # Fixed probabilities stay as they are, and the others share the rest.
        xp, is_held = namespace(eta), (self.layout.kinds == Kind.HELD)[..., None]
        if (self.layout.kinds[~is_held[..., 0]] == Kind.LOWEST).all():
            return log_softmax(eta)
        taken = xp.exp(xp.where(is_held, eta, -np.inf)).sum(-2, keepdims=True)
        free = log_softmax(xp.where(is_held, -np.inf, eta))
        return xp.where(is_held, eta, free + log(xp.maximum(1 - taken, 0)))

    def natural(self, working: Any) -> Any:
        """The value, from its working form without lanes or with them before the event's axes."""
        if self.usual.is_probability or self.link == SIMPLEX:
            logs = working if self.link == SIMPLEX else working[0]
            return namespace(logs).exp(logs)
        return (
            self.link.from_real(working) if self.link.event_ndim or self.link == ANGLE else working
        )

    def laid_out(
        self, shape: tuple[int, ...], eta: Any, is_driven: bool, names: tuple[str, ...] | None
    ) -> tuple["Spec", tuple[AbstractEffect, ...]]:
        """The spec for this shape and these link-scale values, and the effects of its formulas."""
        ties = self._ties(shape)
        kinds = np.full(shape, Kind.ZERO if is_driven else Kind.FREE, np.int8)
        kinds[self._per_entry("fixed", self.rules.fixed.array, shape)] = Kind.HELD
        if isinstance(self.link, Covariance):
            kinds[..., ~self.link.cells(shape[-1])] = Kind.ZERO
        if eta is not None and not is_traced(eta):
            kinds[eta == -np.inf], kinds[eta == np.inf] = Kind.LOWEST, Kind.HIGHEST
        if ties is not None and np.isin(ties[kinds != Kind.FREE], ties[kinds == Kind.FREE]).any():
            raise ValueError(f"{self.name} ties an estimated entry to a fixed or forbidden one.")
        if self.link == SIMPLEX and ties is not None and not self.rules.formulas:
            _check_tied_rows(self.name, np.where(kinds == Kind.FREE, ties, -1))
        if self.link == SIMPLEX:
            kinds[references(kinds == Kind.FREE, ties, self.state_axes == 2)] = Kind.REFERENCE

        def layout(is_free: np.ndarray, others: Any) -> Layout:
            own = np.where(is_free, Kind.FREE, others).astype(np.int8)
            return Layout(Frozen.of(own), None if ties is None else Frozen.of(ties))

        effects: list[AbstractEffect] = []
        for text, reached in self._reach(kinds == Kind.FREE, ties, names).items():
            if parse(text).variables:
                effects.append(Regression(None, layout(reached, Kind.ZERO), Design(text)))
            effects += [shrunk_effect(x, layout(reached, Kind.ZERO)) for x in parse(text).shrunk]
            if not parse(text).has_intercept:
                kinds[reached] = Kind.ZERO
        if self.rules.directions:
            effects.append(Attraction(None, layout(kinds >= 0, 0), self.rules.directions))
        if self.rules.prior and effects and all(isinstance(x, AbstractShrunk) for x in effects):
            raise ValueError(
                f"{self.name} has a formula, so its prior is of the plain slopes, but there are "
                "none. A prior reaches neither the intercept nor s(...) or re(...)."
            )
        if self.rules.increasing and (kinds != Kind.FREE).any():
            raise ValueError(f"{self.name} is increasing, so every entry needs a free intercept.")
        own = layout(kinds == Kind.FREE, kinds)
        own = own.floating() if self.link == SIMPLEX and is_traced(eta) else own
        return dataclasses.replace(self, layout=own), tuple(effects)

    def _per_entry(self, option: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if array.shape != shape[: array.ndim]:
            raise ValueError(
                f"{option} has the shape {list(array.shape)}, but {self.name} has {list(shape)}."
            )
        return np.broadcast_to(to_rank(array, len(shape)), shape)

    def _ties(self, shape: tuple[int, ...]) -> np.ndarray | None:
        tied = self.rules.tied
        if tied is False:
            return None
        labels = np.zeros(shape[:1], int) if tied is True else tied.array
        size = int(np.prod(shape[labels.ndim :]))
        within = np.arange(size).reshape(shape[labels.ndim :])
        return self._per_entry("tied", labels, shape) * size + within

    def _reach(
        self, is_open: np.ndarray, ties: np.ndarray | None, names: tuple[str, ...] | None
    ) -> dict[str, np.ndarray]:
        """The entries that each formula is for. A longer key overrides a shorter one."""
        texts = np.full(is_open.shape, "", object)
        for key, text in sorted(self.rules.formulas, key=lambda pair: np.size(pair[0])):
            index = self._index(key, is_open.shape, names)
            if not is_open[index].any() and not (self.link == SIMPLEX and is_open.size == 1):
                raise ValueError(
                    f"{self.name}{list(index) or ''} cannot have the formula {text!r}: it is "
                    "fixed, forbidden, or the reference of its row."
                )
            texts[index] = text
        reach = {text: (texts == text) & is_open for _, text in self.rules.formulas}
        for reached in reach.values():
            if ties is not None and np.isin(ties[reached], ties[~reached]).any():
                raise ValueError(f"Tied entries of {self.name} must have the same formula.")
        return {text: reached for text, reached in reach.items() if reached.any()}

    def _index(
        self, key: Entry, shape: tuple[int, ...], names: tuple[str, ...] | None
    ) -> tuple[int, ...]:
        parts = key if isinstance(key, tuple) else (key,)
        index: Any = tuple(names.index(x) if names and x in names else x for x in parts)
        if len(index) > len(shape) or any(
            k not in range(n) for k, n in zip(index, shape, strict=False)
        ):
            raise ValueError(
                f"{self.name} has no entry {key!r}. Its shape is {list(shape)}, and states count "
                f"from 0{f' or are named {list(names)}' if names else ''}."
            )
        return index


def _check_tied_rows(name: str, labels: np.ndarray) -> None:
    """Equal logits are equal probabilities only in rows that are alike."""
    rows = np.sort(labels.reshape(-1, labels.shape[-1]))
    for label in np.unique(rows[rows >= 0]):
        if np.ptp(rows[(rows == label).any(1)], axis=0).any():
            raise ValueError(
                f"Rows of {name} that share a label in tied must have all the same labels, in any "
                "order. For other ties between probabilities, use jh.CustomHMM."
            )


def check_rows(name: str, value: np.ndarray) -> None:
    rows = value.reshape(-1, value.shape[-1])
    for i in np.flatnonzero(~((rows >= 0).all(1) & (abs(rows.sum(1) - 1) <= SUM_TOLERANCE))):
        where = f"Row {i} of {name}" if value.ndim > 1 else name
        if not (rows[i] >= 0).all():
            raise ValueError(f"{where} must hold probabilities, but is {rows[i].tolist()}.")
        raise ValueError(f"{where} sums to {rows[i].sum():.7g}, not to 1. Divide it by its sum.")
