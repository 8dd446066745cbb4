"""The product that is timed, and the weather that it meets."""

from __future__ import annotations

import itertools
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import dask.array as da
import numpy as np
from distributed import Future, Scheduler, Worker, wait
from distributed.scheduler import WorkerState

import dask_ccam
from benchmarks.harness.link import LinkedCluster

WORKERS = 8
ROWS, COLUMNS = 3, 2  # of output blocks, so two of the eight workers would idle

WEATHERS = ("calm", "slow", "flaky", "freeze", "link")
SLOWDOWN = 10.0
FLAKY_CHANCE = 0.2
FLAKY_SPELL = 0.3  # seconds, which is less than it takes to suspect a worker
LINK_RATE = 1e6  # bytes a second

POLL = 0.01
RECOVERY = 0.5  # the longest wait for the last job's straggler to be taken back

Multiply = Callable[[da.Array, da.Array], da.Array]


@dataclass(frozen=True)
class Blocks:
    """An output block is `side` x `side`, from one chunk of each operand."""

    side: int
    inner: int
    dtype: str
    seconds: float = 0.0  # that a block should take a paced worker

    def scaled(self, work: float) -> Blocks:
        """With that many times the arithmetic. Light blocks stay as light."""
        if self.side != self.inner:
            return replace(self, inner=round(self.inner * work))
        side = round(self.side * work ** (1 / 3))
        return replace(self, side=side, inner=side)

    def chunk(self, index: int) -> np.ndarray:
        chunk = np.random.default_rng(index).random((self.side, self.inner)).astype(self.dtype, copy=False)
        return chunk if index < ROWS else chunk.T  # without BLAS, a strided product is erratic

    @cached_property
    def column_sums(self) -> np.ndarray:
        left = sum(self.chunk(index).sum(axis=0) for index in range(ROWS))
        return np.concatenate([left @ self.chunk(ROWS + index) for index in range(COLUMNS)])

    def nbytes(self, length: int) -> int:
        return self.side * length * np.dtype(self.dtype).itemsize


# A float64 block that is heavy for its bytes takes minutes. Long doubles have no BLAS, so a small block
# of them has the same ratio of arithmetic to traffic.
BLOCKS = {"light": Blocks(540, 2400, "float64", 0.3), "heavy": Blocks(280, 280, "longdouble", 1.0)}


@dataclass(frozen=True)
class Run:
    """What one job took."""

    seconds: float
    cpu_seconds: float  # of the workers, until the last cancelled task has ended
    stuck: bool
    decoded: int
    rescued: int
    parities: int | None


def workers(cluster: LinkedCluster) -> list[WorkerState]:
    return sorted(cluster.local.scheduler.workers.values(), key=lambda ws: ws.name)


def place_chunks(cluster: LinkedCluster, blocks: Blocks, homes: list[int]) -> list[Future]:
    name = f"chunk-{uuid.uuid4().hex}"
    keys = [(f"left-{name}", i, 0) for i in range(ROWS)] + [(f"right-{name}", 0, j) for j in range(COLUMNS)]
    submit = partial(cluster.client.submit, blocks.chunk, allow_other_workers=True)
    chunks = [
        submit(index, key=key, workers=[workers(cluster)[home].address])
        for index, (key, home) in enumerate(zip(keys, homes))
    ]
    wait(chunks)
    return chunks


def _operands(blocks: Blocks, chunks: list[Future]) -> Iterator[da.Array]:
    left, right = ((blocks.side,) * ROWS, (blocks.inner,)), ((blocks.inner,), (blocks.side,) * COLUMNS)
    for futures, sizes in (chunks[:ROWS], left), (chunks[ROWS:], right):
        yield da.Array({f.key: f for f in futures}, futures[0].key[0], sizes, dtype=blocks.dtype)


def _multiplying(cluster: LinkedCluster) -> list[int]:
    """The workers that have one of the product's own blocks, not a parity or a copy."""
    return [
        index
        for index, ws in enumerate(workers(cluster))
        for ts in list(ws.processing)
        if any("chunk-" in str(dep.key) for dep in list(ts.dependencies))
        and not ts.prefix.name.startswith(("ccam-parity", "ccam-copy", "ccam-encode", "ccam-rescue"))
    ]


