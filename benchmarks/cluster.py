"""Eight "machines" on loopback: paced workers, the first behind a link that can be throttled."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
from cluster_link import HOST
from cluster_pacer import pacer
from distributed import Client, LocalCluster, Worker

WORKERS = 8
LINKED = 0  # the worker that its peers reach through the relay
CORES_USED = 2
SHARE = 0.18  # of a core for each worker; the rest is for the scheduler, the client and the pacer

_HERE = Path(__file__).parent
# What a nanny would set. Without nannies the workers are this process's own children.
_ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": "65536",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "DASK_LOGGING__DISTRIBUTED": "critical",
}


def _has_work(dask_worker: Worker) -> bool:
    return bool(dask_worker.state.executing_count or dask_worker.state.in_flight_tasks_count)


class Machines:
    def __init__(
        self, client: Client, processes: list[psutil.Popen], shares: Connection, link: psutil.Popen
    ) -> None:
        self.client = client
        self.scheduler = client.cluster.scheduler
        by_name = {str(ws.name): ws for ws in self.scheduler.workers.values()}
        self.workers = [by_name[str(index)] for index in range(WORKERS)]
        self._processes, self._shares, self._link = processes, shares, link

    def pace(self, speeds: Mapping[int, float] | None = None) -> None:
        """Hold each worker to its share of a core, times its entry in `speeds`."""
        self._shares.send([SHARE * (speeds or {}).get(index, 1.0) for index in range(WORKERS)])

    def throttle(self, bytes_per_second: float) -> None:
        print(bytes_per_second, file=self._link.stdin, flush=True)

    def release(self) -> None:
        """End every fault, and the pacing."""
        self._shares.send(None)
        self.throttle(math.inf)

    def drain(self, patience: float = 30) -> None:
        """Wait until no task is left, not even a cancelled one."""
        deadline = time.monotonic() + patience
        while self.scheduler.tasks or any(self.client.run(_has_work).values()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"the cluster is still busy, with {list(self.scheduler.tasks)}")
            time.sleep(0.02)

    def cpu_seconds(self, index: int | None = None) -> float:
        processes = self._processes if index is None else [self._processes[index]]
        return sum(sum(process.cpu_times()[:2]) for process in processes)


@contextlib.contextmanager
def _child(*arguments: str, **options: object) -> Iterator[psutil.Popen]:
    process = psutil.Popen([sys.executable, *arguments], cwd=_HERE, env=os.environ | _ENVIRONMENT, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def machines() -> Iterator[Machines]:
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        scratch = enter(tempfile.TemporaryDirectory())
        address = f"{HOST}:0"
        local = enter(
            LocalCluster(
                n_workers=0, host=HOST, scheduler_port=0, dashboard_address=address,
                scheduler_kwargs={"dashboard": False}, silence_logs=logging.ERROR,
            )
        )  # fmt: skip
        client = enter(Client(local))
        port = _free_port()
        link = enter(
            _child("cluster_link.py", str(port), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )
        relayed = [
            f"--listen-address=tcp://{HOST}:{port}",
            f"--contact-address=tcp://{HOST}:{int(link.stdout.readline())}",
        ]
        command = [
            "-m", "distributed.cli.dask_worker", local.scheduler_address, "--no-nanny", "--nthreads=1",
            "--no-dashboard", f"--dashboard-address={address}", "--memory-limit=2GiB", "--death-timeout=60",
            f"--local-directory={scratch}",
        ]  # fmt: skip
        processes = [
            enter(_child(*command, f"--name={index}", *(relayed if index == LINKED else [f"--host={HOST}"])))
            for index in range(WORKERS)
        ]
        client.wait_for_workers(WORKERS, timeout=120)
        shares = enter(pacer([process.pid for process in processes], CORES_USED))
        stack.callback(logging.disable, logging.ERROR)  # the scheduler would mourn each worker
        yield Machines(client, processes, shares, link)
