"""Finding states that have shrunk onto a point, where the likelihood grows without bound."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.data import VALUES, Sequences
from jaxhmm.fitting.coordinates import Coordinates
from jaxhmm.fitting.objective import Penalty
from jaxhmm.models import HMM
from jaxhmm.optimizers.objective import Status
from jaxhmm.parameters import parameters_of

REACH = 8  # widths, beyond which an observation no longer holds a state open
ROUNDING = 1e-12  # values this close, like 0.1 + 0.2 and 0.3, are one value
SUSPECT = 1e-3  # of the data's sd; a wider state is looked at only if its start ends badly
SAMPLED = 4096


class CollapseCheck:
    def __init__(
        self, coordinates: Coordinates, data: Sequences, ends: np.ndarray, penalty: Penalty | None
    ):
        self._coordinates, self._data = coordinates, data
        self._bounds = data.row_bounds()[ends]
        model = coordinates.template
        self._streams = model.streams if isinstance(model, HMM) else None
        self._parts = [
            (stream, k)
            for stream, family in enumerate(self._streams.families if self._streams else ())
            for k, part in enumerate(family.walk())
            if part.spread and part.parameters[part.spread].layout.n_free
        ]
        self._penalty = penalty

    @functools.cached_property
    def _penalised(self) -> set[str]:
        """The parameters whose values the penalty depends on."""
        coordinates, penalty = self._coordinates, self._penalty
        if penalty is None:
            return set()
        point = np.random.default_rng(0).normal(size=coordinates.size)
        with jax.enable_x64(True):
            slopes = jax.grad(lambda x: jnp.asarray(penalty(coordinates.model(x)), float))(point)
        each = coordinates.model(np.asarray(slopes)).parameters
        return {name for name, own in each.items() if np.any(own.coefficients != 0)}

    @functools.cached_property
    def _sizes(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """For each stream and data set, about the values' magnitude and their sd."""
        places = np.linspace(0, 1, max(64, SAMPLED // len(self._bounds)), endpoint=False)
        rows = self._bounds[:-1, None] + (places * np.diff(self._bounds)[:, None]).astype(int)
        sizes = {}
        for stream in {stream for stream, _ in self._parts}:
            x = np.ma.masked_invalid(self._data.observations[stream][rows].astype(float))
            magnitude = np.ma.masked_equal(abs(x).mean(1), 0).filled(1)
            sizes[stream] = magnitude, np.maximum(x.std(1).filled(0), ROUNDING * magnitude)
        return sizes

    def _collapsed(
        self, points: np.ndarray, datasets: np.ndarray, is_suspect: np.ndarray
    ) -> Iterator[tuple[int, int, int, Any]]:
        """Each such start, stream and state, with the value that it sits on if that is known."""
        model: Any = self._coordinates.model(points)
        families = self._coordinates.typical(model.streams.families)
        for stream, k in self._parts:
            part, given = (
                list(own[stream].walk())[k] for own in (families, model.streams.families)
            )
            # A prior, a penalty or a bound on the spread can hold a state open on one value. If
            # it does, the search converges.
            spec = given.parameters[given.spread].spec
            is_free = not (spec.name in self._penalised or spec.rules.prior or spec.rules.bounds)
            can_collapse = (is_suspect | is_free)[:, None]
            magnitude, sd = (size[datasets][:, None] for size in self._sizes[stream])
            with np.errstate(all="ignore"):
                widths = part.width()
                if part.event_ndim or any(p.effects for p in parameters_of(given)):
                    is_point = widths < np.finfo(points.dtype).eps ** (2 / 3) * magnitude
                    for start, state in np.argwhere(
                        is_point.reshape(*widths.shape[:2], -1).any(-1) & can_collapse
                    ):
                        yield start, stream, state, None
                    continue
                centres = np.broadcast_to(part.means(), widths.shape)
            is_narrow = (widths < SUSPECT * sd) & can_collapse
            for start, state in np.argwhere(is_narrow | is_suspect[:, None]):
                x = self._data.observations[stream][slice(*self._bounds[datasets[start] :][:2])]
                value = _only_value(
                    x, centres[start, state], widths[start, state], magnitude[start, 0]
                )
                if value is not None:
                    yield start, stream, state, value

    def __call__(
        self, points: np.ndarray, datasets: np.ndarray, statuses: np.ndarray
    ) -> np.ndarray:
        """Which starts have collapsed."""
        flags = np.zeros(len(points), bool)
        has_failed = np.isin(statuses, (Status.STALLED, Status.OUT_OF_EVALUATIONS))
        if self._parts:
            for start, *_ in self._collapsed(points, datasets, has_failed):
                flags[start] = True
        return flags

    def describe(self, point: np.ndarray, dataset: int, state_names: tuple[str, ...] | None) -> str:
        found = []
        for _, stream, state, value in self._collapsed(
            point[None], np.array([dataset]), np.ones(1, bool)
        ):
            name = self._streams.names[stream] if self._streams else VALUES
            found.append(
                f"state {state_names[state] if state_names else state} onto "
                + ("an exact fit" if value is None else f"the value {value:g}")
                + ("" if name == VALUES else f" of {name!r}")
            )
        return " and ".join(found)


def _only_value(x: np.ndarray, centre: Any, width: Any, magnitude: Any) -> float | None:
    """The one value within a state's reach, if the state sits on it."""
    slack = 4 * np.finfo(np.result_type(centre)).eps * abs(centre)
    near = x[(x >= centre - REACH * width - slack) & (x <= centre + REACH * width + slack)]
    if not len(near) or np.ptp(near) > ROUNDING * (abs(centre) + magnitude):
        return None
    return float(near[0]) if abs(near[0] - centre) <= width / 2 + np.ptp(near) + slack else None
