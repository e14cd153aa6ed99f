import gc
import json
import os
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pandas as pd
import pytest

REFERENCE = Path(__file__).parents[2] / "shared" / "reference"
MOST_MEMORY_MAPS = 30_000  # Linux allows 65,530, and each compiled program takes many

# Tracing and compiling small models is most of the tests' time, and these settings halve it.
# Subprocesses inherit them. Whoever sets XLA_FLAGS, even to nothing, gets the usual compiler.
if "XLA_FLAGS" not in os.environ:
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
    if jax.__version__.startswith("0.10."):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000, 50, 50)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _free_compiled_code():
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > MOST_MEMORY_MAPS:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def optimised():
    """For a test that runs for longer than it compiles."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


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
