"""Random faults. Some come by the clock, and some hit the worker of a task at the moment that it moves."""

from __future__ import annotations

import errno
import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any

from distributed import SchedulerPlugin

from virtual.cluster import HEAD, VirtualCluster
from virtual.processes import BROKEN, Process
from virtual.servers import VirtualWorker

Undo = Callable[[], None]

LENGTHS = 0.1, 0.3, 0.6, 1.5, 4.0, 8.0  # seconds, all short of the time after which Dask gives a worker up
PATIENCE = 21.0  # seconds for a job after its last passing fault; Dask's timeouts would take 30
MAX_KILLS = 2  # at random moments
MAX_DRIP = 5  # one after another, or together; after a few more a task is failed


class Storm(SchedulerPlugin):
    """The faults of one job."""

    name = "storm"

    def __init__(self, cluster: VirtualCluster, rng: random.Random) -> None:
        self.cluster, self._rng = cluster, rng
        self.killed: list[Process] = []
        self.broke_a_device = False  # then a job may fail with its error, as it does in plain Dask
        self._losses, self._lasting = 0, False
        self._timers: list[Any] = []
        self._undo: dict[Undo, None] = {}
        self._countdowns: list[int] = []  # of transitions
        self._troubled: set[Process] = set()

    def begin(self, seconds: float, losses: int = MAX_KILLS, lasting: bool = True) -> None:
        """Over about so long. Up to `losses` workers die or, if faults may be `lasting`, stay silent."""
        rng = self._rng
        self._losses, self._lasting = losses, lasting
        for _ in range(rng.choice([1, 1, 2, 3, 4, 6])):
            if rng.random() < 0.5:
                self._after(rng.uniform(0, seconds), self._strike, None)
            else:
                self._countdowns.append(int(rng.expovariate(1 / 40)))
        self.cluster.scheduler.add_plugin(self)
        self.cluster.loop.deadline = self.cluster.loop.now + PATIENCE

    def preempt(self, seconds: float, notice: bool = False) -> None:
        """In place of `begin`: over about so long, workers go one after another, or several at once."""
        rng, moment = self._rng, 0.0
        for _ in range(rng.randint(1, MAX_DRIP)):
            moment += rng.choice([0.0, rng.uniform(0, seconds / 2), rng.uniform(0, seconds)])
            self._after(moment, self._take_away, _notice if notice or rng.random() < 0.3 else _kill)
        self.cluster.loop.deadline = self.cluster.loop.now + moment + 2 * PATIENCE

    def _take_away(self, fault: Callable[..., Undo]) -> None:
        workers = [worker for worker in self.cluster.workers if worker.process not in self.killed]
        if fault is _notice:  # before it has a steward, the signal would end it at once
            workers = [worker for worker in workers if "ccam-steward" in worker.plugins]
        if len(workers) > 2:
            victim = self._rng.choice(workers)
            self.cluster.note(f"FAULT {fault.__name__[1:]} {victim.process.name} for good")
            self.killed.append(victim.process)
            fault(self.cluster, victim, self._rng)

    def end(self) -> None:
        self.cluster.scheduler.plugins.pop(self.name, None)
        self.cluster.loop.deadline = self.cluster.loop.now + 10 * PATIENCE
        for timer in self._timers:
            timer.cancel()
        for undo in list(self._undo):
            self._lift(undo)

    def explains(self, error: BaseException | None) -> bool:
        return self.broke_a_device and isinstance(error, OSError) and error.errno == errno.EIO

    def transition(self, key: Any, start: str, finish: str, *args: Any, **details: Any) -> None:
        if "processing" in (start, finish) and self._countdowns:
            ws = self.cluster.scheduler.tasks[key].processing_on
            if address := ws.address if ws else details.get("worker"):
                if 0 in self._countdowns:
                    self._after(self._rng.choice([0, 0, 0.002, 0.01, 0.04]), self._strike, address)
                self._countdowns = [count - 1 for count in self._countdowns if count]

    def _after(self, seconds: float, action: Callable[..., None], *args: Any) -> None:
        self._timers.append(self.cluster.after(seconds, action, *args))

    def _lift(self, undo: Undo) -> None:
        del self._undo[undo]
        undo()

    def _strike(self, address: str | None) -> None:
        rng, workers = self._rng, self.cluster.workers
        spared = [w for w in workers if w.process not in self._troubled and address in (None, w.address)]
        if not spared:
            return
        victim, fault, seconds = rng.choice(spared), rng.choice(FAULTS), rng.choice(LENGTHS)
        process = victim.process
        if fault is _kill or (fault in (_freeze, _vanish, _pause) and self._lasting and rng.random() < 0.6):
            if not self._losses or len(workers) < 4:
                return
            self._losses, seconds = self._losses - 1, math.inf
            self._lasting &= fault is _kill
            self.killed += [process] * (fault is _kill)
        self.cluster.note(f"FAULT {fault.__name__[1:]} {process.name} for {seconds} s")
        self._troubled.add(process)
        self.broke_a_device |= fault is _break
        if rng.random() < 0.5:  # the victim may then have the last copies of what it has fetched
            tidy = self.cluster.scheduler.extensions["amm"].run_once
            self.cluster.loop.call_soon(tidy, context=self.cluster.scheduler.process.context())
        mend = fault(self.cluster, victim, rng)

        def undo() -> None:
            self.cluster.note(f"FAULT {fault.__name__[1:]} {process.name} is over")
            self._troubled.discard(process)
            mend()

        self._undo[undo] = None
        if seconds < math.inf:
            self._after(seconds, self._lift, undo)
            loop = self.cluster.loop
            loop.deadline = max(loop.deadline, loop.now + seconds + PATIENCE)


