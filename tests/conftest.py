import json
import os
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pandas as pd
import pytest

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"

# Compiling is most of the tests' time, and this halves it on the oldest JAX. The newest has no such
# flags, and runs as it does for users.
if jax.__version__.startswith("0.10."):
    os.environ.setdefault(
        "XLA_FLAGS",
        "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=1 "
        "--xla_llvm_disable_expensive_passes=true",
    )

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    """Thousands of compiled programs would exhaust the process's memory maps."""
    yield
    jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["sequential", "chunked", "associative"])
def schedule(request):
    return request.param


class Reference:
    """Real data and other packages' results, which are not ours to distribute."""

    def table(self, name):
        return pd.read_csv(REFERENCE / "data" / f"{name}.csv")

    def case(self, name):
        return json.loads((REFERENCE / "expected" / f"{name}.json").read_text())

    def decoded(self, name):
        return pd.read_csv(REFERENCE / "expected" / f"{name}.decoded.csv")


@pytest.fixture(scope="session")
def reference():
    if not REFERENCE.is_dir():
        pytest.skip("the reference data and results are not in ../shared/reference")
    return Reference()
