"""A fit to and from a file."""

import dataclasses
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxhmm.fitting.objective import Penalty, log_prior
from jaxhmm.models import AbstractModel
from jaxhmm.storage import archive
from jaxhmm.storage.classes import NewerError, known_classes
from jaxhmm.storage.decoding import Decoder
from jaxhmm.storage.encoding import Encoder, Place
from jaxhmm.storage.formulas import unsafe_part

if TYPE_CHECKING:
    from jaxhmm.fitting.results.result import Fit

MOST_BYTES = 2**32
SAME = 1e-4  # relative; admits another device's rounding in float32


def save(
    fit: "Fit", path: str | os.PathLike[str], include_data: bool, standard_errors: bool
) -> None:
    kept, encoder = _kept(fit, include_data, standard_errors), Encoder()
    content = {"fit": encoder.encode(kept, Place())}
    content["checks"] = encoder.encode(_checks(kept) if encoder.code else {}, Place())
    archive.write(Path(path), content, encoder.buffers)

    for formula in sorted(encoder.formulas):
        if part := unsafe_part(formula):
            warnings.warn(
                f"jh.load will need this model as like=, for in the formula {formula!r}, {part} "
                "is neither a column nor an allowed transform.",
                stacklevel=3,
            )


def _kept(fit: "Fit", include_data: bool, standard_errors: bool) -> "Fit":
    if include_data:
        if fit._rows is None:
            raise ValueError("This fit holds no data to include.")
        return dataclasses.replace(fit, _rows=fit._read(None, {}))
    if standard_errors:
        return fit.without_data()
    fingerprint = fit._kept.fingerprint if fit._rows is None else fit._fingerprint
    return dataclasses.replace(fit, _rows=None, _kept=type(fit._kept)(fingerprint))


def load(
    path: str | os.PathLike[str],
    *,
    like: AbstractModel | None = None,
    penalty: Penalty | None = None,
    max_bytes: int = MOST_BYTES,
) -> "Fit":
    """Read what `fit.save` wrote. It runs no code from the file.

    Args:
        like: The model as it was built for the fit, if that has code of your own: functions,
            priors, families, networks, or formulas beyond the allowed transforms. Only the code
            is taken from it, and every value from the file.
        penalty: The fit's penalty, if it had one.
        max_bytes: A larger file is refused.
    """
    if not isinstance(like, AbstractModel | None):
        raise TypeError(f"like must be a model such as jh.HMM, not a {type(like).__name__}.")
    handed_in = Encoder()
    handed_in.encode(like, Place())
    handed_in.encode(penalty, Place(("_penalty",)))
    with archive.opened(Path(path), max_bytes) as (content, buffer):
        try:
            fit, checks = _parts(content, Decoder(buffer, handed_in))
        except NewerError as error:
            raise ValueError(f"{path} has {error}, which this jaxhmm lacks. Upgrade it.") from None
    if checks:
        _check_same_code(checks, _checks(fit))
    return fit


def _parts(content: Any, decoder: Decoder) -> tuple["Fit", dict[str, float]]:
    if not isinstance(content, dict):
        raise archive.DamagedError("what it holds is no fit.")
    fit, checks = decoder.decode(content.get("fit")), decoder.decode(content.get("checks"))
    is_fit = type(fit) is known_classes()["fitting.Fit"] and isinstance(fit.model, AbstractModel)
    if not is_fit or not isinstance(checks, dict):
        raise archive.DamagedError("what it holds is no fit.")
    return fit, checks


def _checks(fit: "Fit") -> dict[str, float]:
    """Code cannot be compared, but what it gives can."""
    with jax.enable_x64(True):
        checks = {"log-prior": float(log_prior(fit.model, fit._penalty))}
    if fit._rows is not None:
        checks["log-likelihood"] = float(fit.model.log_likelihood(fit._rows.sequences))
    return checks


def _check_same_code(saved: dict[str, float], found: dict[str, float]) -> None:
    for name, value in found.items():
        if not np.isclose(value, saved.get(name, value), SAME, equal_nan=True):
            raise ValueError(
                f"The code in like= or penalty= is not that of the fit: it gives the {name} "
                f"{value:.6g}, where the fit had {saved[name]:.6g}."
            )
