"""The product that `strategies.py` times, the weather that it meets, and what one machine can do."""

from __future__ import annotations

import itertools
import statistics
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import dask.array as da
import numpy as np
from cluster import LINKED, SHARE, WORKERS, Machines
from distributed import Future, Scheduler, Worker, wait

import dask_ccam
from dask_ccam._codes.blocks import parity
from dask_ccam._codes.scheme import Scheme
from dask_ccam._kernels import panel_product, warm
from dask_ccam._kernels.sweep import load_kernel

ROWS, COLUMNS = 3, 2  # of output blocks, so two of the eight workers would idle

WEATHERS = ("calm", "slow", "flaky", "freeze", "link")
SLOWDOWN = 10.0
FLAKY_CHANCE = 0.2
FLAKY_SPELL = 0.3  # seconds, which is less than it takes to suspect a worker
FREEZE_AT = 0.7  # of a block's time, from the moment that the blocks are sent out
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
    seconds: float
    cpu_seconds: float  # of the workers, until the last cancelled task has ended
    stuck: bool
    decoded: int
    rescued: int
    parities: int | None


def _place_chunks(cluster: Machines, blocks: Blocks, homes: list[int]) -> list[Future]:
    name = f"chunk-{uuid.uuid4().hex}"
    keys = [(f"left-{name}", i, 0) for i in range(ROWS)] + [(f"right-{name}", 0, j) for j in range(COLUMNS)]
    submit = partial(cluster.client.submit, blocks.chunk, allow_other_workers=True)
    chunks = [
        submit(index, key=key, workers=[cluster.workers[home].address])
        for index, (key, home) in enumerate(zip(keys, homes))
    ]
    wait(chunks)
    return chunks


def _operands(blocks: Blocks, chunks: list[Future]) -> Iterator[da.Array]:
    left, right = ((blocks.side,) * ROWS, (blocks.inner,)), ((blocks.inner,), (blocks.side,) * COLUMNS)
    for futures, sizes in (chunks[:ROWS], left), (chunks[ROWS:], right):
        yield da.Array({f.key: f for f in futures}, futures[0].key[0], sizes, dtype=blocks.dtype)


def _multiplying(cluster: Machines) -> list[int]:
    """The workers that have one of the product's own blocks, not a parity or a copy."""
    return [
        index
        for index, ws in enumerate(cluster.workers)
        for ts in list(ws.processing)
        if any("chunk-" in str(dep.key) for dep in list(ts.dependencies))
        and not ts.prefix.name.startswith(("ccam-parity", "ccam-copy", "ccam-encode", "ccam-rescue"))
    ]


def _faults(cluster: Machines, weather: str, victim: int, onset: float, seed: int) -> Iterator[float]:
    """Brings on the weather step by step, each time giving the job's age at which to go on."""
    rng, start = np.random.default_rng(seed), time.monotonic()
    if weather != "unpaced":
        cluster.pace({victim: 1 / SLOWDOWN} if weather == "slow" else None)
    if weather == "link":
        cluster.throttle(LINK_RATE)
    elif weather == "flaky":
        for spell in itertools.count(1):
            slow = np.flatnonzero(rng.random(WORKERS) < FLAKY_CHANCE)
            cluster.pace(dict.fromkeys(slow.tolist(), 1 / SLOWDOWN))
            yield spell * FLAKY_SPELL
    elif weather == "freeze":
        while not _multiplying(cluster):
            yield 0.0
        yield time.monotonic() - start + onset
        while not (busy := _multiplying(cluster)):
            yield 0.0
        cluster.pace({busy[rng.integers(len(busy))]: 0.0})
    yield float("inf")


def _report(cluster: Machines) -> dict:
    return dask_ccam.report(cluster.client).to_dict()


def _age_evidence(dask_scheduler: Scheduler) -> None:
    """Stands in for the pause in which an idle worker's bad record would expire. The weather is kept."""
    profiles = dask_scheduler.plugins["ccam"].context.profiles
    for address in list(profiles.links.slow):
        profiles.links.forget(address)
    for profile in profiles.workers.values():
        profile.efforts.clear()
        profile.timings.clear()


def _recover(cluster: Machines) -> dict:
    """Let each job meet its fault unwarned."""
    deadline = time.monotonic() + RECOVERY
    while True:
        cluster.client.run_on_scheduler(_age_evidence)
        report = _report(cluster)
        well = all(worker["state"] == "healthy" for worker in report["workers"].values())
        if well or time.monotonic() > deadline:
            return report
        time.sleep(3 * POLL)


def run_job(
    cluster: Machines, blocks: Blocks, multiply: Multiply, weather: str, seed: int, onset: float, limit: float
) -> Run:
    """Time `multiply(a, b).sum(axis=0)` on persisted operands. The seed alone decides the weather."""
    others = [index for index in range(WORKERS) if index != LINKED]
    homes = [others[(seed * 3 + offset) % len(others)] for offset in range(ROWS + COLUMNS)]
    if weather == "link":
        homes[0] = LINKED
    chunks = _place_chunks(cluster, blocks, homes)
    before = _recover(cluster)
    faults = _faults(cluster, weather, homes[0], onset, seed)
    next_fault, cpu, start = next(faults), cluster.cpu_seconds(), time.monotonic()
    result = cluster.client.compute(multiply(*_operands(blocks, chunks)).sum(axis=0))
    while not result.done() and (age := time.monotonic() - start) < limit:
        if age >= next_fault:
            next_fault = next(faults)
        time.sleep(POLL)
    stuck, seconds = not result.done(), time.monotonic() - start
    cluster.release()
    if not stuck:
        np.testing.assert_allclose(result.result(), blocks.column_sums, rtol=1e-9)
    for future in result, *chunks:
        future.release()
    cluster.drain()
    cpu, after = cluster.cpu_seconds() - cpu, _report(cluster)
    decoded, rescued = (after[total] - before[total] for total in ("decoded_blocks", "rescued_tasks"))
    ours = after["products"] and multiply is not da.matmul
    return Run(seconds, cpu, stuck, decoded, rescued, after["products"][-1]["redundancy"] if ours else None)


