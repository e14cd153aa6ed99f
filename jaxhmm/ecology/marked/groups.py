"""The groups into which factors divide a population, unseen members included."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np

from jaxhmm.data import Table
from jaxhmm.data.cells import as_labels, holds_labels, renumber
from jaxhmm.data.formulas import parse
from jaxhmm.ecology.marked.study import factor
from jaxhmm.limits import check_size
from jaxhmm.parameters import Parameter

MOST_GROUPS = 1000


@dataclasses.dataclass(frozen=True)
class Groups:
    levels: tuple[tuple[str, tuple[Any, ...]], ...] = ()
    """Each factor's name and levels."""
    members: tuple[int, ...] = (0,)
    """The combinations of levels that occur, each as its place among all."""

    @classmethod
    def learned(
        cls, parameters: Sequence[Parameter], table: Table, others: Collection[str]
    ) -> Self:
        """By the columns that the parameters' formulas read, but for these others."""
        formulas = [parse(text) for own in parameters for _, text in own.spec.rules.formulas]
        wrapped = {name for formula in formulas for name in formula.as_factors}
        inputs = [name for formula in formulas for name in formula.variables]
        inputs += [name for own in parameters for effect in own.effects for name in effect.inputs]
        levels = []
        for name in dict.fromkeys(name for name in inputs if name not in {*others, "pi"}):
            cells = table.cells(name)
            if np.ndim(table.columns[name]) > 1 or not (name in wrapped or holds_labels(cells)):
                raise ValueError(
                    f"{name!r} is unknown for the animals that were never seen, so the model takes "
                    f"only factors that divide them into groups: write C({name}) if it is one. "
                    "Give covariates of the occasions to the model, as occasions=."
                )
            levels.append((name, tuple(as_labels(cells)[1])))
        members = np.unique(cls(tuple(levels))._combinations(table))
        check_size("groups", len(members), MOST_GROUPS)
        return cls(tuple(levels), tuple(members.tolist()))

    @property
    def count(self) -> int:
        return len(self.members)

    def _combinations(self, table: Table) -> np.ndarray:
        combinations = np.zeros(table.shape, int)
        for name, levels in self.levels:
            codes = renumber(*as_labels(table.cells(name)), levels)
            if (codes < 0).any():
                raise ValueError(
                    f"Column {name!r} has none of the levels {list(levels[:20])} at "
                    f"{table.place(np.argmin(codes))}."
                )
            combinations = combinations * len(levels) + codes
        return combinations

    def of_rows(self, table: Table) -> np.ndarray:
        combinations = self._combinations(table)
        if not (is_known := np.isin(combinations, self.members)).all():
            raise ValueError(
                f"The model has no group like that of {table.place(np.argmin(is_known))}."
            )
        return np.searchsorted(self.members, combinations)

    def columns(self) -> dict[str, Any]:
        """With a row for each group."""
        if not self.levels:
            return {}
        codes = np.unravel_index(self.members, [len(levels) for _, levels in self.levels])
        return {
            name: factor(x, levels) for (name, levels), x in zip(self.levels, codes, strict=True)
        }

    def labels(self, name: str, times: Any = None) -> list[str]:
        """For a quantity of each group, or of each group and time."""
        columns = self.columns().items()
        groups = [[f"{own}={cells[k]}" for own, cells in columns] for k in range(self.count)]
        whens = [[]] if times is None else [[f"time={time}"] for time in times]
        conditions = [", ".join(group + when) for group in groups for when in whens]
        return [f"{name} | {condition}" if condition else name for condition in conditions]
