"""The hidden-process extensions, against enumeration, product chains and other packages."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, special, stats

import jaxhmm as jh
from tests import oracles

X = np.array([0.1, 2.2, 1.7, np.nan, -0.4, 0.9, 2.5])
MEANS = [0.0, 2.0, 1.0]


def densities(x, means):
    return np.nan_to_num(stats.norm.logpdf(np.asarray(x)[:, None], means))


def assert_matches_enumeration(model, prior, data=X, **options):
    """`prior` gives the probability of a path of the user's states."""
    n = model.n_states
    paths = np.array(list(itertools.product(range(n), repeat=len(X))))
    joint = np.array([prior(path) for path in paths])
    joint *= np.exp(densities(X, MEANS[:n])[np.arange(len(X)), paths].sum(1))
    visits, smoothed = np.eye(n)[paths], model.smooth(data, **options)
    assert_allclose(model.log_likelihood(data, **options), np.log(joint.sum()), rtol=1e-9)
    assert_allclose(smoothed.probs, np.einsum("p,pti->ti", joint / joint.sum(), visits), atol=1e-9)
    moves = np.einsum("p,pti,ptj->ij", joint / joint.sum(), visits[:, :-1], visits[:, 1:])
    assert_allclose(np.squeeze(smoothed.transition_counts), moves, atol=1e-9)
    assert_allclose(model.forward(data, **options).probs[-1], smoothed.probs[-1], atol=1e-9)
    return paths[np.argmax(joint)]


def works_after_the_fit(fit, tmp_path):
    """Under the model, the residuals of what it simulates are normal."""
    assert fit.converged
    assert fit.state_probs().shape[1] == fit.model.n_states
    assert set(fit.viterbi()) == set(fit.sample_states()) == set(range(fit.model.n_states))
    for _, residuals in fit.pseudo_residuals().items():
        assert stats.kstest(residuals.dropna(), "norm").pvalue > 0.001
    assert fit.check(replicates=40)["p"].median() > 0.2
    fit.save(tmp_path / "fit", include_data=True)
    assert_array_equal(jh.load(tmp_path / "fit").viterbi(), fit.viterbi())


def assert_recovers(fit, truth):
    table = fit.estimates().loc[list(truth)]
    assert (abs(table["estimate"] - list(truth.values())) < 3.5 * table["se"]).all(), table


# Semi-Markov

JUMPS = np.array([[0, 0.7, 0.3], [0.5, 0, 0.5], [0.1, 0.9, 0]])
HAZARDS = np.array([[0.1, 0.6], [0.5, 0.2], [0.9, 0.3]])


def free_dwell(state):
    first, later = HAZARDS[state]
    return stats.rv_discrete(
        values=(
            np.arange(200),
            np.r_[first, (1 - first) * stats.geom.pmf(np.arange(1, 200), later)],
        )
    )


@pytest.mark.parametrize(
    ("dwell", "distribution"),
    [
        (
            jh.NegativeBinomial([1, 3, 0.5], 2.0),
            lambda k: stats.nbinom(2, 2 / (2 + [1, 3, 0.5][k])),
        ),
        (HAZARDS, free_dwell),
    ],
)
def test_semi_markov_against_enumeration(dwell, distribution):
    masses = np.array([distribution(k).pmf(np.arange(7)) for k in range(3)])

    def prior(path):
        states, lengths = np.array([(k, len(list(run))) for k, run in itertools.groupby(path)]).T
        whole = masses[states[:-1], lengths[:-1] - 1].prod() * JUMPS[states[:-1], states[1:]].prod()
        return [0.2, 0.5, 0.3][path[0]] * whole * (1 - masses[states[-1], : lengths[-1] - 1].sum())

    model = jh.SemiMarkovHMM(3, jh.Normal(MEANS, 1), dwell, JUMPS, [0.2, 0.5, 0.3])
    assert_array_equal(model.viterbi(X).states, assert_matches_enumeration(model, prior))
    assert_allclose(model.mean_dwell, [1 + distribution(k).mean() for k in range(3)], rtol=1e-7)


