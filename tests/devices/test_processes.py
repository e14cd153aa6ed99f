"""Several devices and several hosts. JAX fixes their number at its start, so they get processes."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxhmm as jh
from tests import oracles
from tests.devices.data import WITH_COVARIATE, tracks_of

ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def started(n_devices, *arguments, **environment):
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(n_devices)}
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(process):
    printed = process.communicate(timeout=900)[0]
    assert process.returncode == 0, printed
    return printed


@pytest.mark.parametrize("file", ["sharded_kernels.py", "sharded_fits.py"])
def test_four_devices(file):
    with started(4, "pytest", "-q", Path(__file__).with_name(file)) as process:
        assert " passed" in output_of(process)


def test_the_gpu_script_in_its_small_form_and_with_few_libraries(tmp_path):
    for absent in "tqdm", "pandas", "narwhals", "formulaic", "matplotlib", "dynamax":
        (tmp_path / f"{absent}.py").write_text("raise ImportError")
    command = "benchmarks.gpu", "--small", "--output", tmp_path / "gpu.json"
    with started(1, *command, PYTHONPATH=str(tmp_path)) as process:
        output_of(process)
    report = json.loads((tmp_path / "gpu.json").read_text())
    assert [check["passed"] for check in report["checks"]] == [True] * 8
    assert all(x["seconds"] > 0 for part in ("timings", "sweep", "fit") for x in report[part])
    assert [(x["chunks"], x["unroll"]) for x in report["sweep"]] == [(8, 1)]
    for shape in "long", "grid", "starts":
        first, *others = [x["log_likelihood"] for x in report["timings"] if x["shape"] == shape]
        assert others
        assert_allclose(others, first, rtol=1e-5)


def test_two_hosts():
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = "tests.devices.host", free.getsockname()[1]
    with started(2, *command, 0) as one, started(2, *command, 1) as other:
        first, second = (json.loads(output_of(x).splitlines()[-1]) for x in (one, other))
    assert first == second

    table = {name: np.r_[x, tracks_of(1)[name]] for name, x in tracks_of(0).items()}
    fit = jh.fit(WITH_COVARIATE, table, sequence="id", starts=1)
    assert_allclose(first["fit"], [True, 1001, fit.log_likelihood], rtol=0, atol=1e-6)
    assert_allclose(first["coefficients"], list(fit.model.coefficients.values()), atol=1e-3)
    assert "Hosts 0 and 1 differ" in first["refusal"]

    rows = np.concatenate([np.random.default_rng(k).normal(size=(100, 2)) for k in range(2)])
    expected = oracles.log_space([0.5, 0.5], np.eye(2), rows).log_likelihood
    assert_allclose(first["in time"], expected, atol=1e-4)
