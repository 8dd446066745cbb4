"""The plugin's CPU time for a task under `protect()`, on a real scheduler with 10 to 1,000 stand-in workers.

A stand-in finishes each task at once, and sends the pulses that it is asked for. In the second column of
each pair one of them has fallen silent. Time spent on pulses and reviews grows with the clock and not with
the tasks, so it is given as a share of a core.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import operator
import pickle
import time
from collections import Counter
from typing import Any

import dask
from distributed import Client, Scheduler, wait

import dask_ccam
from dask_ccam._protocol import messages

SIZES = (10, 100, 1000)
GROWTH_LIMIT = 1.5  # a larger cluster has more to keep in the CPU's caches
BY_THE_CLOCK = ("tick", "pulse")


class StandIn:
    """A worker's end of its stream to the scheduler."""

    def __init__(self, scheduler: Scheduler, number: int) -> None:
        self.scheduler = scheduler
        self.address = self.peer_address = f"tcp://127.0.0.1:{number + 1}"  # nothing connects to it
        self.silent, self.interval = False, 0.0
        self._outbox: asyncio.Queue[list[dict[str, Any]]] = asyncio.Queue()

    async def run(self) -> None:
        nothing = {"managed_bytes": 0, "memory": 0, "spilled_bytes": {"memory": 0, "disk": 0}}
        metrics = {
            **nothing,
            "bandwidth": {"total": 1e8, "workers": {}, "types": {}},
            "digests_total_since_heartbeat": {},
        }
        await self.scheduler.add_worker(
            self, address=self.address, status="running", server_id=self.address, nthreads=1,
            name=self.address, now=time.time(), resources={}, memory_limit=None, metrics=metrics, services={},
            local_directory="", versions={}, nanny="", extra={}, stimulus_id="stand-in",
        )  # fmt: skip

    async def beat(self) -> None:
        while not self.silent:
            await asyncio.sleep(wall := self.interval or 0.5)
            self.scheduler.workers[self.address].last_seen = time.time()
            pulse = messages.Pulse(
                wall=wall, cpu=0.0, lag=0.0, busy=0.0, kind="", running=[], cancelled=[], transfers=[]
            )
            self._outbox.put_nowait([{"op": messages.PULSE, "pulse": pulse}])

    async def read(self) -> list[dict[str, Any]]:
        return await self._outbox.get()

    async def write(self, batch: Any, **_: Any) -> int:
        for message in batch if isinstance(batch, list) and not self.silent else ():
            if message["op"] == messages.LISTEN:
                self.interval = message["interval"]
            elif message["op"] == "compute-task":
                self._outbox.put_nowait([self._finished(message)])
        return 0

    def _finished(self, task: dict[str, Any]) -> dict[str, Any]:
        now = time.time()
        return {
            "op": "task-finished", "key": task["key"], "run_id": task["run_id"], "stimulus_id": "stand-in",
            "nbytes": 28, "type": pickle.dumps(int), "typename": "int", "metadata": {}, "thread": 0,
            "startstops": [{"action": "compute", "start": now - 1e-3, "stop": now}],
        }  # fmt: skip

    def closed(self) -> bool:
        return False

    def abort(self) -> None:
        self._outbox.put_nowait([{"op": "close-stream"}])

    async def close(self) -> None:
        self.abort()


def meter(boundary: Any) -> Counter[str]:
    """CPU seconds by entry point. All of the plugin's code runs inside its error boundary."""
    spent, call, depth = Counter[str](), boundary.call, 0

    def timed(func: Any, *args: Any) -> Any:
        nonlocal depth
        depth, start = depth + 1, time.thread_time()
        try:
            return call(func, *args)
        finally:
            if not (depth := depth - 1):
                spent[getattr(func, "__name__", "deferred")] += time.thread_time() - start

    boundary.call = timed
    return spent


async def measure(workers: int, tasks: int, straggler: bool) -> tuple[float, float]:
    """Microseconds for a task, and the share of a core that goes by the clock."""

    async def no_agent(address: str, plugin: object) -> None: ...

    async with (
        Scheduler(host="127.0.0.1", dashboard_address="127.0.0.1:0", dashboard=False) as scheduler,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        await dask_ccam.install(client)
        plugin = scheduler.plugins[messages.NAME]
        plugin.adapter.add_plugin = no_agent
        stand_ins = [StandIn(scheduler, number) for number in range(workers)]
        running = [asyncio.ensure_future(each.run()) for each in stand_ins]
        while len(scheduler.workers) < workers:
            await asyncio.sleep(0.05)
            for failed in filter(asyncio.Future.done, running):
                failed.result()
        beats = [asyncio.ensure_future(each.beat()) for each in stand_ins]
        stand_ins[0].silent = straggler
        with dask_ccam.protect():
            never = client.submit(int, resources={"none has it": 1})  # keeps the plugin listening
            while not stand_ins[-1].interval or straggler != bool(plugin.adapter.sidelined):
                await asyncio.sleep(0.05)
            spent, start = meter(plugin.boundary), time.perf_counter()
            roots = client.map(operator.neg, range(tasks // 2))
            await wait(client.map(abs, roots))
        by_the_clock = sum(spent.pop(name, 0.0) for name in BY_THE_CLOCK) / (time.perf_counter() - start)
        per_task = 1e6 * spent.total() / tasks
        del never
        for beat in beats:
            beat.cancel()
        for each in stand_ins:
            with contextlib.suppress(KeyError):
                await scheduler.remove_worker(each.address, close=False, stimulus_id="stand-in")
            each.abort()
    return per_task, by_the_clock


def run(tasks: int) -> int:
    logging.disable(logging.ERROR)
    print("| Workers | µs a task, calm | With a straggler | Share of a core, calm | With a straggler |")
    print("|---|---|---|---|---|")
    rows = []
    with dask.config.set({"distributed.scheduler.work-stealing": False}):  # stand-ins confirm no theft
        for workers in SIZES:
            (calm, clock), (troubled, troubled_clock) = (
                asyncio.run(measure(workers, tasks, straggler)) for straggler in (False, True)
            )
            print(
                f"| {workers:,} | {calm:.0f} | {troubled:.0f} | {clock:.1%} | {troubled_clock:.1%} |",
                flush=True,
            )
            rows.append((calm, troubled))
    return int(any(last > GROWTH_LIMIT * first for first, last in zip(rows[0], rows[-1])))
