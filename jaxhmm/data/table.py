"""Named columns whose rows are in sequence order, and remember where they came from."""

import dataclasses
import difflib
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxhmm.data.cells import as_numbers
from jaxhmm.host import namespace, to_rank

VALUES = ""
"""The name of the one column of data that come as a bare array."""
READING_OPTIONS = ("sequence", "time", "interval", "missing_covariates")
"""Those that say how any table of the same kind is read."""


@dataclasses.dataclass(frozen=True)
class Table:
    """One sequence `[T, ...]`, a padded batch `[B, T, ...]`, or sequences end to end."""

    columns: Mapping[str, Any]
    """As the user gave them; `cells` puts one in order."""
    n_steps: int
    """No sequence is longer."""
    lengths: Any = None
    offsets: Any = None
    """Where each sequence starts, if they are end to end."""
    source: np.ndarray | None = None
    """Each row's place in the flattened input, -1 if it was inserted; None if all are in place."""
    input_shape: tuple[int, ...] = ()
    """That of the input's rows, if there is a `source`."""
    labels: list[Any] | None = None
    """The sequences' names."""
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    computed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Columns that are already in order."""
    whole: "Table | None" = None
    """The list of sequences that it is a part of, in which the user finds its rows."""
    visits: "Table | None" = None
    """If the input has several rows for each step: the same sequences, `n_visits` times as long."""

    @property
    def n_visits(self) -> int:
        return 1 if self.visits is None else self.visits.n_steps // self.n_steps

    @property
    def is_padded(self) -> bool:
        return np.ndim(self.lengths) == 1 and self.offsets is None

    @property
    def shape(self) -> Any:
        """That of a column with one number in each row."""
        if self.offsets is not None:
            return (int(self.lengths.sum()),)
        return (*np.shape(self.lengths), self.n_steps)

    @functools.cached_property
    def position(self) -> np.ndarray:
        """Of each row within its sequence."""
        if self.offsets is None:
            return np.arange(self.shape[-1])
        rows = np.arange(self.shape[-1], dtype=np.int32 if self.shape[-1] < 2**31 else int)
        return rows - np.repeat(self.offsets.astype(rows.dtype), self.lengths)

    @functools.cached_property
    def is_real(self) -> Any:
        """Which rows are not padding."""
        if self.lengths is None or self.offsets is not None:
            return np.broadcast_to(True, self.shape)
        lengths = self.lengths if isinstance(self.lengths, jax.Array) else np.asarray(self.lengths)
        return self.position < lengths[..., None]

    def first_rows(self, column: Any) -> Any:
        """`[sequences, ...]`; any row stands in for that of an empty sequence."""
        if self.offsets is not None:
            return column[np.minimum(self.offsets, len(column) - 1)]
        return column[:, 0] if self.is_padded else column[:1]

    def next_rows(self, column: Any) -> Any:
        """A column moved up by one. What reaches a sequence's last row means nothing."""
        return namespace(column).roll(column, -1, int(self.is_padded))

    def cells(self, name: str) -> Any:
        """A column in order, with its own type. Inserted rows are missing."""
        if name in self.computed:
            return self.computed[name]
        if name not in self.columns:
            raise ValueError(_no_such_column(name, list(self.columns)))
        cells = self.columns[name]
        if self.source is None:
            return cells
        if len(self.input_shape) == 2:
            return cells.reshape(-1, *cells.shape[2:])[self.source]
        if self.source.min() >= 0:
            return cells[self.source]
        from pandas.api.extensions import take

        return take(
            np.asarray(cells) if isinstance(cells, jax.Array) else cells,
            self.source,
            allow_fill=True,
        )

    def numbers(self, name: str) -> Any:
        cells = self.cells(name)
        width = max(1, math.prod(np.shape(cells)[len(self.shape) :]))
        return as_numbers(cells, title(name), lambda index: self.place(index // width))

    def stacked(self, names: tuple[str, ...]) -> Any:
        """Columns side by side along a last axis. A single one with more axes stays as it is."""
        columns = [self.numbers(name) for name in names]
        if len(columns) == 1 and columns[0].ndim > len(self.shape):
            return columns[0]
        return namespace(*columns).concatenate([x.reshape(*self.shape, -1) for x in columns], -1)

    def any_in_row(self, flags: Any) -> Any:
        return flags.any(tuple(range(len(self.shape), flags.ndim)))

    def place(self, index: Any) -> str:
        """Where the user finds a row, counted over all sequences."""
        if self.whole is not None and self.source is not None:
            return self.whole.place(self.source[index])
        if self.source is not None and len(self.input_shape) == 2:
            return "sequence {}, row {}".format(*divmod(self.source[index], self.input_shape[1]))
        if self.source is not None and self.source[index] < 0:
            before = self.source[:index]
            return f"a row inserted after row {before[before >= 0][-1]}"
        if self.source is not None or self.labels is not None or np.ndim(self.lengths) == 0:
            return f"row {index if self.source is None else self.source[index]}"
        starts = np.arange(len(self.lengths)) * self.n_steps if self.is_padded else self.offsets
        sequence = np.searchsorted(starts, index, side="right") - 1
        return f"sequence {sequence}, row {index - starts[sequence]}"

    def first_place(self, flags: Any) -> str:
        """Where the first flagged row is, and how many more there are."""
        rows = np.flatnonzero(flags)
        return self.place(int(rows[0])) + (f" and in {len(rows) - 1} more" if len(rows) > 1 else "")

    def on_host(self) -> "Table":
        def moved(x: Any) -> Any:
            return np.asarray(x) if isinstance(x, jax.Array) else x

        columns, options = (
            {k: moved(x) for k, x in own.items()} for own in (self.columns, self.options)
        )
        return dataclasses.replace(
            self, columns=columns, options=options, lengths=moved(self.lengths)
        )

    @property
    def is_one_sequence(self) -> bool:
        """Whether packed data came as one sequence, and not as a batch or a table of them."""
        return self.labels == [None]

    def only(self, sequences: np.ndarray) -> "Table":
        """Some of the packed sequences, in this order."""
        shape = end_to_end(self.lengths[sequences])
        starts = np.repeat(self.offsets[sequences] - shape["offsets"], shape["lengths"])
        rows, options = starts + np.arange(len(starts)), dict(self.options)
        if not isinstance(options.get("weights"), str | None):
            options["weights"] = np.asarray(options["weights"])[sequences]
        return dataclasses.replace(
            self,
            source=rows if self.source is None else self.source[rows],
            input_shape=self.shape if self.source is None else self.input_shape,
            labels=[int(k) if self.labels is None else self.labels[k] for k in sequences],
            options=options,
            whole=self if self.source is None else self.whole,
            computed={name: cells[rows] for name, cells in self.computed.items()},
            visits=self.visits and self.visits.only(sequences),
            **shape,
        )

    def without_columns(self) -> "Table":
        """All that is needed to find the way back to the input."""
        options = {name: x for name, x in self.options.items() if name in READING_OPTIONS}
        visits = self.visits and self.visits.without_columns()
        return dataclasses.replace(
            self, columns={}, computed={}, options=options, whole=None, visits=visits
        )

    def by_itself(self) -> "Table":
        """The same, as if the input had had no rows but these."""
        assert self.source is not None
        is_given, source = self.source >= 0, np.full(len(self.source), -1)
        source[is_given] = np.argsort(
            np.argsort(self.source[is_given], kind="stable"), kind="stable"
        )
        return dataclasses.replace(
            self.without_columns(),
            source=source,
            input_shape=(int(is_given.sum()),),
            visits=self.visits and self.visits.by_itself(),
        )

    def packed(self) -> "Table":
        """The same sequences end to end, without padding."""
        if self.offsets is not None:
            return self
        lengths = np.atleast_1d(self.n_steps if self.lengths is None else self.lengths)
        new = dataclasses.replace(self, **end_to_end(lengths))
        if self.lengths is None:
            return dataclasses.replace(new, labels=[None])
        columns = {name: np.asarray(cells) for name, cells in self.columns.items()}
        source = np.flatnonzero(self.is_real)
        return dataclasses.replace(new, columns=columns, source=source, input_shape=self.shape)

    def restore(self, values: Any, fill: float) -> Any:
        """Results for each row, in the input's order and shape."""
        if self.visits is not None:
            return self.visits.restore(values.repeat(self.n_visits, 0), fill)
        if self.source is None:
            return values
        rows = np.full(math.prod(self.input_shape), -1)
        rows[self.source[self.source >= 0]] = np.flatnonzero(self.source >= 0)
        restored = values[rows]
        if rows.min() < 0:
            restored = namespace(values).where(to_rank(rows, values.ndim) < 0, fill, restored)
        return restored.reshape(*self.input_shape, *values.shape[1:])


def end_to_end(lengths: np.ndarray) -> dict[str, Any]:
    return {
        "n_steps": int(lengths.max()),
        "lengths": lengths,
        "offsets": np.cumsum(lengths) - lengths,
    }


def entry_name(column: str, index: tuple[int, ...] = ()) -> str:
    """Such as `size[2]`, for results. A bare array is called `x`."""
    return f"{column or 'x'}{list(index) or ''}"


def by_entry(columns: Mapping[str, Any], n_axes: int = 1) -> dict[str, Any]:
    """Arrays of only these first axes: one for each entry of a column that has more."""
    return {
        entry_name(name, index): x[..., *index]
        for name, x in columns.items()
        for index in np.ndindex(x.shape[n_axes:])
    }


def title(name: str) -> str:
    return "The data" if name == VALUES else f"Column {name!r}"


def _no_such_column(name: str, names: list[Any]) -> str:
    if names == [VALUES]:
        return f"The model needs a column {name!r}, so pass a table or a dict of columns."
    plain = {str(other).strip().lower(): other for other in names}
    close = difflib.get_close_matches(str(name).lower(), plain, 1)
    hint = f"Did you mean {plain[close[0]]!r}?" if close else f"They have {names[:20]}."
    return f"The data have no column {name!r}. {hint}"
