"""A fit's pictures, which users reach as `fit.plot`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np

from jaxhmm.data.table import by_entry
from jaxhmm.fitting.results import checks, curves, marginals
from jaxhmm.fitting.results.decoding import check_possible, sequence_labels
from jaxhmm.fitting.results.intervals import normal_reach, tails
from jaxhmm.fitting.results.residuals import pseudo_residuals
from jaxhmm.limits import check_count
from jaxhmm.models import HMM
from jaxhmm.plot import effects, series, style
from jaxhmm.plot.checks import envelope, normal_quantiles
from jaxhmm.plot.densities import Bins, state_densities
from jaxhmm.plot.starts import start_values

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from jaxhmm.fitting.results.result import Fit, Rows

Given = Literal["others", "earlier"]
Value = TypeVar("Value")


@dataclasses.dataclass(frozen=True)
class Pictures:
    """Each draws on `ax`, or on new axes, and returns them.

    `column` names the observations to draw, by default the first. `data` are others than those
    that were fitted, and are read in the same way.
    """

    fit: "Fit"

    def densities(
        self,
        column: str | None = None,
        *,
        data: Any = None,
        bins: int | None = None,
        log: bool = False,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """Each state's density, weighted by its share of the rows, over the histogram."""
        model, rows = self.fit.model, self.fit._read(data, {})
        if not isinstance(model, HMM):
            raise TypeError(f"A {type(model).__name__} has no families to draw. Use plot.check.")
        sequences = rows.sequences
        name, own = _chosen(marginals.columns_of(model, sequences), column)
        x = own.values(sequences)
        is_drawn = ~np.isnan(x) & ~own.is_atom(sequences)
        if not is_drawn.any():
            raise ValueError(f"{name!r} has no values to draw a density over.")
        weights = np.repeat(sequences.count(np.ones(len(x))) / sequences.lengths, sequences.lengths)
        weights = weights * ~np.isnan(x) / weights[~np.isnan(x)].sum()
        labels = getattr(own.family, "labels", None)
        span = (-np.pi, np.pi) if own.is_angle else labels and (0, len(labels) - 1)
        count = bins and check_count("bins", bins)
        grid = Bins.of(x[is_drawn], count, own.family.support.is_discrete, log, span)
        shares = np.histogram(x[is_drawn], grid.edges, weights=weights[is_drawn])[0]
        probs = model.by_stream(self.fit._probs(rows))[own.stream]
        densities = own.densities(sequences, weights[:, None] * probs, grid.grid)
        names = model.state_names if model.stream_states(own.stream) is None else None
        ax = state_densities(grid, shares, densities, ax, state_names=names, categories=labels)
        ax.set_xlabel(name + _left_out(x, is_drawn, grid), **style.PLAIN)
        return ax

    def states(
        self,
        column: str | None = None,
        *,
        data: Any = None,
        sequence: Any = None,
        rows: slice | None = None,
        probabilities: bool = True,
        log: bool = False,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """The observations in the colours of the Viterbi path, under the states' probabilities.

        Args:
            sequence: The one to draw. By default all are, end to end.
            rows: A slice of those rows.
        """
        model, read = self.fit.model, self.fit._read(data, {})
        name, x = _chosen(by_entry(model.observed_columns(read.sequences)), column)
        shown, first, breaks = _window(read, sequence, rows)
        named: Any = {"state_names": model.state_names, "first_row": first}
        path = self.fit._path(read)[shown]
        ax = series.decoded_series(x[shown], path, ax, n_states=model.n_states, log=log, **named)
        series.mark_breaks(ax, breaks)
        if probabilities:
            above = ax.inset_axes((0, 1.03, 1, min(0.5, 0.1 * model.n_states)), sharex=ax)
            series.state_probabilities(self.fit._probs(read)[shown], above, **named)
            above.set_xlabel(" ", size=1)  # a label on top is what a title makes room for
            above.xaxis.set_label_position("top")
            above.tick_params(bottom=False, labelbottom=False, labelsize="small")
        return style.label_axes(ax, "row", name)

    def state_probs(
        self,
        *,
        data: Any = None,
        sequence: Any = None,
        rows: slice | None = None,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """The probabilities of `states` by themselves."""
        read, names = self.fit._read(data, {}), self.fit.model.state_names
        shown, first, breaks = _window(read, sequence, rows)
        probs = self.fit._probs(read)[shown]
        ax = series.state_probabilities(probs, ax, state_names=names, first_row=first)
        series.mark_breaks(ax, breaks)
        return ax

    def residuals_qq(
        self,
        column: str | None = None,
        *,
        data: Any = None,
        given: Given = "others",
        level: float = 0.95,
        seed: int = 0,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """The pseudo-residuals against normal quantiles, in a pointwise envelope."""
        tails(level)
        name, residuals = self._residuals(self.fit._read(data, {}), column, given, seed)
        ax = normal_quantiles(residuals, ax, level=level)
        return style.label_axes(ax, "normal quantile", f"residual of {name}")

    def residuals_acf(
        self,
        column: str | None = None,
        *,
        data: Any = None,
        given: Given = "earlier",
        lags: int = checks.LAGS,
        level: float = 0.95,
        seed: int = 0,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """The pseudo-residuals' autocorrelations, in the envelope of independent values.

        Only those that are `given` the earlier rows are independent under the model.
        """
        rows = self.fit._read(data, {})
        name, residuals = self._residuals(rows, column, given, seed)
        lengths, seen = rows.sequences.lengths, np.mean(~np.isnan(residuals))
        found = checks.autocorrelations(residuals, lengths, check_count("lags", lags))
        if not found:
            raise ValueError("No sequence has two rows, so there are no autocorrelations.")
        n_pairs = np.array([np.maximum(lengths - lag, 0).sum() for lag in found]) * seen**2
        reach = normal_reach(level) / np.sqrt(n_pairs)
        ax = envelope(list(found), list(found.values()), -reach, 0 * reach, reach, ax)
        ax.locator_params("x", integer=True)
        return style.label_axes(ax, "lag", f"autocorrelation of\nresiduals of {name}")

    def check(
        self,
        statistic: Any = "quantiles",
        column: str | None = None,
        *,
        ax: "Axes | None" = None,
        **options: Any,
    ) -> "Axes":
        """`fit.check(statistic, **options)`, or a table that it gave."""
        is_table = hasattr(statistic, "columns")
        table: Any = statistic if is_table else self.fit.check(statistic, **options)
        labels = "", "statistic"
        if table.index.nlevels == 2:
            name, _ = _chosen(dict.fromkeys(table.index.unique(0)), column)
            table = table.loc[name]
            what = "autocorrelation" if table.index.name == "lag" else "quantile"
            labels = table.index.name, f"{what} of {name}"
        values = (table[own] for own in ("observed", "lower", "median", "upper"))
        return style.label_axes(envelope(table.index.tolist(), *values, ax=ax), *labels)

    def effect(
        self,
        name: str,
        covariates: Any,
        *,
        along: str | None = None,
        entries: Sequence[int | tuple[int, ...]] | None = None,
        level: float = 0.95,
        ax: "Axes | None" = None,
    ) -> "Axes":
        """`fit.predict(name, covariates)` with its bands.

        Args:
            covariates: A table, or a dict in which a single value stands for every row.
            along: The column on the x axis. By default it is the only one that varies.
            entries: Those to draw, such as `[(0, 1)]`. By default all, but for a matrix's diagonal.
        """
        covariates = curves.as_table(covariates)
        along, x = curves.x_axis(covariates, along)
        rows = curves.with_lags(self.fit.model, covariates)
        band = self.fit.predict(name, rows, level=level, sequence=None, time=None, interval=None)
        ax = effects.bands(x, curves.of_entries(self.fit.model, name, band, entries), ax)
        return style.label_axes(ax, along, name)

    def starts(self, *, ax: "Axes | None" = None) -> "Axes":
        """How far below the reported maximum each start ended, and how."""
        fit = self.fit
        best = fit.log_likelihood + fit.log_prior
        best = fit.start_log_likelihoods.max() if np.isnan(best) and fit.n_starts else best
        return start_values(fit.start_log_likelihoods, fit.start_endings, best, ax)

    def _residuals(
        self, rows: "Rows", column: str | None, given: Given, seed: int
    ) -> tuple[str, np.ndarray]:
        each, columns = pseudo_residuals(self.fit.model, rows.sequences, given, "random", seed)
        check_possible(each, rows.table)
        return _chosen(by_entry(columns), column)


def _chosen(columns: Mapping[str, Value], name: str | None) -> tuple[str, Value]:
    if not columns:
        raise ValueError("The model has no column of observations that can be drawn so.")
    name = next(iter(columns)) if name is None else name
    if name not in columns:
        raise ValueError(f"There is no column {name!r} to draw, only {list(columns)[:20]}.")
    return name, columns[name]


def _left_out(x: np.ndarray, is_drawn: np.ndarray, bins: Bins) -> str:
    beyond = np.sum(is_drawn & ((x < bins.edges[0]) | (x > bins.edges[-1])))
    counts = {"on a point mass": np.sum(~np.isnan(x) & ~is_drawn), "beyond the axis": beyond}
    parts = [f"{count:,} {where}" for where, count in counts.items() if count]
    return f"\n(not shown: {', '.join(parts)})" if parts else ""


def _window(read: "Rows", sequence: Any, rows: slice | None) -> tuple[slice, int, np.ndarray]:
    """The packed rows to draw, the number of the first, and those of the sequences' starts."""
    bounds = read.sequences.row_bounds()
    if sequence is not None:
        labels = sequence_labels(read.table).tolist()
        if sequence not in labels:
            raise ValueError(f"There is no sequence {sequence!r}, only {labels[:20]}.")
        bounds = bounds[labels.index(sequence) :][:2]
    is_slice = isinstance(rows, slice | None)
    own = range(bounds[-1] - bounds[0])[rows or slice(None)] if is_slice else range(0)
    if not own or own.step != 1:
        raise ValueError(f"rows must be a slice of rows that follow each other, not {rows!r}.")
    starts = bounds - bounds[0]
    breaks = starts[(starts > own.start) & (starts < own.stop)]
    return slice(bounds[0] + own.start, bounds[0] + own.stop), own.start, breaks
