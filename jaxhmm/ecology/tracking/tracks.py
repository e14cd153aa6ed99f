"""From an animal's fixes to its steps and turns, and back."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from jaxhmm.data import DataOptions, Table, read_table
from jaxhmm.host import optional_module
from jaxhmm.models import AbstractModel
from jaxhmm.parameters.links import wrap

if TYPE_CHECKING:
    import pandas as pd

STEP, ANGLE, HEADING = "step", "angle", "heading"
DEGREE_NAMES = {"lon", "lng", "long", "longitude", "lat", "latitude"}
DEGREE_RANGES = (-180, 360), (-90, 90)


def steps_and_turns(
    track: Any,
    x: str = "x",
    y: str = "y",
    *,
    degrees: bool | None = None,
    unit: float = 1.0,
    **options: Unpack[DataOptions],
) -> "pd.DataFrame":
    """The table of fixes, in its own order, with the columns `step`, `angle` and `heading`.

    A row has the step that leaves its fix, and the turn made there, in radians and anticlockwise.
    `heading` is the direction in which the animal arrived, anticlockwise from east. Whatever
    needs a missed fix, or the direction of a step of length 0, is NaN.

    Args:
        x, y: The columns of eastings and northings, or of longitudes and latitudes.
        degrees: Whether they are the latter. Steps are then WGS 84 geodesics, in metres. It must
            be given if the columns' names suggest it.
        unit: Steps are divided by it: 1000 turns metres into kilometres.
        options: `sequence` tells the animals apart, `time` sorts their fixes, and `interval`
            finds the fixes that have no row.
    """
    if not 0 < unit < np.inf:
        raise ValueError(f"unit must be a positive number, not {unit!r}.")
    if degrees is None and DEGREE_NAMES & {_last_word(x), _last_word(y)}:
        raise ValueError(
            f"Say whether {x!r} and {y!r} are longitude and latitude, with degrees=True or False."
        )
    table = _read(track, options)
    here = [_coordinate(table, name, axis, bool(degrees)) for axis, name in enumerate((x, y))]
    is_first = table.position == 0
    ahead = [table.next_rows(np.where(is_first, np.nan, own)) for own in here]
    length, leaving, arriving = (_geodesics if degrees else _lines)(*here, *ahead)
    leaving, arriving = np.where(length > 0, [leaving, arriving], np.nan)
    heading = wrap(np.roll(arriving, 1))
    columns = {STEP: length / unit, ANGLE: wrap(leaving - heading), HEADING: heading}
    return _with_columns(track, table, columns)


def simulate_tracks(
    model: AbstractModel,
    data: Any,
    *,
    start: Sequence[float] = (0.0, 0.0),
    seed: int = 0,
    **options: Unpack[DataOptions],
) -> "pd.DataFrame":
    """Tracks on a plane, from a model of the streams `step` and `angle`.

    The table has `x`, `y`, `state` and the model's streams. Each track sets off from `start` in a
    random direction, and its steps and angles are those that `steps_and_turns` finds in it.

    Args:
        data: A number of fixes, or a table with a row for each, and any covariates.
    """
    import pandas as pd

    data = {"fix": np.arange(data)} if isinstance(data, int | np.integer) else data
    table = _read(data, options)
    if table.source is not None and table.source.min() < 0:
        raise ValueError("To simulate tracks, the table needs a row for every fix.")
    states, drawn = model.simulate(data, seed=seed, **options)
    if not isinstance(drawn, dict) or not {STEP, ANGLE} <= drawn.keys():
        raise ValueError(f"A model of tracks needs the streams {STEP!r} and {ANGLE!r}.")
    order = slice(None) if table.source is None else table.source
    length, turn = drawn[STEP][order], drawn[ANGLE][order]

    animals = np.repeat(np.arange(len(table.lengths)), table.lengths)
    bearings = np.random.default_rng(seed).uniform(-np.pi, np.pi, len(table.lengths))
    direction = np.cumsum(turn) + bearings[animals]
    moves = pd.DataFrame({"x": length * np.cos(direction), "y": length * np.sin(direction)})
    places = moves.groupby(animals).shift(fill_value=0).groupby(animals).cumsum() + np.asarray(
        start
    )

    fixes = _with_columns(data, table, {name: places[name].to_numpy() for name in "xy"})
    return steps_and_turns(fixes.assign(state=states, **drawn), **options)


def _read(data: Any, options: DataOptions) -> Table:
    if "lengths" in options:
        raise ValueError("Tracks come as one table, with sequence= and not with lengths=.")
    return read_table(data, options).on_host().packed()


def _last_word(name: str) -> str:
    """Such as the `long` of Movebank's `location-long`."""
    return "".join(c if c.isalpha() else " " for c in f"x {name}").split()[-1].lower()


def _coordinate(table: Table, name: str, axis: int, in_degrees: bool) -> np.ndarray:
    values = np.asarray(table.numbers(name), np.float64)
    lower, upper = DEGREE_RANGES[axis] if in_degrees else (-np.inf, np.inf)
    is_outside = (values < lower) | (values > upper) | np.isinf(values)
    if is_outside.any():
        kind = ("longitude", "latitude")[axis] if in_degrees else "finite number"
        raise ValueError(
            f"Column {name!r} has {values[is_outside][0]:g} at {table.first_place(is_outside)}, "
            f"which is no {kind}."
        )
    return values


def _lines(x: Any, y: Any, to_x: Any, to_y: Any) -> tuple[Any, Any, Any]:
    """Each step's length, and its direction where it starts and where it ends."""
    direction = np.arctan2(to_y - y, to_x - x)
    return np.hypot(to_x - x, to_y - y), direction, direction


def _geodesics(x: Any, y: Any, to_x: Any, to_y: Any) -> tuple[Any, Any, Any]:
    ellipsoid = optional_module("pyproj", "geo").Geod(ellps="WGS84")
    # Azimuths run clockwise from north, and the second looks back along the step.
    forward, backward, length = ellipsoid.inv(x, y, to_x, to_y)
    return length, np.radians(90 - forward), np.radians(270 - backward)


def _with_columns(data: Any, table: Table, columns: dict[str, Any]) -> "pd.DataFrame":
    import pandas as pd

    given = data if isinstance(data, pd.DataFrame) else pd.DataFrame(dict(table.columns))
    return given.assign(**{name: table.restore(x, np.nan) for name, x in columns.items()})
