"""Every kind of job under `protect()`, on real processes that freeze and die."""

import contextlib
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import whole_jobs
from cluster_tools import KillBudget, process_cluster
from protect_tools import settle

import dask_ccam
from dask_ccam import testing

CONFIG = {
    "ccam.fence-after": "0.5s",
    # A new worker that meets a merge first imports this on two threads, which Dask does not survive.
    "distributed.worker.preload": ["dask.dataframe"],
}
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")


@pytest.fixture(scope="module")
def client():
    with process_cluster(4, CONFIG) as client:
        client.run(lambda: __import__("whole_jobs").__name__)
        yield client


@pytest.mark.parametrize("job", whole_jobs.JOBS)
def test_no_job_waits_for_a_frozen_worker(client, tmp_path, job):
    with testing.freeze(client, min(client.nthreads())), dask_ccam.protect():
        on_return = whole_jobs.run(job, client, 0, tmp_path / "out")
    client.wait_for_workers(4, timeout=60)
    settle(client)
    assert whole_jobs.files(tmp_path / "out") == on_return


def storm(client, seed, over, waiting, kills):
    """A fault lasts until the job that it met is over, or for a few seconds."""
    rng = random.Random(seed)
    while not over.wait(rng.uniform(0.0, 0.5)):
        workers = sorted(client.cluster.scheduler.workers)
        fault = rng.choice(["freeze"] * 6 + ["slow", "slow", "kill"])
        # The worker that was picked may be the one that is still dying of the last fault.
        with contextlib.suppress(ValueError, OSError, KeyError, psutil.Error):
            if len(workers) < 4:
                continue
            if fault == "kill":
                if kills.take():
                    testing.kill(client, rng.choice(workers))
                continue
            with getattr(testing, fault)(client, rng.choice(workers)):
                waiting.clear()
                waiting.wait(rng.choice([0.3, 1.0, 3.0]))


@pytest.mark.parametrize(
    "jobs", [22, pytest.param(1000, marks=[pytest.mark.slow, pytest.mark.timeout(3000)])]
)
def test_chaos(client, tmp_path, jobs):
    over, waiting, written = threading.Event(), threading.Event(), {}
    kills = KillBudget()
    with ThreadPoolExecutor(1) as pool, dask_ccam.protect():
        faults = pool.submit(storm, client, jobs, over, waiting, kills)
        try:
            for seed in range(jobs):
                job = whole_jobs.JOBS[seed % len(whole_jobs.JOBS)]
                folder = tmp_path / f"{seed}-{job.__name__}"
                with kills.job():
                    written[folder] = whole_jobs.run(job, client, seed, folder)
                waiting.set()
        finally:
            over.set()
            waiting.set()
        faults.result()
    client.wait_for_workers(4, timeout=60)
    settle(client)
    assert [folder.name for folder, files in written.items() if whole_jobs.files(folder) != files] == []