def _faults(cluster: LinkedCluster, weather: str, victim: int, onset: float, seed: int) -> Iterator[float]:
    """Brings on the weather step by step, each time giving the job's age at which to go on."""
    rng, start = np.random.default_rng(seed), time.monotonic()
    if weather != "unpaced":
        cluster.pace()
    if weather == "slow":
        cluster.slow(victim, SLOWDOWN)
    elif weather == "link":
        cluster.throttle(LINK_RATE)
    elif weather == "flaky":
        for spell in itertools.count(1):
            for worker, slow in enumerate(rng.random(WORKERS) < FLAKY_CHANCE):
                cluster.slow(worker, SLOWDOWN if slow else 1)
            yield spell * FLAKY_SPELL
    elif weather == "freeze":
        while not _multiplying(cluster):
            yield 0.0
        yield time.monotonic() - start + onset
        while not (busy := _multiplying(cluster)):
            yield 0.0
        cluster.freeze(busy[rng.integers(len(busy))])
    yield float("inf")


def report(cluster: LinkedCluster) -> dict:
    return dask_ccam.report(cluster.client).to_dict()


def _age_evidence(dask_scheduler: Scheduler) -> None:
    """Stands in for the pause in which an idle worker's bad record would expire. The weather is kept."""
    profiles = dask_scheduler.plugins["ccam"].profiles
    for address in list(profiles.links.slow):
        profiles.links.forget(address)
    for profile in profiles.workers.values():
        profile.efforts.clear()
        profile.timings.clear()


def _recover(cluster: LinkedCluster) -> dict:
    """Let each job meet its fault unwarned."""
    deadline = time.monotonic() + RECOVERY
    while True:
        cluster.client.run_on_scheduler(_age_evidence)
        latest = report(cluster)
        well = all(worker["state"] == "healthy" for worker in latest["workers"].values())
        if well or time.monotonic() > deadline:
            return latest
        time.sleep(3 * POLL)


def _cpu_seconds(cluster: LinkedCluster) -> float:
    return sum(map(cluster.cpu_seconds, range(WORKERS)))


def _has_work(dask_worker: Worker) -> bool:
    return bool(dask_worker.state.executing_count or dask_worker.state.in_flight_tasks_count)


def _drain(cluster: LinkedCluster, patience: float = 30) -> None:
    """Wait until no task is left, not even a cancelled one."""
    deadline, tasks = time.monotonic() + patience, cluster.local.scheduler.tasks
    while tasks or any(cluster.client.run(_has_work).values()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the cluster is still busy, with {list(tasks)}")
        time.sleep(2 * POLL)


def run_job(
    cluster: LinkedCluster,
    blocks: Blocks,
    multiply: Multiply,
    weather: str,
    seed: int,
    onset: float,
    limit: float,
) -> Run:
    """Time `multiply(a, b).sum(axis=0)` on persisted operands. The seed alone decides the weather."""
    others = [index for index in range(WORKERS) if index != cluster.linked]
    homes = [others[(seed * 3 + offset) % len(others)] for offset in range(ROWS + COLUMNS)]
    if weather == "link":
        homes[0] = cluster.linked
    chunks = place_chunks(cluster, blocks, homes)
    before = _recover(cluster)
    faults = _faults(cluster, weather, homes[0], onset, seed)
    next_fault, cpu, start = next(faults), _cpu_seconds(cluster), time.monotonic()
    result = cluster.client.compute(multiply(*_operands(blocks, chunks)).sum(axis=0))
    while not result.done() and (age := time.monotonic() - start) < limit:
        if age >= next_fault:
            next_fault = next(faults)
        time.sleep(POLL)
    stuck, seconds = not result.done(), time.monotonic() - start
    cluster.thaw()
    if not stuck:
        np.testing.assert_allclose(result.result(), blocks.column_sums, rtol=1e-9)
    for future in result, *chunks:
        future.release()
    _drain(cluster)
    cpu, after = _cpu_seconds(cluster) - cpu, report(cluster)
    decoded, rescued = (after[total] - before[total] for total in ("decoded_blocks", "rescued_tasks"))
    ours = after["products"] and multiply is not da.matmul
    return Run(seconds, cpu, stuck, decoded, rescued, after["products"][-1]["redundancy"] if ours else None)
