"""A fit as text, and as HTML for a notebook."""

import html
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxhmm.data import VALUES
from jaxhmm.models import HMM, AbstractModel
from jaxhmm.parameters import Parameter, names
from jaxhmm.parameters.blocks import effective_df, random_sds

MOST_ROWS = 40
MOST_SHOWN_STATES = 12


def title(model: AbstractModel) -> str:
    if not isinstance(model, HMM):
        return f"{model.n_states:,}-state {type(model).__name__}"
    streams = [
        type(family).__name__ + ("" if name == VALUES else f" {name}")
        for name, family in model.streams.items()
    ]
    return f"{model.n_states:,}-state {type(model).__name__} ({', '.join(streams)})"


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
        label = f"{name} to {states[index[0]]}" if is_square else f"{name}{list(index) or ''}"
        label = label.removeprefix("transition ")
        yield label, values[:, *index]


def _is_tabular(parameter: Parameter, n_states: int) -> bool:
    is_small = n_states <= MOST_SHOWN_STATES and parameter.layout.slots.size <= MOST_ROWS * n_states
    is_by_state = parameter.spec.state_axes in (1, 2) and parameter.layout.shape[0] == n_states
    return is_by_state and is_small and not (parameter.effects or parameter.shrinkage)


class _Summary(NamedTuple):
    heading: list[str]
    by_state: list[list[str]]
    """A table whose first row names the states; empty if there is nothing to show so."""
    others: list[list[str]]
    """A label and a text in each row."""
    remarks: list[str]


def _heading(fit: Any) -> list[str]:
    prior = f", log-prior {fit.log_prior:.3f}" if fit.log_prior else ""
    return [
        f"{title(fit.model)} fitted to {fit.n_observations:,.10g} observations",
        f"log-likelihood {fit.log_likelihood:.3f}{prior}, {fit.n_params:.6g} parameters, "
        f"AIC {fit.aic:.3f}, BIC {fit.bic:.3f}",
        f"{fit.message} {fit.n_agreeing} of {fit.n_starts} starts reached this value.",
    ]


def _entries(parameter: Parameter, states: tuple[str, ...] | None) -> list[list[str]]:
    """For a parameter that does not fit in the table by state."""
    if parameter.network:
        return [[parameter.name, "a network"]]
    freedom = effective_df(parameter, states)
    curves = [[label, f"{x:10.2f}  degrees of freedom"] for label, x in freedom.items()]
    if parameter.slope_effects:
        own = names.coefficients(parameter.unshrunk, states) | random_sds(parameter, states)
        scale = f"({parameter.link.name} scale)"
        return [[label, f"{x:10.4g}  {scale}"] for label, x in own.items()] + curves
    if parameter.shrinkage or not parameter.is_estimated:
        return curves
    if parameter.layout.slots.size > MOST_ROWS:
        return [[parameter.name, f"{parameter.layout.n_free:,} coefficients"]]
    entries = np.ndenumerate(parameter.value)
    return [[names.entry_name(parameter, i, states), f"{x:10.4g}"] for i, x in entries]


def _summarise(fit: Any) -> _Summary:
    model = fit.model
    if not fit.n_starts:
        return _Summary([f"{title(model)}, not fitted. {fit.message}"], [], [], [])
    states = list(model.state_names or map(str, range(min(model.n_states, MOST_SHOWN_STATES))))
    rows, others, remarks = [], [], []
    for name, parameter in model.parameters.items():
        if _is_tabular(parameter, model.n_states):
            own = _by_state(name, parameter.value, states, parameter.spec.state_axes == 2)
            rows += [[label, *(f"{x:.4g}" for x in values)] for label, values in own]
        else:
            others += _entries(parameter, model.state_names)
    if len(others) > MOST_ROWS:
        remarks.append(f"and {len(others) - MOST_ROWS:,} more")
    plain = model.process.plain_transition if isinstance(model, HMM) else None
    if plain is not None and model.n_states <= MOST_SHOWN_STATES:
        moves = np.argwhere(~plain.allowed)
        if len(moves):
            forbidden = ", ".join(f"{states[i]} to {states[j]}" for i, j in moves)
            remarks.append(f"Forbidden moves: {forbidden}")
    return _Summary(
        _heading(fit), rows and [["state", *states], *rows], others[:MOST_ROWS], remarks
    )


def as_text(fit: Any) -> str:
    heading, by_state, others, remarks = _summarise(fit)
    left = max((len(label) for label, *_ in by_state + others), default=0)
    width = 2 + max([9] + [len(cell) for _, *cells in by_state for cell in cells])
    blocks = [
        heading,
        [f"{label:{left}}" + "".join(x.rjust(width) for x in cells) for label, *cells in by_state],
        [f"{label:{left}} {text}" for label, text in others],
        remarks,
    ]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def _tag(name: str, text: str) -> str:
    return f"<{name}>{html.escape(text)}</{name}>"


def _html_table(rows: list[list[str]], has_header: bool) -> str:
    lines = [
        _tag("th", label) + "".join(_tag("th" if has_header and not k else "td", x) for x in cells)
        for k, (label, *cells) in enumerate(rows)
    ]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>" if rows else ""


def as_html(fit: Any) -> str:
    (first, *heading), by_state, others, remarks = _summarise(fit)
    parts = [
        _tag("strong", first),
        *(_tag("div", line) for line in heading),
        _html_table(by_state, has_header=True),
        _html_table(others, has_header=False),
        *(_tag("div", line) for line in remarks),
    ]
    # These classes keep a notebook from reading a name's dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
