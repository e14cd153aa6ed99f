"""A long table with a row for each visit, as a sequence of seasons for each site."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxhmm.data import Table, read_table
from jaxhmm.data.cells import as_label, as_labels, holds_labels, is_categorical, renumber
from jaxhmm.data.ordering import OFF_GRID, as_list, by_sequence, groups
from jaxhmm.data.table import end_to_end
from jaxhmm.ecology.base import are_numbers
from jaxhmm.limits import check_size

VISIT = "visit"
"""If a table has this column, it orders a season's visits, and none may occur twice."""
MOST_SLOTS = 10**7  # or twenty for each row given; more is a mistaken column


@dataclasses.dataclass(frozen=True)
class Survey(Table):
    """A row is a site in one season. Every site has all the seasons."""

    seasons: tuple[Any, ...] = (None,)

    @property
    def slots(self) -> np.ndarray:
        """`[rows, visits]`: the input's rows, and -1 where there is none."""
        assert self.visits is not None
        assert self.visits.source is not None
        return self.visits.source.reshape(-1, self.n_visits)

    def place(self, index: Any) -> str:
        own, season = self.slots[index], index % len(self.seasons)
        if own.max() >= 0:
            return f"row {own[own >= 0].min()}"
        label = (self.labels or [])[index // self.n_steps]
        return f"{label!r} in season {self.seasons[season]!r}, which has no row"


@dataclasses.dataclass(frozen=True)
class SurveyColumns:
    """The columns that say where and when each visit was made."""

    site: tuple[str, ...]
    season: str | None
    species: str | None = None
    """If given, a sequence is one species at all the sites in turn."""
    seasons: tuple[Any, ...] = ()
    """Those of the data that the model has seen. Other data start with the same one."""
    visits: tuple[Any, ...] = ()
    """Those that `Time` numbers in a model of one season."""

    def read(self, data: Any, options: Mapping[str, Any]) -> Survey:
        """The seasons and their visits, as yet with no columns of their own."""
        given = _plain_table(data, options)
        outer = as_list(options.get("sequence"))
        if self.species is None:
            units, labels = groups(given, list(dict.fromkeys([*outer, *self.site])))
            n_sites = 1
        else:
            units, labels = groups(given, [*outer, self.species])
            sites, site_labels = groups(given, self.site)
            n_sites = len(site_labels)
            units = units * n_sites + sites
        occasions, seasons = self.occasions(given, options.get("interval"))
        lengths = np.full(len(labels), n_sites * len(seasons))
        source = _slots(given, units * len(seasons) + occasions, int(lengths.sum()))

        shared = {"labels": labels, "options": by_sequence(options, labels)}
        shape = end_to_end(lengths * source.shape[1])
        visits = Table(
            given.columns, source=source.ravel(), input_shape=given.shape, **shared, **shape
        )
        return Survey(
            given.columns,
            source=source.max(1),
            input_shape=given.shape,
            visits=visits,
            seasons=seasons,
            **shared,
            **end_to_end(lengths),
        )

    def occasions(self, given: Table, interval: Any) -> tuple[np.ndarray, tuple[Any, ...]]:
        """Each row's place among the seasons, and all of these from the first on."""
        name, known = self.season, self.seasons
        if name is None:
            return np.zeros(given.shape, int), (None,)
        cells = given.cells(name)
        by_category = _has_own_order(cells)
        if not by_category and _holds_text(cells):
            raise ValueError(
                f"Column {name!r} holds text, which does not say in what order the seasons came. "
                "Number them, or make it a pandas.Categorical with its categories in order and "
                "ordered=True."
            )
        codes, labels = as_labels(cells if by_category else given.numbers(name))
        if (codes < 0).any():
            raise ValueError(f"Column {name!r} is empty at {given.first_place(codes < 0)}.")
        if by_category:
            every = _from_first([as_label(label) for label in cells.categories], labels[0], known)
            places = renumber(np.arange(len(labels)), labels, every)
        else:
            places, every = _on_grid(name, np.array(labels), known, interval)
        if (places < 0).any():
            raise ValueError(
                f"Column {name!r} has {labels[np.argmin(places)]!r}, but the model's seasons start "
                f"with {list(known[:3])}."
            )
        return places[codes], tuple(every[: places.max() + 1])


def visited_once(table: Table) -> Survey:
    """Packed sequences of one length, as a survey with one visit in each of their rows."""
    visits = dataclasses.replace(table, source=np.arange(table.shape[0]), input_shape=table.shape)
    seasons = tuple(range(table.n_steps))
    return Survey(table.columns, **end_to_end(table.lengths), visits=visits, seasons=seasons)


def _plain_table(data: Any, options: Mapping[str, Any]) -> Table:
    for name in options.keys() & {"time", "lengths"}:
        raise TypeError(
            f"A survey takes no {name}: name its columns in the model's site and season."
        )
    if not isinstance(options.get("known_states"), str | None):
        raise TypeError("In a survey, known_states must be the name of a column.")
    given = read_table(data, {**options, "sequence": None, "interval": None}, None).on_host()
    if given.lengths is not None:
        raise TypeError("A survey is one table with a row for each visit, and not a list of them.")
    return given


def _holds_text(cells: Any) -> bool:
    if is_categorical(cells):
        return not are_numbers([as_label(label) for label in cells.categories])
    return holds_labels(cells)


def _has_own_order(cells: Any) -> bool:
    """Categories that are rising numbers are read as numbers, so that gaps show."""
    if not (is_categorical(cells) and cells.ordered):
        return False
    return _holds_text(cells) or not cells.categories.is_monotonic_increasing


def _from_first(categories: list[Any], first: Any, known: tuple[Any, ...]) -> list[Any]:
    """The seasons from the first one in use, or else the known ones and any that follow them."""
    if not known:
        return categories[categories.index(first) :]
    later = categories[categories.index(known[-1]) + 1 :] if known[-1] in categories else []
    return [*known, *later]


def _on_grid(
    name: str, values: np.ndarray, known: tuple[Any, ...], interval: Any
) -> tuple[np.ndarray, list[Any]]:
    """The places of sorted numbers among evenly spaced ones, and those."""
    gaps = np.diff(known if len(known) > 1 else values)
    step = interval or (gaps.min() if len(gaps) else 1)
    first = known[0] if known else values[0]
    exact = (values - first) / step
    places = np.round(exact)
    is_off = ~(np.abs(exact - places) <= OFF_GRID)
    if interval is None and not known:
        is_off |= places != np.arange(len(places))
    if step <= 0 or is_off.any() or places.max() > MOST_SLOTS:
        raise ValueError(
            f"The seasons in column {name!r} are not all {step:g} apart: it has "
            f"{values[np.argmax(is_off)]:g}. If a season was left out, pass interval=."
        )
    count = max(int(places.max()), 0) + 1
    return places.astype(int), [as_label(round(first + k * step, 9)) for k in range(count)]


def _slots(given: Table, steps: np.ndarray, n_steps: int) -> np.ndarray:
    """`[steps, visits]`: the input's rows, and -1 where a season has fewer than the most."""
    has_numbers = VISIT in given.columns
    numbers = as_labels(given.cells(VISIT))[0] if has_numbers else np.arange(len(steps))
    order = np.lexsort((numbers, steps))
    steps, numbers = steps[order], numbers[order]
    is_twice = (np.diff(steps) == 0) & (np.diff(numbers) == 0) & (numbers[1:] >= 0)
    for k in np.flatnonzero(is_twice)[:1]:
        raise ValueError(
            f"Rows {order[k]} and {order[k + 1]} are the same {VISIT} to one site in one season. "
            "Drop one, or if the table has several seasons, use a model that has them."
        )
    visits = np.arange(len(steps)) - np.searchsorted(steps, steps)
    shape, limit = (n_steps, int(visits.max()) + 1), max(MOST_SLOTS, 20 * len(steps))
    what = f"visits for {len(steps):,} rows, as one of {n_steps:,} seasons has {shape[1]:,}"
    check_size(what, math.prod(shape), limit)
    source = np.full(shape, -1)
    source[steps, visits] = order
    return source


def by_season(
    survey: Survey, names: Iterable[str], was_visited: np.ndarray, known_states: str | None
) -> dict[str, Any]:
    """Columns that have one value for all of a season's visits.

    One that never changes at any site has that value also in the seasons without a visit, unless
    it is that of the known states.
    """
    visits, columns = survey.visits, {}
    assert visits is not None
    for name in names:
        cells = visits.cells(name)
        if holds_labels(cells) or cells.dtype == object:
            codes = as_labels(cells, sort=False)[0]
            values = np.where(codes < 0, np.nan, codes)
        else:
            values = visits.numbers(name)
        chosen, differs = _first_given(values, survey.n_visits)
        if differs.any():
            raise ValueError(
                f"Column {name!r} changes between the visits to a site in one season, at "
                f"{visits.first_place(differs)}. Only detection can depend on the visit."
            )
        of_site, differs = _first_given(values, survey.n_visits * len(survey.seasons))
        is_given = ~np.isnan(values[chosen])
        is_repeated = is_given.reshape(len(of_site), -1).sum(1).max() > 1
        if is_repeated and not differs.any() and name != known_states:
            chosen = np.where(is_given | was_visited, chosen, of_site.repeat(len(survey.seasons)))
        columns[name] = cells[chosen]
    return columns


def _first_given(values: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """In each run of this many values the place of the first that is given, and which differ."""
    runs = values.reshape(-1, width)
    places = np.argmax(~np.isnan(runs), 1) + width * np.arange(len(runs))
    return places, np.ravel(~np.isnan(runs) & (runs != values[places, None]))
