"""Fits and models to save. All their data are simulated."""

import dataclasses

import numpy as np
import pandas as pd

import jaxhmm as jh
from jaxhmm import ecology

MOVES = [[0.9, 0.1], [0.2, 0.8]]


def table():
    rng, n = np.random.default_rng(0), 240
    depth, soil = rng.normal(size=n), rng.choice(["clay", "loam", "sand"], n)
    x = 5 * (np.arange(n) // 20 % 2) + np.sin(depth) + (soil == "loam") + rng.normal(0, 0.5, n)
    animal = np.tile(["first animal", "second animal"], n // 2)
    return pd.DataFrame(
        {"animal": animal, "depth": depth, "soil": soil, "hour": np.arange(n) % 24.0, "x": x}
    )


def regression_fit():
    mean = jh.param(
        [0, 5], formula="~ bs(depth, df=4) + soil + cr(hour, df=3, constraints='center')"
    )
    model = jh.HMM(
        2,
        {"x": jh.Normal(mean, "~ scale(depth)")},
        initial="stationary",
        state_names=["low", "high"],
    )
    return jh.fit(model, table(), sequence="animal", starts=1)


def holding(model, **fields):
    """A fit that holds this model, for the price of no search."""
    required = [f.name for f in dataclasses.fields(jh.Fit) if f.default is dataclasses.MISSING]
    return jh.Fit(**dict.fromkeys(required) | {"model": model, "_options": {}} | fields)


def every_family():
    families = [
        jh.Bernoulli(),
        jh.Beta(),
        jh.BetaBinomial(trials=5),
        jh.Binomial(trials=jh.column("trials")),
        jh.Categorical(labels=["a", 2]),
        jh.Censored(jh.Weibull(), upper=3.0),
        jh.Dirichlet(columns=["p", "q"]),
        jh.Geometric(jh.fixed([0.2, 0.5])),
        jh.LogNormal(jh.param([0, 1], increasing=True)),
        jh.Logistic(jh.param([0, 1], bounds=(-2, None))),
        jh.Mixture([jh.Gamma(), jh.Exponential()]),
        jh.Multinomial(columns=["m", "n"]),
        jh.MultivariateNormal([[0, 0], [1, 1]], columns=["u", "v"]),
        jh.NegativeBinomial(),
        jh.OneInflated(jh.Beta()),
        jh.StudentT(df=jh.param(4.0, tied=True)),
        jh.Truncated(jh.Normal(), lower=0.0),
        jh.VonMises(jh.towards("home")),
        jh.WrappedCauchy(),
        jh.ZeroInflated(jh.Poisson({1: "~ depth"})),
    ]
    return jh.HMM(2, {f"x{k}": x for k, x in enumerate(families)}, [[0.9, 0.1], [0, 1]])


def on_operator(operator):
    return jh.HMM(operator.n_states, jh.Normal(), operator)


def surveyed(model):
    site, year, visit = (x.ravel() for x in np.indices((3, 2, 2)))
    seen = {"detected": visit * year, "count": visit + year}
    return jh.initialize(model, {"site": site, "year": year, "depth": site / 2} | seen)


MODELS = {
    "plain": lambda: jh.HMM(2, jh.Normal([0, 2], 1), MOVES, [0.5, 0.5]),
    "families": every_family,
    "shrunk": lambda: jh.HMM(2, {"x": jh.Normal("~ s(depth) + re(animal)"), "y": jh.Spline()}),
    "semi-Markov": lambda: jh.SemiMarkovHMM(2, jh.Normal(), dwell=jh.Poisson("~ depth")),
    "higher order": lambda: jh.HigherOrderHMM(2, jh.Normal()),
    "mixed": lambda: jh.MixedHMM(2, jh.Normal(), membership="~ depth"),
    "hierarchical": lambda: jh.HierarchicalHMM(2, 2, "day", {"x": jh.Normal()}),
    "coupled": lambda: jh.CoupledHMM(
        {"a": 2, "b": 2}, {"a": {"x": jh.Normal()}, "b": {"y": jh.Normal()}}, {"b": "a"}
    ),
    "continuous": lambda: jh.ContinuousTimeHMM(2, {"x": jh.Normal()}, "~ depth"),
    "occupancy": lambda: surveyed(ecology.DynamicOccupancy(occupancy="~ depth")),
    "counts": lambda: surveyed(ecology.OpenNMixture(detection="~ depth")),
    "recapture": lambda: jh.initialize(ecology.CormackJollySeber("~ time"), ["110", "101", "011"]),
    "superpopulation": lambda: jh.initialize(ecology.JollySeber("~ time"), ["110", "101", "011"]),
    "joint": lambda: ecology.Joint(
        dict.fromkeys("ab", ecology.CormackJollySeber()), {"b.survival": "a.survival"}
    ),
    "traps": lambda: ecology.OpenSCR({"x": [0, 4], "y": [0, 4]}, 3, buffer=2, spacing=2),
    "sparse": lambda: on_operator(jh.Sparse([0.5, 0.5, 1], [0, 0, 1], [0, 1, 0], 2)),
    "banded": lambda: on_operator(jh.Banded(np.full((4, 3), 1 / 3), (-1, 0, 1))),
    "stencil": lambda: on_operator(
        jh.Stencil(np.full((3, 3), 1 / 9), (3, 4), forbidden=np.eye(3, 4, dtype=bool))
    ),
    "separable": lambda: on_operator(jh.SeparableStencil([np.full(3, 1 / 3)] * 2, (3, 4))),
    "kronecker": lambda: on_operator(jh.Kronecker(MOVES, MOVES)),
}
