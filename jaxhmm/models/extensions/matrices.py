"""The parameters that the extensions share: matrices without a diagonal, and several of a kind."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxhmm.host import replace
from jaxhmm.parameters import Parameter
from jaxhmm.parameters.description import as_param
from jaxhmm.parameters.links import SIMPLEX, Link, log
from jaxhmm.precision import as_array, is_traced


def off_diagonal(
    name: str, link: Link, description: Any, n: int, names: tuple[str, ...] | None
) -> Parameter:
    """An `[N, N]` parameter whose diagonal is 0. A mask as its value gives only the zeros."""
    given, is_off = as_param(description), ~np.eye(n, dtype=bool)
    if is_traced(given.value):
        raise TypeError(f"{name} needs concrete numbers. Change a model by its coefficients.")
    value = is_off if given.value is None else np.asarray(given.value)
    if value.shape != (n, n):
        raise ValueError(f"{name} has the shape {list(value.shape)}; it must be {[n, n]}.")
    is_mask, value = value.dtype == bool, value.astype(float)
    is_generator = link != SIMPLEX and np.allclose(value.sum(1), 0, atol=1e-5 * abs(value).max())
    if value.diagonal().any() and not (is_generator or (is_mask and link != SIMPLEX)):
        raise ValueError(f"The diagonal of {name} must be 0, but is {value.diagonal().tolist()}.")
    value = np.where(is_off, value, 0)
    if not (np.isfinite(value) & (value >= 0)).all():
        raise ValueError(f"{name} must be finite and 0 or more, but is {value.tolist()}.")
    if link == SIMPLEX and is_mask:
        value = value / np.maximum(value.sum(1, keepdims=True), 1)
    checked = value if link == SIMPLEX else np.where(value > 0, value, value.max() or 1)
    blank = Parameter.described(name, link, dataclasses.replace(given, value=checked), 2)
    parameter = replace(blank, held=blank.held + log(1.0 * (value > 0))).sized((n, n), names)
    return (
        replace(parameter, coefficients=None) if is_mask and parameter.layout.n_free else parameter
    )


def one_for_each(description: Any, shape: tuple[int, ...], n_axes: int) -> list[Any]:
    """Descriptions of parameters that have `n_axes` axes, as many as there are cells in `shape`.

    They may be given as one for all, as a list, or as numbers with those first axes.
    """
    count = math.prod(shape)
    is_list = isinstance(description, list | tuple)
    if is_list and not all(np.ndim(x) or isinstance(x, int | float) for x in description):
        if len(description) != count:
            raise ValueError(f"A list of {count} parameters is needed, not of {len(description)}.")
        return list(description)
    if isinstance(description, str):
        return [description] * count
    given = as_param(description)
    value = None if given.value is None else as_array(given.value)
    if value is None or value.ndim <= n_axes or value.shape[:-n_axes] != shape:
        return [description] * count
    values = value.reshape(count, *value.shape[-n_axes:])
    return [dataclasses.replace(given, value=own) for own in values]


def sticky_matrices(count: int, n: int, rng: np.random.Generator) -> np.ndarray:
    """Start values, each with its own chances of staying."""
    stay = rng.uniform(0.5, 0.95, (count, n, 1))
    return stay * np.eye(n) + (1 - stay) / n