def _seconds(function: Callable[..., object], *arguments: object) -> float:
    start = time.monotonic()
    function(*arguments)
    return time.monotonic() - start


def load_kernels() -> None:
    """On a paced worker, compiling in the background would take the time of several jobs."""
    warm()
    load_kernel()


def time_kernels(blocks: Blocks) -> dict[str, float]:
    load = _seconds(blocks.chunk, 0)
    chunks = [blocks.chunk(index) for index in range(ROWS + COLUMNS)]
    lefts, rights, dtype = chunks[:ROWS], chunks[ROWS:], np.dtype(blocks.dtype)
    sides = (blocks.side,) * ROWS, (blocks.side,) * COLUMNS
    scheme = Scheme("rkrp", *sides, 1, dtype, blocks.inner, (False, False))
    coded = _seconds(parity, scheme, scheme.k, lefts, rights)
    encoding = max(coded - _seconds(panel_product, lefts[:1], rights[:1], dtype), 0.05 * coded)
    return {"load_seconds": load, "combine_rate": sum(chunk.nbytes for chunk in chunks) / encoding}


def _last_transfer_seconds(dask_worker: Worker) -> float:
    return dask_worker.transfer_incoming_log[-1]["duration"]


def _time_transfers(cluster: Machines, blocks: Blocks) -> dict[str, float]:
    sender, *receivers = (index for index in range(WORKERS) if index != LINKED)
    chunk = _place_chunks(cluster, blocks, [sender])[0]

    addresses = [cluster.workers[index].address for index in receivers]
    cpu = cluster.cpu_seconds(sender)
    for address in addresses:
        wait(cluster.client.submit(len, chunk, workers=[address], pure=False))
    sending = (cluster.cpu_seconds(sender) - cpu) / SHARE / len(receivers)
    chunk.release()
    seconds = statistics.median(cluster.client.run(_last_transfer_seconds, workers=addresses).values())
    return {"bandwidth": blocks.nbytes(blocks.inner) / seconds, "sending_load": min(1.0, sending / seconds)}


def _run_nothing(cluster: Machines, address: str) -> None:
    wait(cluster.client.submit(int, workers=[address], pure=False))


def _time_calm_jobs(cluster: Machines, blocks: Blocks, multiply: Multiply) -> dict[str, float]:
    start = time.time()
    calm = [run_job(cluster, blocks, multiply, "calm", seed, 0, 60).seconds for seed in range(3)]
    spans = [
        span for span in _report(cluster)["timeline"] if span["kind"] == "plain" and span["start"] > start
    ]
    seconds = [span["stop"] - span["start"] for span in spans]
    # The shifted exponential with the same mean and deviation.
    tail = min(statistics.stdev(seconds), statistics.mean(seconds) / 2)
    shift = statistics.mean(seconds) - tail
    return {"block_seconds": shift, "jitter": tail / shift, "calm_seconds": statistics.median(calm)}


def fit(cluster: Machines, blocks: Blocks) -> Blocks:
    """Size the blocks to this machine, so that they stand in the same ratio to the faults on any."""
    timed = _time_calm_jobs(cluster, blocks, partial(dask_ccam.matmul, redundancy=0))
    return blocks.scaled(blocks.seconds / (timed["block_seconds"] * (1 + timed["jitter"])))


def measure_machine(cluster: Machines, blocks: Blocks) -> dict[str, float]:
    """What the simulator needs to know of one worker, and the time of a calm job."""
    cluster.pace()
    timings = cluster.client.gather(
        [
            cluster.client.submit(time_kernels, blocks, workers=[ws.address], pure=False)
            for ws in cluster.workers[: ROWS * COLUMNS]
        ]
    )
    machine = {name: statistics.median(timing[name] for timing in timings) for name in timings[0]}
    machine |= _time_transfers(cluster, blocks)
    machine["latency"] = statistics.median(
        _seconds(_run_nothing, cluster, ws.address) for ws in cluster.workers
    )
    cluster.release()
    empty, multiply = Blocks(8, 8, blocks.dtype), partial(dask_ccam.matmul, redundancy=0)
    overheads = [run_job(cluster, empty, multiply, "calm", seed, 0, 60).seconds for seed in range(3)]
    sizes = {"chunk_bytes": blocks.nbytes(blocks.inner), "block_bytes": blocks.nbytes(blocks.side)}
    overhead = max(0.0, statistics.median(overheads) - machine["latency"])
    machine |= sizes | {"overhead": overhead} | _time_calm_jobs(cluster, blocks, multiply)
    return machine | {"onset": FREEZE_AT * machine["block_seconds"]}
