"""What users have saved opens in every later release. docs/saving.md says what to do if not."""

import json

import pytest
from numpy.testing import assert_allclose

import jaxhmm as jh
from jaxhmm.storage.classes import assemble, known_classes
from tests.storage import record


@pytest.mark.parametrize("name", record.FILES)
def test_the_recorded_files_give_the_recorded_results(name):
    fit, expected = jh.load(record.FOLDER / name), json.loads(record.EXPECTED.read_text())
    band, table = fit.predict("x.mean", expected["rows"]), fit.estimates()
    assert_allclose(band.estimate, expected["mean"], rtol=1e-10)
    assert_allclose(band.se, expected["se of the mean"], rtol=1e-6)
    assert_allclose([fit.score(expected["rows"]), fit.aic], [expected["score"], expected["aic"]])
    assert table["estimate"].to_dict() == pytest.approx(expected["estimates"])
    assert table["se"].to_dict() == pytest.approx(expected["errors"])
    if record.FILES[name]:
        assert "".join(map(str, fit.viterbi())) == expected["path"]


def test_the_classes_have_the_recorded_fields():
    recorded = json.loads(record.FIELDS.read_text())
    for name, fields in recorded.items():
        assemble(known_classes()[name], dict.fromkeys(fields))  # raises if a file would not load
    new = {
        name: fields
        for name, fields in record.saved_fields().items()
        if name not in recorded or set(fields) != set(recorded[name])
    }
    assert not new, "Run: python -m tests.storage.record"
