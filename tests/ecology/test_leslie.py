import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, logit

import jaxhmm as jh
from jaxhmm.ecology import CormackJollySeber, Joint, JollySeber, Leslie

STAGES = ["young", "adult"]


def test_three_stages_equal_the_full_matrix():
    survival, fecundity, sizes = [0.5, 0.6, 0.8], [0.4, 1.1], [1.0, 0.7, 1.5]
    counts = {"a": [1, np.nan, 2], "c": [2, 1, 1], "frost": [1.0, -1.0, np.nan]}
    model = Leslie(
        [*"abc"],
        [0.5, jh.param(0.6, formula="~ frost"), 0.8],
        fecundity,
        sizes,
        {"a": 0.7, "c": 0.9},
        counted=["a", "c"],
        bounds=[3, 2, 4],
    )
    model = jh.initialize(model, counts).with_coefficients({"survival[b]: frost": -0.7})

    states = np.array(list(itertools.product(range(4), range(3), range(5))))
    (a, b, c), (young, middle, old), binomial = states.T[..., None], states.T, stats.binom.pmf

    def moves(frost):
        arrives = expit(logit(survival[1]) - 0.7 * frost)
        last = sum(binomial(k, b, arrives) * binomial(old - k, c, survival[2]) for k in range(3))
        births = stats.poisson.pmf(young, states[:, 1:] @ fecundity)
        return binomial(middle, a, survival[0]) * last * births

    seen = [
        np.nan_to_num(binomial(x, young, 0.7), nan=1) * binomial(y, old, 0.9)
        for x, y in zip(counts["a"], counts["c"], strict=True)
    ]
    first = stats.poisson.pmf(states, sizes).prod(1)
    joint = np.einsum("i,ij,jk->ijk", first * seen[0], moves(1) * seen[1], moves(-1) * seen[2])
    assert model.log_likelihood(counts) == pytest.approx(np.log(joint.sum()))
    assert model.abundance(counts)[0] == pytest.approx(joint.sum((1, 2)) @ states / joint.sum())
    best = states[list(np.unravel_index(joint.argmax(), joint.shape))]
    assert (model.numbers(model.viterbi(counts).states) == best).all()


def test_simulated_numbers_follow_the_matrix_whose_eigenvalue_is_the_growth_rate(x64):
    model = Leslie(STAGES, [0.4, 0.7], 0.9, [6, 9])
    matrix = np.array([[0.36, 0.63], [0.4, 0.7]])
    numbers, counts = model.simulate(4, replicates=4000)
    expected = np.linalg.matrix_power(matrix, 3) @ [6, 9]
    assert numbers[:, 3].mean(0) == pytest.approx(expected, rel=0.03)
    assert counts["adult"][:, 3].mean() == pytest.approx(expected[1], rel=0.03)
    assert np.exp(model.derived(None)[0].values) == pytest.approx(np.linalg.eigvals(matrix).max())


SHARED = {
    "marks.first_survival": "counts.survival[young]",
    "marks.survival": "counts.survival[adult]",
}


def test_a_bound_that_matters_is_raised_or_reported():
    counts, rates = {"adult": [2, 1]}, ([0.4, 0.7], 4.0, [9, 2])
    model = Joint({"herd": Leslie(STAGES, *rates, counted="adult")})
    model, data = model.encode(model.read({"herd": counts}, {}))
    assert "reach their bounds in [9, 9]" in model.doubt(data)
    assert model.enlarged(data).part("herd").bounds.largest[0] > 9
    held = Leslie(STAGES, *rates, counted="adult", bounds=9)
    held, data = held.encode(held.read(counts, {}))
    assert held.enlarged(data) is None


def test_a_shared_formula_has_one_design_and_can_be_bootstrapped(rng):
    animals = {"ch": ["1000"] * 300, "mass": rng.integers(3, size=300)}
    table = pd.DataFrame(CormackJollySeber(0.7, 0.6).simulate(animals).observations)
    model = CormackJollySeber("~ scale(mass)")
    joint = Joint(
        {"a": model, "b": model}, {"b.survival": "a.survival", "a.detection": "b.detection"}
    )
    fit = jh.fit(joint, {"a": table[:100], "b": table[100:]}, starts=1)
    assert fit.n_params == 3
    assert fit.log_likelihood == pytest.approx(fit.model.part("b").log_likelihood(table))
    replicates = fit.bootstrap(30).values()["b.detection"]
    assert replicates.mean() == pytest.approx(fit.model.part("a").detection, abs=0.03)
    assert 0.015 < replicates.std() < 0.06


