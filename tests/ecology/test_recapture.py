import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import jaxhmm as jh
from jaxhmm import ecology
from jaxhmm.ecology import CormackJollySeber, Multievent, Multistate
from jaxhmm.models import patterns


def strings(table):
    return table.filter(regex=r"^y\d").astype(str).agg("".join, axis=1)


@pytest.fixture(scope="module")
def dipper(reference):
    table = reference.table("dipper")
    return table[["id", "sex"]].assign(ch=strings(table))


def death_times(history, survival, detection):
    """The joint probability of a history and of each last occasion alive, without a recursion."""
    first, last = history.index("1"), history.rindex("1")
    joint = np.zeros(len(history))
    for end in range(last, len(history)):
        chances = [{"1": p, "0": 1 - p, ".": 1}[x] for x, p in zip(history, detection, strict=True)]
        dies = 1 - survival[end] if end < len(history) - 1 else 1
        joint[end] = np.prod(survival[first:end]) * np.prod(chances[first + 1 : end + 1]) * dies
    return joint


def test_constant_rates_match_marked(reference, dipper):
    case = reference.case("dipper_phidot_pdot")
    given = CormackJollySeber(*case["estimates"]["phi"], *case["estimates"]["p"])
    assert given.log_likelihood(dipper) == pytest.approx(case["loglik"], abs=1e-6)
    fit = jh.fit(CormackJollySeber(), dipper, starts=1)
    assert fit.aic == pytest.approx(case["aic"], abs=1e-6)
    for ours, theirs in {"se": case["standard_errors"], **case["ci95"]}.items():
        assert fit.estimates()[ours].tolist() == pytest.approx(theirs["phi"] + theirs["p"], 1e-3)

    simulated = fit.simulate().observations
    first = dipper.ch.str.index("1")
    assert (np.argmax(simulated["ch"] == "1", 1) == first).all()
    assert np.isfinite(fit.score(simulated))
    errors = fit.bootstrap(60).estimates().se
    assert errors.tolist() == pytest.approx(fit.estimates().se.tolist(), rel=0.3)


def test_survival_by_sex_matches_marked(reference, dipper, tmp_path):
    case = reference.case("dipper_phisex_pdot")
    fit = jh.fit(CormackJollySeber("~ sex"), dipper, starts=1)
    assert fit.log_likelihood == pytest.approx(case["loglik"], abs=1e-6)
    (female, male), (p,) = case["logit_scale"]["estimates"].values()
    values = dict(zip(fit.model.coefficients, [female, male - female, p], strict=True))
    at_theirs = fit.model.with_coefficients(values).log_likelihood(dipper)
    assert at_theirs == pytest.approx(case["loglik"], abs=1e-6)
    rows = fit.estimates().loc[["survival | sex=Female", "survival | sex=Male"]]
    assert rows.estimate.tolist() == pytest.approx(case["estimates"]["phi"], abs=1e-4)
    assert rows.se.tolist() == pytest.approx(case["standard_errors"]["phi"], rel=1e-3)
    fit.save(tmp_path / "fit", include_data=True)
    assert ecology.time_of_death(jh.load(tmp_path / "fit")).equals(ecology.time_of_death(fit))


def test_rates_by_time_match_marked_but_the_last_are_confounded(reference, dipper):
    case = reference.case("dipper_phit_pt")
    fit = jh.fit(CormackJollySeber("~ time", "~ time", first_time=1981), dipper, starts=1)
    assert fit.aic == pytest.approx(case["aic"], abs=1e-6)
    theirs = [
        np.r_[x[0], np.subtract(x[1:], x[0])] for x in case["logit_scale"]["estimates"].values()
    ]
    values = dict(zip(fit.model.coefficients, np.concatenate(theirs), strict=True))
    at_theirs = fit.model.with_coefficients(values).log_likelihood(dipper)
    assert at_theirs == pytest.approx(case["loglik"], abs=1e-6)
    table = fit.estimates().filter(like="|", axis=0)
    assert table.se[:5].tolist() == pytest.approx(case["standard_errors"]["phi"][:5], rel=1e-2)
    unknown = ["survival | time=1986", "detection | time=1987"]
    assert table.index[table.note == "not identifiable"].tolist() == unknown


