"""One network as the emission model and another as the transition model, in your own optax loop.

Each state's observations follow a curve of their own, and a cue makes a switch likelier. The
sequences are ragged, padded with NaN, and in float32.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxhmm as jh

N_SEQUENCES, N_STEPS, NOISE = 64, 50, 0.3


def curves(u: np.ndarray) -> np.ndarray:
    return np.stack([np.sin(2 * u) - 1, u**2 + 0.5], -1)


def switching(cue: np.ndarray) -> np.ndarray:
    return 0.03 + 0.6 * np.exp(-4 * cue**2)


def simulate() -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    rng, shape = np.random.default_rng(0), (N_SEQUENCES, N_STEPS)
    u, cue = rng.uniform(-1.5, 1.5, shape), rng.uniform(-2, 2, shape)
    switches = rng.random(shape) < switching(cue)
    states = (rng.integers(2, size=(N_SEQUENCES, 1)) + np.cumsum(switches, 1)) % 2
    y = rng.normal(np.take_along_axis(curves(u), states[..., None], -1)[..., 0], NOISE)
    lengths = rng.integers(N_STEPS // 2, N_STEPS + 1, N_SEQUENCES)
    is_real = np.arange(N_STEPS) < lengths[:, None]
    columns = {"y": y, "u": u, "cue": cue}
    return (
        {k: np.where(is_real, x, np.nan).astype(np.float32) for k, x in columns.items()},
        lengths,
        states,
    )


class Emissions(eqx.Module):
    """From a row `[y, u]` to the log-density of y, given u, in each state."""

    curve: eqx.nn.MLP
    levels: jax.Array
    log_sd: jax.Array

    def __call__(self, row: jax.Array) -> jax.Array:
        means = self.levels + self.curve(row[1:])
        return jax.scipy.stats.norm.logpdf(row[0], means, jnp.exp(self.log_sd))


def main() -> None:
    data, lengths, states = simulate()
    first, second = jax.random.split(jax.random.key(0))
    emissions = Emissions(
        eqx.nn.MLP(1, 2, 16, 2, jax.nn.tanh, key=first), jnp.array([-1.0, 1.0]), jnp.zeros(2)
    )
    moves = eqx.nn.MLP(
        1, 4, 16, 2, jax.nn.tanh, key=second
    )  # its outputs are Γ's logits, row by row
    model = jh.HMM(
        n_states=2,
        emissions=jh.LogDensity(emissions, columns=["y", "u"]),
        transition=jh.network(moves, inputs=["cue"]),
        initial=jh.fixed([0.5, 0.5]),
    )
    free, frozen = jh.partition(model)
    optimiser = optax.adam(0.02)

    @jax.jit
    def step(free: Any, state: Any, data: Any, lengths: Any) -> Any:
        def loss(free: Any) -> jax.Array:
            return (
                -eqx.combine(free, frozen).log_likelihood(data, lengths=lengths).sum()
                / lengths.sum()
            )

        value, gradient = jax.value_and_grad(loss)(free)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(free, updates), state, value

    state, losses = optimiser.init(free), []
    for _ in range(300):
        free, state, loss = step(free, state, data, lengths)
        losses.append(loss)

    leave = switching(data["cue"][:, 1:, None, None])
    logs = jax.scipy.stats.norm.logpdf(data["y"][..., None], curves(data["u"]), NOISE)
    truth = jh.log_likelihood(
        [0.5, 0.5], np.where(np.eye(2), 1 - leave, leave), logs, lengths=lengths
    )
    decoded = eqx.combine(free, frozen).viterbi(data, lengths=lengths).states
    print(f"Trained in {losses[-1].dtype}.")
    print(f"Log-likelihood per row at first: {-losses[0]:.3f}")
    print(f"Log-likelihood per row after training: {-losses[-1]:.3f}")
    print(f"Log-likelihood per row of the true model: {truth.sum() / lengths.sum():.3f}")
    print(f"States decoded right: {np.mean((decoded == states)[decoded >= 0]):.1%}")


if __name__ == "__main__":
    main()