def test_a_joint_likelihood_keeps_each_model_s_extra_term():
    series, histories = jh.HMM(1, jh.Normal(0.0, 1.0)), ["110", "011", "010"]
    population = JollySeber(0.7, 0.5, 0.4, 2.0)
    total = Joint({"x": series, "n": population}).log_likelihood({"x": [0.3, 1], "n": histories})
    assert total == pytest.approx(
        stats.norm.logpdf([0.3, 1]).sum() + population.log_likelihood(histories)
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Leslie(STAGES, fecundity={"young": 1.0}), "not for 'young'"),
        (lambda: Leslie(STAGES).prepare({"young": [1.5], "adult": [1]}), "1.5 at row 0"),
        (lambda: Leslie(STAGES).prepare({"young": [900], "adult": [900]}), "the limit is"),
        (lambda: Leslie(STAGES, bounds=3).prepare({"young": [4], "adult": [1]}), "bound 3"),
        (
            lambda: Joint(
                {"a": Leslie(STAGES), "b": CormackJollySeber("~ x")},
                {"b.survival": "a.survival[adult]"},
            ),
            "same shape, range and formula",
        ),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def encoded(model, data, **options):
    return model.encode(model.read(data, options))[0]


CENSUSES = pd.DataFrame({"year": range(2000, 2006), "young": 1, "adult": 2})


def test_censuses_keep_their_numbers_in_other_data():
    model = encoded(Leslie(STAGES, "~ Time"), CENSUSES[:4], time="year")
    assert model.read(CENSUSES[3:], {"time": "year"}).cells("Time").tolist() == [3, 4, 5]
    assert model.read(CENSUSES[3:], {}).cells("Time").tolist() == [3, 4, 5]
    with pytest.raises(ValueError, match="fitted without times"):
        encoded(Leslie(STAGES, "~ Time"), CENSUSES).read(CENSUSES, {"time": "year"})


def test_a_column_named_time_orders_the_censuses():
    counts = {"time": [2003, 2001, 2002], "young": [3, 1, 2], "adult": [1, 1, 1]}
    assert Leslie(STAGES).read(counts, {}).cells("young").tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="Pass interval="):
        Leslie(STAGES).read(counts | {"time": [2001, 2002, 2007]}, {})


def test_a_shared_trend_needs_one_origin():
    def joint(first_time, censuses=CENSUSES):
        models = {
            "counts": Leslie(STAGES, {"adult": "~ Time"}),
            "marks": CormackJollySeber("~ Time", first_time=first_time),
        }
        model = Joint(models, {"marks.survival": "counts.survival[adult]"})
        return encoded(model, {"counts": censuses, "marks": ["110"]}, time={"counts": "year"})

    assert joint(2000).part("counts").first_time == 2000
    with pytest.raises(ValueError, match="count time from 2003 and from 2000"):
        joint(2003)
    with pytest.raises(ValueError, match="in steps of 1 and of 2"):
        joint(2000, CENSUSES[::2])


def test_a_model_that_has_seen_no_data_raises_its_first_bounds():
    rates, counts = (STAGES, [0.4, 0.65], 0.85, [12, 14]), {"young": [1, 2], "adult": [2, 3]}
    expected = Leslie(*rates, bounds=40).log_likelihood(counts)
    assert Leslie(*rates).log_likelihood(counts) == pytest.approx(expected, abs=1e-4)


def test_chosen_bounds_are_raised_for_larger_counts():
    rates = STAGES, [0.4, 0.65], 0.85, [6, 8], 0.5
    model = encoded(Leslie(*rates), {"young": [1, 2, 1], "adult": [2, 2, 3]})
    larger = {"young": [6, 8, 9], "adult": [8, 10, 12]}
    expected = Leslie(*rates, bounds=60).log_likelihood(larger)
    assert model.log_likelihood(larger) == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ValueError, match="These data need the bounds"):
        model.viterbi(larger)
    with pytest.raises(ValueError, match="the limit is"):
        model.log_likelihood({"young": [900], "adult": [900]})
