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

CONFIG = {"ccam.fence-after": "1s", "ccam.repair-delay": "1s"}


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
    cluster = VirtualCluster(size, nthreads, seed=seed, nannies=True, flops=jobs.FLOPS, config=CONFIG)
    with quiet(), cluster:
        storm = Storm(cluster, random.Random(rng.random()))
        try:
            if rng.random() < 0.7:
                dask_ccam.install(cluster.client)
            with dask_ccam.protect():
                job(cluster.client, rng, storm)
            storm.end()
            cluster.assert_clean()
            for error in cluster.surprises():
                raise error
        except (Exception, Hang) as error:
            failure = "".join(traceback.format_exception(error))
            cluster.note_state()
        storm.end()
        return Outcome(seed, job.__name__, failure, cluster.now, list(cluster.trace))
