"""Several models with data of their own, and parameters in common."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NoReturn, Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxhmm.data import Sequences, Table
from jaxhmm.data.duplicates import merge_duplicates
from jaxhmm.data.table import end_to_end
from jaxhmm.ecology.base import side_log_likelihoods
from jaxhmm.ecology.demography import joint_data
from jaxhmm.ecology.demography.joint_data import OWNERS, JointTable, padded_part, part_on_host
from jaxhmm.fitting.problem import Problem, Settings
from jaxhmm.host import replace
from jaxhmm.kernels.chain import Chain
from jaxhmm.models import AbstractModel
from jaxhmm.models.base import Key
from jaxhmm.models.simulation import Replicates
from jaxhmm.parameters import Parameter, map_parameters, names
from jaxhmm.parameters.quantities import Quantities
from jaxhmm.precision import is_traced


class Shared(eqx.Module):
    """Stands in a model for a parameter that is kept elsewhere."""

    name: str = eqx.field(static=True)


class Joint(AbstractModel):
    """The likelihood of independent data sets together, as in an integrated population model.

    Its data are a dict by the models' names, and so is any option for them. A parameter is named
    after its model, like `marks.survival`.

    Args:
        models: By name. Put the one with the most states first.
        shared: For each parameter that is to be another, that other's name, such as
            `{"marks.survival": "counts.survival[adult]"}`. Both need the same formula; value and
            constraints are the other's.
    """

    models: tuple[AbstractModel, ...]
    names: tuple[str, ...] = eqx.field(static=True)
    shared: tuple[tuple[str, str], ...] = eqx.field(static=True)
    state_axes: tuple[tuple[str, int], ...] = eqx.field(static=True)
    """Of each parameter within its own model."""

    state_names: ClassVar[None] = None  # pyright: ignore[reportIncompatibleVariableOverride]
    merges_sequences: ClassVar[bool] = True
    derives_from_observations: ClassVar[bool] = True

    def __init__(
        self, models: Mapping[str, AbstractModel], shared: Mapping[str, str] | None = None
    ):
        if not isinstance(models, Mapping) or not models:
            raise TypeError(f"models must be a dict of models by name, not {models!r:.60}.")
        for name, model in models.items():
            if not isinstance(model, AbstractModel) or isinstance(model, Joint) or "." in name:
                raise TypeError(
                    f"{name!r} must be a name without a dot, for a model that is no Joint."
                )
        every = {f"{name}.{k}": p for name, x in models.items() for k, p in x.parameters.items()}
        shared = dict(shared or {})
        for follower, leader in shared.items():
            _check_sharing(every, follower, leader, shared)
        self.names, self.shared = tuple(models), tuple(shared.items())
        self.state_axes = tuple((name, p.spec.state_axes) for name, p in every.items())
        self.models = tuple(_stored(name, model, shared) for name, model in models.items())

    def part(self, name: str) -> Any:
        """One of the models as it stands alone, with the values that it has here."""
        names.check_known("part", name, self.names)
        shared, axes, own = dict(self.shared), dict(self.state_axes), self.parameters

        def restored(node: Any) -> Any:
            if not _is_slot(node):
                return node
            kept = own[shared.get(node.name) or node.name]
            return _renamed(kept, node.name.removeprefix(f"{name}."), axes[node.name])

        return jax.tree.map(restored, self.models[self.names.index(name)], is_leaf=_is_slot)

    def _with_part(self, name: str, model: AbstractModel) -> Self:
        """What it has learnt of a shared parameter reaches the other models too."""
        shared, k = dict(self.shared), self.names.index(name)
        models = (*self.models[:k], _stored(name, model, shared), *self.models[k + 1 :])
        leaders = {shared.get(f"{name}.{own}"): p for own, p in model.parameters.items()}
        return map_parameters(
            lambda p: _renamed(leaders[p.name], p.name, 0) if p.name in leaders else p,
            replace(self, models=models),
        )

    def _parts(
        self, data: Sequences, share: Callable[..., Sequences] = part_on_host
    ) -> Iterator[tuple[str, Any, Sequences]]:
        return ((name, self.part(name), share(data, k)) for k, name in enumerate(self.names))

    @property
    def n_states(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.models[0].n_states

    @property
    def event_ndim(self) -> None:
        return None

    @property
    def has_extra_term(self) -> bool:
        return True

    def read(self, data: Any, options: Mapping[str, Any]) -> Table:
        if not isinstance(data, Mapping) or data.keys() != set(self.names):
            raise ValueError(
                f"The data must be a dict with an entry for each of {list(self.names)}."
            )
        for option, given in options.items():
            if not isinstance(given, Mapping) or not given.keys() <= set(self.names):
                raise ValueError(f"{option} must be a dict by the names {list(self.names)}.")
        tables = []
        for name in self.names:
            own = {option: given[name] for option, given in options.items() if name in given}
            tables.append(self.part(name).read(data[name], own).on_host().packed())
        lengths = np.concatenate([table.lengths for table in tables])
        return JointTable({}, **end_to_end(lengths), options=options, parts=tuple(tables))

    def encode(self, table: Table) -> tuple[Self, Sequences]:
        assert isinstance(table, JointTable)
        model, parts = self, []
        for name, own in zip(self.names, table.parts, strict=True):
            part, data = model.part(name).encode(own)
            model = model._with_part(name, part)
            parts.append(data)
        model._check_times()
        return model, joint_data.joined(parts)

    def _check_times(self) -> None:
        """A shared trend is one line only if its models count time alike."""
        for pair in self.shared:
            inputs = {x for effect in self.parameters[pair[1]].effects for x in effect.inputs}
            parts = [self.part(name.split(".")[0]) for name in pair]
            origins = [getattr(part, "first_time", None) for part in parts]
            units = [getattr(part, "time_unit", 1) for part in parts]
            if not inputs & {"Time", "Cohort"} or None in origins:
                continue
            if origins[0] != origins[1] or not np.isclose(units[0], units[1]):
                raise ValueError(
                    f"{pair[0]!r} and {pair[1]!r} are shared, but count time from {origins[0]!r} "
                    f"and from {origins[1]!r}, in steps of {units[0]:g} and of {units[1]:g}. Let "
                    "both count alike, or give each a covariate with the times and use that in "
                    "the formula."
                )

    def chain(self, data: Sequences, key: Key = None) -> Chain:
        return self.part(self.names[0]).chain(padded_part(data, 0), key)

    def extra_log_likelihood(self, data: Sequences) -> Any:
        total = 0.0
        for name, part, own in self._parts(data, padded_part):
            if name != self.names[0]:
                total += side_log_likelihoods(part.chain(own)).sum()
            if part.has_extra_term:
                total += part.extra_log_likelihood(own)
        return total

    def derived(self, data: Sequences) -> list[Quantities]:
        share = padded_part if is_traced(data) else part_on_host
        return [
            dataclasses.replace(group, labels=[f"{name}.{label}" for label in group.labels])
            for name, part, own in self._parts(data, share)
            for group in part.derived(own)
        ]

    def covariates_in_use(self, data: Sequences) -> dict[str, tuple[np.ndarray, ...]]:
        shared, in_use = dict(self.shared), {}
        for name, part, own in self._parts(data):
            for parameter, rows in part.covariates_in_use(own).items():
                full = f"{name}.{parameter}"
                in_use.setdefault(shared.get(full, full), []).append(rows)
        return {
            name: tuple(map(np.concatenate, zip(*rows, strict=True)))
            for name, rows in in_use.items()
        }

    def with_guesses(self, data: Sequences) -> Self:
        model = self
        for k, name in enumerate(self.names):
            problem = Problem.of_sequences(
                model.part(name), part_on_host(data, k), Settings(starts=1)
            )
            if problem.n_params:
                model = model._with_part(name, problem.coordinates.finished(problem.starts[0, 0]))
        return model

    def distinct(self, data: Sequences, ends: np.ndarray) -> tuple[Sequences, np.ndarray]:
        data, ends = merge_duplicates(data, ends)
        return joint_data.measured(data, ends), ends

    def doubt(self, data: Sequences) -> str | None:
        doubts = ((name, part.doubt(own)) for name, part, own in self._parts(data))
        return next((f"{doubt} That is in {name!r}." for name, doubt in doubts if doubt), None)

    def enlarged(self, data: Sequences) -> Self | None:
        larger = ((name, part.enlarged(own)) for name, part, own in self._parts(data))
        return next((self._with_part(name, x) for name, x in larger if x is not None), None)

    def replicate(self, key: PRNGKeyArray, data: Sequences, count: int) -> Replicates:
        keys = jax.random.split(key, len(self.names))
        each = [
            part.replicate(k, own, count)
            for k, (_, part, own) in zip(keys, self._parts(data), strict=True)
        ]
        datasets = np.concatenate([np.repeat(np.arange(count), np.diff(x.ends)) for x in each])
        many = joint_data.joined([x.data for x in each]).select(np.argsort(datasets, kind="stable"))
        ends = np.sum([x.ends for x in each], 0)
        return Replicates(joint_data.measured(many, ends), ends, np.full(many.n_rows, -1))

    def covering(self, data: Sequences) -> Self:
        model = self
        for name, part, own in self._parts(data):
            model = model._with_part(name, part.covering(own))
        return model

    def observed_columns(self, data: Sequences) -> dict[str, np.ndarray]:
        owners, columns = np.repeat(data.heads[OWNERS].numbers, data.lengths), {}
        for k, (name, part, own) in enumerate(self._parts(data)):
            for column, x in part.observed_columns(own).items():
                columns[f"{name}.{column}"] = np.full((data.n_rows, *x.shape[1:]), np.nan)
                columns[f"{name}.{column}"][owners == k] = x
        return columns

    def data_signature(self, data: Sequences) -> list[float]:
        return sorted(x for _, part, own in self._parts(data) for x in part.data_signature(own))

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError(joint_data.NO_DECODING)

    smooth = viterbi = draw_states = simulate = encode_unobserved = draw = tails = _refuse


def _is_slot(node: Any) -> bool:
    return isinstance(node, Parameter | Shared)


def _renamed(parameter: Parameter, name: str, state_axes: int) -> Parameter:
    spec = dataclasses.replace(parameter.spec, name=name, state_axes=state_axes)
    return replace(parameter, spec=spec)


def _stored(name: str, model: AbstractModel, shared: Mapping[str, str]) -> AbstractModel:
    """The joint model's states are not this one's, so no axis of a parameter runs over them."""

    def stored(parameter: Parameter) -> Parameter | Shared:
        full = f"{name}.{parameter.name}"
        return Shared(full) if full in shared else _renamed(parameter, full, 0)

    return map_parameters(stored, model)


def _check_sharing(
    parameters: Mapping[str, Parameter], follower: str, leader: str, shared: Mapping[str, str]
) -> None:
    def described(name: str) -> tuple[Any, ...]:
        names.check_known("parameter", name, parameters)
        own = parameters[name]
        terms = [(type(x), x.inputs, getattr(x, "columns", ())) for x in own.effects]
        formulas = ["".join(text.split()) for _, text in own.spec.rules.formulas if own.effects]
        return own.spec.layout and own.layout.shape, own.spec.usual, formulas, terms

    if leader in shared:
        raise ValueError(f"{leader!r} is itself shared. Name {shared[leader]!r} in its place.")
    if described(follower) != described(leader) or parameters[leader].spec.layout is None:
        raise ValueError(
            f"{follower!r} can only be {leader!r} if they have the same shape, range and formula, "
            "and neither has seen other data."
        )
