"""Fitting by any optax optimiser, with only one batch of the data on the device at a time."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from jaxhmm.data import DataOptions, Sequences
from jaxhmm.data.reading import is_frame
from jaxhmm.fitting.collapse import CollapseCheck
from jaxhmm.fitting.objective import Likelihood
from jaxhmm.fitting.problem import Problem, Settings, check_count, on_host, read
from jaxhmm.fitting.result import Fit, Rows
from jaxhmm.fitting.search import (
    METHODS,
    SUBSAMPLE,
    off_the_boundary,
    progress_bar,
    ranking,
    screen,
)
from jaxhmm.fitting.windows import Windows
from jaxhmm.host import replace
from jaxhmm.models import HMM, AbstractModel
from jaxhmm.optimizers.objective import Evaluation, Status, evaluate
from jaxhmm.optimizers.stochastic import Batch, ascend

WINDOW = 512
LONGEST_WHOLE = 2048  # rows; by default a longer sequence is cut into windows
# The last pass over the data takes windows so wide, and with such buffers, that it is exact.
LAST_PASS_ROWS, LAST_PASS_BUFFER = 2**20, 2**15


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
    """

    optimizer: optax.GradientTransformation
    steps: int = 1000
    batch_size: int = 32
    window: int | None = None
    buffer: int = 64
    averaged: float = 0.25

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, optax.GradientTransformation):
            raise TypeError(
                f"optimizer must be optax's, such as optax.adam(0.01), not {self.optimizer!r}."
            )
        for name in ("steps", "batch_size"):
            check_count(name, getattr(self, name))
        check_count("window", 1 if self.window is None else self.window)
        check_count("buffer", self.buffer, least=0)
        if not 0 <= self.averaged <= 1:
            raise ValueError(f"averaged must be a share from 0 to 1, not {self.averaged!r}.")


def _is_stream(data: Any) -> bool:
    is_whole = (
        isinstance(data, list | tuple | Mapping | str | bytes)
        or hasattr(data, "shape")
        or is_frame(data)
    )
    return not is_whole and (callable(data) or isinstance(data, Iterable))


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
    if _is_stream(data):
        raise TypeError(
            "Batches need an optax optimiser as the method. Or pass all the data, as a list."
        )
    return None


@dataclasses.dataclass(frozen=True)
class _Source:
    problem: Problem
    """On a sample of the data."""
    batches: Callable[[int], Iterator[Sequences]]
    """Those for training, from the kth on."""
    everything: Callable[[], Iterator[Sequences]] | None
    """All the data in parts, if they can be read again."""
    rows: Rows | None
    options: dict[str, Any]


