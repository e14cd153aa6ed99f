"""What the models share that follow each animal from its first capture."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxhmm.data import DataOptions, Sequences, Table
from jaxhmm.data.cells import as_label
from jaxhmm.ecology.base import AbstractEcologicalModel
from jaxhmm.ecology.marked.histories import HISTORY, MISSED, UNSEEN, Histories, as_strings
from jaxhmm.ecology.marked.history_table import as_rows
from jaxhmm.ecology.marked.study import Study
from jaxhmm.kernels.paths import NO_STATE
from jaxhmm.limits import check_count
from jaxhmm.models.simulation import Simulation, by_replicate

if TYPE_CHECKING:
    import pandas as pd

DEAD = "dead"
IS_FIRST, RELEASED = "<is first capture>", "<event at release>"
"""The model's own columns, named so as to hide none of the user's."""


class AbstractRecaptureModel(AbstractEcologicalModel):
    """The last state is death. Rows have `ch`, the event, and if asked `IS_FIRST` or `RELEASED`."""

    n_states: int = eqx.field(static=True)
    state_names: tuple[str, ...] = eqx.field(static=True)
    symbols: tuple[str, ...] = eqx.field(static=True)
    """Those that mean a capture. Event k is written `symbols[k - 1]`."""
    study: Study = eqx.field(static=True)

    observations: ClassVar[tuple[str, ...]] = (HISTORY,)  # pyright: ignore[reportIncompatibleVariableOverride]
    models_first_event: ClassVar[bool] = False
    """If not, what was recorded at the first capture is taken as given."""

    @property
    def first_time(self) -> Any:
        """That at which `Time` is 0."""
        return as_label(self.study.first_time)

    def read(self, data: Any, options: Mapping[str, Any]) -> Table:
        return self._rows(Histories.read(data, options, self.symbols))

    def _rows(self, histories: Histories) -> Table:
        table = as_rows(histories, self.study, self.inputs, from_first_capture=True)
        events, is_first = table.computed[HISTORY], np.zeros(table.shape, bool)
        is_first[table.offsets] = True
        own = {IS_FIRST: is_first, RELEASED: events * is_first}
        if not self.models_first_event:
            events[is_first] = MISSED
        return dataclasses.replace(table, computed={**table.computed, **own})

    def surviving(self, log_survival: Array, row: Any) -> tuple[Array, Array]:
        """The probabilities of living through a row's interval, and of dying in it."""
        logs = log_survival if self.study.intervals is None else log_survival * row.interval
        return jnp.exp(logs), -jnp.expm1(logs)

    def observed_columns(self, data: Sequences) -> dict[str, np.ndarray]:
        columns = super().observed_columns(data)
        if self.models_first_event:
            return columns
        released = np.full(data.n_rows, np.nan)
        released[data.offsets] = data.heads["first"][0].get(RELEASED, 1)
        return columns | {RELEASED: released}

    def as_written(self, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {HISTORY: np.array([".", "0", *self.symbols], object)[_events(columns) + 1]}

    def with_stand_ins(self, table: Table) -> Table:
        if HISTORY not in table.computed:
            raise ValueError(
                "To forecast, pass histories that end in '.' for each occasion to come."
            )
        is_given = table.computed[IS_FIRST] & (not self.models_first_event)
        events = np.where(is_given, MISSED, UNSEEN)
        return dataclasses.replace(table, computed={**table.computed, HISTORY: events})

    def simulate(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        data: Any,
        *,
        replicates: int | None = None,
        seed: int = 0,
        **options: Unpack[DataOptions],
    ) -> Simulation:
        """New histories for animals that are first caught as these were, with their covariates.

        The observations are a dict of columns with a row for each animal, ready for a fit. With
        `replicates`, the states and `ch` have a first axis of them.
        """
        count = 1 if replicates is None else check_count("replicates", replicates)
        histories = Histories.read(data, options, self.symbols).one_by_one()
        table = self._rows(histories)
        model, sequences = self.encode(table)
        with jax.enable_x64(True):
            many, _, states = model.replicate(jax.random.key(seed), sequences, count)
        events = by_replicate(table, _events(model.observed_columns(many)), replicates, MISSED)
        events[..., np.arange(histories.n_occasions) < histories.first_captures[:, None]] = UNSEEN
        columns = {HISTORY: as_strings(events, self.symbols), **histories.columns}
        return Simulation(by_replicate(table, states, replicates, NO_STATE), columns)


def _events(columns: dict[str, np.ndarray]) -> np.ndarray:
    events = np.fmax(columns[HISTORY], columns.get(RELEASED, np.nan))
    return np.nan_to_num(events, nan=MISSED).astype(int)


def with_death(
    living: Float[Array, "alive alive"], dying: Float[Array, " alive"]
) -> Float[Array, "states states"]:
    """The moves among the living states, and a last state that is never left."""
    dead = jnp.zeros((1, len(dying) + 1), dying.dtype).at[0, -1].set(1)
    return jnp.concatenate([jnp.concatenate([living, dying[:, None]], 1), dead])


def time_of_death(fit: Any, data: Any = None, **options: Unpack[DataOptions]) -> "pd.DataFrame":
    """The probability, given its history, that each animal died in the interval after each time.

    The last column, `"survived"`, is that of being alive when it was last followed. `fit` may
    also be a model with values.
    """
    import pandas as pd

    model = getattr(fit, "model", fit)
    if not isinstance(getattr(model, "study", None), Study):
        raise TypeError(f"A {type(model).__name__} is no model of capture histories.")
    if model is fit:
        probs = model.smooth(data, **options).probs
    else:
        probs = fit.state_probs(data, **options)
    # An animal that was not released has no states after that, and was not dead until then.
    dead = np.maximum.accumulate(probs[..., -1], 1)
    times = model.study.columns(dead.shape[1])["time"]
    return pd.DataFrame(np.diff(dead, append=1), columns=pd.Index([*times[:-1], "survived"]))
