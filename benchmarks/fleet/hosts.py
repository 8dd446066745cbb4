"""Worker processes on loopback, with their devices and their faults."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import time
from typing import Self

import dask
import psutil
from distributed import Client, Nanny, Scheduler, SpecCluster, Worker, get_worker

from benchmarks.fleet import devices
from benchmarks.fleet.jobs import JOBS, THREADS, Job

SETTLING = 120.0  # seconds at most
COMEBACK = 3.0  # that a worker gets to be trusted again
SETTINGS = {
    "distributed.deploy.lost-worker-timeout": "1h",  # or a nanny is closed after its worker was killed
    "distributed.worker.multiprocessing-method": "forkserver",
    # Sixteen workers' own monitoring would fill two cores.
    "distributed.worker.profile.enabled": False,
    "distributed.worker.memory.monitor-interval": "500ms",
    "distributed.admin.tick.interval": "250ms",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
}


class Processes:
    """A subclass starts the workers of one engine, and says which processes they are."""

    size = 16

    def _start(self, stack: contextlib.ExitStack) -> None:
        raise NotImplementedError

    def _family(self, worker: int) -> list[psutil.Process]:
        raise NotImplementedError

    def _is_at_rest(self) -> bool:
        raise NotImplementedError

    def job(self, name: str, seed: int) -> Job:
        raise NotImplementedError

    def __enter__(self) -> Self:
        self._frozen: list[psutil.Process] = []
        with contextlib.ExitStack() as stack:
            self._devices = stack.enter_context(devices.shared(self.size))
            self._start(stack)
            stack.callback(self.heal)
            self.settle()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def set_speed(self, worker: int, speed: float) -> None:
        self._devices["speed"][worker] = speed

    def set_stall_chance(self, chance: float) -> None:
        self._devices["stall_chance"] = chance

    def freeze(self, worker: int) -> None:
        for process in self._family(worker):
            self._frozen.append(process)
            process.suspend()

    def kill(self, worker: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in self._family(worker):
                process.kill()

    def heal(self) -> None:
        self._devices[:] = devices.HEALTHY
        while self._frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._frozen.pop().resume()

    def settle(self) -> None:
        self.heal()
        deadline = time.monotonic() + SETTLING
        while not self._is_at_rest():
            if time.monotonic() > deadline:
                raise TimeoutError("the workers did not come to rest")
            time.sleep(0.2)
        time.sleep(COMEBACK)


def _use_own_device(seconds: float) -> None:
    devices.use(get_worker().name, seconds)


def _set_pause_fraction(fraction: float, dask_worker: Worker) -> None:
    dask_worker.memory_manager.memory_pause_fraction = fraction


class DaskHosts(Processes):
    """Each worker has a nanny, and an address of its own."""

    def _start(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(dask.config.set(SETTINGS))
        multiprocessing.set_forkserver_preload([__name__, "pyarrow.parquet", "numba", "scipy.linalg"])
        quiet = {"silence_logs": logging.CRITICAL}
        options = {"nthreads": THREADS, "memory_limit": "2GiB", **quiet}
        nannies = {
            n: {"cls": Nanny, "options": {"host": f"127.0.0.{n + 2}", **options}} for n in range(self.size)
        }
        scheduler = {"cls": Scheduler, "options": {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}}
        self._cluster = stack.enter_context(SpecCluster(nannies, scheduler, **quiet))
        self.client = stack.enter_context(Client(self._cluster))

    def _family(self, worker: int) -> list[psutil.Process]:
        return [psutil.Process(pid)] if (pid := self._cluster.workers[worker].pid) else []

    def _is_at_rest(self) -> bool:
        tasks = self.client.run(lambda dask_worker: len(dask_worker.active_keys), on_error="ignore")
        return list(tasks.values()) == [0] * self.size

    def job(self, name: str, seed: int) -> Job:
        return JOBS[name](self.client, self.size, _use_own_device, seed)

    def busy(self) -> list[int]:
        return sorted(ws.name for ws in list(self._cluster.scheduler.workers.values()) if ws.processing)

    def pause(self, worker: int) -> None:
        self.client.run(_set_pause_fraction, 1e-9, workers=[self._cluster.workers[worker].worker_address])

    def heal(self) -> None:
        super().heal()
        usual = dask.config.get("distributed.worker.memory.pause")
        self.client.run(_set_pause_fraction, usual, on_error="ignore")
