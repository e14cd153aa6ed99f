"""Detections at traps: reading them, their probability, and drawing them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, xlogy
from jaxtyping import Array, Float, PRNGKeyArray

from jaxhmm.data import Table, read_table
from jaxhmm.data.cells import as_labels, as_numbers, renumber
from jaxhmm.data.ordering import as_list, groups, is_id
from jaxhmm.data.reading import is_frame
from jaxhmm.data.table import end_to_end
from jaxhmm.distributions.supports import COUNTS
from jaxhmm.ecology.base import host_generator
from jaxhmm.ecology.marked.habitat import coordinates
from jaxhmm.ecology.marked.histories import column_like
from jaxhmm.ecology.marked.history_table import HistoryTable
from jaxhmm.ecology.marked.study import Columns, frozen_columns, thawed_columns
from jaxhmm.host import Frozen

Detector = Literal["count", "proximity", "multi"]
DETECTIONS = "count"


@dataclasses.dataclass(frozen=True)
class Traps:
    detector: Detector
    places: Frozen
    effort: Frozen
    """`[occasions, traps]`"""
    covariates: Columns
    names: tuple[Any, ...] | None

    @classmethod
    def of(cls, table: Any, detector: Detector, effort: Any, n_occasions: int) -> Self:
        if detector not in get_args(Detector):
            raise ValueError(f"detector must be one of {get_args(Detector)}, not {detector!r}.")
        places, given = coordinates("traps", table), as_numbers(effort, "effort")
        if given.shape not in ((), (n_occasions, len(places))):
            raise ValueError(f"effort must be a number, or [{n_occasions}, {len(places)}].")
        effort = np.broadcast_to(np.asarray(given, np.float64), (n_occasions, len(places)))
        nights = np.floor(effort) if detector == "count" else effort
        if not COUNTS.contains(nights).all():
            raise ValueError('effort must be 0 or more, and whole unless the detector is "count".')
        if detector == "multi" and ((effort > 0) & (effort < effort.max(1, keepdims=True))).any():
            raise ValueError("Traps that compete must all have an occasion's effort, or none.")
        cells, names = read_table(table, {"sequence": None}).columns.get("trap"), None
        if cells is not None:
            names = tuple(as_labels(cells, sort=False)[1])
            if len(names) < len(places):
                raise ValueError("Column 'trap' of traps must have a different name in each row.")
        return cls(detector, Frozen.of(places), Frozen.of(effort), frozen_columns(table), names)

    def columns(self) -> dict[str, Any]:
        return thawed_columns(self.covariates)

    def squared_distances(self, centres: np.ndarray) -> Float[np.ndarray, "traps cells"]:
        return ((self.places.array[:, None] - centres) ** 2).sum(-1)

    def read(self, data: Any, options: Mapping[str, Any], times: list[Any]) -> HistoryTable:
        """From a row for each detection, or from `[animals, occasions, traps]` counts."""
        for name in ("lengths", "interval", "weights"):
            if options.get(name) is not None:
                raise ValueError(f"Detections at traps take no {name}=.")
        if is_frame(data) or isinstance(data, Mapping):
            as_given = read_table(data, {**options, "time": None, "sequence": None})
            counts, labels = self._tallied(as_given, options, times)
        else:
            counts, labels = np.asarray(as_numbers(data, "The data"), np.float64), None
        if counts.shape[1:] != self.effort.shape or not len(counts):
            raise ValueError(
                f"The data have the shape {list(counts.shape)}; expected a table of detections, or "
                f"[animals, {', '.join(map(str, self.effort.shape))}] counts by occasion and trap."
            )
        self._check(counts, labels or range(len(counts)), times)
        return HistoryTable(
            {},
            **end_to_end(np.full(len(counts), len(times))),
            source=np.arange(len(counts) * len(times)),
            input_shape=counts.shape[:2],
            labels=labels,
            options=options,
            computed={DETECTIONS: counts.reshape(-1, counts.shape[2]).copy()},
        )

    def _tallied(
        self, table: Table, options: Mapping[str, Any], times: list[Any]
    ) -> tuple[np.ndarray, list[Any]]:
        if self.names is None:
            raise ValueError("To read a table of detections, traps needs a column 'trap' of names.")
        ids = [*as_list(options.get("sequence")), *filter(is_id, table.columns)] or ["id"]
        animals, labels = groups(table, list(dict.fromkeys(ids)))
        occasions = _places(table, options.get("time") or "time", times)
        name = column_like(table, DETECTIONS)
        each = np.ones(table.shape) if name is None else table.numbers(name)
        if not (is_count := COUNTS.contains(each)).all():
            raise ValueError(f"Column {name!r} has no count at {table.first_place(~is_count)}.")
        counts = np.zeros((len(labels), *self.effort.shape))
        np.add.at(counts, (animals, occasions, _places(table, "trap", self.names)), each)
        return counts, labels

    def _check(self, counts: np.ndarray, labels: Any, times: list[Any]) -> None:
        effort = self.effort.array
        made = counts.sum(2, keepdims=True) * (counts > 0) if self.detector == "multi" else counts
        limits = np.where(effort > 0, np.inf, 0) if self.detector == "count" else effort
        for animal, occasion, trap in np.argwhere(~COUNTS.contains(counts) | (made > limits))[:1]:
            name = self.names[trap] if self.names else int(trap)
            raise ValueError(
                f"Animal {labels[animal]!r} has {made[animal, occasion, trap]:g} detections at "
                f"time {times[occasion]}, which trap {name!r} cannot give as a {self.detector!r} "
                f"detector with the effort {effort[occasion, trap]:g}."
            )
        for animal in np.flatnonzero(~counts.any((1, 2)))[:1]:
            raise ValueError(f"Animal {labels[animal]!r} was never detected. Drop it.")

    def log_probs(
        self, log_rates: Float[Array, "occasions traps cells"], counts: Array, occasions: Array
    ) -> Float[Array, "rows cells"]:
        """Of each row's counts. For every detector this is linear in them, but for a constant."""
        effort, rates = self.effort.array.astype(log_rates.dtype), jnp.exp(log_rates)
        spent = jnp.asarray(effort)[occasions]
        if self.detector == "count":
            slopes = log_rates
            ways = xlogy(counts, spent + (spent == 0)).sum(1)
        elif self.detector == "proximity":
            slopes = log_rates + _log_excess(rates)
            ways = (gammaln(spent + 1) - gammaln(spent - counts + 1)).sum(1)
        else:
            competing = (rates * (effort > 0)[..., None]).sum(1, keepdims=True)
            slopes, nights = log_rates + _log_excess(competing), spent.max(1)
            ways = gammaln(nights + 1) - gammaln(nights - counts.sum(1) + 1)
        constant = ways - gammaln(counts + 1).sum(1)
        is_occasion = jax.nn.one_hot(occasions, len(effort), dtype=counts.dtype)
        by_occasion = is_occasion[:, :, None] * counts[:, None]
        linear = jnp.tensordot(by_occasion, slopes, 2, precision="highest")
        return linear - (effort[..., None] * rates).sum(1)[occasions] + constant[:, None]

    def draw(
        self, key: PRNGKeyArray, rates: Float[np.ndarray, "rows traps"], occasions: np.ndarray
    ) -> np.ndarray:
        rng, effort = host_generator(key), self.effort.array[occasions]
        if self.detector == "count":
            return rng.poisson(effort * rates).astype(float)
        if self.detector == "proximity":
            return rng.binomial(effort.astype(int), -np.expm1(-rates)).astype(float)
        rates = rates * (effort > 0)
        totals = rates.sum(1, keepdims=True)
        caught = rng.binomial(effort.max(1).astype(int), -np.expm1(-totals[:, 0]))
        return rng.multinomial(caught, rates / np.where(totals > 0, totals, 1)).astype(float)


def _log_excess(rate: Array) -> Array:
    """log((exp(rate) - 1) / rate), which goes to 0 with the rate."""
    is_small = rate < 1e-3
    safe = jnp.where(is_small, 1, rate)
    return jnp.where(is_small, rate / 2 + rate**2 / 24, safe + jnp.log(-jnp.expm1(-safe) / safe))


def _places(table: Table, name: str, known: Any) -> np.ndarray:
    codes, found = as_labels(table.cells(name), sort=False)
    places = renumber(codes, list(map(str, found)), list(map(str, known)))
    if (places < 0).any():
        raise ValueError(
            f"Column {name!r} has {table.cells(name)[np.argmin(places)]} at "
            f"{table.first_place(places < 0)}, but the model knows {list(known[:20])}."
        )
    return places
