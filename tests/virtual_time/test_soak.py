"""Random jobs under random faults, in virtual time. `python -m virtual replay SEED` shows a failure."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from virtual import jobs, soak

ROOT = Path(__file__).parents[2]


def virtual(*arguments, **environment):
    command = [sys.executable, "-m", "virtual", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("first", [0, 100])
def test_no_job_is_wrong_hangs_repeats_an_effect_or_leaves_state(first):
    assert "\n0 of 100 failed" in virtual("soak", "--first", first, "--seeds", 100, "--processes", 1)


@pytest.mark.parametrize("seed", range(len(jobs.JOBS)))
def test_a_seed_gives_the_same_trace_whatever_ran_before(seed):
    first, other, second = (soak.run(each).trace for each in (seed, seed + len(jobs.JOBS), seed))
    assert first == second != other


def test_a_seed_gives_the_same_trace_in_another_process():
    assert virtual("replay", 3, PYTHONHASHSEED="1") == virtual("replay", 3, PYTHONHASHSEED="2")
