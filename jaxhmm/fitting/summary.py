"""A fit as text."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxhmm.data import VALUES
from jaxhmm.models import HMM, AbstractModel
from jaxhmm.parameters import Parameter, names

MOST_ROWS = 40
MOST_SHOWN_STATES = 12


def title(model: AbstractModel) -> str:
    if not isinstance(model, HMM):
        return f"{model.n_states:,}-state {type(model).__name__}"
    streams = [
        type(family).__name__ + ("" if name == VALUES else f" {name}")
        for name, family in model.streams.items()
    ]
    return f"{model.n_states:,}-state HMM ({', '.join(streams)})"


def natural_values(model: AbstractModel) -> dict[str, float]:
    """Every entry of the parameters that do not vary, and the coefficients of those that do."""
    values = {}
    for parameter in model.parameters.values():
        if parameter.slope_effects:
            values |= names.coefficients(parameter, model.state_names)
        elif parameter.is_estimated and not parameter.effects:
            entries = np.ndenumerate(parameter.value)
            values |= {names.entry_name(parameter, i, model.state_names): x for i, x in entries}
    return values


def _by_state(
    name: str, values: np.ndarray, states: list[str], is_square: bool
) -> Iterator[tuple[str, np.ndarray]]:
    for index in np.ndindex(values.shape[1:]):
        label = f"to {states[index[0]]}" if is_square else f"{name}{list(index) or ''}"
        yield label, values[:, *index]


def _is_tabular(parameter: Parameter, n_states: int) -> bool:
    is_small = n_states <= MOST_SHOWN_STATES and parameter.layout.slots.size <= MOST_ROWS * n_states
    return bool(parameter.spec.state_axes) and is_small and not parameter.effects


def _lines(model: AbstractModel) -> list[str]:
    states = list(model.state_names or map(str, range(min(model.n_states, MOST_SHOWN_STATES))))
    rows, others = [], []
    for name, parameter in model.parameters.items():
        if _is_tabular(parameter, model.n_states):
            rows += _by_state(name, parameter.value, states, parameter.spec.state_axes == 2)
        elif parameter.network:
            others.append((name, "a network"))
        elif parameter.slope_effects:
            coefficients = names.coefficients(parameter, model.state_names)
            others += [
                (own, f"{x:10.4g}  ({parameter.link.name} scale)")
                for own, x in coefficients.items()
            ]
        elif parameter.is_estimated and parameter.layout.slots.size <= MOST_ROWS:
            entries = np.ndenumerate(parameter.value)
            others += [(names.entry_name(parameter, i, None), f"{x:10.4g}") for i, x in entries]
        elif parameter.is_estimated:
            others.append((name, f"{parameter.layout.n_free:,} coefficients"))
    left = max(len(label) for label, _ in [("state", None), *rows, *others])
    cell = max(11, *(len(state) + 2 for state in states))
    lines = [f"{'state':{left}}" + "".join(f"{state:>{cell}}" for state in states)] if rows else []
    lines += [f"{label:{left}}" + "".join(f"{x:>{cell}.4g}" for x in row) for label, row in rows]
    lines += [""] * bool(rows and others) + [
        f"{label:{left}} {text}" for label, text in others[:MOST_ROWS]
    ]
    if len(others) > MOST_ROWS:
        lines.append(f"and {len(others) - MOST_ROWS:,} more")
    if isinstance(model, HMM) and model.process.is_dense and model.n_states <= MOST_SHOWN_STATES:
        forbidden = [
            f"{states[i]} to {states[j]}" for i, j in np.argwhere(~model.process.transition.allowed)
        ]
        lines += ["Forbidden moves: " + ", ".join(forbidden)] * bool(forbidden)
    return lines


def as_text(fit: Any) -> str:
    if not len(fit.start_endings):
        return f"{title(fit.model)}, not fitted. {fit.message}"
    prior = f", log-prior {fit.log_prior:.3f}" if fit.log_prior else ""
    heading = [
        f"{title(fit.model)} fitted to {fit.n_observations:,.10g} observations",
        f"log-likelihood {fit.log_likelihood:.3f}{prior}, {fit.n_params} parameters, "
        f"AIC {fit.aic:.3f}, BIC {fit.bic:.3f}",
        f"{fit.message} {fit.n_agreeing} of {fit.n_starts} starts reached this value.",
        "",
    ]
    return "\n".join(heading + _lines(fit.model))
