"""The jobs and the weathers of `benchmarks/fleet`, in virtual time."""

from __future__ import annotations

import math
import random
from contextlib import nullcontext

from distributed import KilledWorker

import dask_ccam
from benchmarks.fleet.jobs import JOBS, THREADS
from benchmarks.fleet.weather import STUCK, forecast
from virtual.checks import quiet
from virtual.cluster import VirtualCluster
from virtual.loop import Hang
from virtual.processes import use_device


class VirtualHosts:
    """A worker's number is its place among those that are alive."""

    def __init__(self, cluster: VirtualCluster) -> None:
        self._cluster, self.size = cluster, len(cluster.workers)

    def busy(self) -> list[int]:
        return [number for number, worker in enumerate(self._cluster.workers) if worker.state.executing]

    def set_speed(self, worker: int, speed: float) -> None:
        self._cluster.workers[worker].process.device.change(speed)

    def set_stall_chance(self, chance: float) -> None:
        for worker in self._cluster.workers:
            worker.process.device.stall_chance = chance

    def pause(self, worker: int) -> None:
        self._cluster.pause(self._cluster.workers[worker])

    def freeze(self, worker: int) -> None:
        self._cluster.workers[worker].process.stop()

    def kill(self, worker: int) -> None:
        self._cluster.kill(self._cluster.workers[worker].process)


def seconds(
    job: str, workers: int, protected: bool, weather: str = "calm", calm: float = 0, seed: int = 0
) -> float:
    """Of one run: NaN if it raised, and infinity if it took three times the `calm` seconds."""
    with quiet(), VirtualCluster(workers, THREADS, seed=seed, nannies=True, validate=False) as cluster:
        if protected:
            dask_ccam.install(cluster.client)
        run, start = JOBS[job](cluster.client, workers, use_device, 0), cluster.now
        for delay, fault in forecast(VirtualHosts(cluster), weather, calm, random.Random(seed)):
            cluster.after(delay, fault)
        cluster.loop.deadline = cluster.loop.now + (STUCK * calm or math.inf)
        try:
            with dask_ccam.protect() if protected else nullcontext():
                run()
        except Hang:
            return math.inf
        except (OSError, KilledWorker):
            return math.nan
        return cluster.now - start
