"""Design matrices, and what they learn from the first data that they see."""

import ast
import dataclasses
import warnings
from typing import Any

import numpy as np

from jaxhmm.data import covariates
from jaxhmm.data.cells import holds_labels, renumber
from jaxhmm.data.formulas import parse
from jaxhmm.data.table import Table
from jaxhmm.data.transforms import TRANSFORMS
from jaxhmm.host import namespace
from jaxhmm.limits import check_size, host_memory
from jaxhmm.precision import is_traced

MOST_LEVELS, MOST_COLUMNS = 1000, 5000
BYTES_PER_CELL = 16  # formulaic's matrix and ours
MANY_LEVELS = "Merge levels, or make it a random effect with re(...)."


@dataclasses.dataclass(frozen=True)
class Design:
    """A formula with its levels and knots. It is plain data, so it can be compared and saved."""

    formula: str
    columns: tuple[str, ...] | None = None
    """Without the intercept and the offset. None until it has seen data."""
    has_offset: bool = False
    """Whether the matrix has a last column with the sum of the offsets."""
    levels: tuple[tuple[str, tuple[Any, ...]], ...] = ()
    state: str = "({}, {})"
    """formulaic's knots and categories, as a Python literal."""

    def anonymous(self) -> "Design":
        """Without the levels and knots of its data."""
        return Design(self.formula, self.columns, self.has_offset)

    def _is_factor(self, table: Table, name: str) -> bool:
        if self.columns is not None:
            return name in dict(self.levels)
        cells = table.cells(covariates.split_lag(table, name)[0])
        return name in parse(self.formula).as_factors or holds_labels(cells)

    def read(self, table: Table) -> tuple[dict[str, Any], dict[str, list[Any]]]:
        """The formula's variables as numbers, and the labels of those that are factors."""
        values, labels = {}, {}
        for name in parse(self.formula).variables:
            if name == "pi" and name not in table.columns:
                continue
            if self._is_factor(table, name):
                values[name], labels[name] = covariates.factor(table, name)
            else:
                values[name] = covariates.numbers(table, name)
            if values[name].shape != table.shape:
                raise ValueError(f"{self.formula!r} needs one value a row in column {name!r}.")
        return values, labels

    def matrix(
        self, table: Table, values: dict[str, Any], labels: dict[str, list[Any]], used: Any
    ) -> tuple["Design", Any]:
        """The design that has seen data, and its matrix, which is 0 in the rows not `used`."""
        if not is_traced((values, used)):
            return self._evaluate(table, values, labels, np.broadcast_to(used, table.shape))
        if self.columns is None or self.has_offset or not set(self.columns) <= set(values):
            raise ValueError(
                f"The formula {self.formula!r} needs concrete data. Call model.prepare(data) "
                "outside jit, and pass in its result."
            )
        stacked = namespace(used, *values.values()).stack([values[x] for x in self.columns], -1)
        return self, covariates.only_in(used, stacked)

    def _evaluate(
        self, table: Table, values: dict[str, Any], labels: dict[str, list[Any]], used: np.ndarray
    ) -> tuple["Design", np.ndarray]:
        import pandas as pd

        if not used.any():
            if self.columns is None:
                raise ValueError(f"No row of the data uses the formula {self.formula!r}.")
            return self, np.zeros((*table.shape, len(self.columns) + self.has_offset))
        columns: dict[str, Any] = {
            name: np.asarray(column, np.float64)[used] for name, column in values.items()
        }
        levels = dict(self.levels)
        for name, own in labels.items():
            codes = columns[name].astype(int)
            known = levels.setdefault(
                name, tuple(own[k] for k in np.flatnonzero(np.bincount(codes)))
            )
            places = renumber(codes, own, known)
            if (places < 0).any():
                first = np.argmax(places < 0)
                raise ValueError(
                    f"Column {name!r} has the level {own[codes[first]]!r} at "
                    f"{table.place(np.flatnonzero(used)[first])}, but the model knows only "
                    f"{list(known[:20])}. Recode it, or fit to data that have it."
                )
            check_size(f"levels of the factor {name!r}", len(known), MOST_LEVELS, MANY_LEVELS)
            columns[name] = pd.Categorical.from_codes(places, pd.Index(known))
        self._check_size({name: len(own) for name, own in levels.items()}, used.size)
        result, spec = self._run(pd.DataFrame(columns, pd.RangeIndex(used.sum()), copy=False))

        names = list(spec.column_names)
        offsets = [k for k, name in enumerate(names) if name.startswith("offset(")]
        kept = [k for k, name in enumerate(names) if name != "Intercept" and k not in offsets]
        if not np.isfinite(result).all():
            row, column = np.argwhere(~np.isfinite(result))[0]
            place = table.place(np.flatnonzero(used)[row])
            raise ValueError(f"In {self.formula!r}, {names[column]} is not finite at {place}.")
        matrix = np.zeros((*table.shape, len(kept) + bool(offsets)))
        for k, column in enumerate(kept):
            matrix[..., k][used] = result[:, column]
        if offsets:
            matrix[..., -1][used] = result[:, offsets].sum(1)
        if self.columns is not None:
            return self, matrix
        categories = {
            factor: state["categories"]
            for factor, (_, state) in spec.encoder_state.items()
            if "categories" in state
        }
        state = repr((_literal(spec.transform_state), _literal(categories)))
        kept_names = tuple(names[k] for k in kept)
        return Design(self.formula, kept_names, bool(offsets), tuple(levels.items()), state), matrix

    def _check_size(self, n_levels: dict[str, int], n_rows: int) -> None:
        width, where = parse(self.formula).most_columns(n_levels), f"for {self.formula!r}"
        check_size(f"columns {where}", width, MOST_COLUMNS, "Use fewer levels or interactions.")
        size = BYTES_PER_CELL * width * n_rows
        check_size(f"bytes {where}", size, host_memory(), "That is this machine's memory.")

    def _run(self, frame: Any) -> tuple[np.ndarray, Any]:
        from formulaic import ModelSpec
        from formulaic.errors import DataMismatchWarning, FormulaicError
        from formulaic.parser.types import Factor

        transforms, categories = ast.literal_eval(self.state)
        spec = ModelSpec(
            formula=parse(self.formula).parsed,
            output="numpy",
            na_action="ignore",  # pyright: ignore[reportArgumentType]
            transform_state=_with_arrays(transforms),
            encoder_state={
                factor: (Factor.Kind.CATEGORICAL, {"categories": own})
                for factor, own in categories.items()
            },
        )
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("error", DataMismatchWarning)
                result: Any = spec.get_model_matrix(frame, context=TRANSFORMS | {"C": _factor})
        except (FormulaicError, DataMismatchWarning) as error:
            raise ValueError(f"The formula {self.formula!r} fails on the data: {error}") from None
        return np.asarray(result, np.float64), result.model_spec


def _factor(values: Any, *contrasts: Any, **options: Any) -> Any:
    """formulaic's `C`, for an expression such as `C(np.round(x))` whose levels only it sees."""
    import pandas as pd
    from formulaic.transforms import C

    check_size("levels", pd.Series(values).nunique(), MOST_LEVELS, MANY_LEVELS)
    return C(values, *contrasts, **options)


def _literal(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _literal(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_literal(x) for x in value]
    if isinstance(value, np.ndarray):
        return {"array": value.tolist()}
    return value.item() if isinstance(value, np.generic) else value


def _with_arrays(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if list(value) == ["array"]:
        return np.array(value["array"])
    return {key: _with_arrays(x) for key, x in value.items()}
