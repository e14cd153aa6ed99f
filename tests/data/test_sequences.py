"""The forms that observations arrive in."""

import re

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from jaxhmm.data import read_sequences

EXPECTED = [3, np.nan, 5]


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
    sequences = read_sequences(data)
    assert sequences.batch is None
    assert_array_equal(sequences.values, EXPECTED)


def test_a_list_and_a_padded_array_hold_the_same():
    listed = read_sequences([np.array([1, 2]), [], np.array([[3.0]])])
    padded = read_sequences([[1, 2], [7, 7], [3, 7]], lengths=[2, 0, 1])
    for sequences in (listed.packed(), padded.packed()):
        assert_array_equal(sequences.values, [1, 2, 3])
        assert_array_equal(sequences.lengths, [2, 0, 1])
    assert listed.place(2) == padded.place(4) == "sequence 2, row 0"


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
    ],
)
def test_refusals_name_the_cause(data, lengths, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        read_sequences(data, lengths)
