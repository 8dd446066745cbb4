"""The demo from start to end: the cluster, the workloads and the table."""

from __future__ import annotations

import itertools
import logging
import re
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import click
import numpy as np
from distributed import Client, LocalCluster

import dask_ccam
from dask_ccam import testing
from dask_ccam._cli.demo import timed_run, workloads
from dask_ccam._cli.demo.timed_run import WorkerFault
from dask_ccam._cli.demo.workloads import Computation, Workload
from dask_ccam._compat.worker_activity import activity

_SLOWDOWN = 10


class _SummaryRow(NamedTuple):
    """One line of the closing table."""

    title: str
    plain_seconds: float
    coded_seconds: float
    decoded: int
    rescued: int


def run(fault: str, seconds: float, size: int, dashboard_address: str, keep: bool) -> None:
    click.echo(f"Starting {workloads.WORKERS} worker processes on this machine...")
    with (
        _signals_interrupt(),
        LocalCluster(
            n_workers=workloads.WORKERS,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=dashboard_address,
            memory_limit=None,
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster) as client,
    ):
        dask_ccam.install(client)
        click.echo(_link(client))
        comparison = _Comparison(client, fault, seconds)
        click.echo("Making the inputs and compiling the kernels...")
        comparison.warm_up()

        shape, struck = f"{size} x {size}", f"one worker {comparison.adjective}"
        product = workloads.product(client, size)
        results = [
            comparison.run(f"{shape} product, all well", product, None),
            comparison.run(f"{shape} product, {struck}", product, comparison.fault(comparison.busy_worker)),
        ]
        del product
        iteration = workloads.iteration(client, size)
        title = f"{workloads.STEPS} steps on resident data, {struck}"
        results.append(comparison.run(title, iteration, comparison.fault(lambda: iteration.holder)))
        title = f"{workloads.READS} reads under protect(), one disk hung"
        results.append(comparison.run(title, workloads.reads(client), comparison.hung_disk()))
        _summarize(results, seconds)
        if keep:
            click.echo(f"\n{_link(client)}\nScheduler: {client.scheduler.address}\nPress Ctrl-C to stop.")
            comparison.keep_busy(iteration)


class _Comparison:
    """Runs workloads with plain Dask and with dask_ccam, under the same fault."""

    def __init__(self, client: Client, fault: str, seconds: float) -> None:
        self._client, self._seconds = client, seconds
        self._freezes = fault == "freeze"
        self.adjective = "frozen" if self._freezes else f"{_SLOWDOWN}x slower"
        workers = dask_ccam.report(client).to_dict()["workers"]
        self._names = {address: row["name"] for address, row in workers.items()}

    def worker(self, index: int) -> str:
        return sorted(self._names, key=self._names.__getitem__)[index % len(self._names)]

    def busy_worker(self) -> str | None:
        """A worker in the middle of a block of the product, once the inputs have been handed round."""
        activities = self._client.run(activity)
        if any(fetching for _, fetching in activities.values()):
            return None
        blocks = (address for address, (task, _) in activities.items() if re.search("matmul|product", task))
        return next(blocks, None)

    def fault(self, victim: Callable[[], str | None]) -> WorkerFault:
        def describe(address: str) -> str:
            return f"worker {self._names[address]} is {self.adjective}"

        return WorkerFault(victim, self._strike, describe, self._seconds)

    def hung_disk(self) -> WorkerFault:
        def describe(address: str) -> str:
            return f"worker {self._names[address]}'s reads hang"

        strike = partial(workloads.hung_disk, self._client)
        return WorkerFault(lambda: self.worker(0), strike, describe, self._seconds)

    def _strike(self, address: str) -> AbstractContextManager[object]:
        if self._freezes:
            return testing.freeze(self._client, address)
        return testing.slow(self._client, address, _SLOWDOWN)

    def warm_up(self) -> None:
        """Neither side should be timed importing modules or compiling."""
        for workload in (workloads.product(self._client, 200), workloads.iteration(self._client, 200)):
            workload.plain(lambda done: None)
            workload.coded(lambda done: None)

    def run(self, title: str, workload: Workload, fault: WorkerFault | None) -> _SummaryRow:
        click.secho(f"\n{title}", bold=True)
        plain_seconds = self._checked("plain Dask", workload.plain, workload.expected, fault)
        before = dask_ccam.report(self._client).to_dict()
        coded_seconds = self._checked("dask_ccam", workload.coded, workload.expected, fault)
        after = dask_ccam.report(self._client).to_dict()
        decoded, rescued = (after[total] - before[total] for total in ("decoded_blocks", "rescued_tasks"))
        return _SummaryRow(title, plain_seconds, coded_seconds, decoded, rescued)

    def _checked(
        self, label: str, job: Computation, expected: np.ndarray, fault: WorkerFault | None
    ) -> float:
        self._settle()
        answer, seconds = timed_run.run(label, job, fault)
        timed_run.check(label, answer, expected)
        return seconds

    def _settle(self) -> None:
        """Give the last victim time to recover, so that neither side knows whom to avoid."""
        deadline = time.monotonic() + 5
        while time.monotonic() < deadline:
            workers = dask_ccam.report(self._client).to_dict()["workers"].values()
            busy = any(task for task, _ in self._client.run(activity).values())
            if not busy and all(row["state"] == "healthy" for row in workers):
                return
            time.sleep(0.1)

    def keep_busy(self, workload: Workload) -> None:
        def iterate() -> None:
            until = time.monotonic() + self._seconds
            while time.monotonic() < until:
                workload.coded(lambda done: time.sleep(0.2))

        try:
            for turn in itertools.count(1):
                with self._strike(self.worker(turn)):
                    click.echo(f"  worker {self._names[self.worker(turn)]} is {self.adjective}")
                    iterate()
                click.echo("  all well")
                iterate()
        except KeyboardInterrupt:
            click.echo()


def _summarize(results: list[_SummaryRow], seconds: float) -> None:
    width = max(len(result.title) for result in results)
    click.secho(f"\n{'':<{width}}  plain Dask  dask_ccam  decoded  rescued", bold=True)
    for title, plain, coded, decoded, rescued in results:
        click.echo(f"{title:<{width}}  {plain:8.1f} s  {coded:7.1f} s  {decoded:7}  {rescued:7}")
    click.echo(f"\nEvery answer matches NumPy. Blocks decoded: {sum(result.decoded for result in results)}.")
    click.echo(f"Each fault was ended after {seconds:g} s; a longer one would cost plain Dask more.")


def _link(client: Client) -> str:
    page = client.dashboard_link.removesuffix("/status") + "/ccam"
    if find_spec("bokeh"):
        return f"Dashboard: {page}"
    return f"Report: {page}/report.json (install bokeh to get the dashboard)"


@contextmanager
def _signals_interrupt() -> Iterator[None]:
    """Make every request to end unwind the stack, which resumes the workers; and do so only once."""
    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    previous = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
