"""The parametric bootstrap: data sets simulated from a fit, and fitted side by side."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxhmm.data import Sequences
from jaxhmm.fitting.coordinates import Coordinates
from jaxhmm.fitting.problem import Problem, Settings
from jaxhmm.fitting.results.intervals import Band, as_table, tails
from jaxhmm.fitting.results.replication import replicates
from jaxhmm.fitting.results.uncertainty import measure_of, measured, reported
from jaxhmm.fitting.search import search
from jaxhmm.models import AbstractModel
from jaxhmm.optimizers.objective import Status
from jaxhmm.parameters.quantities import Quantities

if TYPE_CHECKING:
    import pandas as pd

TOLERATED_FAILURES = 0.05


@dataclasses.dataclass(frozen=True, eq=False)
class Bootstrap:
    """The fits to simulated data sets. `of` is a function of the model, as in `Fit.estimates`."""

    n_failed: int
    """How many did not converge. They are left out."""
    _coordinates: Coordinates
    _points: np.ndarray
    """That of the fit itself, and then those of the replicates."""
    _reported: Sequence[Quantities]
    """At each of the points."""

    def __len__(self) -> int:
        return len(self._points) - 1

    def _groups(self, of: Callable[[Any], Any] | None) -> list[tuple[Quantities, np.ndarray]]:
        """The fit's quantities, and their natural values in each replicate."""
        stacks = self._reported
        if of is not None:
            stacks = measured(measure_of(of), self._coordinates, self._points, None)
        fitted = [dataclasses.replace(stack, values=stack.values[0]) for stack in stacks]
        pairs = zip(fitted, stacks, strict=True)
        return [(own, own.natural(own.nearest(stack.values[1:]))) for own, stack in pairs]

    def values(self, of: Callable[[Any], Any] | None = None) -> "pd.DataFrame":
        """A row for each replicate, and a column for each quantity."""
        groups, values = zip(*self._groups(of), strict=True)
        return as_table(groups, [dict(enumerate(own)) for own in values]).T

    def estimates(
        self, of: Callable[[Any], Any] | None = None, level: float = 0.95
    ) -> "pd.DataFrame":
        """The fit's estimates, with the replicates' sd and their percentile interval."""
        groups = self._groups(of)
        bands = [
            Band(own.natural(own.values), x.std(0, ddof=1), *np.quantile(x, tails(level), 0))
            for own, x in groups
        ]
        return as_table([own for own, _ in groups], [band._asdict() for band in bands])

    def __repr__(self) -> str:
        return f"{len(self):,} replicates, and {self.n_failed:,} that failed\n{self.estimates()!r}"


def bootstrap(
    model: AbstractModel, data: Sequences, settings: Settings, count: int, seed: int
) -> Bootstrap:
    """Each fit starts from the model's values, so its states keep their meaning."""
    coordinates = Coordinates(model, data)
    points, datasets = [coordinates.vector(model)], [data]
    for batch in replicates(model, data, count, seed):
        problem = Problem(model.covering(batch.data), batch.data, batch.ends, settings)
        optima = search(problem)
        kept = np.flatnonzero(optima.statuses == Status.CONVERGED)
        if len(kept):
            fitted = problem.coordinates.finished(optima.points[kept])
            points += list(coordinates.vector(fitted, kept.shape))
        if model.derives_from_observations:
            datasets += [batch.data.run_of_sequences(*batch.ends[k : k + 2]) for k in kept]
    points, n_failed = np.array(points), count + 1 - len(points)
    if len(points) < 3:
        raise ValueError(f"Only {len(points) - 1} of the {count:,} replicates' fits converged.")
    if n_failed > TOLERATED_FAILURES * count:
        message = f"{n_failed:,} of {count:,} replicates' fits did not converge, and are left out."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    doubts = list(filter(None, (coordinates.finished(point).doubt(data) for point in points)))
    if len(doubts) > TOLERATED_FAILURES * count:
        message = f"{len(doubts):,} of {count:,} replicates' estimates are in doubt. {doubts[0]}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    if model.derives_from_observations:
        with jax.enable_x64(True):
            pairs = zip(points, datasets, strict=True)
            each = [reported(coordinates.finished(point), own) for point, own in pairs]
        stacks = jax.tree.map(lambda *values: np.stack(values), *each)
    else:
        stacks = measured(reported, coordinates, points, data)
    return Bootstrap(n_failed, coordinates, points, stacks)