def test_geometric_stays_with_covariates_are_a_markov_chain(rng):
    table = {"x": X, "z": rng.normal(size=7)}
    dwell = jh.Geometric(jh.param([0.3, 0.1], formula="~ z"))
    emissions = {"x": jh.Normal(MEANS[:2], 1)}
    model = jh.initialize(
        jh.SemiMarkovHMM(2, emissions, dwell, None, "stationary", longest=3), table
    )
    model = model.with_coefficients({"dwell.prob[0]: z": 1.0, "dwell.prob[1]: z": -0.5})
    a, b = special.expit(special.logit([0.3, 0.1]) + np.outer(table["z"], [1, -0.5])).T
    matrices = np.moveaxis([[1 - a, a], [b, 1 - b]], -1, 0)
    first = np.array([b[0], a[0]]) / (a[0] + b[0])
    exact = oracles.log_space(first, matrices[1:], densities(X, MEANS[:2]))
    assert_allclose(model.log_likelihood(table), exact.log_likelihood)
    assert_allclose(model.predict("stationary", table)[0], first)


def test_semi_markov_against_mhsmm(reference, tmp_path):
    table, case = reference.table("sim_hsmm"), reference.case("sim_hsmm_poisson")
    own = case["estimates"]
    emissions, dwell = {"x": jh.Normal(**own["streams"]["x"])}, jh.Poisson(own["sojourn"]["lambda"])
    peer = jh.SemiMarkovHMM(3, emissions, dwell, own["jump_matrix"], own["initial_at_t1"])
    smoothed = peer.smooth(table, sequence="series")
    assert_allclose(smoothed.log_likelihood.sum(), case["loglik"], rtol=0, atol=1e-6)
    assert_allclose(smoothed.probs, reference.decoded(case["case"]).filter(like="prob"), atol=1e-6)
    assert_allclose(
        peer.viterbi(table, sequence="series").log_prob.sum(), case["viterbi_log_joint"]
    )

    fit = jh.fit(jh.SemiMarkovHMM(3, {"x": jh.Normal()}), table, sequence="series")
    assert fit.n_params == case["n_parameters"]
    assert fit.log_likelihood > case["loglik"]  # the peer stops short of the maximum
    rates = fit.estimates().filter(like="dwell", axis=0)
    assert (abs(rates["estimate"] - own["sojourn"]["lambda"]) < rates["se"] / 4).all()
    works_after_the_fit(fit, tmp_path)


def test_the_default_length_grows_until_it_does_not_bias_the_fit(rng):
    lengths = 1 + rng.poisson([3, 36], (30, 2))
    states = np.repeat(np.tile([0, 1], 30), lengths.ravel())
    x = rng.normal(12 * np.r_[states, 0])
    fit = jh.fit(jh.SemiMarkovHMM(2, jh.Normal()), x, starts=1)
    assert (fit.converged, fit.model.longest) == (True, 64)
    table = fit.estimates().filter(like="dwell", axis=0)
    assert_allclose(table["estimate"], lengths.mean(0) - 1, rtol=1e-4)
    assert_allclose(table["se"], np.sqrt(table["estimate"] / 30), rtol=1e-3)


def test_the_default_length_also_covers_stays_that_outlast_the_sequences():
    short = jh.SemiMarkovHMM(2, jh.Normal([0, 3], 1), jh.Poisson(3), initial=[0.5, 0.5])
    short = short.with_coefficients({"dwell.rate[1]": np.log(36)})
    assert_allclose(short.enlarged(short.prepare([X, X])).mean_dwell, [4, 37], rtol=1e-4)


def test_semi_markov_with_covariates_on_jumps_and_stays(rng):
    table = {"x": np.zeros(4000), "z": np.sin(np.arange(4000) / 40)}
    dwell = jh.Poisson(jh.param([2, 3, 1], formula={1: "~ z"}))
    moves = jh.param(JUMPS, formula={(0, 2): "~ z"})
    model = jh.SemiMarkovHMM(3, {"x": jh.Normal([0, 4, 8], 1)}, dwell, moves, longest=10)
    slopes = {"dwell.rate[1]: z": 0.5, "transition[0, 2]: z": -1.0}
    table |= jh.initialize(model, table).with_coefficients(slopes).simulate(table).observations
    assert_recovers(jh.fit(model, table, starts=1), slopes | {"dwell.rate[2]": 0})


