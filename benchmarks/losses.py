"""A shuffle and a stencil on real data under `protect()`, when calm and with two workers killed.

Four worker processes do the arithmetic, and nothing waits. Time and the peak of the workers' resident memory
are multiples of plain Dask's calm ones, which are measured in turns. Exits 1 if a target is missed.
"""

from __future__ import annotations

import contextlib
import logging
import uuid
from collections.abc import Callable
from functools import partial

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client

import dask_ccam
from benchmarks.harness import local
from benchmarks.harness.faults import scheduled
from benchmarks.harness.options import count, factor, one_of, parser_for

WORKERS = 4
MOMENTS = 0.35, 0.7  # of the kills, in calm times
CALM_TIME, CALM_MEMORY, KILLED_TIME = 1.1, 1.4, 1.5
ROWS, COLUMNS, SIDE = 500_000, 8, 1000  # a partition of 32 MB, and a chunk of 8 MB


def _partition(seed: int, name: str) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.random((ROWS, COLUMNS - 1))).add_prefix("x")
    return frame.assign(key=rng.integers(0, 10**6, ROWS))


def _summary(rows: pd.DataFrame) -> pd.Series:
    return pd.Series([len(rows), rows.key.nunique(), (rows.key * np.arange(len(rows))).sum()])


def shuffle(scale: float) -> object:
    """2 GB in 64 partitions. The answer depends on the rows' order."""
    rows = dd.from_map(_partition, range(max(2, round(64 * scale))), name=uuid.uuid4().hex, meta=_META)
    return (
        rows.shuffle("key", shuffle_method="p2p")
        .map_partitions(_summary, meta=(None, int))
        .compute()
        .tolist()
    )


def _react_and_diffuse(field: np.ndarray) -> np.ndarray:
    around = sum(np.roll(field, shift, axis) for shift in (-1, 1) for axis in (0, 1))
    return 0.5 * np.sin(field) + 0.125 * around


def stencil(scale: float) -> object:
    """Sixty steps of `map_overlap` on twenty chunks of 8 MB."""
    shape = max(2, round(20 * scale)) * SIDE, SIDE
    field = da.random.default_rng(0).random(shape, chunks=SIDE).map_blocks(np.copy, name=uuid.uuid4().hex)
    for _ in range(60):
        field = field.map_overlap(_react_and_diffuse, depth={0: 1}, boundary="periodic", dtype=float)
    return field.sum(axis=1).compute().tolist()


_META = pd.DataFrame(np.empty((0, COLUMNS - 1))).add_prefix("x").assign(key=np.empty(0, int))
JOBS = {"shuffle": shuffle, "stencil": stencil}


def _kill(client: Client, worker: int) -> None:
    client.sync(client.cluster.workers[worker].process.process.kill)


def measure(
    client: Client, job: Callable[[], object], answer: object, engine: str, calm: float
) -> local.Cost:
    def run() -> None:
        kills = [(calm * moment, partial(_kill, client, worker)) for worker, moment in enumerate(MOMENTS)]
        protection = dask_ccam.protect() if "protect" in engine else contextlib.nullcontext()
        with scheduled(kills if "killed" in engine else []), protection:
            assert job() == answer

    (dask_ccam.install if "protect" in engine else dask_ccam.uninstall)(client)
    cost = local.measure(client, run, may_lose_workers="killed" in engine)
    client.wait_for_workers(WORKERS)
    return cost


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("jobs", nargs="*", type=one_of(JOBS), help=", ".join(JOBS))
    parser.add_argument("--scale", type=factor, nargs="+", default=[0.1, 1.0], help="of the data")
    parser.add_argument("--runs", type=count, default=3)
    parser.add_argument("--plain-killed", action="store_true", help="also time plain Dask with the kills")
    options, met = parser.parse_args(), True
    engines = ["protect", "protect, killed", *["plain, killed"] * options.plain_killed]
    print("| Job | Scale | Plain Dask |", *(f"{engine}: time, memory |" for engine in engines))
    print("|---" * (3 + len(engines)) + "|")
    settings = {"distributed.deploy.lost-worker-timeout": "1h"}
    with dask.config.set(settings), local.local_cluster(WORKERS, silence_logs=logging.CRITICAL) as client:
        for name in options.jobs or JOBS:
            for scale in options.scale:
                job = partial(JOBS[name], scale)
                answer, runs = job(), []
                for _ in range(options.runs):
                    JOBS[name](0.1)  # a worker that has been replaced loads its libraries
                    plain = measure(client, job, answer, "plain", 0.0)
                    runs.append(
                        [plain, *(measure(client, job, answer, each, plain.seconds) for each in engines)]
                    )
                plain, *others = np.median(runs, axis=0)[:, :2]
                ratios = others / plain
                cells = (f"{seconds:.2f}, {memory:.2f} |" for seconds, memory in ratios)
                print(f"| `{name}` | {scale:g} | {plain[0]:.1f} s, {plain[1]:,.0f} MB |", *cells, flush=True)
                holds = ratios[0, 0] < CALM_TIME and ratios[0, 1] < CALM_MEMORY and ratios[1, 0] < KILLED_TIME
                met &= bool(holds or scale < 1)
    return int(not met)
