"""Taking starts to their maxima: directly, or on long data by way of a subsample."""

import dataclasses
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxhmm.data.sequences import Sequences, pack
from jaxhmm.fitting.coordinates import Coordinates, to_vector
from jaxhmm.fitting.objective import Likelihood
from jaxhmm.fitting.starts import sample_windows
from jaxhmm.fitting.states import CollapseCheck
from jaxhmm.models import HMM
from jaxhmm.optimizers.multistart import Ending, Optimum, maximise
from jaxhmm.parameters import Simplex

AGREEMENT = 0.01
"""Starts whose log-likelihoods differ by less have found the same maximum."""
PROGRESS_DELAY = 3.0  # seconds; a quick fit stays quiet

# Starts run side by side until a round has this much work, which hides the cost of dispatching it.
ROWS_PER_ROUND = 2**14
MOST_LANES = 16

SUBSAMPLE = 2**15
SUBSAMPLE_WINDOW = 2**10
SHORTEST_SCREENED = 4 * SUBSAMPLE
FINALISTS = 3
FINALIST_MARGIN = 0.005 * SUBSAMPLE  # of the subsample's log-likelihood


def merit(optimum: Optimum) -> tuple[bool, bool, float]:
    """Higher is better, but a collapsed state's value means nothing, and convergence wins a tie."""
    bonus = AGREEMENT if optimum.ending == Ending.CONVERGED else 0
    return optimum.value > -np.inf, optimum.ending != Ending.COLLAPSED, optimum.value + bonus


@dataclasses.dataclass(frozen=True)
class Search:
    coordinates: Coordinates
    data: Sequences
    dtype: np.dtype
    max_evaluations: int
    progress: bool

    def run(self, starts: list[HMM], rng: np.random.Generator) -> list[Optimum]:
        """Where each start ends, with its log-likelihood on all the data."""
        points = [to_vector(start) for start in starts]
        subsample = _subsample(starts[0], self.data, rng) if len(starts) > 1 else None
        if subsample is None:
            return self._maximise(
                "Fitting", self.data, points, [self.max_evaluations] * len(points)
            )

        screened = self._maximise(
            "Screening", subsample, points, [self.max_evaluations] * len(points)
        )
        distinct: list[Optimum] = []
        for optimum in sorted(screened, key=merit, reverse=True):
            if not any(_agree(optimum, other) for other in distinct):
                distinct.append(optimum)
        is_finalist = [
            rank < FINALISTS and optimum.value >= distinct[0].value - FINALIST_MARGIN
            for rank, optimum in enumerate(distinct)
        ]
        points = [
            to_vector(_off_the_boundary(self.coordinates.model(np.float64(o.point))))
            for o in distinct
        ]
        budgets = [self.max_evaluations if finalist else 1 for finalist in is_finalist]
        finished = [
            optimum
            if finalist or optimum.ending == Ending.COLLAPSED
            else optimum._replace(ending=Ending.SCREENED_OUT)
            for optimum, finalist in zip(
                self._maximise("Fitting", self.data, points, budgets), is_finalist, strict=True
            )
        ]
        return [
            next(
                end
                for end, leader in zip(finished, distinct, strict=True)
                if _agree(optimum, leader)
            )
            for optimum in screened
        ]

    def _maximise(
        self, stage: str, data: Sequences, points: list[np.ndarray], budgets: list[int]
    ) -> list[Optimum]:
        collapsed = CollapseCheck(self.coordinates.model(points[0]), data.values)
        # A subsample padded like the whole shares its compilation.
        objective = Likelihood(self.coordinates, data, self.dtype, len(self.data.values))
        lanes = min(MOST_LANES, max(1, ROWS_PER_ROUND // objective.data.values.size))
        bar = tqdm(
            desc=stage,
            total=len(points),
            unit="start",
            delay=PROGRESS_DELAY,
            miniters=0,
            leave=False,
            disable=not self.progress,
        )

        def report(finished: list[Optimum]) -> None:
            if len(finished) > bar.n:
                bar.set_postfix_str(f"best {max(finished, key=merit).value:.3f}", refresh=False)
            bar.update(len(finished) - bar.n)

        with bar, jax.enable_x64(self.dtype == np.float64):
            return maximise(
                objective,
                np.array(points, self.dtype),
                budgets,
                min(lanes, len(points)),
                lambda point: bool(collapsed(self.coordinates.model(point))),
                report,
            )


def _agree(x: Optimum, y: Optimum) -> bool:
    return x.value == y.value or abs(x.value - y.value) < AGREEMENT


def _subsample(model: HMM, data: Sequences, rng: np.random.Generator) -> Sequences | None:
    """Whole sequences if they are short, or else windows end to end; None if it would not help."""
    values, lengths = data.values, data.lengths
    observed = values[~np.isnan(values)]
    if len(observed) < SHORTEST_SCREENED:
        return None
    if data.n_steps <= SUBSAMPLE // 16:
        extremes = (
            np.searchsorted(data.offsets, [np.nanargmin(values), np.nanargmax(values)], "right") - 1
        )
        drawn = rng.choice(len(lengths), len(lengths) * SUBSAMPLE // len(observed), replace=False)
        chosen = np.isin(np.arange(len(lengths)), [*extremes, *drawn])
        return pack(values[np.repeat(chosen, lengths)], lengths[chosen])
    if not model.transition_parameter.allowed.all():
        return None  # the join between two windows might be a forbidden move
    windows = sample_windows(
        values, SUBSAMPLE * len(values) // len(observed), SUBSAMPLE_WINDOW, rng
    )
    return pack(windows, np.array([len(windows)]))


def _off_the_boundary(model: HMM) -> HMM:
    """Give every allowed probability a little, as the subsample may have missed a rare move."""

    def lift(node: Any) -> Any:
        if not isinstance(node, Simplex) or node.is_fixed:
            return node
        return node.with_value(np.maximum(node.value, node.allowed / SUBSAMPLE))

    return jax.tree.map(lift, model, is_leaf=lambda node: isinstance(node, Simplex))
