import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.special import gammaln

import jaxhmm as jh
from jaxhmm.ecology import Joint, JollySeber
from jaxhmm.fitting.results.fingerprint import are_same, fingerprint


@pytest.fixture(scope="module")
def dipper(reference):
    return reference.table("dipper").filter(regex=r"^y\d").to_numpy()


@pytest.mark.parametrize(("name", "entry"), [("entrydot", None), ("entryt", "~ 0 + time")])
def test_popan_matches_marked(reference, dipper, name, entry):
    case = reference.case(f"dipper_popan_{name}")
    fit = jh.fit(JollySeber(entry=entry), dipper, starts=1)
    assert fit.aic == pytest.approx(case["aic"], abs=1e-6)
    theirs, errors = (np.hstack(list(x.values())) for x in case["link_scale"].values())
    values = dict(zip(fit.model.coefficients, theirs, strict=True))
    at_theirs = fit.model.with_coefficients(values).log_likelihood(dipper)
    assert at_theirs == pytest.approx(case["loglik"], abs=1e-6)

    table, estimates = fit.estimates(), case["estimates"]
    size = table.loc["superpopulation"]
    assert size.estimate == pytest.approx(estimates["superpopulation"], rel=1e-4)
    assert size.se == pytest.approx(errors[-1] * estimates["f0"], rel=1e-2)
    entries = estimates["superpopulation"] * np.array(estimates["entry"])
    alive = list(itertools.accumulate(entries, lambda n, born: n * estimates["phi"] + born))
    assert table.estimate.filter(like="births").tolist() == pytest.approx(entries[1:], rel=1e-3)
    assert table.estimate.filter(like="abundance").tolist() == pytest.approx(alive, rel=1e-3)


def probability(history, survival, detection, entry):
    """Summed over the first and the last occasion alive."""
    total = 0
    for first, last in itertools.combinations_with_replacement(range(len(entry)), 2):
        p = [detection if first <= t <= last else 0 for t in range(len(history))]
        chances = [{"1": x, "0": 1 - x, ".": 1}[y] for x, y in zip(p, history, strict=True)]
        dies = 1 - survival[last] if last < len(survival) else 1
        total += entry[first] * np.prod(survival[first:last]) * dies * np.prod(chances)
    return total


def test_groups_losses_and_a_missed_occasion_equal_enumeration():
    data = pd.DataFrame(
        {
            "ch": ["1.10", "0.11", "1.00", "0.10", "0.01"],
            "freq": [3, 2, -1, 4, 2],
            "sex": [*"FFFMM"],
        }
    )
    model = JollySeber(0.8, "~ sex", 0.5, [2.5, 4.0], intervals=[1, 2, 0.5])
    model = jh.initialize(model, data).with_coefficients({"detection: sex[T.M]": np.log(3)})
    survival, entry = 0.8 ** np.array([1, 2, 0.5]), [0.4, 0.2, 0.2, 0.2]
    females = {"1.10": 3, "0.11": 2, "1": 1, "0.00": 2.5}, 0.5, [4, 2]
    males = {"0.10": 4, "0.01": 2, "0.00": 4.0}, 0.75, [4, 2]
    total = 0
    for counts, p, first_caught in females, males:
        total += sum(n * np.log(probability(x, survival, p, entry)) for x, n in counts.items())
        total += (
            gammaln(sum(counts.values()) + 1)
            - gammaln(np.add([counts["0.00"], *first_caught], 1)).sum()
        )
    assert model.log_likelihood(data) == pytest.approx(total)
    alive = model.derived(model.prepare(data))[-1]
    assert alive.labels[1] == "abundance | sex=F, time=2"
    assert np.exp(alive.values[1]) == pytest.approx((8.5 * 0.4 - 1) * 0.8 + 8.5 * 0.2)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (JollySeber("~ mass"), {"ch": ["10", "11"], "mass": [1.2, 3.0]}, "never seen"),
        (JollySeber(), ["1.1", "101"], "missed for all or for none"),
    ],
)
def test_what_the_unseen_lack_is_refused(model, data, message):
    with pytest.raises(ValueError, match=message):
        model.prepare(data)


@pytest.mark.parametrize("is_joint", [False, True])
def test_other_groups_are_other_data(is_joint):
    animals = {"ch": ["110", "101", "011", "010"], "sex": [*"FFMM"], "ring": [*"abab"]}

    def of(**formulas):
        model, data = JollySeber(**formulas), animals
        if is_joint:
            model, data = Joint({"marks": model}), {"marks": data}
        return fingerprint(*model.encode(model.read(data, {})))

    assert are_same(of(survival="~ sex"), of(unseen="~ sex"))
    assert not are_same(of(survival="~ sex"), of())
    assert not are_same(of(survival="~ sex"), of(survival="~ ring"))
