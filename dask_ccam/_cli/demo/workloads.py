"""The demo's work, done with plain Dask and with dask_ccam from the same inputs."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.utils import key_split
from distributed import Client, as_completed, futures_of, wait

import dask_ccam

WORKERS = 5  # four blocks and one parity
STEPS = 12
READS, READ_SECONDS = 20, 0.2

_disk_answers = threading.Event()
_disk_answers.set()

Advance = Callable[[float], None]  # takes the fraction that is done
Computation = Callable[[Advance], np.ndarray]


@dataclass
class Workload:
    """One computation in both forms, and NumPy's answer."""

    plain: Computation
    coded: Computation
    expected: np.ndarray
    holder: str | None = None  # a worker that has rows of the matrix for both


def product(client: Client, size: int) -> Workload:
    """One product of 2 x 2 blocks, from inputs in the workers' memory."""
    half, random = -(-size // 2), da.random.default_rng(0)
    a, b = client.persist(
        [random.random((size, size), chunks=(half, size)), random.random((size, size), chunks=(size, half))]
    )

    def job(multiply: Callable[[da.Array, da.Array], da.Array]) -> Computation:
        def run(advance: Advance) -> np.ndarray:
            result = client.persist(multiply(a, b))
            futures = futures_of(result)
            for done, _ in enumerate(as_completed(futures), 1):
                advance(done / (len(futures) + 1))
            return _fetch(client, result)

        return run

    expected = _fetch(client, a) @ _fetch(client, b)
    return Workload(job(da.matmul), job(lambda a, b: dask_ccam.matmul(a, b, redundancy=1)), expected)


def iteration(client: Client, size: int) -> Workload:
    """Power iteration with a matrix that stays on the workers: as chunks, or encoded once."""
    matrix = client.persist(da.random.default_rng(1).random((size, size), chunks=(-(-size // WORKERS), size)))
    wait(matrix)
    encoded = dask_ccam.encode(matrix, redundancy=1, client=client)
    holders = client.who_has()
    with_chunks = {holders[future.key][0] for future in futures_of(matrix)}
    # The last block of a stripe is its parity, which no step would miss.
    plain_blocks = (key for key in holders if key_split(key) == "ccam-block" and key[1] < WORKERS - 1)
    with_both = with_chunks.intersection(holders[key][0] for key in plain_blocks)

    def job(operand: Any) -> Computation:
        def run(advance: Advance) -> np.ndarray:
            vector = np.linspace(-1, 2, size)
            for step in range(STEPS):
                vector = operand @ vector
                vector = vector if isinstance(vector, np.ndarray) else vector.compute(scheduler=client)
                vector = vector / np.linalg.norm(vector)
                advance((step + 1) / STEPS)
            return vector

        return run

    expected = job(_fetch(client, matrix))(lambda done: None)
    return Workload(job(matrix), job(encoded), expected, min(with_both or with_chunks))


def _read(number: int) -> int:
    time.sleep(READ_SECONDS)
    _disk_answers.wait()
    return number


def _set_disk(answers: bool) -> None:
    _disk_answers.set() if answers else _disk_answers.clear()


@contextmanager
def hung_disk(client: Client, worker: str) -> Iterator[None]:
    """The worker itself stays well, and only its reads wait."""
    client.run(_set_disk, False, workers=[worker])
    try:
        yield
    finally:
        client.run(_set_disk, True, workers=[worker])


def reads(client: Client) -> Workload:
    """Calls through `client.map`, each of which waits for its worker's disk."""

    def plain(advance: Advance) -> np.ndarray:
        futures = client.map(_read, range(READS), pure=False)
        for done, _ in enumerate(as_completed(futures), 1):
            advance(done / (READS + 1))
        return np.array(client.gather(futures))

    def protected(advance: Advance) -> np.ndarray:
        with dask_ccam.protect():
            return plain(advance)

    return Workload(plain, protected, np.arange(READS))


def _fetch(client: Client, persisted: da.Array) -> np.ndarray:
    futures = {future.key: future for future in futures_of(persisted)}
    blocks = client.gather(futures, direct=True)
    rows, columns = map(range, persisted.numblocks)
    return np.block([[blocks[persisted.name, row, column] for column in columns] for row in rows])