def test_every_kind_of_covariate_with_uneven_intervals_losses_and_gaps(rng):
    histories = ["10110", "01.01", "11000", "00101", "10100", "0001.", "00001"]
    freq, intervals = np.array([2, 1, 3, -2, -1, 1, 1]), np.array([0.5, 1, 2, 1])
    mass, size, flood = rng.normal(size=(7, 5)), rng.normal(size=7), np.array([0, 1, 1, 0, np.nan])
    table = pd.DataFrame({"ch": histories, "freq": freq, "size": size})
    table[["mass1", "mass1.5", "mass2.5", "mass4.5"]] = mass[:, :4]
    model = CormackJollySeber(
        "~ mass + flood",
        "~ size + Age + Cohort",
        first_survival=0.4,
        intervals=intervals,
        occasions={"flood": flood},
    )
    model = jh.initialize(model, table)
    b = rng.normal(size=7)
    model = model.with_coefficients(dict(zip(model.coefficients, b, strict=False)))

    times, total, deaths = np.r_[0, intervals.cumsum()], 0, np.zeros((7, 5))
    for i, history in enumerate(histories):
        first, end = history.index("1"), history.rindex("1") + 1 if freq[i] < 0 else 5
        survival = expit(b[0] + b[1] * mass[i] + b[2] * flood)
        survival[first] = 0.4
        detection = expit(
            b[3] + b[4] * size[i] + b[5] * (times - times[first]) + b[6] * times[first]
        )
        joint = death_times(history[:end], survival[:4] ** intervals, detection[:end])
        total += abs(freq[i]) * np.log(joint.sum())
        deaths[i, [*range(end - 1), -1]] = joint / joint.sum()
    assert model.log_likelihood(table) == pytest.approx(total)
    assert ecology.time_of_death(model, table).to_numpy() == pytest.approx(deaths)
    assert model.viterbi(table).states[4].tolist() == [0, 0, 0, -1, -1]


def test_levels_that_a_parameter_never_uses_get_no_coefficient():
    model = jh.initialize(CormackJollySeber("~ age", "~ age"), ["110", "101", "011"])
    slopes = [name for name in model.coefficients if ":" in name]
    assert slopes == ["survival: age[T.1]", "detection: age[T.2]"]


def test_a_large_design_of_factors_is_kept_as_codes(dipper, monkeypatch):
    model = CormackJollySeber("~ sex * time")
    plain = jh.initialize(model, dipper)
    plain = plain.with_coefficients(
        dict(zip(plain.coefficients, np.linspace(-1, 1, 13), strict=True))
    )
    expected = plain.log_likelihood(dipper)
    monkeypatch.setattr(patterns, "MOST_EXPANDED", 0)
    data = plain.prepare(dipper)
    assert {x.ndim for x in jax.tree.leaves(data.covariates)} == {1}
    assert plain.log_likelihood(data) == pytest.approx(expected)
    assert plain.covariates_in_use(data)["survival"][0].shape == (data.continues().sum(), 11)


def test_hidden_classes_are_a_mixture_and_are_recovered():
    truth = CormackJollySeber(
        jh.param([0.85, 0.85], tied=True), [0.2, 0.8], classes=2, class_probs=[0.6, 0.4]
    )
    each = [death_times("10110", np.full(4, 0.85), [p] * 5).sum() for p in (0.2, 0.8)]
    assert truth.log_likelihood(["10110"]) == pytest.approx(np.log(np.dot(each, [0.6, 0.4])))
    data = truth.simulate({"ch": ["10000000"], "freq": [4000]}).observations
    fit = jh.fit(CormackJollySeber(jh.param(tied=True), classes=2), data, starts=3)
    table = fit.estimates()
    assert (abs(table.estimate - [0.85, 0.85, 0.2, 0.8, 0.6, 0.4]) < 3.5 * table.se).all()


def test_arnason_schwarz_matches_marked(reference):
    case, table = reference.case("mstrata_arnason_schwarz"), reference.table("mstrata")
    data = {"ch": table.drop(columns="freq"), "freq": table.freq}
    given = Multistate("ABC", *case["estimates"].values())
    assert given.log_likelihood(data) == pytest.approx(case["loglik"], abs=1e-6)
    fit = jh.fit(Multistate("ABC"), data, starts=1)
    assert fit.aic == pytest.approx(case["aic"], abs=1e-6)
    rows = fit.estimates().loc[["survival[A]", "survival[B]", "survival[C]"]]
    errors = rows.se / (rows.estimate * (1 - rows.estimate))
    assert errors.tolist() == pytest.approx(case["link_scale"]["standard_errors"]["survival"], 1e-3)
    again = jh.initialize(fit.model, data).simulate(["0B00"] * 50).observations["ch"]
    assert all(history.startswith("0B") for history in again)
    assert len(set(again)) > 5


