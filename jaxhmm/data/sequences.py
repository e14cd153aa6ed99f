"""The forms in which observations arrive, and the way back from a value to its place in them."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxhmm.kernels.arrays import check_lengths
from jaxhmm.precision import as_array


class Sequences(eqx.Module):
    """Observations, with NaN for the missing: one sequence, a padded batch or a packed one."""

    values: Any
    """`[T]`, `[B, T]`, or all sequences end to end."""
    n_steps: int = eqx.field(static=True)
    """No sequence is longer."""
    lengths: Any = None
    offsets: Any = None
    """Where each sequence starts, if they are end to end."""

    @property
    def is_padded_batch(self) -> bool:
        return self.values.ndim == 2

    @property
    def batch(self) -> int | None:
        return None if np.ndim(self.lengths) == 0 else len(self.lengths)

    def is_real(self) -> np.ndarray | bool:
        """Which values are not padding."""
        if self.lengths is None or self.offsets is not None:
            return True
        return np.arange(self.n_steps) < np.asarray(self.lengths)[..., None]

    def on_host(self) -> "Sequences":
        """A copy in NumPy's float64, which later changes to the user's arrays do not reach."""
        copied = jax.tree.map(np.array, (self.lengths, self.offsets))
        return Sequences(np.array(self.values, np.float64), self.n_steps, *copied)

    def packed(self) -> "Sequences":
        """The same sequences end to end on the host, in float64 and without padding."""
        values = np.asarray(self.values, np.float64)
        if self.lengths is not None and self.offsets is None:
            values = values[self.is_real()]
        return pack(values, np.array([len(values)] if self.batch is None else self.lengths))

    def place(self, index: int) -> str:
        """Where the user finds an entry of the flattened values."""
        if self.batch is None:
            return f"row {index}"
        starts = np.arange(self.batch) * self.n_steps if self.offsets is None else self.offsets
        sequence = np.searchsorted(starts, index, side="right") - 1
        return f"sequence {sequence}, row {index - starts[sequence]}"


def pack(values: Any, lengths: np.ndarray) -> Sequences:
    return Sequences(values, int(lengths.max()), lengths, np.cumsum(lengths) - lengths)


def _numbers(data: Any, where: str) -> Any:
    if isinstance(data, dict | str | bytes):
        raise TypeError(
            f"{where} must be an array or a list of numbers, not a {type(data).__name__}."
        )
    if isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(float), np.nan)
    array = as_array(data)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array
    if array.dtype.kind in "biu":
        return array.astype(float)
    if array.dtype.kind not in "OUST":
        raise TypeError(f"{where} must hold real numbers, not {array.dtype}.")
    numbers = np.empty(array.shape)
    for index, value in np.ndenumerate(array):
        try:
            is_na = type(value).__name__ == "NAType"  # pandas's, without importing it
            numbers[index] = np.nan if value is None or is_na else float(value)
        except (TypeError, ValueError):
            shown = repr(str(value)) if isinstance(value, str) else repr(value)
            raise ValueError(
                f"{where} has {shown} at row {', '.join(map(str, index))}, which is not a number. "
                "Convert it, or make it NaN if it is missing."
            ) from None
    return numbers


def _one_sequence(data: Any, where: str) -> Any:
    array = _numbers(data, where)
    if array.ndim == 2 and array.shape[1] == 1:
        return array[:, 0]
    if array.ndim != 1:
        raise ValueError(
            f"{where} has the shape {list(array.shape)}, but the emissions take one number a row: "
            "[T] or [T, 1]. For several sequences, pass a list of arrays, or a padded [B, T] array "
            "with lengths."
        )
    return array


def _with_lengths(data: Any, lengths: Any) -> Sequences:
    values, lengths = _numbers(data, "The data"), as_array(lengths)
    if lengths.ndim == 0:  # as under `vmap`
        values = _one_sequence(values, "The data")
        return Sequences(values, len(values), check_lengths(lengths, None, len(values)))
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    if values.ndim != 2 or (values.shape[1] == 1 and len(values) != len(lengths)):
        raise ValueError(
            f"With lengths, the data must be a padded [B, T] array, but have the shape "
            f"{list(values.shape)}. If they are sequences end to end, as in hmmlearn, pass "
            "np.split(data, np.cumsum(lengths)[:-1]) and no lengths."
        )
    return Sequences(values, values.shape[1], check_lengths(lengths, *values.shape))


def _several(data: list[Any] | tuple[Any, ...]) -> Sequences:
    if len(data) > 1 and all(isinstance(row, list | tuple) and len(row) == 1 for row in data):
        return read_sequences([row[0] for row in data])  # [T, 1], as from `tolist`
    parts = [_one_sequence(part, f"Sequence {i}") for i, part in enumerate(data)]
    on_device = any(isinstance(part, jax.Array) for part in parts)
    return pack((jnp if on_device else np).concatenate(parts), np.array([len(p) for p in parts]))


def read_sequences(data: Any, lengths: Any = None) -> Sequences:
    """Read one sequence, a list of sequences, or a padded array with its lengths."""
    if isinstance(data, Sequences):
        return data
    is_nested = isinstance(data, list | tuple) and any(as_array(part).ndim for part in data[:1])
    if lengths is not None:
        if is_nested and len({len(part) for part in data}) > 1:
            raise ValueError("A list of sequences has its own lengths: leave out the argument.")
        sequences = _with_lengths(data, lengths)
    elif is_nested:
        sequences = _several(data)
    else:
        values = _one_sequence(data, "The data")
        sequences = Sequences(values, len(values))
    if sequences.values.size == 0:
        raise ValueError("The data have no rows.")
    return sequences
