"""What covariates and costly families add to a gradient, on a million rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxhmm as jh
from benchmarks import measure
from benchmarks.cells import Cell, simulate
from benchmarks.fitters import Figures, timed
from jaxhmm.fitting.problem import Problem, Settings, read
from jaxhmm.optimizers.objective import evaluate

N_ROWS, N_STATES = 10**6, 3


def track() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    states = np.round(simulate(Cell("long", N_ROWS, N_STATES)).x / 2).clip(0, N_STATES - 1)
    states = pd.Series(states).rolling(9, min_periods=1).median().to_numpy()
    temp, hour = rng.normal(size=N_ROWS), np.arange(N_ROWS) % 24
    depth, step = rng.normal(3 * states + 0.5 * temp), rng.gamma(3, 1 + 2 * states)
    return pd.DataFrame({"depth": depth, "step": step, "temp": temp, "hour": hour})


def _through_dynamax(theta: Any, columns: Any) -> Any:
    from dynamax.hidden_markov_model import hmm_filter

    depth, step, temp, design = columns
    logs = jax.scipy.stats.norm.logpdf(
        depth[:, None], theta["mean"] + temp[:, None] * theta["slope"], jnp.exp(theta["sd"])
    )
    mean, sd = jnp.exp(theta["step"])
    logs += jax.scipy.stats.gamma.logpdf(step[:, None], (mean / sd) ** 2, scale=sd**2 / mean)
    logits = (design @ theta["moves"].reshape(len(theta["moves"]), -1)).reshape(
        -1, N_STATES, N_STATES
    )
    return hmm_filter(
        jax.nn.softmax(theta["initial"]), jax.nn.softmax(logits), logs
    ).marginal_loglik


def covariates(contender: str) -> Figures:
    """A normal stream whose mean has a covariate, a gamma stream, and three on the transitions."""
    jax.config.update("jax_enable_x64", True)
    table, families = track(), {"depth": jh.Normal("~ temp"), "step": jh.Gamma()}
    blank = jh.HMM(N_STATES, families, "~ temp + cosinor(hour, 24)")
    model = jh.initialize(blank, table)
    if contender == "jaxhmm":
        preparing, data = timed(lambda: model.prepare(table), 3)
        function, arguments = jh.HMM.log_likelihood, (model, data)
        fitting = timed(lambda: jh.fit(blank, table, progress=False), 1)[0]
        others = {
            "preparing": preparing["warm"],
            "fit": fitting["warm"],
            "first fit": fitting["first"],
        }
    else:
        depth, step = (own.parameters for own in model.emissions.values())
        angle, moves = 2 * np.pi * table["hour"] / 24, model.parameters["transition"]
        theta = {
            "mean": depth["mean"].eta,
            "slope": depth["mean"].effects[0].weights()[0],
            "sd": depth["sd"].eta,
            "step": np.stack([step["mean"].eta, step["sd"].eta]),
            "moves": np.concatenate([moves.eta[None], moves.effects[0].weights()]),
            "initial": model.parameters["initial"].eta,
        }
        design = np.c_[np.ones(N_ROWS), table["temp"], np.cos(angle), np.sin(angle)][1:]
        columns = (*(table[name].to_numpy() for name in ("depth", "step", "temp")), design)
        function, arguments, others = _through_dynamax, (theta, columns), {}
    gradient, arguments = jax.jit(jax.value_and_grad(function)), jax.device_put(arguments)
    figures, (value, _) = timed(lambda: jax.block_until_ready(gradient(*arguments)), 5)
    return {"gradient": figures["warm"], "reached": float(value)} | others


def families() -> Figures:
    """A fit's evaluation with 4 states, as a multiple of a Gaussian model's."""
    jax.config.update("jax_enable_x64", True)
    x = simulate(Cell("long", N_ROWS, 4)).x
    cases = {
        "Normal": (jh.Normal(), x),
        "Gamma": (jh.Gamma(), np.exp(x / 3)),
        "VonMises": (jh.VonMises(), x / 2 - 1.5),
        "Poisson": (jh.Poisson(), np.round(np.abs(x + 3) ** 2)),
    }
    calls = {}
    for name, (family, data) in cases.items():
        model = jh.HMM(4, family)
        problem = Problem.of(model, read(model, data, {}), Settings(starts=1))
        objective = jax.device_put(problem.objective)
        calls[name] = functools.partial(evaluate, objective, problem.starts[0, 0])
    seconds = {name: own["seconds"] for name, own in measure.race(calls)[0].items()}
    return {"Normal's time": seconds["Normal"]} | {
        name: seconds[name] / seconds["Normal"] for name in list(cases)[1:]
    }
