import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxhmm as jh
from jaxhmm.ecology import CoOccurrence, LogLinearCoOccurrence, MultiSpeciesOccupancy
from tests.ecology.surveys import assert_matches_peer, assert_recovers, design, simulated

PAIR = ("fox", "hare")


def test_two_species_match_the_peer(reference):
    table = reference.table("mesocarnivores").eval("hdens_10 = hdens / 10")
    formulas = "~ hdens_10", "~ hdens_10", None, "~ trail", "~ trail"
    model = LogLinearCoOccurrence(("coyote", "redfox"), *formulas, season=None)

    def name_of(group, term):
        species, term = term.split()
        kind = {"f": "occupancy", "p": "detection"}[group]
        name = {"[coyote]": f"{kind}_a", "[redfox]": f"{kind}_b"}.get(species, "interaction")
        return name if term == "intercept" else f"{name}: {term}"

    assert_matches_peer(model, table, reference.case("mesocarnivores_two_species"), name_of)


def test_every_move_and_outcome_of_two_species_is_recovered():
    change = [
        [0.60, 0.20, 0.15, 0.05],
        [0.15, 0.50, 0.10, 0.25],
        [0.10, 0.20, 0.65, 0.05],
        [0.05, 0.30, 0.15, 0.50],
    ]
    truth = CoOccurrence(PAIR, [0.3, 0.2, 0.1, 0.4], change, 0.6, 0.5, [0.1, 0.4, 0.2, 0.3])
    table = simulated(truth, design(site=1000, year=4, visit=4))
    assert_allclose(table.query("state == 3")[list(PAIR)].mean(), [0.7, 0.5], atol=0.03)
    expected = {
        "colonisation[both]": 0.05,
        "colonisation[fox | no hare]": 0.2,
        "colonisation[hare | no fox]": 0.15,
        "colonisation[fox | hare]": 0.05,
        "colonisation[hare | fox]": 0.25,
        "extinction[both]": 0.05,
        "extinction[fox | no hare]": 0.15,
        "extinction[hare | no fox]": 0.1,
        "extinction[fox | hare]": 0.15,
        "extinction[hare | fox]": 0.3,
        "replacement[fox by hare]": 0.1,
        "replacement[hare by fox]": 0.2,
        "occupancy[fox]": 0.2,
        "detection_a": 0.6,
        "detection_both[fox]": 0.4,
        "mean_occupancy[hare, 0]": 0.5,
        "interaction_factor[0]": 0.4 / (0.6 * 0.5),
    }
    assert_recovers(jh.fit(CoOccurrence(PAIR), table, starts=1).estimates(), expected)


def test_formulas_go_by_the_names_of_the_moves(rng):
    table = design(site=5, year=2).assign(fox=0, hare=1, a=rng.random(10), b=rng.random(10))
    model = CoOccurrence(PAIR, change={"replacement": "~ a", "replacement[fox by hare]": "~ b"})
    slopes = {name for name in jh.initialize(model, table).coefficients if ":" in name}
    assert slopes == {"change[fox, hare]: b", "change[hare, fox]: a"}


def test_the_log_linear_form_is_the_general_one_with_products(rng):
    names = [f"{rate}_{own}" for rate in ("colonisation", "extinction") for own in "ab"]
    rates = dict(zip(names, [0.1, 0.2, 0.3, 0.4], strict=True))
    effects = {f"{'ba'[k % 2]}_on_{name}": rng.normal() for k, name in enumerate(names)}

    def chance(own, other, before, was_beside, after):
        name = f"{'extinction' if before else 'colonisation'}_{own}"
        changes = special.expit(
            special.logit(rates[name]) + was_beside * effects[f"{other}_on_{name}"]
        )
        return changes if before != after else 1 - changes

    states = [(0, 0), (1, 0), (0, 1), (1, 1)]
    change = [
        [chance("a", "b", a, b, x) * chance("b", "a", b, a, y) for x, y in states]
        for a, b in states
    ]
    first = special.softmax(np.log([0.7 * 0.4, 0.3 * 0.4, 0.7 * 0.6, 0.3 * 0.6 * np.e]))
    general = CoOccurrence(PAIR, first, change, 0.5, 0.2, [0.4, 0.4, 0.1, 0.1])
    log_linear = LogLinearCoOccurrence(PAIR, 0.3, 0.6, 1.0, 0.5, 0.2, **rates, **effects)
    table = design(site=20, year=3, visit=2)
    table = table.assign(**{name: rng.choice([0, 0, 1, np.nan], len(table)) for name in PAIR})
    assert_allclose(log_linear.log_likelihood(table), general.log_likelihood(table))
    only_fox = general.log_likelihood(
        {"site": 0 * np.arange(2), "year": [0, 1], "fox": [1, np.nan], "hare": [np.nan] * 2}
    )
    assert_allclose(only_fox, np.log(0.5 * (first[1] + first[3])))


def test_a_community_has_the_likelihood_that_enumeration_gives(rng):
    table = design(species=3, site=2, year=2, visit=2)
    y = rng.integers(2, size=(3, 2, 2, 2)) * np.array([1, 1, 0])[:, None, None, None]
    table = table.assign(detected=y.ravel(), forest=np.array([-1, 2])[table["site"]])
    gain, loss, detection, shares = [0.2, 0.4], [0.3, 0.1], [0.3, 0.7], [0.6, 0.4]
    model = MultiSpeciesOccupancy(2, "~ forest", gain, loss, detection, shares, 2.5, season="year")
    values = {"occupancy[0]": -1, "occupancy[1]": 0.5, "occupancy[0]: forest": 0.3}
    model = jh.initialize(model, table).with_coefficients(values)
    first = special.expit([[-1.3, -0.4], [0.5, 0.5]])

    def chance(history):
        total = 0
        for k, z in itertools.product(range(2), itertools.product([0, 1], repeat=4)):
            z = np.reshape(z, (2, 2))
            then = np.where(z[:, 0], 1 - loss[k], gain[k])
            states = stats.bernoulli.pmf(z, np.c_[first[k], then]).prod()
            total += (
                shares[k]
                * states
                * stats.bernoulli.pmf(history, z[..., None] * detection[k]).prod()
            )
        return total

    expected = special.binom(4.5, 2) * chance(y[0]) * chance(y[1]) * chance(y[2]) ** 2.5
    assert_allclose(model.log_likelihood(table.sample(frac=1, random_state=0)), np.log(expected))
    with pytest.raises(ValueError, match="Every species needs the same visits"):
        model.log_likelihood(table[:-1])
    with pytest.raises(ValueError, match="Every species needs the same visits"):
        model.log_likelihood(table.assign(forest=table["species"]))
