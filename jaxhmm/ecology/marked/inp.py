"""The encounter-history files of program MARK."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxhmm.data import read_table
from jaxhmm.data.ordering import as_list
from jaxhmm.ecology.marked.histories import FREQUENCY, HISTORY

if TYPE_CHECKING:
    import pandas as pd

COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
GROUP_LABEL = re.compile(r"glabel\s*\(\s*(\d+)\s*\)\s*=\s*(.*)", re.IGNORECASE | re.DOTALL)


def read_inp(
    path: str | os.PathLike[str],
    *,
    groups: Any = None,
    covariates: str | Sequence[str] | None = None,
    encoding: str = "utf-8-sig",
) -> "pd.DataFrame":
    """Read a MARK `.inp` file into a table with the columns `ch` and `freq`.

    A record gives a row for each group in which it has animals. A negative frequency, for animals
    that were not released, stays negative.

    Args:
        groups: Their names, which fill a column `group`; or a table with a row for each, such as
            `{"sex": ["F", "M"]}`. By default those of the file's `glabel` statements, or one group.
        covariates: Names for the numbers that follow the frequencies.
    """
    import pandas as pd

    records, labels = [], {}
    for line, statement in _statements(Path(path).read_text(encoding)):
        if match := GROUP_LABEL.fullmatch(statement):
            labels[int(match[1])] = match[2]
        else:
            records.append((line, statement.split()))
    if not records:
        raise ValueError(f"{path} has no histories.")
    if groups is None and labels:
        groups = [labels.get(k + 1, str(k + 1)) for k in range(max(labels))]
    by_group, names = _groups(groups), as_list(covariates)
    n_groups = len(next(iter(by_group.values()), [None]))
    if len({HISTORY, FREQUENCY, *by_group, *names}) < 2 + len(by_group) + len(names):
        raise ValueError(f"Two columns would have the same name: {[*by_group, *names]}.")

    numbers = np.array([_numbers(line, words, n_groups, len(names)) for line, words in records])
    rows, members = np.nonzero(numbers[:, :n_groups])
    histories = np.array([words[0] for _, words in records], object)
    return pd.DataFrame(
        {HISTORY: histories[rows], FREQUENCY: numbers[rows, members].astype(int)}
        | {name: cells[members] for name, cells in by_group.items()}
        | dict(zip(names, numbers[rows, n_groups:].T, strict=True))
    )


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Each with the line on which it starts."""
    text = COMMENT.sub(lambda comment: " " + "\n" * comment[0].count("\n"), text)
    if mark := re.search(r"/\*|\*/", text):
        line = 1 + text.count("\n", 0, mark.start())
        raise ValueError(f"Line {line} has {mark[0]!r} without the other end of its comment.")
    line, parts = 1, text.split(";")
    for k, part in enumerate(parts):
        start = line + part[: len(part) - len(part.lstrip())].count("\n")
        line += part.count("\n")
        if part.strip() and k == len(parts) - 1:
            raise ValueError(f"The record on line {start} does not end with a semicolon.")
        if part.strip():
            yield start, part.strip()


def _groups(groups: Any) -> dict[str, Any]:
    if groups is None:
        return {}
    if isinstance(groups, str | int):
        raise TypeError(f"groups must be a list of names or a table, not {groups!r}.")
    table = {"group": groups} if isinstance(groups, list | tuple | np.ndarray) else groups
    return dict(read_table(table, {"sequence": None}).columns)


def _numbers(line: int, words: list[str], n_groups: int, n_covariates: int) -> list[float]:
    if len(words) != 1 + n_groups + n_covariates:
        raise ValueError(
            f"The record on line {line} has {len(words) - 1} values after {words[0]!r}, but "
            f"{n_groups + n_covariates} are expected: a frequency for each of {n_groups} groups, "
            f"and {n_covariates} covariates. Name them with groups= and covariates=, or add a "
            "semicolon that is missing."
        )
    try:
        covariates = [np.nan if word == "." else float(word) for word in words[1 + n_groups :]]
        counts = [float(word) for word in words[1 : 1 + n_groups]]
    except ValueError as error:
        raise ValueError(f"The record on line {line} needs numbers: {error}.") from None
    if not all(count.is_integer() for count in counts):
        raise ValueError(f"The frequencies on line {line} must be whole, but are {counts}.")
    return counts + covariates
