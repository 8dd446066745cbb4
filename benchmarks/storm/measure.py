"""Time one workload on one engine, in turns with plain Dask on a calm cluster."""

from __future__ import annotations

import contextlib
import faulthandler
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import numpy as np

import dask_ccam
from benchmarks.harness.faults import Fault, scheduled
from benchmarks.harness.paced import PacedCluster
from benchmarks.harness.pacer import PacedWorkers
from benchmarks.storm.spark import PacedSpark
from benchmarks.storm.weather import faults
from benchmarks.storm.workload import Draw, Job, Workload

ENGINES = {
    "dask_ccam": "dask_ccam",
    "dask": "plain Dask",
    "dask-ttl": "Dask with `worker-ttl` at 5 s",
    "spark": "Spark with speculation",
}
WARM_UPS = 3
GIVE_UP = 8  # after this many calm times every fault is lifted and the run counts as stuck
HUNG = 300  # seconds after which a run ends the benchmark, with every thread's stack


@dataclass(frozen=True)
class Method:
    """The options of the command line."""

    engine: str
    weathers: list[str]
    runs: int
    seed: int
    workers: int
    scale: float
    quick: bool


@dataclass(frozen=True)
class Cell:
    """The runs of one workload in one weather."""

    calm_seconds: float  # of plain Dask
    seconds: list[float]  # infinite for a run that was stuck
    failed: int  # further runs, which raised or gave a wrong answer

    @property
    def ratios(self) -> list[float]:
        return [seconds / self.calm_seconds for seconds in self.seconds] + [math.inf] * self.failed

    def meets(self, target: float) -> bool:
        return statistics.median(self.ratios) <= target and max(self.ratios) <= 1.5 * target

    def __str__(self) -> str:
        counts = {"stuck": self.seconds.count(math.inf), "failed": self.failed}
        trouble = ", ".join(f"{n} of {len(self.ratios)} {word}" for word, n in counts.items() if n)
        if (median := statistics.median(self.ratios)) == math.inf:
            return trouble
        return f"{median:.2f} ({trouble})" if trouble else f"{median:.2f}"


def timed(cluster: PacedWorkers, build: Callable[[], Job], events: list[Fault]) -> float:
    """Seconds for one run; NaN if it raised or its answer was wrong."""
    faulthandler.dump_traceback_later(HUNG, exit=True, file=sys.__stderr__)
    try:
        with cluster.unpaced():
            job = build()
        with scheduled(events):
            start = perf_counter()
            answer = job.run()
            seconds = perf_counter() - start
        np.testing.assert_allclose(answer, job.expected, rtol=1e-9)
        return seconds
    except Exception as error:
        print(f"  {type(error).__name__}: {str(error).strip()[:200]}", file=sys.stderr)
        return math.nan
    finally:
        faulthandler.cancel_dump_traceback_later()
        cluster.heal()


def measure(workload: Workload, method: Method) -> Iterator[tuple[str, Cell]]:
    rng = np.random.default_rng(method.seed)

    def run(cluster: PacedWorkers, build: Callable[[Draw], Job], events: list[Fault]) -> float:
        return timed(cluster, partial(build, Draw(int(rng.integers(1 << 32)), method.scale)), events)

    with contextlib.ExitStack() as stack:
        options = {"scheduler_kwargs": {"worker_ttl": "5s"}} if method.engine == "dask-ttl" else {}
        dask = stack.enter_context(PacedCluster(method.workers, **options))

        def run_plain() -> float:
            if math.isnan(seconds := run(dask, partial(workload.build, None, dask.client), [])):
                raise RuntimeError("plain Dask failed on a calm cluster, so there is nothing to compare with")
            return seconds

        def warm_up(cluster: PacedWorkers, build: Callable[[Draw], Job], times: int) -> None:
            """Imports and compilation. They are paced, or the plugin would learn the wrong speed."""
            for _ in range(times):
                run(cluster, build, [])

        # These go first, while the cluster has never seen dask_ccam.
        warm_up(dask, partial(workload.build, None, dask.client), 1 if method.quick else WARM_UPS)
        plain = [run_plain() for _ in range(1 if method.quick else 3)]
        calm = statistics.median(plain)
        if method.engine == "spark":
            cluster = stack.enter_context(PacedSpark(method.workers))
            build = partial(workload.spark, cluster.context)
        else:
            library = dask_ccam if method.engine == "dask_ccam" else None
            cluster, build = dask, partial(workload.build, library, dask.client)
        warm_up(cluster, build, WARM_UPS if method.engine == "spark" else 2)
        for weather in method.weathers:
            plain, times, give_up = plain[-1:] if method.quick else [run_plain()], [], GIVE_UP * calm
            count = 3 * method.runs if weather == "calm" and not method.quick else method.runs
            for done in range(1, count + 1):
                times.append(run(cluster, build, faults(cluster, weather, calm, give_up, rng)))
                if done == count or not method.quick:
                    plain.append(run_plain())
            calm = statistics.median(plain)
            ended = [math.inf if t > give_up else t for t in times if not math.isnan(t)]
            yield weather, Cell(calm, ended, len(times) - len(ended))
