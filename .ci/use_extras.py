"""Use each extra of an installed jaxhmm, or with `absent` check that it says how to get it."""

import sys

import numpy as np

import jaxhmm as jh
from jaxhmm import ecology

fit = jh.fit(jh.HMM(1, jh.Normal()), np.sin(np.arange(50)), starts=1)
uses = {
    "plot": fit.plot.starts,
    "bayes": lambda: jh.sample_posterior(fit, draws=400, warmup=100, chains=1).to_arviz(),
    "geo": lambda: ecology.steps_and_turns({"x": [0, 1, 2], "y": [0, 1, 0]}, degrees=True),
}
for extra, use in uses.items():
    try:
        use()
        outcome = "works"
    except ModuleNotFoundError as error:
        outcome = str(error)
    print(f"{extra}: {outcome}")
    assert outcome.endswith(f'pip install ".[{extra}]"' if "absent" in sys.argv else "works")
