"""The forms that observations arrive in."""

import re

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import jaxhmm as jh

EXPECTED = [3, np.nan, 5]
MODEL = jh.HMM(2, jh.Normal())


@pytest.mark.parametrize(
    "data",
    [
        [3, None, 5],
        (3, np.nan, 5),
        [[3], [np.nan], [5]],
        np.array(EXPECTED)[:, None],
        jnp.array(EXPECTED),
        np.ma.masked_equal([3, -1, 5], -1),
        [" 3 ", "nan", "5.0"],
        pd.Series(EXPECTED, index=[9, 8, 7]),
        pd.Series([3, None, 5], dtype="Int64"),
        pd.DataFrame({"count": pd.array([3, None, 5], "Int64")}),
    ],
)
def test_forms_of_one_sequence(data):
    sequences = MODEL.prepare(data)
    assert sequences.batch is None
    assert_array_equal(sequences.observations[0], EXPECTED)


def test_a_list_and_a_padded_array_hold_the_same():
    listed = MODEL.prepare([np.array([1, 2]), [], np.array([[3.0]])])
    padded = MODEL.prepare([[1, 2], [7, 7], [3, 7]], lengths=[2, 0, 1]).select(np.arange(3))
    for sequences in (listed, padded):
        assert_array_equal(sequences.observations[0], [1, 2, 3])
        assert_array_equal(sequences.lengths, [2, 0, 1])


@pytest.mark.parametrize(
    ("data", "lengths", "message"),
    [
        ([], None, "no rows"),
        (np.zeros((5, 3)), None, "shape [5, 3], but the emissions take one number a row"),
        ([np.zeros(2), np.zeros((5, 3))], None, "Sequence 1 has the shape [5, 3]"),
        (np.zeros((7, 1)), [3, 4], "np.split(data, np.cumsum(lengths)[:-1])"),
        (np.zeros(7), [3, 4], "as in hmmlearn"),
        ([[1, 2], [3]], [2, 1], "has its own lengths"),
        (np.zeros((2, 3)), [3, 4], "between 0 and T = 3"),
        (["1", "1,5"], None, "'1,5' at row 1"),
        (np.zeros(3, complex), None, "real numbers"),
        ("counts.csv", None, "not a str"),
        ([[1, 2], [], [np.inf]], None, "inf at sequence 2, row 0"),
        ([[1, 2], [np.inf, 7], [np.inf, 7]], [2, 0, 1], "inf at sequence 2, row 0"),
    ],
)
def test_refusals_name_the_cause(data, lengths, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        MODEL.prepare(data, lengths=lengths)