def _freeze(cluster: VirtualCluster, worker: VirtualWorker, rng: random.Random) -> Undo:
    worker.process.stop()
    return worker.process.resume


def _kill(cluster: VirtualCluster, worker: VirtualWorker, rng: random.Random) -> Undo:
    cluster.kill(worker.process)
    return lambda: None


def _notice(cluster: VirtualCluster, worker: VirtualWorker, rng: random.Random) -> Undo:
    cluster.give_notice(worker)
    return lambda: None


def _slow(cluster: VirtualCluster, worker: VirtualWorker, rng: random.Random) -> Undo:
    worker.process.cpu.change(rng.choice([0.5, 0.2, 0.05]))
    return partial(worker.process.cpu.change, 1.0)


def _hang(cluster: VirtualCluster, worker: VirtualWorker, rng: random.Random) -> Undo:
    worker.process.device.change(rng.choice([0.1, 0.0]))
    return partial(worker.process.device.change, 1.0)


def _break(cluster: VirtualCluster, worker: VirtualWorker, rng: random.Random) -> Undo:
    worker.process.device.change(BROKEN)
    return partial(worker.process.device.change, 1.0)


def _pause(cluster: VirtualCluster, worker: VirtualWorker, rng: random.Random) -> Undo:
    cluster.pause(worker)
    return partial(cluster.pause, worker, False)


def _add(cluster: VirtualCluster, worker: VirtualWorker, rng: random.Random) -> Undo:
    cluster.loop.create_task(cluster.new_nanny().start())
    return lambda: None


def _one_link(cluster: VirtualCluster, worker: VirtualWorker, rng: random.Random) -> Any:
    others = [other.process.host for other in cluster.workers if other is not worker]
    return cluster.network.link(worker.process.host, rng.choice([HEAD, rng.choice(others or [HEAD])]))


def _delay(cluster: VirtualCluster, worker: VirtualWorker, rng: random.Random) -> Undo:
    link = _one_link(cluster, worker, rng)
    link.delay = rng.choice([0.02, 0.1, 0.5])
    return partial(setattr, link, "delay", 0.0)


def _cut(cluster: VirtualCluster, worker: VirtualWorker, rng: random.Random) -> Undo:
    return cluster.network.cut([_one_link(cluster, worker, rng)])


def _vanish(cluster: VirtualCluster, worker: VirtualWorker, rng: random.Random) -> Undo:
    return cluster.network.cut(cluster.links_of(worker.process.host))


FAULTS = [*[_freeze] * 5, *[_kill, _slow, _hang, _break, _vanish] * 2, _pause, _add, _delay, _cut]
