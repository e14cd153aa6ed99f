import io

import numpy as np
import pandas as pd
import polars as pl
import pytest

from jaxhmm import ecology
from jaxhmm.ecology.marked.histories import Histories

STRINGS = ["0011", "1.01", "1100"]
EVENTS = [[0, 0, 1, 1], [1, -1, 0, 1], [1, 1, 0, 0]]
MATRIX = np.where(np.array(EVENTS) < 0, np.nan, EVENTS)


@pytest.mark.parametrize(
    "data",
    [
        STRINGS,
        np.array(STRINGS),
        pd.Series(STRINGS, index=[5, 3, 1]),
        pd.DataFrame({"id": [1, 2, 3], "ch": [f" {x} " for x in STRINGS]}),
        pd.DataFrame({"ch": pd.Categorical(STRINGS)}),
        pl.DataFrame({"ch": STRINGS}),
        MATRIX,
        MATRIX.tolist(),
        [list(x) for x in STRINGS],
        {"ch": pd.DataFrame(MATRIX).astype("Int64")},
    ],
)
def test_every_form_gives_the_same_events(data):
    assert Histories.read(data, {}, ["1"]).events.tolist() == EVENTS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.read_csv(io.StringIO("ch\n0011\n1101")), "number 11 at row 0.*leading zeros"),
        (["11", "1101"], "row 1 has 4 occasions.*leading zeros"),
        (["101", None], "empty at row 1"),
        (["101", "120"], "row 1 has '2' on occasion 2"),
        (["101", "000"], "row 1 has no capture"),
        (np.array([[1, 0.5]]), "'0.5' on occasion 2"),
        (pd.DataFrame({"y1": [1], "y2": [0]}), "no column 'ch'"),
        ({"ch": ["10", "11"], "freq": [1, np.nan]}, "frequency is missing at row 1"),
    ],
)
def test_bad_histories_are_refused_by_their_cause(data, message):
    with pytest.raises(ValueError, match=message):
        Histories.read(data, {}, ["1"])


INP = """/* two groups; one covariate,
   and a comment of two lines */
0011  2  0  1.5;
/* B7 */ 1.01  1 -3  -.25 ; 1100 0 1
   2e1;
"""


def read(tmp_path, text, **options):
    (path := tmp_path / "birds.inp").write_text(text, "utf-8", newline="\r\n")
    return ecology.read_inp(path, **options)


def test_a_mark_file_has_a_row_for_each_group_of_a_record(tmp_path):
    table = read(tmp_path, "\ufeff" + INP, groups={"sex": ["F", "M"]}, covariates="mass")
    assert table.to_dict("list") == {
        "ch": ["0011", "1.01", "1.01", "1100"],
        "freq": [2, 1, -3, 1],
        "sex": ["F", "F", "M", "M"],
        "mass": [1.5, -0.25, -0.25, 20],
    }
    labelled = read(tmp_path, INP + "glabel(1)=Old birds;\nGLABEL(2) = Young;", covariates="mass")
    assert labelled.group.tolist() == ["Old birds", "Old birds", "Young", "Young"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (INP, "line 3 has 3 values after '0011', but 1 are expected"),
        ("10 1;\n11 2\n01 1;", "line 2 has 3 values.*semicolon"),
        ("10 1;\n\n11 2", "line 3 does not end with a semicolon"),
        ("10 1;\n/* 11 2;", r"Line 2 has '/\*'"),
        ("10 1.5;", "line 1 must be whole"),
        ("10 x;", "line 1 needs numbers"),
        ("/* nothing */", "no histories"),
    ],
)
def test_bad_mark_files_are_refused_by_their_line(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)
