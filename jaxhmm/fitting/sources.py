"""Where minibatches come from: windows of data that are at hand, or the user's own batches."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxhmm.data import DataOptions, Sequences, Table
from jaxhmm.data.reading import is_frame
from jaxhmm.fitting.problem import Problem, Settings, on_host, read
from jaxhmm.fitting.results.result import Rows
from jaxhmm.fitting.search import SUBSAMPLE
from jaxhmm.fitting.windows import Windows
from jaxhmm.models import HMM, AbstractModel

WINDOW = 512
LONGEST_WHOLE = 2048  # rows; by default a longer sequence is cut into windows
# A pass over all the data takes windows so wide, and with such buffers, that it is exact.
PASS_ROWS, PASS_BUFFER = 2**20, 2**15


class EndlessError(ValueError):
    """The batches may repeat for ever, so that there is no pass over all of them."""


@dataclasses.dataclass(frozen=True)
class Source:
    problem: Problem
    """On a sample of the data."""
    batches: Callable[[int], Iterator[Sequences]]
    """Those for training, from the kth on."""
    everything: Callable[[], Iterator[Sequences]] | None
    """All the data in parts, if they can be read again."""
    rows: Rows | None
    options: Mapping[str, Any]


def is_stream(data: Any) -> bool:
    if isinstance(data, list | tuple) and data and _is_padded_with_lengths(data[0]):
        return True
    is_whole = isinstance(data, list | tuple | Mapping | str | bytes) or hasattr(data, "shape")
    return not is_whole and not is_frame(data) and (callable(data) or isinstance(data, Iterable))


def from_windows(
    model: AbstractModel,
    table: Table,
    settings: Settings,
    size: int,
    width: int | None,
    buffer: int,
) -> Source:
    model, data = on_host(model).encode(table)
    forgets = isinstance(model, HMM) and model.process.always_forgets
    if width is None:
        width = WINDOW if forgets and data.n_steps > LONGEST_WHOLE else data.n_steps
    elif width < data.n_steps and isinstance(model, HMM) and not forgets:
        raise ValueError(
            "Windows need a chain that forgets its past, but the zeros in transition can keep this "
            "one from doing so. Leave out window, to train on whole sequences."
        )
    windows = Windows.of(data, width, buffer)
    drawn = np.random.default_rng(settings.seed).permutation(len(windows))[
        : max(1, SUBSAMPLE // width)
    ]
    sample = (
        dataclasses.replace(windows, buffer=0).take(np.sort(drawn)).select(np.arange(len(drawn)))
    )

    def batches(first: int) -> Iterator[Sequences]:
        order = windows.shuffled(min(size, len(windows)), np.random.default_rng(settings.seed))
        return map(windows.take, itertools.islice(order, first, None))

    def everything() -> Iterator[Sequences]:
        width = (
            data.n_steps if windows.are_whole else min(data.n_steps, PASS_ROWS - 2 * PASS_BUFFER)
        )
        parts, size = Windows.of(data, width, PASS_BUFFER), max(1, PASS_ROWS // width)
        return map(parts.take, np.split(np.arange(len(parts)), range(size, len(parts), size)))

    rows = Rows(data, table.without_columns())
    problem = Problem.of_sequences(model, sample, settings)
    return Source(problem, batches, everything, rows, rows.table.options)


def _is_padded_with_lengths(batch: Any) -> bool:
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        return False
    padded, lengths = batch
    is_padded = isinstance(padded, Mapping) or np.ndim(padded) > 1
    return is_padded and np.ndim(lengths) == 1 and np.asarray(lengths).dtype.kind in "iu"


def from_stream(
    model: AbstractModel, data: Any, options: DataOptions, settings: Settings, most_batches: int
) -> Source:
    def table(batch: Any) -> Table:
        if _is_padded_with_lengths(batch):
            return read(model, batch[0], {**options, "lengths": batch[1]})
        return read(model, batch, options)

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

    def later_epochs() -> Iterator[Any]:
        while not is_one_shot:
            batches = epoch()
            if not (head := list(itertools.islice(batches, 1))):
                raise ValueError(
                    "The data gave batches once, and then none. Give a new iterator each time."
                )
            yield from itertools.chain(head, batches)

    def batches(first: int) -> Iterator[Sequences]:
        return encoded(
            itertools.islice(itertools.chain(head, running, later_epochs()), first, None)
        )

    def everything() -> Iterator[Sequences]:
        batches = epoch()
        yield from encoded(itertools.islice(batches, most_batches))
        for _ in batches:
            raise EndlessError(f"The data do not end after {most_batches:,} batches.")

    return Source(
        problem, batches, None if is_one_shot else everything, None, first.without_columns().options
    )
