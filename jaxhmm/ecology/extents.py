"""How far a model's parameters go in its data, for those that must bound their states or moves."""

import numpy as np

from jaxhmm.data import Sequences
from jaxhmm.models import AbstractModel
from jaxhmm.parameters import Parameter
from jaxhmm.precision import in_precision_of


def largest_value(model: AbstractModel, name: str, data: Sequences) -> float:
    """Of a parameter, in the packed rows that use it."""
    parameter = model.parameters[name]
    if not parameter.effects:
        return float(parameter.value)
    rows = model.covariates_in_use(data)[name]
    values = in_precision_of(rows[0], Parameter.at_rows, parameter, rows, rows[0].shape[:1])
    return float(np.max(values, initial=0))
