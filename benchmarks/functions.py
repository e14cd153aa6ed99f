"""Time the public functions that no other script does, at a size and at ten times that.

python -m benchmarks.functions [PART ...] [--only TEXT]
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import pandas as pd
import scipy.sparse

import jaxhmm as jh
from benchmarks.measure import first_and_warm
from jaxhmm import ecology

Calls = Iterator[tuple[str, int, Callable[[], Any]]]
"""Each with its name and its size."""

MOVES = 0.85 * np.eye(3) + 0.05
KEY = jax.random.key(0)
FAMILIES = [
    jh.Normal([0, 3], 1),
    jh.LogNormal([0, 1], 0.5),
    jh.Gamma([1, 5], [1.2, 2]),
    jh.Exponential([1, 5]),
    jh.Weibull([1, 3], 2),
    jh.Beta([2, 5], 3),
    jh.StudentT([0, 3], 1, 4),
    jh.Logistic([0, 3], 1),
    jh.VonMises([0, 3], [1, 5]),
    jh.WrappedCauchy([0, 3], 0.5),
    jh.Poisson([2, 30]),
    jh.NegativeBinomial([2, 30], 3),
    jh.Geometric([0.1, 0.5]),
    jh.Bernoulli([0.1, 0.5]),
    jh.Binomial(20, [0.1, 0.5]),
    jh.BetaBinomial(20, [2, 5], 3),
    jh.Categorical([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]]),
    jh.MultivariateNormal([[0, 0], [2, 1]], [[1, 0.5], [0.5, 1]]),
    jh.Dirichlet([[1, 2, 3], [5, 2, 1]]),
    jh.Multinomial([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]], trials=20),
    jh.ZeroInflated(jh.Normal([1, 5], 1), 0.1),
    jh.Mixture([jh.Normal([0, 3], 1), jh.Normal([1, 5], 2)], [0.3, 0.7]),
    jh.Truncated(jh.Normal([0, 3], 1), lower=0),
    jh.Censored(jh.Normal([0, 3], 1), upper=3),
]


def core(factor: int) -> Calls:
    n, rng = 70_000 * factor, np.random.default_rng(0)
    truth = jh.HMM(3, {"x": jh.Normal([0, 3, 7], 1)}, MOVES, "stationary")
    table = pd.DataFrame(truth.simulate(n).observations).assign(z=rng.random(n))
    arrays = np.full(3, 1 / 3), MOVES, rng.normal(size=(n, 3))
    yield "`backward`", n, lambda: jh.backward(*arrays)
    yield "`sample_states`", n, lambda: jh.sample_states(KEY, *arrays)
    yield "`forward_online`", n, lambda: jh.forward_online(*arrays)
    yield "`smooth(pairs=True)`", n, lambda: jh.smooth(*arrays, pairs=True)
    graph = scipy.sparse.random_array((n // 10,) * 2, density=80 / n, rng=rng)
    graph = graph + scipy.sparse.eye_array(n // 10, k=1) + scipy.sparse.eye_array(n // 10, k=-1)
    graph = scipy.sparse.csr_array(graph / graph.sum(1)[:, None])
    yield "`Sparse.from_scipy`", n // 10, lambda: jh.Sparse.from_scipy(graph)
    operator = jh.Sparse.from_scipy(graph)
    yield "`stationary` of that", n // 10, lambda: jh.stationary(operator)
    blank, varying = (jh.HMM(3, {"x": jh.Normal()}, moves) for moves in (None, "~ bs(z, df=4)"))
    ready = jh.initialize(varying, table)
    yield "`initialize`", n, lambda: jh.initialize(varying, table)
    yield "`model.prepare`", n, lambda: ready.prepare(table)
    yield "`model.forward`", n, lambda: ready.forward(table)
    yield "`model.predict`", n, lambda: ready.predict("transition", table)
    yield "`model.simulate`", n, lambda: ready.simulate(table[["z"]])
    quietly: Any = {"progress": False}
    yield '`fit(method="em")`', n, lambda: jh.fit(blank, table, method="em", **quietly)
    adam = jh.Minibatch(optax.adam(optax.cosine_decay_schedule(0.03, 300)), 300)
    yield "`fit`, 300 minibatches", n, lambda: jh.fit(blank, table, method=adam, **quietly)
    groups = table.assign(id=np.arange(n) // 700)
    yield "`fit_each`, 700 rows each", n, lambda: jh.fit_each(blank, groups, by="id", **quietly)


def families(factor: int) -> Calls:
    n = 30_000 * factor
    for family in FAMILIES:
        name, x = type(family).__name__, family.sample(KEY, (n,))
        yield f"`{name}.sample`", n, lambda own=family: own.sample(KEY, (n,))
        yield f"`{name}.log_prob`", n, lambda own=family, x=x: own.log_prob(x)
        yield f"`{name}.cdf`", n, lambda own=family, x=x: own.cdf(x)


def every(**sizes: int) -> pd.DataFrame:
    rows = pd.MultiIndex.from_product(map(range, sizes.values()), names=list(sizes))
    return rows.to_frame(index=False)


def simulated_and_fitted(truth: Any, blank: Any, size: int, *rows: Any) -> Calls:
    name, data = type(truth).__name__, truth.simulate(*rows).observations
    if rows and isinstance(rows[0], pd.DataFrame) and isinstance(data, dict):
        data = rows[0].assign(**data)
    yield f"`{name}.simulate`", size, lambda: truth.simulate(*rows)
    yield (
        f"`{type(blank).__name__}`, fit and errors",
        size,
        lambda: jh.fit(blank, data, starts=1, progress=False).estimates(),
    )


def marked(factor: int) -> Calls:
    n, rng = 3000 * factor, np.random.default_rng(0)
    released = pd.DataFrame({"ch": ["10000000", "00100000"] * (n // 2), "mass": rng.normal(size=n)})
    truth, blank = ecology.CormackJollySeber(0.7, 0.6), ecology.CormackJollySeber("~ mass + time")
    yield from simulated_and_fitted(truth, blank, n, released)
    truth = ecology.JollySeber(0.8, 0.5, 0.3, intervals=[1] * 7)
    yield from simulated_and_fitted(truth, ecology.JollySeber(), n, n)
    truth = ecology.Multistate("12", [0.85, 0.7], [0.8, 0.4], [[0.7, 0.3], [0.5, 0.5]])
    yield from simulated_and_fitted(truth, ecology.Multistate("12"), n, released)
    traps = {"traps": every(x=4, y=4), "n_occasions": 3, "spacing": 0.7, "buffer": 2.5, "effort": 5}
    rates = {"survival": 0.75, "entry": 0.3, "encounter_rate": 0.4, "scale": 0.6, "movement": 0.5}
    truth = ecology.OpenSCR(**traps, **rates, density=1.0 * factor)
    yield from simulated_and_fitted(truth, ecology.OpenSCR(**traps), 64 * factor)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "birds.inp"
        path.write_text("/* bird */ 10100110 1;\n" * 10 * n)
        yield "`read_inp`", 10 * n, lambda: ecology.read_inp(path)


def sites(factor: int) -> Calls:
    n = 300 * factor
    once, yearly = every(site=n, visit=3), every(site=n, year=4, visit=3)
    species = "fox", "hare"
    pairs = [
        (ecology.Occupancy(0.6, 0.4), ecology.Occupancy(), once),
        (ecology.DynamicOccupancy(0.6, 0.2, 0.3, 0.5), ecology.DynamicOccupancy(), yearly),
        (ecology.NMixture(4.0, 0.5), ecology.NMixture(), once),
        (ecology.OpenNMixture(4.0, 0.7, 1.5, 0.6), ecology.OpenNMixture(), yearly),
        (
            ecology.LogLinearCoOccurrence(species, 0.5, 0.6, -1.0, 0.5, 0.4, season=None),
            ecology.CoOccurrence(species, season=None),
            once,
        ),
    ]
    for truth, blank, visits in pairs:
        yield from simulated_and_fitted(truth, blank, n, visits)


def populations(factor: int) -> Calls:
    n, stages = 300 * factor, ["young", "adult"]
    bands = {"bins": ["near", "far"], "breaks": [0, 10, 20]}
    truth = ecology.OpenDistanceSampling(4.0, 0.7, 1.5, 12.0, **bands)
    blank = ecology.OpenDistanceSampling(**bands)
    yield from simulated_and_fitted(truth, blank, n, every(site=n, year=4))
    events = {"B": "breeder", "N": "skipper", "U": ["breeder", "skipper"]}
    moves, seen = [[0.7, 0.3], [0.5, 0.5]], [[0.7, 0, 0.3], [0, 0.5, 0.5]]
    truth = ecology.Multievent(events, [0.85, 0.7], [0.8, 0.4], moves, seen, [0.65, 0.35])
    released = pd.DataFrame({"ch": ["B0000000"] * 10 * n})
    yield from simulated_and_fitted(truth, ecology.Multievent(events), 10 * n, released)

    quietly: Any = {"starts": 1, "progress": False}
    truth = ecology.MultiSpeciesOccupancy(
        2, [0.1, 0.6], detection=[0.2, 0.5], guilds=[0.6, 0.4], undetected=jh.fixed(1)
    )
    visits = every(species=n // 3, site=20, visit=3)
    survey = visits.assign(**truth.simulate(visits).observations)
    survey = survey[survey.groupby("species")["detected"].transform("any")]
    guilds = ecology.MultiSpeciesOccupancy()
    yield "`MultiSpeciesOccupancy`, fit", n // 3, lambda: jh.fit(guilds, survey, **quietly)

    herd, herds = ecology.Leslie(stages, [0.4, 0.65], 0.85, [6, 8]), every(herd=factor, year=10)
    counts = herds.assign(**herd.simulate(herds, sequence="herd").observations)
    yield "`Leslie`, fit", len(herds), lambda: jh.fit(herd, counts, sequence="herd", **quietly)
    marks = ecology.CormackJollySeber(0.65, 0.6)
    joint = ecology.Joint(
        {"counts": herd, "marks": marks}, {"marks.survival": "counts.survival[adult]"}
    )
    data = {"counts": counts, "marks": marks.simulate(["10000"] * n).observations}
    by_herd: Any = {"sequence": {"counts": "herd"}}
    yield (
        "`Joint` with histories, fit",
        len(herds),
        lambda: jh.fit(joint, data, **by_herd, **quietly),
    )


def tracks(factor: int) -> Calls:
    n = 30_000 * factor
    truth = ecology.StepAndTurn(
        n_states=3,
        step=jh.Gamma([0.3, 1, 3], 0.5),
        angle=jh.VonMises(0, [0.5, 2, 4]),
        transition=MOVES,
        initial="stationary",
    )
    animals = {"id": np.arange(n) // 1000}
    fixes = ecology.simulate_tracks(truth, animals, sequence="id")[["id", "x", "y"]]
    yield "`simulate_tracks`", n, lambda: ecology.simulate_tracks(truth, animals, sequence="id")
    yield "`steps_and_turns`", n, lambda: ecology.steps_and_turns(fixes, sequence="id")
    x, y = np.arange(0.0, 300, 10), np.arange(0.0, 200, 10)
    east, north = np.meshgrid(x, y)
    sea = {"x": x, "y": y, "maps": {"heat": north / 20, "noon": east / 15}, "max_step": 30}
    truth = ecology.Geolocation(**sea, diffusion=15, sd={"heat": 0.4, "noon": 1.0})
    tag = pd.DataFrame({"x": [100.0], "y": [100.0]}).reindex(range(50 * factor))
    tag = pd.DataFrame(truth.simulate(tag).observations)
    tag.loc[1:, ["x", "y"]] = np.nan
    blank = ecology.Geolocation(**sea)
    yield "`Geolocation`, fit", len(tag), lambda: jh.fit(blank, tag, starts=1, progress=False)
    yield "`Geolocation.positions`", len(tag), lambda: truth.positions(tag)


PARTS = {
    function.__name__: function for function in (core, families, marked, sites, populations, tracks)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--only", default="", help="a part of the calls' names")
    options = parser.parse_args()
    print("| call | size | ms | first call, s | ms at 10× | first call, s | peak MB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for part in map(PARTS.__getitem__, options.parts or PARTS):
        for (name, size, small), (_, _, large) in zip(part(1), part(10), strict=True):
            if options.only in name:
                each = [first_and_warm(call) for call in (small, large)]
                cells = [f"{float(f'{1000 * x.warm:.2g}'):,g} | {x.first:.1f}" for x in each]
                peak = each[1].peak_mb
                print(f"| {name} | {size:,} | {' | '.join(cells)} | {peak:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