# Higher order


@pytest.mark.parametrize(("n", "order"), [(3, 2), (3, 3)])
def test_higher_order_against_enumeration(rng, n, order):
    moves, first = rng.dirichlet(np.ones(n), (n,) * order), rng.dirichlet(np.ones(n))

    def prior(path):
        history = np.r_[[path[0]] * (order - 1), path]
        windows = np.lib.stride_tricks.sliding_window_view(history, order + 1)
        return first[path[0]] * moves[*windows.T].prod()

    model = jh.HigherOrderHMM(n, jh.Normal(MEANS, 1), order, moves, first)
    assert_array_equal(model.viterbi(X).states, assert_matches_enumeration(model, prior))


def test_a_second_order_chain_is_recovered(tmp_path):
    moves = [[[0.9, 0.1], [0.1, 0.9]], [[0.7, 0.3], [0.6, 0.4]]]
    truth = jh.HigherOrderHMM(2, jh.Normal([0, 3], 1), 2, moves, "stationary")
    states, x = truth.simulate(3000)
    assert_allclose(np.mean(states), truth.initial[1], atol=0.04)
    fit = jh.fit(jh.HigherOrderHMM(2, jh.Normal(), initial="stationary"), x, starts=2)
    assert_recovers(fit, {"transition[0, 1, 1]": 0.9, "transition[1, 1, 1]": 0.4, "mean[1]": 3})
    works_after_the_fit(fit, tmp_path)
    assert_allclose(fit.relabel([1, 0]).model.transition, np.flip(fit.model.transition))


def test_many_histories_are_fitted_on_a_sparse_operator(rng):
    moves = rng.dirichlet([5] * 3, (3, 3, 3))
    states, x = jh.HigherOrderHMM(3, jh.Normal([0, 20, 40], 1), 3, moves, [1 / 3] * 3).simulate(
        2000
    )
    fit = jh.fit(jh.HigherOrderHMM(3, jh.Normal(), 3), x, starts=1)
    counts, history = np.zeros((3,) * 4), np.r_[[states[0]] * 2, states]
    np.add.at(counts, tuple(np.lib.stride_tricks.sliding_window_view(history, 4).T), 1)
    assert_allclose(fit.model.transition, counts / counts.sum(-1, keepdims=True), atol=1e-3)


def test_independent_chains_on_a_kronecker_operator_fit_as_each_alone():
    chains, moves = dict.fromkeys("ab", 5), 0.75 * np.eye(5) + 0.05
    truth = jh.HMM(5, jh.Normal(4.0 * np.arange(5), 1), moves, [0.2] * 5)
    table = {name: truth.simulate(500, seed=k).observations for k, name in enumerate(chains)}
    emissions = {name: {name: jh.Normal(4.0 * np.arange(5), 1)} for name in chains}
    fit = jh.fit(jh.CoupledHMM(chains, emissions, {}), table, starts=1)
    each = [jh.fit(truth, x, starts=1).log_likelihood for x in table.values()]
    assert fit.log_likelihood == pytest.approx(sum(each), abs=1e-3)


def test_free_and_negative_binomial_stays_are_fitted():
    dwell = jh.NegativeBinomial([2, 4], [3, 5])
    truth = jh.SemiMarkovHMM(2, jh.Normal([0, 20], 1), dwell, initial=[0.5, 0.5], longest=32)
    states, x = truth.simulate(2000)
    ends = np.flatnonzero(np.diff(states))
    stays = [np.diff(ends, prepend=-1)[states[ends] == state] for state in (0, 1)]

    fit = jh.fit(jh.SemiMarkovHMM(2, jh.Normal(), jh.NegativeBinomial(), longest=32), x, starts=1)
    assert_allclose(fit.model.dwell.mean, [own.mean() - 1 for own in stays], rtol=0.01)
    fit = jh.fit(jh.SemiMarkovHMM(2, jh.Normal(), "free", longest=3), x, starts=1)
    assert_allclose(fit.model.dwell[:, 0], [np.mean(own == 1) for own in stays], atol=0.01)


# Discrete random effects

GROUPS = np.array([[[0.95, 0.05], [0.1, 0.9]], [[0.4, 0.6], [0.7, 0.3]]])


