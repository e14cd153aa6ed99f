"""The manual's examples recover what they simulate."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from tests.test_docs_and_examples import PAGES


@pytest.fixture(scope="module")
def page():
    namespace = {}
    exec("\n".join(PAGES["ecology-ecosystems.md"]), namespace)
    return namespace


def test_the_time_of_a_shift_has_the_posterior_that_enumeration_gives(page):
    model, x = page["regimes"].model, page["chlorophyll"]
    before, after = stats.norm(model.emissions.mean, model.emissions.sd).logpdf(x[:, None]).T
    stay, leave = np.log(model.transition[0])
    logs = [
        before[:t].sum() + after[t:].sum() + (t - 1) * stay + leave * (t < len(x))
        for t in range(1, len(x) + 1)
    ]
    assert_allclose(page["shift"][1:], special.softmax(logs)[:-1], atol=1e-9)
    assert page["shift"][58:63].sum() > 0.95


def test_dna_is_told_from_contamination(page):
    assert_allclose(page["dna"].model.emissions.prob, [0.02, 0.45], rtol=0.1, atol=0.01)
    assert np.mean(page["dna"].viterbi() == page["has_dna"]) > 0.95


def test_attraction_to_the_centre_is_recovered(page):
    assert_allclose(page["group"].model.emissions["angle"].concentration, [3, 8], rtol=0.25)
    assert np.mean(page["group"].viterbi() == page["follows"]) > 0.85


def test_a_sequence_is_segmented_by_its_composition(page):
    assert_allclose(np.sort(page["gc_content"]), [0.3, 0.7], atol=0.03)
    decoded = page["mosaic"].viterbi() == page["gc_content"].argmax()
    assert np.mean(decoded == page["is_gc_rich"]) > 0.85
