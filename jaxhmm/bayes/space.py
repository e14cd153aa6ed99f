"""The coordinates in which the posterior is a density."""

from typing import Any

import numpy as np

from jaxhmm.data import Sequences
from jaxhmm.fitting.coordinates import Coordinates
from jaxhmm.models import AbstractModel
from jaxhmm.parameters import map_parameters
from jaxhmm.parameters.blocks import log_sds_of


class Space(Coordinates):
    """Those of a search, but with a reference in each row of probabilities."""

    def __init__(self, model: AbstractModel, data: Sequences):
        super().__init__(model, data)
        self.template = _anchored(self.template)

    def point(self, model: AbstractModel) -> np.ndarray:
        """The coefficients and then any log-sds, which `model_at` turns back into the model."""
        return np.r_[
            self.flatten(self._rescaled(_anchored(model), is_inverse=True)), log_sds_of(model)
        ]

    def standardised(self, vector: Any) -> AbstractModel:
        """The model that it would be if each formula's columns were centred and whitened."""
        return self._unflatten(vector)


def _anchored(model: AbstractModel) -> AbstractModel:
    return map_parameters(lambda parameter: parameter.anchored(True), model)
