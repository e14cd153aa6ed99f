"""One of two hosts of two devices each: `python -m tests.devices.host PORT ID` prints JSON."""

import json
import sys

import jax
import numpy as np

import jaxhmm as jh
from jaxhmm.fitting import search
from tests.devices.data import WITH_COVARIATE, tracks_of


def main(port, host):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, host, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    table, report = tracks_of(host), {}
    options = {"sequence": "id", "devices": jax.devices(), "starts": 2}

    search.SHORTEST_SCREENED, search.SUBSAMPLE, search.SUBSAMPLE_WINDOW = 256, 256, 64
    fit = jh.fit(WITH_COVARIATE, table, **options)
    report["fit"] = fit.converged, fit.n_observations, fit.log_likelihood
    report["coefficients"] = [float(x) for x in fit.model.coefficients.values()]
    try:
        jh.fit(jh.HMM(2, {"x": jh.Normal()}, transition="~ scale(z)"), table, **options)
    except ValueError as error:
        report["refusal"] = str(error)

    # One sequence, of which each host has half.
    mesh = jax.sharding.Mesh(jax.devices(), "time")
    own = np.random.default_rng(host).normal(size=(100, 2)).astype(np.float32)
    rows = jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("time")), own)
    value = jh.log_likelihood([0.5, 0.5], np.eye(2), rows, schedule=jh.Sharded(mesh))
    print(json.dumps(report | {"in time": float(value)}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
