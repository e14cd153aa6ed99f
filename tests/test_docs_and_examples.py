"""Everything that the manual shows a user runs."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


@pytest.mark.parametrize("page", [page for page, blocks in PAGES.items() if blocks])
def test_code_blocks(page, capsys):
    namespace = {}
    for block in PAGES[page]:
        exec(block, namespace)
    printed = capsys.readouterr().out
    assert printed
    assert "nan" not in printed


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    def run(name, *arguments):
        picture = tmp_path / "picture.png"
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--picture", str(picture)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        assert picture.read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    return run


@pytest.mark.usefixtures("optimised")
def test_the_main_job_recovers_its_parameters(run_example):
    printed = run_example("simulated.py")
    assert "1,000,000 simulated observations" in printed
    true, fitted = np.float64(
        re.findall(r"^ *[a-zP]\S+ \d +(\S+) +(\S+)$", printed, re.MULTILINE)
    ).T
    assert len(true) == 12
    assert_allclose(fitted, true, atol=0.02)


def test_a_diffusion_coefficient_is_recovered_on_a_grid(run_example):
    printed = run_example("diffusion.py", "--cells", 90, "--hours", 120)
    estimate, error = map(float, re.findall(r"(\S+) ± (\S+)", printed)[0])
    assert abs(estimate - 0.5) < 2 * error < 0.3


def test_networks_learn_in_the_users_own_loop(capsys):
    runpy.run_path(str(ROOT / "examples" / "neural.py"), run_name="__main__")
    printed = capsys.readouterr().out
    before, after, truth = map(float, re.findall(r"per row.*: (\S+)", printed))
    assert before < truth - 0.2
    assert abs(after - truth) < 0.03
    assert "float32" in printed
    assert float(re.findall(r"decoded right: (\S+)%", printed)[0]) > 90


def test_the_tutorial_runs_on_a_file(run_example, rng, tmp_path):
    means = np.tile(np.repeat([0.007, 0.02, 0.06, 0.2], 25), 5)
    pd.DataFrame({"vdba": rng.gamma(100, means / 100)}).to_csv(tmp_path / "bird.csv")
    assert "25% / 25% / 25% / 25%" in run_example("caracara.py", tmp_path / "bird.csv")


def test_the_tutorial_says_where_its_data_are(run_example, capsys):
    with pytest.raises(SystemExit):
        run_example("caracara.py")
    assert "caracaraExample.RData" in capsys.readouterr().err


def test_importing_loads_no_library_that_the_kernels_do_not_need():
    heavy = {"pandas", "formulaic", "narwhals", "matplotlib", "numpyro", "scipy.sparse"}
    code = "import sys, jaxhmm; print(*sys.modules)"
    assert not heavy & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
