"""Sizes that explode are refused by a process that has little memory and time to try them in."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxhmm as jh
from jaxhmm import ecology

resource = pytest.importorskip("resource")
MOST_BYTES, MOST_SECONDS = 3 * 2**30, 60  # for all the cases together
ROWS = np.arange(20_000)
TABLE = pd.DataFrame({"y": np.sin(ROWS), "a": ROWS % 900, "b": ROWS % 800, "x": ROWS / 7})


def with_formula(formula):
    return lambda: jh.fit(jh.HMM(2, {"y": jh.Normal(formula)}), TABLE)


def coupled(n_chains, depends):
    chains = dict.fromkeys(map(str, range(n_chains)), 2)
    return lambda: jh.CoupledHMM(chains, {"0": {"y": jh.Normal()}}, depends)


def load_a_huge_file():
    with open("huge", "wb") as file:
        file.truncate(5 * 2**30)  # sparse, so it takes no room
    jh.load("huge")


KNOWN = jh.HMM(2, jh.Normal([0, 1], 1), [[0.5, 0.5], [0.5, 0.5]], [0.5, 0.5])
CASES = {
    "1,000,000 states of a dense .* 4,096": lambda: jh.HMM(10**6, jh.Normal()),
    "1,000,000,000 states in its memory.* 19": lambda: jh.HigherOrderHMM(2, jh.Normal(), 10**9),
    "1,162,261,467 transition prob.* 1,048,576": lambda: jh.HigherOrderHMM(3, jh.Normal(), 18),
    "65,536 states; the limit is 256": coupled(16, None),
    "1,099,511,627,776 states; the limit is 65,536": coupled(40, {}),
    "over 1e30 states": coupled(500, {}),
    "2,000,000,000 states.* 65,536": lambda: jh.SemiMarkovHMM(2, jh.Normal(), longest=10**9),
    "2,000,000 pairs of states.* 256": lambda: jh.MixedHMM(2, jh.Normal(), 10**6),
    "1,000,000 pairs.* 256": lambda: jh.HierarchicalHMM(1000, 1000, "day", {"y": jh.Normal()}),
    "100,000 states; the limit is 32": lambda: jh.ContinuousTimeHMM(10**5, jh.Normal()),
    "20,000 levels of the factor 'x'.* 1,000": with_formula("~ C(x)"),
    "2,858 levels; the limit is 1,000": with_formula("~ C(np.floor(x))"),
    "721,701 columns for .* 5,000": with_formula("~ C(a) * C(b)"),
    "10,000,001 columns for .* 5,000": with_formula("~ cyclic(x, 86400, 10000000)"),
    "1,000,001 columns for .* 5,000": with_formula("~ bs(x, df=1000000)"),
    "1000000 knots.* 100": with_formula("~ s(x, k=1000000)"),
    "200,000 labels.* 100,000": lambda: jh.fit(jh.HMM(2, jh.Categorical()), np.arange(200_000)),
    "7,200,000,000 entries of cov.* 67,108,864": lambda: jh.fit(
        jh.HMM(2, jh.MultivariateNormal()), np.ones((3, 60_000))
    ),
    "100,000,000,000 simulated rows": lambda: ecology.JollySeber().simulate(10**11),
    "10,000,000,000 starts.* 1,000,000": lambda: jh.fit(KNOWN, [0, 1], starts=10**10),
    "10,000,000,000 simulated rows.* 268,435,456": lambda: KNOWN.simulate(10**10),
    "1,000,000,000 simulated rows": lambda: KNOWN.simulate(1000, replicates=10**6),
    "999,999,999 rows for interval=1 .* 1,000,000": lambda: KNOWN.viterbi(
        {"y": [0, 1], "t": [0, 10**9]}, time="t", interval=1
    ),
    "1,000,000,000 animals.* 16,383": lambda: ecology.NMixture(max_abundance=10**9),
    "10,000 animals.* 511": lambda: ecology.OpenNMixture(max_abundance=10**4),
    "1,000,000 animals were counted.* 16,383": lambda: jh.fit(
        ecology.NMixture(), {"site": [1, 2], "count": [1, 10**6]}
    ),
    "1,000,000 guilds.* 32": lambda: ecology.MultiSpeciesOccupancy(10**6),
    "1,004,006,004,001 products.* 16,777,216": lambda: ecology.Leslie(list("abc"), bounds=1000),
    "[0-9,]{13} cells of habitat.* 40,000": lambda: ecology.OpenSCR(
        {"x": [0, 1], "y": [0, 1]}, 3, spacing=0.001, buffer=20
    ),
    "5,368,709,120 bytes.* 4,294,967,296": load_a_huge_file,
}


def message_of(call):
    try:
        call()
    except (ValueError, MemoryError) as error:
        return str(error)
    return "It was not refused."


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    command = [sys.executable, Path(__file__).resolve()]
    return json.loads(subprocess.check_output(command, cwd=tmp_path_factory.mktemp("limits")))


@pytest.mark.parametrize("expected", CASES)
def test_the_message_gives_the_size_and_the_limit(messages, expected):
    assert re.search(expected, messages[expected])


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    print(json.dumps({expected: message_of(call) for expected, call in CASES.items()}))
