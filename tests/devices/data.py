"""Two well separated states, for tests in several processes."""

import numpy as np

import jaxhmm as jh
from tests import oracles

MODEL = jh.HMM(2, jh.Normal(), initial="stationary")
WITH_COVARIATE = jh.HMM(2, {"x": jh.Normal()}, transition="~ z", initial="stationary")


def observations(rng, n_rows):
    return 3 * oracles.simulate_states(rng, [[0.9, 0.1], [0.2, 0.8]], n_rows) + rng.normal(
        size=n_rows
    )


def tracks(rng, lengths):
    ids = np.repeat(np.arange(len(lengths)), lengths)
    return {"id": ids, "x": observations(rng, len(ids)), "z": rng.normal(size=len(ids))}


def tracks_of(host):
    """The hosts differ in their number of sequences and in the scale of their covariate."""
    table = tracks(np.random.default_rng(host), [[300], [40, 500, 1, 70, 90]][host])
    return table | {"id": table["id"] + 10 * host, "z": table["z"] * (1 + host)}