def test_a_group_belongs_to_the_animal_while_the_chain_restarts_with_each_trip():
    firsts, shares = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([0.25, 0.75])
    table = pd.DataFrame({"x": X, "id": "a", "trip": [1, 1, 1, 1, 2, 2, 2]})

    def by_group(path):
        trips = path[:4], path[4:]
        each = [firsts[:, own[0]] * GROUPS[:, own[:-1], own[1:]].prod(1) for own in trips]
        return shares * np.prod(each, 0)

    arguments = 2, {"x": jh.Normal(MEANS[:2], 1)}, 2, GROUPS, firsts, shares
    model, options = jh.MixedHMM(*arguments, individual="id"), {"sequence": ["id", "trip"]}
    assert_matches_enumeration(model, lambda path: by_group(path).sum(), table, **options)
    both = pd.concat([table, table.assign(id="b", x=-X)]).sort_index(kind="stable")
    assert_allclose(model.smooth(both, **options).probs[::2], model.smooth(table, **options).probs)
    assert list(model.memberships(both, **options).index) == ["a", "b"]
    assert list(model.restarts(model.prepare(both, **options))) == [0, 4, 7, 11]
    with pytest.raises(ValueError, match="individual='id'"):
        jh.MixedHMM(*arguments).log_likelihood(table, **options)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_pilot_whales_against_momentuhmm(reference, count):
    case, table = reference.case(f"pilot_whales_mix{count}"), reference.table("pilot_whales")
    families = [jh.Weibull, jh.Gamma, jh.Gamma, jh.Beta, jh.VonMises, jh.Poisson] + [
        jh.Bernoulli
    ] * 5
    own = case["estimates"]
    pairs = zip(families, own["streams"].items(), strict=True)
    emissions = {name: family(*values.values()) for family, (name, values) in pairs}
    matrices = own.get("transition_matrices") or own["transition_matrix"]
    model = jh.MixedHMM(4, emissions, count, matrices, "stationary", own.get("weights", [1]))
    assert_allclose(model.log_likelihood(table, sequence="id"), case["loglik"], rtol=0, atol=1e-6)
    if count > 1:
        expected = pd.DataFrame(case["component_probabilities"]).T
        assert_allclose(
            model.memberships(table, sequence="id").loc[expected.index], expected, atol=1e-9
        )


# Hierarchical


def test_cod_against_momentuhmm(reference):
    case = reference.case("cod_hierarchical")
    coarse, fine = case["estimates"]["coarse"], case["estimates"]["fine"]
    table = reference.table("cod_vertical").merge(reference.table("cod_daily"), on="day")
    mean, sd, zero_mass = np.concatenate([list(own["vertical"].values()) for own in fine], 1)
    model = jh.HierarchicalHMM(
        3,
        3,
        "day",
        {"vertical": jh.ZeroInflated(jh.Gamma(mean, sd), zero_mass)},
        {"step": jh.Gamma(**coarse["step"]), "angle": jh.VonMises(**coarse["angle"])},
        coarse_transition=coarse["transition_matrix"],
        coarse_initial=coarse["initial_at_t1"],
        fine_transition="~ cosinor(slot, 144)",
        fine_initial=[own["initial_at_slot0"] for own in fine],
    )
    terms = {
        "intercept": "",
        "cos": ": cosinor(slot, 144)[cos]",
        "sin": ": cosinor(slot, 144)[sin]",
    }
    coefficients = {
        f"fine{k}.transition[{i}, {j}]{terms[term]}": logits[i][j] - logits[i][i]
        for k, own in enumerate(fine)
        for term, logits in own["transition_coefficients"].items()
        for i, j in itertools.permutations(range(3), 2)
    }
    model = jh.initialize(model, table).with_coefficients(coefficients)
    assert len(model.coefficients) == case["n_parameters"]
    assert_allclose(model.log_likelihood(table), case["loglik"], rtol=0, atol=1e-6)
    with pytest.raises(ValueError, match="'step' changes within a period, at row 1"):
        model.log_likelihood(table.assign(step=1.0 + table.index))
    with pytest.raises(ValueError, match="returns to an earlier value at row 1008"):
        model.log_likelihood(table.assign(day=table["day"] % 7))


