import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxhmm.ecology import Geolocation

NAN = np.nan


def test_a_small_sea_against_full_matrices(rng):
    x, y, land = np.array([10, 12, 14]), np.array([5, 4]), np.array([[0, 0, 1], [0, 0, 0]], bool)
    warmth, seabed = rng.normal(size=(3, 2, 3)), rng.uniform(5, 20, (2, 3))
    model = Geolocation(
        x,
        y,
        {"warmth": np.where(land, NAN, warmth), "depth": seabed},
        max_step=2,
        land=land,
        up_to="depth",
        diffusion=0.4,
        sd={"warmth": 0.5, "depth": 2.0},
    )
    table = {
        "day": [2, 0, 1],
        "warmth": [NAN, 0.3, -0.2],
        "depth": [NAN, 9, NAN],
        "x": [10.3, NAN, 13.5],
        "y": [5, NAN, 4],
    }

    def along(axis, variance, reach):
        moves, steps = np.zeros((6, 6)), np.arange(-reach, reach + 1)
        chances = stats.skellam.pmf(steps, variance / 2, variance / 2)
        for cell, place in enumerate(np.ndindex(2, 3)):
            for step, chance in zip(steps, chances / chances.sum(), strict=True):
                row, column = place + step * np.eye(2, dtype=int)[axis]
                is_open = 0 <= row < 2 and 0 <= column < 3 and not land[row, column]
                moves[cell, 3 * row + column if is_open else cell] += chance
        return moves

    moves = along(0, 0.8, 2) @ along(1, 0.8 / 4, 1)
    dive = (special.ndtr((seabed - 9) / 2) - special.ndtr(-9 / 2)) / seabed
    middle = moves[0] * np.ravel(stats.norm.pdf(0.3, warmth[0], 0.5) * dive) * moves[:, 5]
    expected = middle.sum() * stats.norm.pdf(-0.2, warmth[1, 1, 2], 0.5)
    assert_allclose(model.log_likelihood(table), np.log(expected))
    mean = np.tile(x, 2) @ middle / middle.sum()
    assert_allclose(model.positions(table)["x"], [10, mean, 14])

    for change, message in [
        ({"x": [14, NAN, NAN], "y": [5, NAN, NAN]}, "row 0 is on land"),
        ({"x": [10, NAN, 20]}, "row 2 is outside the grid"),
        ({"x": [10, 12, 12]}, "row 1 has only one of its coordinates"),
        ({"day": [1, 2, 3]}, "layers 0 to 2, but column 'day' has 3 at row 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.log_likelihood(table | change)
    with pytest.raises(ValueError, match=r"no value at \[0, 0, 2\], which is not land"):
        Geolocation(x, y, {"warmth": np.where(land, NAN, warmth)}, max_step=2)
