"""Dask's own tests, run from the installed package."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run_dask_tests(directory, modules, selection, ways):
    """For each way, how many products each test built and how many blocks it decoded."""
    (directory / "pytest.ini").write_text("[pytest]\nfilterwarnings = error:dask_ccam\n")
    environment = os.environ | {
        "CCAM_WAYS": ways,
        "CCAM_TOTALS": str(directory / "totals.json"),
        "PYTHONPATH": os.pathsep.join(
            filter(None, [*map(str, Path(__file__).parents[:2]), os.getenv("PYTHONPATH")])
        ),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-q", "-c", "pytest.ini", "-p", "dask_suite_plugin"]
    command += ["-k", selection, "--pyargs", *(f"dask.array.tests.{module}" for module in modules)]
    done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    print(done.stdout.splitlines()[-1])
    return json.loads((directory / "totals.json").read_text())


def test_matmul_swapped_in(tmp_path):
    totals = run_dask_tests(
        tmp_path, ["test_routines", "test_array_core"], "test_matmul", "matmul matmul-lossy"
    )
    assert totals["matmul"]["test_matmul"]["products"] > 30
    assert totals["matmul-lossy"]["test_matmul"]["decoded_blocks"] > 30


@pytest.mark.parametrize("way", ["rewrite", "rewrite-lossy"])
def test_rewrite_forced_on(tmp_path, way):
    families = [
        "test_dot",
        "test_vdot",
        "test_tensordot",
        "test_einsum",
        "test_cov",
        "test_corrcoef",
        "test_svd_compressed",
    ]
    totals = run_dask_tests(tmp_path, ["test_routines", "test_linalg"], " or ".join(families), way)[way]
    print(totals)
    for family in families:
        tests = [counts for name, counts in totals.items() if name.startswith(family)]
        assert sum(counts.get("products", 0) for counts in tests), family
        if way.endswith("lossy"):
            assert sum(counts.get("decoded_blocks", 0) for counts in tests), family