EVENTS = {"B": "breeder", "N": "skipper", "U": ["breeder", "skipper"]}
TRUTH = {
    "survival": [0.85, 0.7],
    "detection": [0.8, 0.4],
    "movement": [[0.7, 0.3], [0.5, 0.5]],
    "assignment": [[0.7, 0, 0.3], [0, 0.5, 0.5]],
    "first_state": [0.65, 0.35],
}


def test_multievent_equals_enumeration():
    survival, detection, movement, assignment, first = map(np.array, TRUTH.values())
    moves = np.block([[survival[:, None] * movement, 1 - survival[:, None]], [0, 0, 1]])
    records = np.block([[1 - detection[:, None], detection[:, None] * assignment], [1, 0, 0, 0]])
    total = sum(
        first[a] * assignment[a, 2] * moves[a, b] * records[b, 0] * moves[b, c] * records[c, 1]
        * moves[c, d] * records[d, 0]
        for a, b, c, d in itertools.product(range(2), *[range(3)] * 3)
    )  # fmt: skip
    assert Multievent(EVENTS, **TRUTH).log_likelihood(["0U0B0"]) == pytest.approx(np.log(total))


def test_multievent_is_recovered_and_starts_a_larger_model():
    data = Multievent(EVENTS, **TRUTH).simulate(["U00000", "0U0000"] * 1500).observations
    fit = jh.fit(Multievent(EVENTS), data, starts=1)
    table, truth = fit.estimates(), np.concatenate([np.ravel(x) for x in TRUTH.values()])
    assert (abs(table.estimate - truth[truth > 0]) < 3.5 * table.se).all()
    larger = jh.fit(Multievent(EVENTS, detection="~ time"), data, init=fit, starts=1)
    assert larger.history[0] == pytest.approx(fit.log_likelihood)
    assert larger.n_params == fit.n_params + 2 * 4


def test_groups_are_fitted_apart(dipper):
    fits = jh.fit_each(CormackJollySeber(), dipper, by="sex", starts=1)
    males = dipper[dipper.sex == "Male"]
    assert fits["Male"].log_likelihood == pytest.approx(fits["Male"].score(males))
    assert (fits["Male"].viterbi() == fits["Male"].viterbi(males)).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: CormackJollySeber(intervals=[1, 0]), "positive numbers"),
        (lambda: CormackJollySeber(intervals=[1]).prepare(["101"]), "3 occasions need 2 intervals"),
        (lambda: CormackJollySeber(occasions={"x": [1, 2]}).prepare(["101"]), "each of 3"),
        (lambda: CormackJollySeber(class_probs=[0.5, 0.5]), "needs classes"),
        (lambda: CormackJollySeber("~ age").prepare({"ch": ["11"], "age": [2]}), "Rename"),
        (
            lambda: CormackJollySeber("~ x").prepare({"ch": ["011", "110"], "x": [1, np.nan]}),
            "'x' is missing at row 1, occasion 1",
        ),
        (lambda: Multistate("A0"), "none '0'"),
        (lambda: Multievent(EVENTS, assignment=np.full((2, 3), 1 / 3)), "must be 0"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("name", ["released", "is_first"])
def test_the_model_hides_no_column_of_the_user_s(name):
    table = CormackJollySeber(f"~ {name}").read({"ch": ["110", "011"], name: [5.0, 7.0]}, {})
    assert table.cells(name).tolist() == [5, 5, 5, 7, 7]


def test_a_numbered_column_must_be_for_an_occasion():
    model = CormackJollySeber("~ mass", intervals=[2, 1, 1])
    by_time = {"ch": ["1101"]} | {f"mass{k}": [k] for k in (1, 3, 4, 5)}
    assert model.read(by_time, {}).cells("mass").tolist() == [1, 3, 4, 5]
    with pytest.raises(ValueError, match="'mass2' is for no occasion"):
        model.read({"ch": ["1101"]} | {f"mass{k}": [k] for k in (1, 2, 3, 4)}, {})
