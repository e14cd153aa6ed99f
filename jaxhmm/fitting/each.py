"""Many independent fits of one model at once."""

import dataclasses
import functools
import itertools
import os
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np

from jaxhmm.data import DataOptions, Sequences, Table
from jaxhmm.data.ordering import as_list, check_ids, groups_of_sequences
from jaxhmm.fitting.coordinates import covariate_extents
from jaxhmm.fitting.hosts import spans_hosts
from jaxhmm.fitting.objective import Penalty
from jaxhmm.fitting.problem import Problem, Settings, on_host, read
from jaxhmm.fitting.results.result import Fit, Rows
from jaxhmm.fitting.results.summary import natural_values
from jaxhmm.fitting.search import METHODS, search
from jaxhmm.fitting.verdict import Verdicts
from jaxhmm.kernels.meshes import Devices, as_mesh
from jaxhmm.models import AbstractModel

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ("log_likelihood", "aic", "bic", "n_observations", "converged", "n_agreeing", "message")
SIZE_CLASS = 32  # data sets that differ by more than this factor would waste each other's lanes
SCALE_CLASS = 100  # covariates that differ by more would spoil each other's preconditioning


class Fits:
    """The fits of `fit_each`. Index it by a group's name; iterating gives the fits in order."""

    def __init__(self, fits: dict[Any, Fit], by: list[str]):
        self._fits, self._by = fits, by

    def __getitem__(self, name: Any) -> Fit:
        return self._fits[name]

    def __contains__(self, name: Any) -> bool:
        return name in self._fits

    def __iter__(self) -> Iterator[Fit]:
        return iter(self._fits.values())

    def __len__(self) -> int:
        return len(self._fits)

    def keys(self) -> Any:
        return self._fits.keys()

    def values(self) -> Any:
        return self._fits.values()

    def items(self) -> Any:
        return self._fits.items()

    @functools.cached_property
    def table(self) -> "pd.DataFrame":
        """A row for each fit, with how it went and its estimates."""
        import pandas as pd

        rows = [
            {name: getattr(fit, name) for name in COLUMNS}
            | (natural_values(fit.model) if fit.n_starts else {})
            for fit in self
        ]
        return pd.DataFrame(rows, pd.Index(list(self._fits))).rename_axis(self._by or None)

    def __repr__(self) -> str:
        shown = self.table.drop(columns="message")
        return f"{len(self):,} fits, of which {shown['converged'].sum():,} converged\n{shown!r}"


def fit_each(
    model: AbstractModel,
    data: Any,
    *,
    by: str | list[str] | None = None,
    method: Literal["lbfgs", "em"] = "lbfgs",
    starts: int | None = None,
    seed: int = 0,
    init: Fit | AbstractModel | None = None,
    penalty: Penalty | None = None,
    max_evaluations: int = 1000,
    dtype: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
    devices: Devices | None = None,
    **options: Unpack[DataOptions],
) -> Fits:
    """Fit the model to each group of a table's rows `by` a column, or else to each sequence.

    A group is one sequence, unless `sequence` divides it further. The other arguments are those of
    `fit`. A group that cannot be fitted has a NaN log-likelihood, and a message that says why.
    """
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f'fit_each takes the method "lbfgs" or "em", not {method!r}.')
    mesh = None if devices is None else as_mesh(devices)
    if spans_hosts(mesh):
        raise ValueError(
            "fit_each takes the devices of one host. Let each host fit its own groups, on "
            "jax.local_devices()."
        )
    settings = Settings(
        method, starts, seed, init, penalty, max_evaluations, dtype, checkpoint, progress, mesh
    )
    table = _read_groups(model, data, by, options)
    members = groups_of_sequences(table, by)
    model, failures, kept, data = _encode_what_can_be(on_host(model), table, members)

    ends = np.cumsum([0, *(len(members[name]) for name in kept)])
    groups = {name: data.run_of_sequences(*ends[k : k + 2]) for k, name in enumerate(kept)}
    failures |= {name: "Every row is missing." for name in kept if not groups[name].n_observations}
    fits, places = {}, {name: np.arange(*ends[k : k + 2].tolist()) for k, name in enumerate(kept)}
    for k, names in enumerate(
        _alike(model, {n: x for n, x in groups.items() if n not in failures})
    ):
        if checkpoint is not None and k:
            settings = dataclasses.replace(settings, checkpoint=f"{checkpoint}.{k}")
        own = data.select(np.concatenate([places[name] for name in names]))
        problem = Problem(
            model, own, np.cumsum([0, *(len(places[name]) for name in names)]), settings
        )
        verdicts = Verdicts(problem, search(problem))
        for dataset, name in enumerate(names):
            rows = Rows(groups[name].in_float64(), table.only(members[name]).by_itself())
            try:
                fits[name] = verdicts.fit(dataset, rows)
            except ValueError as error:
                failures[name] = str(error)

    fits |= {name: _failure(model, message) for name, message in failures.items()}
    unconverged = [name for name in members if not fits[name].converged]
    if unconverged:
        warnings.warn(
            f"{len(unconverged):,} of {len(fits):,} fits have not converged; the table has each "
            f"one's message. That of {unconverged[0]!r} is: {fits[unconverged[0]].message}",
            RuntimeWarning,
            stacklevel=2,
        )
    return Fits({name: fits[name] for name in members}, as_list(by))