# Coupled


@pytest.mark.parametrize("shape", [(2, 3), (3, 6)])
def test_coupled_and_factorial_chains_against_the_product_chain(rng, shape):
    (m, n), is_coupled = shape, shape == (2, 3)
    a, b = rng.dirichlet(np.ones(m), m), rng.dirichlet(np.ones(n), (m, n) if is_coupled else n)
    joint = np.einsum("ik,ijl->ijkl", a, np.broadcast_to(b, (m, n, n))).reshape(m * n, -1)
    own, both, table = rng.normal(size=n), rng.normal(size=m * n), {"x": X, "y": X[::-1]}
    model = jh.CoupledHMM(
        {"a": m, "b": n},
        {"b": {"x": jh.Normal(own, 1)}, ("a", "b"): {"y": jh.Normal(both, 1)}},
        depends={"b": "a"} if is_coupled else {},
        transition={"a": a, "b": b},
        initial="stationary",
    )
    logs = densities(X, np.tile(own, m)) + densities(X[::-1], both)
    exact = oracles.log_space(np.linalg.matrix_power(joint, 500)[0], joint, logs)
    assert_allclose(model.log_likelihood(table), exact.log_likelihood)
    marginals = model.marginals(model.smooth(table).probs)
    assert_allclose(marginals["b"], exact.smoothed.reshape(-1, m, n).sum(1))
    assert_allclose(model.viterbi(table).log_prob, exact.best)


def test_a_calf_that_follows_its_mother_is_recovered(tmp_path):
    follows = [[[0.95, 0.05], [0.6, 0.4]], [[0.3, 0.7], [0.1, 0.9]]]
    chains, depends = {"mother": 2, "calf": 2}, {"calf": "mother"}
    emissions = {"mother": {"x": jh.Normal([0, 3], 1)}, "calf": {"y": jh.Categorical(GROUPS[0])}}
    moves = {"mother": GROUPS[0], "calf": follows}
    table = (
        jh.CoupledHMM(chains, emissions, depends, moves, "stationary").simulate(3000).observations
    )
    emissions = {"mother": {"x": jh.Normal()}, "calf": {"y": jh.Categorical()}}
    fit = jh.fit(jh.CoupledHMM(chains, emissions, depends), table, starts=1)
    flipped = fit.model.emissions["y"].probs[0, 0] < 0.5
    assert_recovers(fit, {f"calf.transition(mother=1)[{int(flipped)}, {int(not flipped)}]": 0.7})
    works_after_the_fit(fit, tmp_path)


# Continuous time

RATES = np.array([[0, 0.5, 0.1], [0.3, 0, 0.4], [0, 0, 0]])


def generator(rates):
    return rates - np.diag(rates.sum(1))


def test_the_exponential_keeps_zeros_and_small_probabilities_over_any_gap():
    model, gaps = jh.ContinuousTimeHMM(3, jh.Normal(), generator(RATES)), [0, 1e-9, 0.7, 40, 900]
    expected = [linalg.expm(generator(RATES) * gap) for gap in gaps]
    assert_allclose(model.transition_over(gaps), expected, rtol=1e-10, atol=0)
    cycle = jh.ContinuousTimeHMM(2, jh.Normal(), [[0, 3], [1, 0]], "stationary")
    assert_allclose(cycle.transition_over(1e12), [cycle.initial] * 2)
    assert_allclose(cycle.initial, [0.25, 0.75])


def test_timestamps_and_covariates_on_the_rates(rng):
    hours, z = np.cumsum(rng.exponential(2, 7)), rng.normal(size=7)
    clock = pd.Timestamp("2020-03-28", tz="Europe/Oslo") + pd.to_timedelta(hours, "h")
    table = pd.DataFrame({"x": X, "z": z, "t": clock})[::-1]
    rates = jh.param(RATES, formula={(0, 1): "~ z"})
    model = jh.ContinuousTimeHMM(3, {"x": jh.Normal(MEANS, 1)}, rates, [0.5, 0.5, 0], unit="1h")
    model = jh.initialize(model, table, time="t").with_coefficients({"rates[0, 1]: z": 1.0})
    scales = np.exp(z[:, None, None] * (RATES == 0.5))
    pairs = zip(scales[1:], np.diff(hours), strict=True)
    matrices = [linalg.expm(generator(RATES * scale) * gap) for scale, gap in pairs]
    exact = oracles.log_space([0.5, 0.5, 0], matrices, densities(X, MEANS))
    assert_allclose(model.smooth(table, time="t").probs[::-1], exact.smoothed, atol=1e-9)
    with pytest.raises(ValueError, match="needs a table, and time="):
        model.log_likelihood(table)


