"""A column's cells as numbers or as labels, however they were typed."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxhmm.precision import as_array


def _row(index: int) -> str:
    return f"row {index}"


def is_blank(cell: Any) -> bool:
    is_na = type(cell).__name__ in ("NAType", "NaTType")  # pandas's, without importing it
    return cell is None or is_na or (isinstance(cell, str) and not cell.strip())


def as_numbers(cells: Any, name: str, place: Callable[[int], str] = _row) -> Any:
    """Floating-point numbers, with NaN for the missing. Those that already are are not copied."""
    if isinstance(cells, dict | str | bytes):
        raise TypeError(
            f"{name} must be an array or a list of numbers, not a {type(cells).__name__}."
        )
    if isinstance(cells, np.ma.MaskedArray):
        cells = np.ma.filled(cells.astype(float), np.nan)
    array = as_array(cells)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array
    if array.dtype.kind in "biu":
        return array.astype(float)
    if array.dtype.kind not in "OUST":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}.")
    numbers = np.empty(array.shape)
    for index, cell in enumerate(array.ravel().tolist()):
        try:
            numbers.flat[index] = np.nan if is_blank(cell) else float(cell)
        except (TypeError, ValueError):
            raise ValueError(
                f"{name} has {cell!r} at {place(index)}, which is not a number. "
                "Convert it, or make it NaN if it is missing."
            ) from None
    return numbers


def as_labels(cells: Any, sort: bool = True) -> tuple[np.ndarray, list[Any]]:
    """Each cell's place among the distinct labels, -1 if it is missing, and those labels.

    They are sorted, in a categorical column's own order, or else in order of appearance.
    """
    import pandas as pd

    codes, found = pd.factorize(cells if hasattr(cells, "dtype") else np.asarray(cells), sort=sort)
    tidied = [as_label(label) for label in found.tolist()]
    labels = [label for label in dict.fromkeys(tidied) if label != ""]
    if sort and not is_categorical(cells):
        labels.sort(key=lambda label: (isinstance(label, str), label))
    return renumber(codes, tidied, labels), labels


def renumber(codes: np.ndarray, labels: list[Any], others: list[Any] | tuple[Any, ...]) -> Any:
    """The same cells as places among other labels, -1 where they are not among them."""
    places = {label: i for i, label in enumerate(others)}
    return np.array([*(places.get(label, -1) for label in labels), -1])[codes]


def as_label(label: Any) -> Any:
    """Stray spaces make no new label, nor does the point that a missing cell gives to integers."""
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, tuple):
        return tuple(map(as_label, label))
    if isinstance(label, float) and label.is_integer():
        return int(label)
    return label if isinstance(label, int | float) else str(label).strip()


def is_categorical(cells: Any) -> bool:
    return str(getattr(cells, "dtype", "")) == "category"


def holds_labels(cells: Any) -> bool:
    """Whether a column is a factor. Text that is mostly numbers is numbers with a slip."""
    if is_categorical(cells):
        return True
    if cells.dtype.kind not in "OUST":
        return False

    def is_number(label: Any) -> bool:
        try:
            float(label.replace(",", "") if isinstance(label, str) else label)
        except ValueError:
            return False
        return True

    codes, labels = as_labels(cells, sort=False)
    numeric = np.array([is_number(label) for label in labels], bool)
    return bool(len(labels) and numeric.mean() <= 0.5 and numeric[codes[codes >= 0]].mean() <= 0.5)
