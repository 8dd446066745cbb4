"""`dask ccam demo`, run as a user runs it."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import click
import numpy as np
import psutil
import pytest
from cluster_tools import wait_until

from dask_ccam._cli.demo import timed_run

COMMAND = [
    sys.executable,
    "-m",
    "dask",
    "ccam",
    "demo",
    "--dashboard-address",
    "127.0.0.1:0",
    "--size",
    "400",
]


@contextmanager
def demo(directory, *options):
    process = psutil.Popen([*COMMAND, *options], cwd=directory, stdout=subprocess.PIPE, text=True)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for leftover in [*process.children(recursive=True), process]:
                leftover.kill()
        process.communicate()


def read_until(process, text):
    output = ""
    for line in process.stdout:
        output += line
        if text in line:
            return output
    pytest.fail(f"the demo ended without {text!r}:\n{output}")


def stopped(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] if process.status() == psutil.STATUS_STOPPED else []
    return found


@pytest.mark.skipif(sys.platform == "win32", reason="SIGTERM cannot be caught there")
def test_it_decodes_blocks_stays_up_and_resumes_its_workers_when_terminated(tmp_path):
    with demo(tmp_path, "--seconds", "8", "--keep") as process:  # longer than a step on a busy machine
        output = read_until(process, "Ctrl-C")
        assert re.search(r"Dashboard: http://127\.0\.0\.1:\d+/ccam\n", output)
        assert int(re.search(r"Every answer matches NumPy. Blocks decoded: (\d+)", output)[1]) > 0
        for row in ("12 steps on resident data", "20 reads under protect"):
            plain, ours = output.split(f"\n{row}")[1].split("\n\n")[0].split("dask_ccam", 1)
            assert "waited until the fault ended" in plain and "waited until" not in ours

        children = process.children(recursive=True)
        wait_until(lambda: stopped(children) or process.poll() is not None, timeout=120)
        assert process.poll() is None
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
        assert not stopped(children)


@pytest.mark.slow
def test_it_can_slow_a_worker_instead(tmp_path):
    with demo(tmp_path, "--fault", "slow") as process:
        read_until(process, "Every answer matches NumPy")
        assert process.wait() == 0


def test_a_fault_ends_when_the_job_fails():
    log = []

    @contextmanager
    def strike(address):
        log.append("struck")
        try:
            yield
        finally:
            log.append("resumed")

    with pytest.raises(ZeroDivisionError):
        timed_run.run(
            "job", lambda advance: 1 / 0, timed_run.WorkerFault(lambda: "worker", strike, str, seconds=600)
        )
    assert log == ["struck", "resumed"]


@pytest.mark.parametrize("answer", [np.full(3, 1 + 1e-6), np.ones(1), np.full(3, np.nan)])
def test_a_wrong_answer_ends_the_demo(answer):
    with pytest.raises(click.ClickException, match="differs from NumPy"):
        timed_run.check("job", answer, np.ones(3))
