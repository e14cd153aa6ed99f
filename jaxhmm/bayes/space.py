"""The coordinates in which the posterior is a density."""

from typing import Any

import numpy as np

from jaxhmm.data import Sequences
from jaxhmm.fitting.coordinates import Coordinates
from jaxhmm.models import AbstractModel
from jaxhmm.parameters import map_parameters


class Space(Coordinates):
    """Those of a search, but with a reference in each row of probabilities."""

    def __init__(self, model: AbstractModel, data: Sequences):
        super().__init__(model, data)
        self.template = _anchored(self.template)

    def vector(self, model: AbstractModel, first_axes: tuple[int, ...] = ()) -> np.ndarray:
        return self.flatten(self._rescaled(_anchored(model), is_inverse=True), first_axes)

    def standardised(self, vector: Any) -> AbstractModel:
        """The model that it would be if each formula's columns were centred and whitened."""
        return self._unflatten(vector)


def _anchored(model: AbstractModel) -> AbstractModel:
    return map_parameters(lambda parameter: parameter.anchored(True), model)
