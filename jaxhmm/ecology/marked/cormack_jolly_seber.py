"""Survival from the recaptures of marked animals."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxhmm.data import Sequences, Table
from jaxhmm.data.formulas import parse
from jaxhmm.ecology.base import parameter
from jaxhmm.ecology.marked.recapture import DEAD, IS_FIRST, AbstractRecaptureModel, with_death
from jaxhmm.ecology.marked.study import Study
from jaxhmm.limits import check_count
from jaxhmm.parameters import param
from jaxhmm.parameters.links import PROBABILITY, SIMPLEX


class CormackJollySeber(AbstractRecaptureModel):
    """Animals are alive or dead, and only the living can be caught again.

    Formulas read the data's columns, those of `occasions`, and the factors `time`, `age` (since
    the first capture) and `cohort`, which as numbers are `Time`, `Age` and `Cohort`.

    Args:
        survival: Over one unit of time. It has the covariates of the occasion that is left.
        detection: Of a living animal, on each occasion after its first capture.
        first_survival: If given, it replaces `survival` in the interval after the first capture,
            as for young animals or transients. `"~ 1"` estimates a constant.
        classes: The number of hidden classes, each with its own survival and detection.
        class_probs: `[classes]`, their shares at the first capture.
        intervals: The time from each occasion to the next; 1 by default.
        first_time: The level of `time` on the first occasion.
        occasions: A table of covariates with a row for each occasion.
    """

    has_first_survival: bool = eqx.field(static=True)

    def __init__(
        self,
        survival: Any = None,
        detection: Any = None,
        *,
        first_survival: Any = None,
        classes: int = 1,
        class_probs: Any = None,
        intervals: Sequence[float] | None = None,
        first_time: float = 1,
        occasions: Any = None,
    ):
        classes = check_count("classes", classes)
        alive = ("alive",) if classes == 1 else tuple(f"class {k + 1}" for k in range(classes))
        self.n_states, self.state_names, self.symbols = classes + 1, (*alive, DEAD), ("1",)
        self.study = Study.of(intervals, first_time, occasions)
        given = {"survival": survival, "detection": detection}
        self.has_first_survival = first_survival is not None
        if self.has_first_survival:
            given["first_survival"] = first_survival
        if classes == 1 and class_probs is not None:
            raise ValueError("class_probs needs classes, a number from 2 up.")
        if classes == 1:
            self.own = tuple(parameter(name, PROBABILITY, x) for name, x in given.items())
            return
        own = [parameter(name, PROBABILITY, x, (classes,), 1, alive) for name, x in _ordered(given)]
        self.own = (*own, parameter("class_probs", SIMPLEX, class_probs, (classes,), 1, alive))

    def initial(self, p: Any, row: Any) -> Array:
        return jnp.append(p.class_probs if self.n_states > 2 else 1.0, 0.0)

    def transition(self, p: Any, row: Any) -> Array:
        logs = p.log_of("survival")[0]
        if self.has_first_survival:
            logs = jnp.where(row[IS_FIRST] > 0, p.log_of("first_survival")[0], logs)
        living, dying = self.surviving(jnp.atleast_1d(logs), row)
        return with_death(jnp.diag(living), dying)

    def log_density(self, p: Any, row: Any) -> Array:
        seen, missed = p.log_of("detection")
        return jnp.where(row.ch > 0, jnp.append(seen, -jnp.inf), jnp.append(missed, 0.0))

    def draw_row(self, key: PRNGKeyArray, p: Any, row: Any, state: Array) -> Array:
        return jax.random.bernoulli(key, jnp.append(p.detection, 0.0)[state]).astype(float)

    def cdf(self, p: Any, row: Any) -> tuple[Array, Array]:
        missed = 1 - jnp.append(p.detection, 0.0)
        return jnp.where(row.ch > 0, missed, 0), jnp.where(row.ch > 0, 1, missed)

    def rows_used(self, table: Table, usual: dict[str, Any]) -> dict[str, Any]:
        if not self.has_first_survival:
            return usual
        moves, is_first = usual["transition"], usual["initial"]
        return usual | {"first_survival": moves & is_first, "survival": moves & ~is_first}

    def guesses(self, data: Sequences) -> dict[str, Any]:
        spread = np.linspace(-0.3, 0.3, self.n_states + 1)[1:-1].squeeze()
        survival = self.study.per_unit(0.65 + spread)
        return {"survival": survival, "first_survival": survival, "detection": 0.5 + spread}


def _ordered(given: dict[str, Any]) -> Any:
    """Unless the user has told the classes apart, they are numbered by rising detection."""
    open_ones = [name for name, x in given.items() if x is None or isinstance(x, str)]
    others = [x for name, x in given.items() if name not in open_ones]
    if open_ones and all(getattr(getattr(x, "rules", None), "tied", False) is True for x in others):
        name = "detection" if "detection" in open_ones else open_ones[0]
        if given[name] is None or parse(given[name]).has_intercept:
            given = given | {name: param(formula=given[name], increasing=True)}
    return given.items()
