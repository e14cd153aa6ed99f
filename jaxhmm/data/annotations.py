"""What users know beyond the observations: some rows' states, and how often a sequence counts."""

from typing import Any

import numpy as np

from jaxhmm.data.cells import as_labels, as_numbers, is_blank
from jaxhmm.data.table import Table
from jaxhmm.host import namespace, replace
from jaxhmm.precision import as_array, is_traced


def known_states(table: Table, n_states: int, names: tuple[str, ...] | None) -> Any:
    """`[..., states]`: 0 for the states that a row allows and `-inf` for the others; or None."""
    given = table.options.get("known_states")
    if given is None:
        return None
    if not isinstance(given, str):
        given = _like_a_column(table, given)
        table, given = replace(table, columns={"known_states": given}), "known_states"
    cells = table.cells(given)
    if cells.ndim > len(table.shape):
        if cells.shape[-1] != n_states:
            raise ValueError(
                f"A mask of known_states needs a column for each of {n_states} states."
            )
        allowed = table.numbers(given) != 0  # an inserted row's NaN allows all
    elif is_traced(cells):
        allowed = ~(cells >= 0)[..., None] | (cells[..., None] == np.arange(n_states))
    else:
        allowed = _allowed(table, np.ravel(cells), n_states, names or ())
    if not is_traced((allowed, table.lengths)) and (~allowed.any(-1) & table.is_real).any():
        place = table.first_place(~allowed.any(-1) & table.is_real)
        raise ValueError(f"known_states allows no state at {place}. Allow all if it is unknown.")
    return namespace(allowed).where(allowed, 0.0, -np.inf)


def _like_a_column(table: Table, given: Any) -> Any:
    shape = table.shape if table.source is None else table.input_shape
    if isinstance(given, list | tuple) and len(shape) == 1 and not is_traced(given):
        if table.offsets is not None and len(given) == len(table.lengths) != shape[0]:
            given = [cell for part in given for cell in part]  # a list of sequences, like the data
        is_mask = all(np.ndim(cell) == 1 and np.asarray(cell).dtype == bool for cell in given)
        given = np.array(given) if is_mask else np.fromiter(given, object)
    given = as_array(given)
    if given.shape[: len(shape)] != shape:
        raise ValueError(
            f"known_states has the shape {list(given.shape)}, but the data have {list(shape)} rows."
        )
    return given


def _allowed(table: Table, cells: Any, n_states: int, names: tuple[str, ...]) -> np.ndarray:
    def joined(cell: Any) -> Any:
        several = isinstance(cell, list | tuple | set | frozenset | np.ndarray)
        return "|".join(map(str, cell)) if several else None if is_blank(cell) else cell

    if cells.dtype == object:
        cells = np.fromiter(map(joined, cells), object)
    codes, labels = as_labels(cells, sort=False)
    codes = np.where(np.ravel(table.is_real), codes, -1)
    states = {str(k): k for k in range(n_states)} | {name: k for k, name in enumerate(names)}
    allowed = np.ones((len(labels) + 1, n_states), bool)
    for code in np.unique(codes[codes >= 0]):
        label = str(labels[code])
        parts = [label] if label in states else [part.strip() for part in label.split("|")]
        if label != "-1" and not set(parts) <= set(states):
            raise ValueError(
                f"known_states has {labels[code]!r} at {table.first_place(codes == code)}. States "
                f"are numbered 0 to {n_states - 1}{f', or named {list(names)}' if names else ''}; "
                "leave an unknown one empty."
            )
        if label != "-1":
            allowed[code] = np.isin(np.arange(n_states), [states[part] for part in parts])
    return allowed[codes].reshape(*table.shape, n_states)


def weights(table: Table) -> Any:
    """`[sequences]`, or None if each counts once."""
    given = table.options.get("weights")
    if given is None:
        return None
    n_sequences = np.size(table.lengths)
    if not isinstance(given, str):
        each = as_numbers(given, "weights", lambda k: f"sequence {k}").reshape(-1)
        if len(each) != n_sequences:
            raise ValueError(f"weights has {len(each)} numbers for {n_sequences} sequences.")
    else:
        column = table.numbers(given)
        each = table.first_rows(column)
        if not is_traced((column, table.lengths)):
            _check_constant(table, given, np.asarray(column), np.asarray(each))
    if not is_traced(each) and not (np.isfinite(each) & (each >= 0)).all():
        k = int(np.argmin(np.isfinite(each) & (each >= 0)))
        sequence = k if table.labels is None else table.labels[k]
        raise ValueError(f"weights must be 0 or more, but sequence {sequence!r} has {each[k]}.")
    return each


def _check_constant(table: Table, name: str, column: np.ndarray, firsts: np.ndarray) -> None:
    expected = firsts[:, None] if table.offsets is None else np.repeat(firsts, table.lengths)
    differs = (column != expected) & ~np.isnan(column) & table.is_real
    if differs.any():
        raise ValueError(
            f"Column {name!r} changes within a sequence, at {table.first_place(differs)}. "
            "A weight belongs to a whole sequence."
        )
