"""What the tests of surveys share."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import jaxhmm as jh


def design(**sizes):
    """A row for each combination."""
    index = pd.MultiIndex.from_product(map(range, sizes.values()), names=list(sizes))
    return index.to_frame(index=False)


def simulated(model, table, seed=0):
    states, columns = model.simulate(table, seed=seed)
    return table.assign(state=states, **columns)


def assert_recovers(estimates, truth):
    """Within 3.5 standard errors, which are themselves small enough to tell."""
    own, truth = estimates.loc[list(truth)], np.array(list(truth.values()))
    assert (abs(own["estimate"] - truth) < 3.5 * own["se"]).all(), own.assign(truth=truth)
    assert (own["se"] < 0.1 + 0.25 * abs(truth)).all(), own


def assert_matches_peer(model, table, case, name_of, with_errors=True, **options):
    """At the peer's coefficients, at our own maximum, and in the standard errors there."""

    def named(part):
        groups = case[part]["coefficients"].items()
        return {name_of(group, term): x for group, own in groups for term, x in own.items()}

    fit = jh.fit(model, table, starts=1, **options)
    coefficients, errors = named("estimates"), named("standard_errors")
    assert set(coefficients) == set(fit.model.coefficients)
    peer = fit.model.with_coefficients(coefficients)
    assert_allclose(peer.log_likelihood(table, **options), case["loglik"], rtol=0, atol=1e-6)
    assert fit.converged
    assert fit.n_params == case["n_parameters"]
    maximum = case.get("unpenalised_maximum", case)["loglik"]
    assert_allclose(fit.log_likelihood, maximum, rtol=0, atol=1e-5)

    for name, error in errors.items() if with_errors else ():
        own = fit.model.parameters[name.partition(":")[0]]
        link = own.link.name if not own.effects else "identity"
        value, se = fit.estimates().loc[name, ["estimate", "se"]]
        slope = {"identity": 1, "log": value, "logit": value * (1 - value)}[link]
        assert_allclose(se / slope, error, rtol=0.01, err_msg=name)
    return fit, peer


def renaming(**names):
    def name_of(group, term):
        return names[group] + ("" if term == "intercept" else f": {names.get(term, term)}")

    return name_of
