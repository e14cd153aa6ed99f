import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxhmm as jh
from jaxhmm.ecology import OpenSCR

TRAPS = pd.DataFrame({"trap": ["a", "b"], "x": [0.5, 3.0], "y": [0.2, 1.5], "bait": [0, 1]})
MASK = pd.DataFrame({"x": [4, 0, 0, 2, 2], "y": [0, 0, 2, 0, 2], "forest": [1, 0, 2, -1, 0.5]})
EFFORT = np.array([[2, 2], [3, 0], [3, 3]])
DETECTIONS = pd.DataFrame(
    {"id": [7, 7, 3, 7, 7, 9], "time": [1, 4, 2, 4, 4, 4], "trap": [*"abaabb"]}
)
COUNTS = np.array([[[1, 0], [0, 0], [1, 2]], [[0, 0], [1, 0], [0, 0]], [[0, 0], [0, 0], [0, 1]]])


def observing(detector, counts, effort, rates):
    if detector == "count":
        return stats.poisson.pmf(counts, effort * rates).prod()
    if detector == "proximity":
        return stats.binom.pmf(counts, effort, 1 - np.exp(-rates)).prod()
    rates = rates * (effort > 0)
    free = np.exp(-rates.sum())
    shares = [*((1 - free) * rates / rates.sum()), free]
    return stats.multinomial.pmf([*counts, effort.max() - counts.sum()], effort.max(), shares)


def paths(detector, counts):
    """The joint probability of an animal's counts and each path, from the full matrices."""
    cells, density = MASK[["x", "y"]].to_numpy(), 0.3 * np.exp(0.5 * MASK.forest.to_numpy())
    apart = ((cells[:, None] - cells) ** 2).sum(-1)
    to_traps = ((cells[:, None] - TRAPS[["x", "y"]].to_numpy()) ** 2).sum(-1)
    rates = 0.4 * np.exp(TRAPS.bait.to_numpy() - to_traps / (2 * 1.5**2))
    shares, moves = density / density.sum(), np.zeros((2, 7, 7))
    for t, (interval, enters) in enumerate([(1, 0.5), (2, 1.0)]):
        kernel, survival = np.exp(-apart / (2 * interval * 1.2**2)), 0.8**interval
        moves[t, 0, :6] = [1 - enters, *(enters * shares)]
        moves[t, 1:6, 1:6] = survival * kernel / kernel.sum(1, keepdims=True)
        moves[t, 1:, 6] = [*[1 - survival] * 5, 1]
    seen = [
        [not y.any(), *(observing(detector, y, e, x) for x in rates), not y.any()]
        for y, e in zip(counts, EFFORT, strict=True)
    ]
    joint = np.einsum(
        "a,a,ab,b,bc,c->abc", [0.5, *(shares / 2), 0], seen[0], moves[0], seen[1], moves[1], seen[2]
    )
    return joint, 4 * density.sum()


@pytest.mark.parametrize("detector", ["count", "proximity", "multi"])
def test_a_small_grid_equals_enumeration(detector):
    model = OpenSCR(
        TRAPS,
        3,
        spacing=2,
        mask=MASK,
        detector=detector,
        effort=EFFORT,
        intervals=[1, 2],
        density=jh.param(0.3, formula="~ forest"),
        survival=0.8,
        entry=0.5,
        encounter_rate=jh.param(0.4, formula="~ bait"),
        scale=1.5,
        movement=1.2,
    )
    slopes = {"density: forest": 0.5, "encounter_rate: bait": 1.0}
    model = jh.initialize(model, DETECTIONS).with_coefficients(slopes)
    each = [paths(detector, counts)[0] for counts in COUNTS]
    unseen, size = paths(detector, 0 * COUNTS[0])
    seen = 1 - unseen.sum()
    total = stats.poisson.logpmf(3, size * seen) + sum(np.log(x.sum() / seen) for x in each)
    assert model.log_likelihood(DETECTIONS) == pytest.approx(total)
    if detector == "count":
        best = [np.unravel_index(x.argmax(), x.shape) for x in each]
        assert (model.viterbi(COUNTS).states == best).all()
        first = np.array([x.sum((1, 2)) / x.sum() for x in each])
        assert model.smooth(COUNTS).probs[:, 0] == pytest.approx(first)

    drawn = model.simulate(4000).observations
    assert len(drawn) / 4000 == pytest.approx(seen, abs=0.03)
    like_second = (drawn == COUNTS[1]).all((1, 2)).sum()
    assert stats.binomtest(int(like_second), 4000, each[1].sum()).pvalue > 0.001


@pytest.mark.parametrize(
    ("changes", "data", "message"),
    [
        ({}, DETECTIONS, r"'time' has 4 at row 1.*knows \[1, 2, 3\]"),
        ({}, DETECTIONS[:1].assign(trap="z"), "'trap' has z at row 0"),
        ({"detector": "proximity"}, COUNTS, "Animal 0 has 2 detections at time 3"),
        ({"effort": EFFORT[:, ::-1]}, COUNTS, "Animal 1 has 1 detections.*effort 0"),
        ({"spacing": 3}, COUNTS, "lattice"),
        ({"spacing": 1}, COUNTS, "further apart"),
        ({"mask": None, "buffer": 1000}, COUNTS, "limit is 40,000"),
    ],
)
def test_refusals(changes, data, message):
    with pytest.raises(ValueError, match=message):
        OpenSCR(TRAPS, 3, **{"spacing": 2, "mask": MASK} | changes).prepare(data)
