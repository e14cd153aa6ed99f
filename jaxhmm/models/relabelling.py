"""Giving a model's states other numbers or names, with all that is said of them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np

from jaxhmm.data import Sequences
from jaxhmm.host import Frozen, replace
from jaxhmm.models.base import KNOWN_STATES, AbstractModel, check_states
from jaxhmm.models.custom import CustomHMM
from jaxhmm.models.hmm import HMM
from jaxhmm.parameters import Parameter, map_parameters
from jaxhmm.parameters.effects import AbstractEffect, AbstractSlopes, Column
from jaxhmm.parameters.layout import Layout

Model = TypeVar("Model", bound=AbstractModel)


@dataclasses.dataclass(frozen=True)
class Relabelling:
    order: tuple[int, ...]
    """State k is to be the one that was `order[k]`."""
    names: tuple[str, ...] | None

    @classmethod
    def of(
        cls, model: AbstractModel, order: Sequence[int | str] | None, names: Sequence[str] | None
    ) -> Self:
        """From what the user asks, if the model can do it."""
        if not isinstance(model, HMM | CustomHMM):
            raise ValueError(f"The states of a {type(model).__name__} have fixed meanings.")
        states, old = list(range(model.n_states)), model.state_names or ()
        numbers: Any = states if order is None else [old.index(x) if x in old else x for x in order]
        if len(numbers) != len(states) or set(numbers) != set(states):
            raise ValueError(f"order must list each of the states {old or states} once: {order!r}.")
        if names is None and old:
            names = [old[k] for k in numbers]
        new = cls(tuple(map(int, numbers)), check_states(model.n_states, names)[1])
        if new.moves_states:
            new._check_can_move(model)
        return new

    @property
    def moves_states(self) -> bool:
        return self.order != tuple(sorted(self.order))

    def _check_can_move(self, model: AbstractModel) -> None:
        if not isinstance(model, HMM) or not model.process.can_reorder:
            raise ValueError("This model's structure numbers its states. They can only be named.")
        for name, parameter in model.parameters.items():
            if parameter.network or parameter.spec.rules.increasing:
                raise ValueError(f"{name} fixes the order of the states. They can only be named.")
        with jax.enable_x64(True):
            if not np.isclose(self(model).log_prior(), model.log_prior(), 1e-10):
                raise ValueError("The priors tell the states apart, so they can only be named.")

    def __call__(self, model: Model) -> Model:
        if self.moves_states:
            model = map_parameters(lambda p: _permuted(p, np.array(self.order)), model)
        return replace(model, state_names=self.names)

    def of_data(self, model: AbstractModel, data: Sequences) -> Sequences:
        """What the model had read, as the relabelled one would read it."""
        if not self.moves_states:
            return data
        order, covariates, heads = np.array(self.order), dict(data.covariates), dict(data.heads)
        if KNOWN_STATES in covariates:
            covariates[KNOWN_STATES] = covariates[KNOWN_STATES][..., order]
        for parameter in filter(_has_column_for_each_state, model.parameters.values()):
            entries = np.arange(parameter.layout.slots.size).reshape(parameter.layout.shape)
            for own in (own for own in (covariates, heads) if parameter.name in own):
                (rows,) = own[parameter.name]
                own[parameter.name] = (rows[..., parameter.in_order(order, entries).ravel()],)
        return dataclasses.replace(data, covariates=covariates, heads=heads)


def _has_column_for_each_state(parameter: Parameter) -> bool:
    columns = [x for own in parameter.effects if isinstance(own, Column) for x in own.names]
    return bool(parameter.spec.state_axes) and len(columns) == parameter.layout.slots.size


def _permuted(parameter: Parameter, order: np.ndarray) -> Parameter:
    """Unlike in `Parameter.reordered`, zeros, ties and formulas go with their states."""
    if not parameter.spec.state_axes:
        return parameter

    def moved(layout: Layout) -> Layout:
        kinds, ties = (
            own and Frozen.of(parameter.in_order(order, own.array))
            for own in (layout.frozen_kinds, layout.ties)
        )
        return dataclasses.replace(layout, frozen_kinds=kinds, ties=ties)

    def effect_moved(effect: AbstractEffect) -> AbstractEffect:
        if isinstance(effect, AbstractSlopes):
            layout, entries = moved(effect.layout), effect.layout.expand(effect.slopes)
            slopes = layout.average(parameter.in_order(order, entries))
            return replace(effect, layout=layout, slopes=slopes)
        assert isinstance(effect, Column)
        shape = parameter.layout.shape
        if len(effect.names) == 1 and len(shape) == 1:
            return effect
        if not _has_column_for_each_state(parameter):
            raise ValueError(f"The columns of {parameter.name} fix the order of the states.")
        columns = parameter.in_order(order, np.reshape(effect.names, shape))
        return replace(effect, names=tuple(columns.ravel().tolist()))

    layout, eta = moved(parameter.layout), parameter.in_order(order, parameter.eta)
    return replace(
        parameter,
        coefficients=layout.average(eta),
        held=layout.held(eta),
        effects=tuple(map(effect_moved, parameter.effects)),
        spec=dataclasses.replace(parameter.spec, layout=layout),
    ).with_sds_of(parameter, order)