def _read_groups(model: AbstractModel, data: Any, by: Any, options: DataOptions) -> Table:
    if by is None:
        table = read(model, data, options)
        if table.is_one_sequence:
            raise ValueError(
                "fit_each needs several data sets: a list of them, or a table and by=."
            )
        return table
    columns = list(dict.fromkeys(as_list(by) + as_list(options.get("sequence"))))
    table = read(model, data, {**options, "sequence": columns})
    if "sequence" not in options:
        check_ids(table)
    return table


def _alike(model: AbstractModel, groups: dict[Any, Sequences]) -> list[list[Any]]:
    """Sets of groups that can share lanes and whitened covariates, each from the longest down."""
    if not groups:
        return []
    names = sorted(groups, key=lambda name: -groups[name].n_rows)
    sizes = np.array([groups[name].n_rows for name in names])
    kinds = [np.log(sizes[0] / sizes)[:, None] // np.log(SIZE_CLASS)]
    if any(parameter.slope_effects for parameter in model.parameters.values()):
        centres, spreads = np.stack([covariate_extents(model, groups[name]) for name in names], 1)
        usual = np.ma.median(np.ma.masked_equal(spreads, 0), 0).filled(1)
        kinds.append(np.round(np.log(np.where(spreads, spreads / usual, 1)) / np.log(SCALE_CLASS)))
        kinds.append(np.round((centres - np.median(centres, 0)) / usual / SCALE_CLASS))
    classes = np.unique(np.concatenate(kinds, 1) + 0.0, axis=0, return_inverse=True)[1].ravel()
    return [list(itertools.compress(names, classes == k)) for k in range(classes.max() + 1)]


def _encode_what_can_be(
    model: AbstractModel, table: Table, members: dict[Any, np.ndarray]
) -> tuple[AbstractModel, dict[Any, str], list[Any], Sequences]:
    """The model, why some groups' data are refused, the other groups, and their data in order."""

    def encode(names: list[Any]) -> tuple[AbstractModel, Sequences]:
        return model.encode(table.only(np.concatenate([members[name] for name in names])))

    def refused(names: list[Any]) -> dict[Any, str]:
        try:
            encode(names)
        except ValueError as error:
            if len(names) == 1:
                return {names[0]: str(error)}
            return refused(names[: len(names) // 2]) | refused(names[len(names) // 2 :])
        return {}

    try:
        learnt, data = encode(list(members))
        return learnt, {}, list(members), data
    except ValueError:
        failures = refused(list(members))
        if len(failures) in (0, len(members)):
            raise
    kept = [name for name in members if name not in failures]
    learnt, data = encode(kept)
    return learnt, failures, kept, data


def _failure(model: AbstractModel, message: str) -> Fit:
    return Fit(model, np.nan, 0.0, 0, 0, False, message, np.zeros(0), (), np.zeros(0), None, {})
