"""Parameters as functions of covariates, with bands."""

import dataclasses
from typing import Any

import numpy as np

from jaxhmm.data import Table
from jaxhmm.fitting.results.intervals import Band, normal_reach
from jaxhmm.fitting.results.uncertainty import Uncertainty
from jaxhmm.models import AbstractModel
from jaxhmm.models.base import in_input_rows
from jaxhmm.parameters.links import PROBABILITY, REAL, SIMPLEX, log
from jaxhmm.parameters.quantities import Quantities, logits


@dataclasses.dataclass(frozen=True)
class _Predicted:
    """A prediction as a `Measure`."""

    name: str
    shape: tuple[int, ...]

    def __call__(self, model: AbstractModel, encoded: Any) -> list[Quantities]:
        values = model.predicted(self.name, encoded, self.shape)
        link = model.parameters[self.name].link if self.name in model.parameters else SIMPLEX
        if link == SIMPLEX:
            return [Quantities((), PROBABILITY, logits(log(values)))]
        link = REAL if link.event_ndim else link
        return [Quantities((), link, link.to_real(values))]


def predict(
    model: AbstractModel, uncertainty: Uncertainty, name: str, table: Table, level: float
) -> Band:
    reach, (encoded, is_given) = normal_reach(level), model.covariates_for(name, table)
    (estimated,) = uncertainty.estimate(_Predicted(name, table.shape), encoded)
    return Band(*(in_input_rows(np.array(x), is_given, table) for x in estimated.band(reach)))
