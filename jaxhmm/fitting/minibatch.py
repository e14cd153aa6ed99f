"""Fitting by any optax optimiser, with only one batch of the data on the device at a time."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

from jaxhmm.data import DataOptions, Sequences
from jaxhmm.fitting.collapse import CollapseCheck
from jaxhmm.fitting.information import data_units
from jaxhmm.fitting.objective import Likelihood
from jaxhmm.fitting.problem import Settings, read
from jaxhmm.fitting.results.result import Fit
from jaxhmm.fitting.search import METHODS, off_the_boundary, screening
from jaxhmm.fitting.sources import EndlessError, Source, from_stream, from_windows, is_stream
from jaxhmm.fitting.stage import progress_bar, ranking
from jaxhmm.host import replace
from jaxhmm.limits import check_count
from jaxhmm.models import HMM, AbstractModel
from jaxhmm.optimizers import stochastic
from jaxhmm.optimizers.hosted import Summit, climb_from_host
from jaxhmm.optimizers.objective import Evaluation, Status, evaluate

LONGEST_PASS = 1000  # batches, or ten for each step
FEWEST_PASSES = 4  # that can show the rise to be levelling off
CONVERGED = "Converged: on all the data, the log-likelihood can rise by about {rise:.2g}."
SHORT = (
    "Not converged: on all the data, the log-likelihood can rise by {rise:.2g} or more. Take more "
    "steps, a falling learning rate or a longer buffer."
)
RISING = (
    "Not known to have converged: on all the data, the log-likelihood had not stopped rising after "
    "{passes} passes. Take more steps or more passes."
)
DIVERGED = (
    "Not converged: on all the data, the log-likelihood is not finite. Lower the learning rate."
)
UNKNOWN = (
    "Not known to have converged: an iterator cannot be read again, so the log-likelihood of all "
    "the data is unknown. Pass a function that gives a new iterator each time."
)


@dataclasses.dataclass(frozen=True)
class Minibatch:
    """A `method` for `fit`: an optax optimiser on random batches of sequences or windows.

    Args:
        optimizer: Such as `optax.adam(0.01)`. It sees the negative log-likelihood per row.
        steps: How many batches it takes.
        batch_size: How many sequences or windows make a batch.
        window: The rows in a window. By default it is 512 if any sequence has more than 2,048.
        buffer: The rows before a window that it is conditioned on. The chain must forget in them.
        averaged: The share of the last steps whose mean is the result, to cancel their noise.
        passes: The most passes over all the data that may go into checking convergence.
    """

    optimizer: optax.GradientTransformation
    steps: int = 1000
    batch_size: int = 32
    window: int | None = None
    buffer: int = 64
    averaged: float = 0.25
    passes: int = 8

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, optax.GradientTransformation):
            raise TypeError(
                f"optimizer must be optax's, such as optax.adam(0.01), not {self.optimizer!r}."
            )
        for name in ("steps", "batch_size", "passes"):
            check_count(name, getattr(self, name))
        check_count("window", 1 if self.window is None else self.window)
        check_count("buffer", self.buffer, least=0)
        if not 0 <= self.averaged <= 1:
            raise ValueError(f"averaged must be a share from 0 to 1, not {self.averaged!r}.")


def as_minibatch(method: Any, data: Any) -> Minibatch | None:
    """The method, if it is one of these."""
    if isinstance(method, optax.GradientTransformation):
        return Minibatch(method)
    if isinstance(method, Minibatch):
        return method
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(
            f'method must be "lbfgs", "em", an optax optimiser or a jh.Minibatch, not {method!r}.'
        )
    if is_stream(data):
        raise TypeError(
            "Batches need an optax optimiser as the method. Or pass all the data, as a list."
        )
    return None


def fit_minibatches(
    model: AbstractModel, data: Any, options: DataOptions, settings: Settings, method: Minibatch
) -> Fit:
    if is_stream(data):
        source = from_stream(model, data, options, settings, max(LONGEST_PASS, 10 * method.steps))
    else:
        table = read(model, data, options, packed=False)
        source = from_windows(
            model, table, settings, method.batch_size, method.window, method.buffer
        )
    source.problem.check_has_parameters()
    if model.has_extra_term:
        raise ValueError("A model with an extra likelihood term cannot be fitted on minibatches.")
    with jax.enable_x64(settings.precision == np.float64):
        training = _Training(source, method)
        return training.conclude(*training.run())


class _Training:
    def __init__(self, source: Source, method: Minibatch):
        self.source, self.method, self.problem = source, method, source.problem
        self.total = np.inf
        """The observations that priors are weighed against."""
        if self.problem.is_penalised:
            if source.everything is None:
                raise ValueError(
                    "Priors must be weighed against the amount of data, which an iterator cannot "
                    "tell. Pass a function that gives a new iterator each time."
                )
            self.total = sum(part.n_observations for part in source.everything())
        optimizer = self.problem.settings.checkpoint and stochastic.fingerprint(method.optimizer)
        self.checkpoint = self.problem.checkpoint(vars(method) | {"optimizer": optimizer})
        sample = self.problem.data
        self.on_sample = screening(
            self.problem, sample, sample.n_observations / self.total, self.checkpoint
        )

    def _on(self, part: Sequences, span: int = 1) -> Likelihood:
        ends, share = np.array([0, len(part.lengths)]), part.n_observations / self.total
        return self.problem.likelihood.on(part, ends, 0.0, share, span)

    def _curvature_per_row(self, point: np.ndarray) -> np.ndarray:
        return self.on_sample.curvature_at(point[None]) / point.dtype.type(
            self.problem.n_observations[0]
        )

    def _start(self) -> tuple[np.ndarray, np.ndarray]:
        """The point, and each coordinate's unit: 1, or if it is in the data's units an sd."""
        problem, start = self.problem, self.problem.starts[0, 0]
        if len(problem.starts) > 1:
            screened = self.on_sample.maximise(problem.starts, problem.settings.max_evaluations)
            start = off_the_boundary(
                problem, screened.points[ranking(screened.values, screened.statuses)[:1]]
            )[0]
        start = start.astype(problem.settings.precision)
        if isinstance(model := problem.coordinates.model(start), HMM):
            return start, data_units(problem.coordinates, model).astype(start.dtype)
        is_unbounded = np.isinf(problem.likelihood.longest_step)
        return start, np.where(is_unbounded, self._curvature_per_row(start)[0] ** -0.5, 1)

    def _batches(self, first: int) -> Iterator[stochastic.Batch]:
        settings, span = self.problem.settings, 1
        key = jax.random.key(settings.seed) if self.problem.model.has_networks else None
        for step, batch in enumerate(self.source.batches(first), first):
            span = max(span, batch.n_rows)  # so that the shapes soon stop changing
            own = None if key is None else jax.random.fold_in(key, step)
            size = settings.precision.type(max(1, batch.n_observations))
            yield stochastic.Batch(replace(self._on(batch, span), key=own), size)

    def run(self) -> tuple[np.ndarray, np.ndarray]:
        method, (start, units) = self.method, self._start()
        schedule = method.steps, max(1, int(method.averaged * method.steps))
        with progress_bar(self.problem, "Fitting", method.steps, "step") as bar:
            point, history = stochastic.ascend(
                method.optimizer,
                start,
                units,
                self._batches,
                *schedule,
                self.checkpoint,
                bar.update,
            )
        if np.isnan(history).all():
            raise ValueError(
                "No batch has a finite log-likelihood and gradient. Check the values given."
            )
        return point, history

    def _check(self, point: np.ndarray) -> tuple[float, float, Status, str]:
        """The number of observations, their objective, and the verdict of L-BFGS on them."""
        if (everything := self.source.everything) is None:
            return 0, np.nan, Status.OUT_OF_EVALUATIONS, UNKNOWN
        per_row = None if isinstance(self.problem.model, HMM) else self._curvature_per_row(point)
        counts = []

        def on_part(part: Sequences, point: np.ndarray) -> Evaluation:
            counts.append(part.n_observations)
            measured = None if per_row is None else per_row * point.dtype.type(counts[-1])
            return evaluate(replace(self._on(part), measured_curvature=measured), point)

        def on_all(point: np.ndarray) -> tuple[Evaluation, None]:
            counts.clear()
            parts = [on_part(part, point) for part in everything()]
            with np.errstate(all="ignore"):  # the verdict reports what is not finite
                return jax.tree.map(lambda *x: np.sum(x, 0, np.float64), *parts), None

        # Half a unit for each parameter is as far as the true values themselves fall short.
        allowed, longest = self.problem.n_params / 2, self.problem.likelihood.longest_step
        try:
            end = climb_from_host(
                on_all, point, longest, 1e-4 * allowed, self.method.passes, allowed
            )
        except EndlessError as error:
            return 0, np.nan, Status.OUT_OF_EVALUATIONS, f"Not known to have converged. {error}"
        return sum(counts), end.values[0], *_verdict(end, allowed)

    def conclude(self, point: np.ndarray, history: np.ndarray) -> Fit:
        problem, (n_observations, value, status, message) = self.problem, self._check(point)
        point = problem.numbered(point[None])[0].astype(point.dtype)
        model, penalty = problem.coordinates.finished(point), problem.settings.penalty
        collapsed = CollapseCheck(problem.coordinates, problem.data, problem.ends, penalty)
        if collapsed(point[None], np.zeros(1, int), np.array([status]))[0]:
            status = Status.COLLAPSED
            states = collapsed.describe(point, 0, model.state_names)
            message = f"Not converged: it collapsed, with {states}."
        if skipped := np.isnan(history).sum():
            message += f" {skipped:,} batches were skipped, as their value was not finite."
        log_prior = problem.log_prior(model)
        return Fit(
            model,
            value - log_prior,
            log_prior,
            problem.n_params,
            n_observations,
            status == Status.CONVERGED,
            message,
            np.array([value]),
            (str(status),),
            history,
            self.source.rows,
            dict(self.source.options),
            penalty,
        )


def _verdict(end: Summit, allowed: float) -> tuple[Status, str]:
    """From where a few rounds of L-BFGS ended, and how far they may have risen."""
    if not np.isfinite(end.values[0]) or end.status == Status.IMPOSSIBLE:
        return Status.STALLED, DIVERGED
    best = np.fmax.accumulate(end.values)
    rise = best[-1] - best[0] + end.at_point.promise
    if not rise < allowed:
        return Status.OUT_OF_EVALUATIONS, SHORT.format(rise=rise)
    is_level = len(best) >= FEWEST_PASSES and best[-1] - best[len(best) // 2] < allowed / 4
    if end.status == Status.RUNNING and not is_level:
        return Status.OUT_OF_EVALUATIONS, RISING.format(passes=len(best))
    return Status.CONVERGED, CONVERGED.format(rise=rise)