@pytest.mark.parametrize("name", ["cav_markov", "cav_misclassification"])
def test_heart_transplants_against_msm(reference, name):
    case, table = reference.case(name), reference.table("cav")
    rates = np.array(case["estimates"]["intensity_matrix"])
    probs = np.array(case["estimates"].get("misclassification_matrix", np.eye(4)))
    options = {"sequence": "id", "time": "years"}

    def model(rates, probs):
        emissions = {"state": jh.Categorical(probs, labels=[1, 2, 3, 4])}
        return jh.ContinuousTimeHMM(4, emissions, rates, "observed", exact=3)

    at_peer = model(rates, probs).log_likelihood(table, **options)
    assert_allclose(at_peer, case["loglik"], rtol=0, atol=1e-6)
    rough = (probs > 0) + 9 * np.eye(4)
    fit = jh.fit(model(rates > 0, rough / rough.sum(1, keepdims=True)), table, starts=1, **options)
    assert fit.n_params == case["n_parameters"]
    assert_allclose(fit.log_likelihood, case["loglik"], rtol=0, atol=1e-4)
    errors = np.array(case["standard_errors"]["intensity_matrix"])[rates > 0]
    assert_allclose(fit.estimates()["se"].filter(like="rates"), errors, rtol=0.02)


def test_an_exactly_timed_death_is_a_density_whatever_rows_surround_it():
    seen = {"seen": jh.Categorical(np.eye(3), labels=["well", "ill", "dead"])}
    model = jh.ContinuousTimeHMM(3, seen, RATES, "observed", exact=2)
    table = {"t": [0, 3, 4, 6], "seen": ["well", None, "dead", "dead"]}
    density = linalg.expm(4 * generator(RATES))[0] @ RATES[:, 2]
    assert_allclose(model.log_likelihood(table, time="t"), np.log(density))
    assert model.log_likelihood({"t": [0, 1], "seen": ["dead"] * 2}, time="t") == 0


def test_observed_first_states_keep_their_numbers():
    emissions = {"x": jh.Normal([5, 0], 1), "seen": jh.Categorical(GROUPS[0])}
    model = jh.ContinuousTimeHMM(2, emissions, [[0, 0.2], [0.1, 0]], "observed")
    table, options = (
        {"id": np.arange(200) // 4, "t": np.arange(200)},
        {"sequence": "id", "time": "t"},
    )
    table |= model.simulate(table | {"seen": np.zeros(200)}, **options).observations
    fit = jh.fit(model, table, starts=1, **options)
    assert_allclose(fit.score(table), fit.log_likelihood)
    with pytest.raises(ValueError, match="can only be named"):
        fit.relabel([1, 0])
    with pytest.raises(ValueError, match="Pass the rows to simulate"):
        fit.simulate()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jh.CoupledHMM(dict.fromkeys("abc", 2), {}, {"c": ["b", "a"]}), "in order"),
        (lambda: jh.SemiMarkovHMM(2, jh.Normal(), transition=GROUPS[0]), "diagonal of transition"),
        (lambda: jh.SemiMarkovHMM(2, jh.Normal(), jh.Gamma()), "family of counts"),
        (lambda: jh.SemiMarkovHMM(2, jh.Normal(), "free"), "need longest"),
        (lambda: jh.ContinuousTimeHMM(2, jh.Normal(), GROUPS[0]), "diagonal of rates"),
        (lambda: jh.ContinuousTimeHMM(3, jh.Normal(), RATES, exact=1), "rates are all 0"),
        (lambda: jh.fit(jh.MixedHMM(2, jh.Normal()), X, method="em"), "MixedHMM cannot be fitted"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()
