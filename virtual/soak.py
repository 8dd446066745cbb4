"""Random jobs under random faults. A seed fixes the cluster, the job, the faults and every delay."""

from __future__ import annotations

import hashlib
import random
import traceback
from typing import NamedTuple

import dask_ccam
from virtual import jobs
from virtual.checks import quiet
from virtual.cluster import VirtualCluster
from virtual.loop import Hang
from virtual.storm import Storm

# What is rare with the defaults is common with some of these.
SETTINGS: dict[str, list[object]] = {
    "ccam.fence-after": ["0.3s", "1s", "3s"],
    "ccam.repair-delay": ["0s", "1s", "10s"],
    "distributed.scheduler.active-memory-manager.interval": ["20ms", "200ms", "2s"],
    "distributed.scheduler.work-stealing-interval": ["100ms", "1s"],
    "distributed.scheduler.worker-saturation": [1.1, 1.1, "inf"],
}


class Outcome(NamedTuple):
    """How one seed went."""

    seed: int
    job: str
    failure: str  # a traceback, or empty
    seconds: float
    trace: list[str]

    @property
    def digest(self) -> str:
        return hashlib.sha256("\n".join(self.trace).encode()).hexdigest()[:12]


def run(seed: int) -> Outcome:
    rng, job, failure = random.Random(seed), jobs.JOBS[seed % len(jobs.JOBS)], ""
    size, nthreads = rng.randint(4, 6), rng.choice([1, 1, 2])
    config = {name: rng.choice(values) for name, values in SETTINGS.items()}
    cluster = VirtualCluster(size, nthreads, seed=seed, nannies=True, flops=jobs.FLOPS, config=config)
    with quiet(), cluster:
        storm = Storm(cluster, random.Random(rng.random()))
        try:
            if rng.random() < 0.7:
                dask_ccam.install(cluster.client)
            try:
                with dask_ccam.protect():
                    job(cluster.client, rng, storm)
            except OSError as error:
                if not storm.explains(error):
                    raise
                traceback.clear_frames(error.__traceback__)  # or its future and the job's keep each other
            storm.end()
            cluster.assert_clean()
            for error in cluster.surprises():
                raise error
        except (Exception, Hang) as error:
            failure = "".join(traceback.format_exception(error))
            cluster.note_state()
        storm.end()
        return Outcome(seed, job.__name__, failure, cluster.now, list(cluster.trace))
