"""Drawing observations that depend on earlier ones: row after row, and many sequences abreast."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray

from jaxhmm.data import Sequences
from jaxhmm.data.cells import renumber
from jaxhmm.distributions.streams import Streams, at_rows
from jaxhmm.host import replace, to_rank
from jaxhmm.models.lags import OWN_LAGS, OwnLags, Source, check_single, labels_of
from jaxhmm.models.markov import Markov
from jaxhmm.models.process import AbstractProcess
from jaxhmm.parameters import Parameter, parameters_of


class Drawn(NamedTuple):
    states: Any
    observations: list[Any]
    """For each stream, in every row."""
    covariates: dict[str, Any]
    """By parameter, as the new observations make them."""


def steers(process: AbstractProcess, data: Sequences) -> bool:
    """Whether the moves depend on the observations, so that a path cannot be drawn first."""
    lags = data.covariates.get(OWN_LAGS)
    return lags is not None and any(_sources_of(p, lags) for p in process.moving)


def _sources_of(parameter: Parameter, lags: OwnLags) -> list[Source]:
    inputs = {name for effect in parameter.effects for name in effect.inputs}
    return [source for source in lags.sources if source.variable in inputs]


def draw(
    streams: Streams,
    process: AbstractProcess,
    key: PRNGKeyArray,
    data: Sequences,
    states: list[Array],
) -> Drawn:
    """Given each stream's states; if the moves depend on the draws, only a sequence's first."""
    lags, is_steered = data.covariates[OWN_LAGS], steers(process, data)
    _check_order(streams, process, lags, is_steered)
    moves = process.plain_transition if is_steered else None
    own = {p.name: data.covariates[p.name] for p in parameters_of(streams) if p.effects}
    if moves is not None:  # which are stored in the row that they leave
        own[moves.name] = tuple(np.roll(x, 1, 0) for x in data.covariates[moves.name])
    is_first = np.zeros(data.n_rows + 1, bool)
    is_first[data.offsets] = True

    grid, is_real = _abreast(data)
    rows = jax.tree.map(lambda x: np.asarray(x)[grid], (own, lags, is_first, states))
    drawn = jax.tree.map(
        lambda x: np.moveaxis(np.asarray(x), 1, 0)[is_real.T], _scan(streams, moves, key, rows)
    )
    for source in lags.sources:
        if source.column in lags.starts:
            x, start = source.of(drawn.observations[source.stream]), lags.starts[source.column]
            np.copyto(x, start, where=~np.isnan(start))
    if moves is not None:
        drawn.covariates[moves.name] = tuple(
            np.roll(x, -1, 0) for x in drawn.covariates[moves.name]
        )
    # Data to replicate want only the observations that they have.
    is_wanted = [~np.isnan(x) | (not data.any_observed().any()) for x in data.observations]
    _check_finite(streams, drawn.observations, is_wanted)
    return drawn


def _check_finite(streams: Streams, observations: Any, is_wanted: list[Any]) -> None:
    for name, x, own in zip(streams, observations, is_wanted, strict=True):
        if not np.isfinite(x[own]).all():
            raise ValueError(
                f"The simulated {name or 'values'!r} are not finite. Either the autoregression is "
                "explosive, or a formula is not defined at a value that was drawn, or a lag that "
                "a forecast needs is missing."
            )


def _check_order(
    streams: Streams, process: AbstractProcess, lags: OwnLags, is_steered: bool
) -> None:
    if is_steered and type(process) is not Markov:
        raise ValueError(
            f"A {type(process).__name__} process whose moves depend on the model's own "
            "observations cannot be simulated."
        )
    for k, part in enumerate((process, *streams.families), start=-1):
        for source in (x for p in parameters_of(part) for x in _sources_of(p, lags)):
            check_single(streams, source)
            if not source.lag and source.stream >= k:
                raise ValueError(
                    f"The model cannot be simulated, as it needs its own {source.column!r} of a "
                    "row before that is drawn. Use a lag, or put that stream first."
                )


def _abreast(data: Sequences) -> tuple[np.ndarray, np.ndarray]:
    """`[steps, lanes]` of rows and which are real. Short sequences follow each other in a lane."""
    firsts = data.offsets[np.unique(data.offsets // data.n_steps, return_index=True)[1]]
    lengths = np.diff(np.r_[firsts, data.n_rows])
    steps = np.arange(lengths.max())[:, None]
    return np.minimum(firsts + steps, data.n_rows - 1), steps < lengths


@jax.jit
def _scan(streams: Streams, moves: Parameter | None, key: PRNGKeyArray, rows: Any) -> Drawn:
    sources, states = rows[1].sources, rows[-1][0]
    depth = 1 + max(source.lag for source in sources)
    unknown = {source.column: jnp.full((depth, states.shape[1]), jnp.nan) for source in sources}
    keys = jax.random.split(key, (len(states), len(streams) + 1))
    step = functools.partial(_step, streams, moves)
    return lax.scan(step, (states[0], unknown), (keys, *rows))[1]


def _step(streams: Streams, moves: Parameter | None, carry: Any, row: Any) -> tuple[Any, Drawn]:
    """`recent[column][k]` is what was drawn k rows earlier."""
    (previous, recent), (keys, encoded, lags, is_first, states) = carry, row
    recent = {
        column: jnp.where(is_first, jnp.nan, jnp.roll(x, 1, 0)) for column, x in recent.items()
    }
    encoded, observations, is_lost = dict(encoded), [], False

    def refresh(parameter: Parameter) -> Array:
        """It gives the lanes whose covariates are not finite, which no sampler must see."""
        new = _reencoded(streams, parameter, encoded[parameter.name], lags, recent)
        encoded[parameter.name] = tuple(jnp.where(jnp.isfinite(x), x, 0) for x in new)
        return ~jnp.isfinite(jnp.hstack([x.reshape(len(x), -1) for x in new])).all(1)

    if moves is not None:
        is_lost = refresh(moves) & ~is_first
        logs = moves.working_at(encoded[moves.name])[jnp.arange(len(previous)), previous]
        following = jax.random.categorical(keys[-1], logs).astype(previous.dtype)
        states = [jnp.where(is_first, own, following) for own in states]
    for k, family in enumerate(streams.families):
        flags = [refresh(p) for p in parameters_of(family) if _sources_of(p, lags)]
        lanes = Sequences((), encoded, {}, len(previous))
        x = at_rows(family, lanes, states[k]).draw(keys[k], previous.shape)
        is_unknown = jnp.asarray(functools.reduce(jnp.logical_or, flags, is_lost))
        observations.append(jnp.where(to_rank(is_unknown, x.ndim), jnp.nan, x))
        for source in (source for source in lags.sources if source.stream == k):
            recent[source.column] = recent[source.column].at[0].set(source.of(observations[k]))
    return (states[0], recent), Drawn(states[0], observations, encoded)


def _reencoded(
    streams: Streams, parameter: Parameter, encoded: Any, lags: OwnLags, recent: dict[str, Array]
) -> list[Array]:
    def value(source: Source, levels: tuple[Any, ...] | None) -> Array:
        given = lags.given[source.variable]
        codes = jnp.where(jnp.isnan(given), recent[source.column][source.lag], given)
        numbers = _numbers(source, labels_of(streams.families[source.stream]), levels)
        if numbers is None:
            return codes
        return jnp.where(jnp.isnan(codes), jnp.nan, jnp.asarray(numbers)[codes.astype(int)])

    new = []
    for effect, old, others in zip(
        parameter.effects, encoded, lags.others[parameter.name], strict=True
    ):
        sources = _sources_of(replace(parameter, effects=(effect,)), lags)
        own = {x.variable: value(x, effect.factor_levels.get(x.variable)) for x in sources}
        new.append(effect.reencode(old, others | own, own, parameter.link) if own else old)
    return new


def _numbers(source: Source, labels: Any, levels: Any) -> np.ndarray | None:
    """What a formula reads for each of a family's codes; None if that is the code itself."""
    if levels is None:
        return None if labels is None else np.array(labels, float)
    if labels is None or not set(labels) <= set(levels):
        raise ValueError(
            f"A simulation cannot feed {source.column!r} back as a factor, as it may draw values "
            f"beside the levels {list(levels[:20])}."
        )
    return 1.0 * renumber(np.arange(len(labels)), list(labels), levels)
