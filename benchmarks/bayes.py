"""Effective draws a second: jh.sample_posterior against NumPyro's own enumerated HMM.

Both run NumPyro's NUTS in float64 on the same normal HMM, data and priors, from the same fit, with
a chain on each core. The enumerated model needs funsor.
"""

import argparse
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, init_to_value

import jaxhmm as jh

CHAINS = min(4, os.cpu_count() or 1)
CASES = ((2, 1_000), (3, 3_000))
NAMES = ("mean", "sd", "transition", "initial")

Draws = dict[str, np.ndarray]
"""By parameter, `[chains, draws, ...]`."""


def priors() -> tuple[Any, Any]:
    """Of the means and the sds. Rows of probabilities are uniform."""
    return dist.Normal(0.0, 10.0), dist.LogNormal(0.0, 1.0)


def enumerated(x: jax.Array, n: int) -> None:
    of_means, of_sds = priors()
    mean = numpyro.sample("mean", of_means.expand([n]).to_event(1))
    sd = numpyro.sample("sd", of_sds.expand([n]).to_event(1))
    transition = numpyro.sample("transition", dist.Dirichlet(jnp.ones((n, n))).to_event(1))
    initial = numpyro.sample("initial", dist.Dirichlet(jnp.ones(n)))
    rows = jnp.vstack([transition, initial])  # the chain comes from a state n of its own

    def step(before: jax.Array, observed: jax.Array) -> tuple[jax.Array, None]:
        state = numpyro.sample(
            "state", dist.Categorical(rows[before]), infer={"enumerate": "parallel"}
        )
        numpyro.sample("x", dist.Normal(mean[state], sd[state]), obs=observed)
        return state, None

    scan(step, n, x)


def values(model: Any) -> dict[str, Any]:
    own = model.emissions.mean, model.emissions.sd, model.transition, model.initial
    return dict(zip(NAMES, own, strict=True))


def with_jaxhmm(fit: jh.Fit, warmup: int, draws: int) -> Draws:
    posterior = jh.sample_posterior(fit, draws=draws, warmup=warmup, chains=CHAINS, progress=False)
    labelled = posterior.draws()
    return {
        name: np.stack([x for label, x in labelled.items() if label.startswith(name)], -1)
        for name in NAMES
    }


def with_numpyro(fit: jh.Fit, x: np.ndarray, warmup: int, draws: int) -> Draws:
    n = fit.model.n_states
    start = values(fit.model) | {"initial": np.full(n, 1 / n)}  # its estimate is on the boundary
    kernel = NUTS(
        lambda: enumerated(jnp.asarray(x), n),
        init_strategy=init_to_value(values=jax.device_put(start)),
    )
    sampler = MCMC(
        kernel, num_warmup=warmup, num_samples=draws, num_chains=CHAINS, progress_bar=False
    )
    sampler.run(jax.random.key(0))
    return jax.device_get(sampler.get_samples(group_by_chain=True))


class Measured(NamedTuple):
    seconds: float
    compiling: float
    """The part of them spent tracing and compiling."""
    ess: float
    """The least of all quantities."""
    draws: np.ndarray
    """`[draws, quantities]`"""

    @property
    def rates(self) -> np.ndarray:
        """With the compilation, and without."""
        return self.ess / np.array([self.seconds, self.seconds - self.compiling])


def measure(run: Callable[[], Draws]) -> Measured:
    spans = []

    def record(event: str, start: float, end: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start, end))

    jax.monitoring.register_event_time_span_listener(record)
    began = time.perf_counter()
    drawn = run()
    seconds, compiling, reached = time.perf_counter() - began, 0.0, 0.0
    for start, end in sorted(spans):  # they nest
        compiling += max(0, end - max(start, reached))
        reached = max(reached, end)
    flat = np.concatenate([drawn[x].reshape(*drawn[x].shape[:2], -1) for x in NAMES], -1)
    return Measured(seconds, compiling, effective_sample_size(flat).min(), np.concatenate(flat))


def compare(n: int, n_rows: int, warmup: int, draws: int) -> None:
    moves = 0.85 * np.eye(n) + 0.15 / n
    truth = jh.HMM(n, jh.Normal(2.0 * np.arange(n), 1.0), moves, np.full(n, 1 / n))
    x = truth.simulate(n_rows).observations
    of_means, of_sds = priors()
    model = jh.HMM(n, jh.Normal(jh.param(prior=of_means), jh.param(prior=of_sds)))
    fit = jh.fit(model, x, progress=False)
    ours = measure(lambda: with_jaxhmm(fit, warmup, draws))
    theirs = measure(lambda: with_numpyro(fit, x, warmup, draws))
    gap = np.abs((ours.draws.mean(0) - theirs.draws.mean(0)) / theirs.draws.std(0)).max()
    cells = [f"{n}", f"{n_rows:,}"]
    for own in (ours, theirs):
        cells += [
            f"{own.seconds:.1f} ({own.compiling:.1f})",
            "{:,.0f} ({:,.0f})".format(*own.rates),
        ]
    cells += ["{:.1f}× ({:.1f}×)".format(*ours.rates / theirs.rates), f"{gap:.2f}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--warmup", type=int, default=500)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--case", type=int, nargs=2, metavar=("STATES", "ROWS"))
    options = parser.parse_args()
    numpyro.set_host_device_count(CHAINS)  # NumPyro runs a chain on each device
    numpyro.enable_x64()
    print(
        f"{CHAINS} chains of {options.warmup} + {options.draws} draws. ESS is the least of all "
        "parameters. Times include the warm-up. In brackets are the seconds spent compiling, and "
        "the figures without them. The gap is the largest between the posterior means, in sds.\n\n"
        "| states | rows | jaxhmm s | ESS/s | NumPyro s | ESS/s | ratio | gap |\n"
        "|--:|--:|--:|--:|--:|--:|--:|--:|"
    )
    for n, n_rows in [options.case] if options.case else CASES:
        compare(n, n_rows, options.warmup, options.draws)


if __name__ == "__main__":
    main()