def _from_arrays(
    model: AbstractModel, data: Any, options: DataOptions, settings: Settings, method: Minibatch
) -> _Source:
    table = read(model, data, options, packed=False)
    model, data = on_host(model).encode(table)
    forgets = isinstance(model, HMM) and model.process.always_forgets
    if (
        method.window is not None
        and method.window < data.n_steps
        and isinstance(model, HMM)
        and not forgets
    ):
        raise ValueError(
            "Windows need a chain that forgets its past, but the zeros in transition can keep this "
            "one from doing so. Leave out window, to train on whole sequences."
        )
    width = method.window or (WINDOW if forgets and data.n_steps > LONGEST_WHOLE else data.n_steps)
    windows, rng = Windows.of(data, width, method.buffer), np.random.default_rng(settings.seed)
    drawn = np.sort(rng.permutation(len(windows))[: max(1, SUBSAMPLE // width)])
    sample = dataclasses.replace(windows, buffer=0).take(drawn).select(np.arange(len(drawn)))

    def batches(first: int) -> Iterator[Sequences]:
        order = windows.shuffled(
            min(method.batch_size, len(windows)), np.random.default_rng(settings.seed)
        )
        return map(windows.take, itertools.islice(order, first, None))

    def everything() -> Iterator[Sequences]:
        width = data.n_steps if windows.are_whole else min(data.n_steps, LAST_PASS_ROWS // 16 * 15)
        parts, size = Windows.of(data, width, LAST_PASS_BUFFER), max(1, LAST_PASS_ROWS // width)
        return map(parts.take, np.split(np.arange(len(parts)), range(size, len(parts), size)))

    rows = Rows(data, table.without_columns())
    return _Source(
        Problem.of_sequences(model, sample, settings),
        batches,
        everything,
        rows,
        dict(rows.table.options),
    )


def _from_stream(
    model: AbstractModel, data: Any, options: DataOptions, settings: Settings
) -> _Source:
    def table(batch: Any) -> Any:
        is_pair = (
            isinstance(batch, tuple)
            and len(batch) == 2
            and np.asarray(batch[1]).dtype.kind in "iu"
            and np.ndim(batch[1]) == 1
            and (isinstance(batch[0], Mapping) or np.ndim(batch[0]) > 1)
        )
        return read(
            model, *((batch[0], options | {"lengths": batch[1]}) if is_pair else (batch, options))
        )

    def epoch() -> Iterator[Any]:
        batches: Any = data if isinstance(data, Iterable) else data()
        return iter(batches)

    running = epoch()
    head = list(itertools.islice(running, 1))
    if not head:
        raise ValueError("The data have no batches.")
    first = table(head[0])
    problem, is_one_shot = Problem.of(model, first, settings), running is epoch()

    def encoded(batches: Iterable[Any]) -> Iterator[Sequences]:
        return (problem.model.encode(table(batch))[1] for batch in batches)

    def batches(first: int) -> Iterator[Sequences]:
        later = () if is_one_shot else itertools.chain.from_iterable(iter(epoch, None))
        return encoded(itertools.islice(itertools.chain(head, running, later), first, None))

    return _Source(
        problem,
        batches,
        None if is_one_shot else lambda: encoded(epoch()),
        None,
        dict(first.without_columns().options),
    )


def _count(data: Sequences) -> float:
    return data.count(data.any_observed()).sum().item()


def _on(likelihood: Likelihood, data: Sequences, share: float, span: int = 1) -> Likelihood:
    return likelihood.on(data, np.array([0, len(data.lengths)]), 0.0, share, span)


def fit_minibatches(
    model: AbstractModel, data: Any, options: DataOptions, settings: Settings, method: Minibatch
) -> Fit:
    is_stream = _is_stream(data)
    source = (
        _from_stream(model, data, options, settings)
        if is_stream
        else _from_arrays(model, data, options, settings, method)
    )
    problem, dtype = source.problem, settings.precision
    problem.check_has_parameters()
    likelihood = problem.likelihood
    if problem.model.has_extra_term:
        raise ValueError("A model with an extra likelihood term cannot be fitted on minibatches.")
    total = np.inf
    if problem.is_penalised:
        if source.everything is None:
            raise ValueError(
                "Priors must be weighed against the amount of data, which an iterator cannot tell. "
                "Pass a function that gives a new iterator each time."
            )
        total = sum(map(_count, source.everything()))

    checkpoint = problem.checkpoint(vars(method) | {"optimizer": None})
    start = problem.starts[0, 0]
    if len(problem.starts) > 1:
        screened = screen(problem, problem.data, problem.n_observations[0] / total, checkpoint)
        start = off_the_boundary(
            problem, screened.points[ranking(screened.values, screened.statuses)[:1]]
        )[0]
    start = start.astype(dtype)

    def batches(first: int) -> Iterator[Batch]:
        key, span = jax.random.key(settings.seed), 1
        for step, batch in enumerate(source.batches(first), first):
            span = max(span, batch.n_rows)  # so that the shapes soon stop changing
            objective = _on(likelihood, batch, _count(batch) / total, span)
            if problem.model.networks:
                objective = replace(objective, key=jax.random.fold_in(key, step))
            yield Batch(objective, dtype.type(max(1, _count(batch))))

    with (
        progress_bar(problem, "Fitting", method.steps, "step") as bar,
        jax.enable_x64(dtype == np.float64),
    ):
        averaged = max(1, int(method.averaged * method.steps))
        units = problem.units(start)
        point, history = ascend(
            method.optimizer,
            start,
            units,
            batches,
            method.steps,
            averaged,
            checkpoint,
            lambda _: bar.update(),
        )
        if np.isnan(history).all():
            raise ValueError("No batch has a finite log-likelihood. Check the values given.")
        parts = [
            (_count(part), evaluate(_on(likelihood, part, _count(part) / total), point))
            for part in (source.everything() if source.everything else ())
        ]
    return _conclude(source, point, history, parts)


def _conclude(
    source: _Source, point: np.ndarray, history: np.ndarray, parts: list[tuple[float, Evaluation]]
) -> Fit:
    problem = source.problem
    model, status = (
        problem.coordinates.finished(problem.numbered(point[None])[0]),
        Status.OUT_OF_EVALUATIONS,
    )
    if parts:
        whole = jax.tree.map(lambda *x: np.sum(x, 0, np.float64), *(at for _, at in parts))
        value, left = float(whole.value), float(whole.promise)
        # Half a unit for each parameter is as far as the true values themselves fall short.
        status = Status.CONVERGED if left < problem.n_params / 2 and np.isfinite(value) else status
        message = (
            f"by the gradient on all the data, the log-likelihood can rise by about {left:.2g}."
        )
        message = (
            f"Converged: {message}"
            if status == Status.CONVERGED
            else (
                f"Not converged: {message} Take more steps, a falling learning rate or more buffer."
            )
        )
    else:
        value = np.nan
        message = (
            "Not known to have converged: an iterator cannot be read again, so the log-likelihood "
            "of all the data is unknown. Pass a function that gives a new iterator each time."
        )
    check = CollapseCheck(
        problem.coordinates, problem.data, problem.ends, problem.settings.penalty is not None
    )
    if check(point[None], np.zeros(1, int), np.array([status]))[0]:
        collapsed = check.describe(problem.coordinates.vector(model), 0, model.state_names)
        status, message = Status.COLLAPSED, f"Not converged: it collapsed, with {collapsed}."
    if np.isnan(history).any():
        message += (
            f" {np.isnan(history).sum():,} batches were skipped, as their value was not finite."
        )
    log_prior = problem.log_prior(model)
    return Fit(
        model,
        value - log_prior,
        log_prior,
        problem.n_params,
        sum(n for n, _ in parts),
        status == Status.CONVERGED,
        message,
        np.array([value]),
        (str(status),),
        history,
        source.rows,
        source.options,
        problem.settings.penalty,
    )
