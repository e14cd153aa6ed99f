"""One contender's side of one fitting job. Each imports only what it needs, as that is timed too.

python -m benchmarks.fitters JOB CONTENDER CARACARA.csv
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import measure
from benchmarks.cells import Cell, simulate

Figures = dict[str, Any]
MOST_ITERATIONS = 1000  # the peers' defaults, 10 and 50, can stop them short of the maximum
EM_TOLERANCE = 0.01  # hmmlearn's default


def timed(call: Callable[[], Any], warm: int = 0) -> tuple[Figures, Any]:
    """The first call's time and the process's peak so far, and the median of the warm calls."""
    times, figures = [], {}
    for _ in range(1 + warm):
        started = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - started)
        figures = figures or {"first": times[0], "peak": measure.megabytes("VmHWM")}
    return figures | ({"warm": statistics.median(times[1:])} if warm else {}), result


def ours(model: Callable[[Any], Any], data: Any, warm: int, **options: Any) -> Figures:
    import jaxhmm as jh

    figures, fit = timed(lambda: jh.fit(model(jh), data, progress=False, **options), warm)
    return figures | {"reached": fit.log_likelihood}


def sticky(n_states: int) -> np.ndarray:
    """A start for the peers. From their own random transitions they often miss the maximum."""
    return 0.8 * np.eye(n_states) + 0.2 / n_states


def hmmlearn_fit(x: np.ndarray, n_states: int, contender: str) -> float:
    from hmmlearn.hmm import GaussianHMM

    peer = GaussianHMM(n_states, n_iter=MOST_ITERATIONS, implementation="scaling", random_state=0)
    if contender != "hmmlearn-unaided":
        peer.init_params = "mc"
        peer.startprob_, peer.transmat_ = np.full(n_states, 1 / n_states), sticky(n_states)
    return peer.fit(x[:, None]).monitor_.history[-1]


def dynamax_fit(x: np.ndarray, warm: int) -> Figures:
    """Its own start and EM step. `fit_em` would compile anew in each call, and never stop early."""
    import jax
    from dynamax.hidden_markov_model import DiagonalGaussianHMM

    jax.config.update("jax_enable_x64", True)
    peer, rows = DiagonalGaussianHMM(4, 1), jax.numpy.asarray(x[:, None])

    @jax.jit
    def step(params: Any, state: Any, rows: Any, properties: Any) -> Any:
        counts, value = jax.vmap(lambda own: peer.e_step(params, own))(rows[None])
        return *peer.m_step(params, properties, counts, state), value.sum()

    def fit() -> float:
        params, properties = peer.initialize(
            jax.random.key(0),
            method="kmeans",
            emissions=rows,
            transition_matrix=jax.numpy.asarray(sticky(4)),
        )
        state, values = peer.initialize_m_step_state(params, properties), [-np.inf]
        while len(values) < 2 or (
            values[-1] - values[-2] > EM_TOLERANCE and len(values) < MOST_ITERATIONS
        ):
            params, state, value = step(params, state, rows, properties)
            values.append(float(value))
        return values[-1]

    figures, reached = timed(fit, warm)
    return figures | {"reached": reached}


def gaussian(n_rows: int, contender: str) -> Figures:
    x, warm = simulate(Cell("long", n_rows, 4)).x, int(n_rows <= 10**6)
    measure.forget_peak()
    if contender == "jaxhmm":
        return ours(lambda jh: jh.HMM(4, jh.Normal()), x, 3 * warm)
    if contender == "dynamax":
        return dynamax_fit(x, warm)
    figures, reached = timed(
        lambda: hmmlearn_fit(x, 4, contender), warm * (contender == "hmmlearn")
    )
    return figures | {"reached": reached}


def plain_optax(x: np.ndarray) -> Figures:
    """What someone would write without a library: a scaled forward scan, under `optax.lbfgs`."""
    import jax
    import jax.numpy as jnp
    import optax

    jax.config.update("jax_enable_x64", True)

    def cost(theta: Any) -> Any:
        mean, sd = jnp.exp(theta["mean"]), jnp.exp(theta["sd"])
        moves = jax.nn.softmax(jnp.where(jnp.eye(4), 0, theta["moves"]))
        first = jnp.linalg.solve((jnp.eye(4) - moves + 1).T, jnp.ones(4))
        densities = jax.scipy.stats.gamma.pdf(x[:, None], (mean / sd) ** 2, scale=sd**2 / mean)

        def step(predicted: Any, density: Any) -> Any:
            scale = predicted @ density
            return predicted * density / scale @ moves, scale

        return -jnp.log(jax.lax.scan(step, first, densities)[1]).sum()

    @jax.jit
    def fit(theta: Any) -> Any:
        solver, value_and_grad = optax.lbfgs(), optax.value_and_grad_from_state(cost)

        def advance(carry: Any) -> Any:
            theta, state, _ = carry
            value, gradient = value_and_grad(theta, state=state)
            updates, state = solver.update(
                gradient, state, theta, value=value, grad=gradient, value_fn=cost
            )
            return optax.apply_updates(theta, updates), state, optax.tree.norm(gradient)

        end = jax.lax.while_loop(
            lambda carry: carry[2] > 1e-2, advance, (theta, solver.init(theta), jnp.inf)
        )
        return -optax.tree.get(end[1], "value")

    means = np.log(np.quantile(x, [0.125, 0.375, 0.625, 0.875]))
    start = {"mean": means, "sd": means - 1, "moves": np.full((4, 4), -3.0)}
    figures, reached = timed(lambda: float(fit(start)))
    return figures | {"reached": reached}


def caracara(job: str, contender: str, path: str) -> Figures:
    x = np.genfromtxt(path, delimiter=",", names=True)["vdba"]

    def model(jh: Any) -> Any:
        return jh.HMM(4, jh.Gamma(), initial="stationary")

    if contender == "optax":
        return plain_optax(x)
    if contender == "jaxhmm":
        return ours(model, x, 0) if job == "caracara" else ours(model, x, 3, starts=100)
    import jaxhmm as jh

    def one_by_one() -> float:
        return max(jh.fit(model(jh), x, starts=1, seed=seed).log_likelihood for seed in range(100))

    figures, reached = timed(one_by_one, 1)
    return figures | {"reached": reached}


def each(contender: str) -> Figures:
    data = list(simulate(Cell("batch", 1000, 3, batch=1000)).x)
    if contender != "jaxhmm":
        hmmlearn_fit(data[0], 3, contender)
        figures, reached = timed(lambda: [hmmlearn_fit(x, 3, contender) for x in data])
        return figures | {"warm": figures["first"], "reached": reached}
    import jaxhmm as jh

    figures, table = timed(
        lambda: jh.fit_each(jh.HMM(3, jh.Normal()), data, progress=False).table, 1
    )
    return figures | {"reached": list(table["log_likelihood"])}


def streams() -> Figures:
    """Memory beyond the data's own, for 3 million rows of 15 streams."""
    import jaxhmm as jh

    rng, states = np.random.default_rng(0), np.arange(3 * 10**6) // 50 % 2
    data = {f"x{k}": rng.normal(states) for k in range(15)}
    model = jh.HMM(2, dict.fromkeys(data, jh.Normal()))
    figures, (_, peak) = timed(
        lambda: measure.with_peak(lambda: jh.fit(model, data, progress=False))
    )
    return {"first": figures["first"], "data": 15 * states.nbytes / 2**20, "peak beyond": peak}


def lengths() -> Figures:
    """How often a length within 10 % of the last one has its compilation."""
    from jaxhmm.fitting.datasets import bucket

    rng = np.random.default_rng(0)
    firsts = 10 ** rng.uniform(2, 7, 10_000)
    seconds = firsts * rng.uniform(0.9, 1.1, len(firsts))
    return {
        "share": np.mean([bucket(a) == bucket(b) for a, b in zip(firsts, seconds, strict=True)])
    }


def main(job: str, contender: str, path: str) -> Figures:
    if job.endswith("million"):
        return gaussian(10**6 if job == "million" else 10**7, contender)
    if job.startswith("caracara"):
        return caracara(job, contender, path)
    if job in ("covariates", "families"):
        from benchmarks import language

        return language.covariates(contender) if job == "covariates" else language.families()
    return each(contender) if job == "each" else {"streams": streams, "lengths": lengths}[job]()


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
