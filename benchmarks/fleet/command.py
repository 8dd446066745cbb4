"""Run the jobs, and make a table of their times."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import random
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence

import dask_ccam
from benchmarks.fleet.hosts import DaskHosts
from benchmarks.fleet.jobs import JOBS
from benchmarks.fleet.spark import SparkHosts
from benchmarks.fleet.weather import STUCK, WEATHERS, forecast
from benchmarks.harness.faults import Fault, scheduled
from benchmarks.harness.options import count, one_of, parser_for

ENGINES = {"dask": "plain Dask", "dask_ccam": "`protect()`", "spark": "Spark"}

Cells = Mapping[str, Sequence[float]]  # by weather, the ratio of each run; NaN if it raised


def _timed(hosts: DaskHosts | SparkHosts, engine: str, job: str, faults: list[Fault]) -> float:
    run = hosts.job(job, random.randrange(1 << 30))  # so that no key is known from an earlier run
    start = time.perf_counter()
    try:
        with scheduled(faults):
            with dask_ccam.protect() if engine == "dask_ccam" else contextlib.nullcontext():
                run()
            return time.perf_counter() - start
    except AssertionError:
        raise
    except Exception as error:
        print(f"  {error!r:.150}", file=sys.stderr)
        return math.nan
    finally:
        hosts.settle()


def cell(ratios: Sequence[float]) -> str:
    if failed := sum(map(math.isnan, ratios)):
        return "fails" if failed == len(ratios) else f"{failed} of {len(ratios)} fail"
    if (stuck := sum(ratio > STUCK for ratio in ratios)) == len(ratios):
        return "stuck"
    return f"{statistics.median(ratios):.2f}" + f" ({stuck} of {len(ratios)} stuck)" * bool(stuck)


def table(rows: Mapping[tuple[str, str], Cells], weathers: Sequence[str]) -> Iterator[str]:
    yield f"| Job | Engine | {' | '.join(WEATHERS[weather] for weather in weathers)} |"
    yield "|---" * (2 + len(weathers)) + "|"
    for (job, engine), cells in sorted(rows.items(), key=lambda row: list(JOBS).index(row[0][0])):
        texts = (cell(cells[weather]) if weather in cells else "" for weather in weathers)
        yield f"| `{job}` | {ENGINES[engine]} | {' | '.join(texts)} |"


def run(doc: str | None) -> None:
    parser = parser_for(doc)
    parser.add_argument("jobs", nargs="*", type=one_of(JOBS), help=", ".join(JOBS))
    parser.add_argument("-w", "--weather", nargs="+", choices=WEATHERS, default=list(WEATHERS))
    parser.add_argument("--engine", nargs="+", choices=ENGINES, default=["dask", "dask_ccam"])
    parser.add_argument("--runs", type=count, default=3)
    parser.add_argument("--seed", type=int, default=0, help="of the faults' moments and victims")
    options = parser.parse_args()
    jobs = options.jobs or list(JOBS)
    if "spark" in options.engine and not (jobs == ["sweep"] and importlib.util.find_spec("pyspark")):
        parser.error("Spark runs only sweep, and needs Java and pyspark: pip install pyspark")
    rows: dict[tuple[str, str], dict[str, list[float]]] = {}

    def measure(hosts: DaskHosts | SparkHosts, engine: str, weathers: list[str]) -> None:
        if engine != "dask":
            _timed(hosts, engine, "sweep", [])  # the workers load its code
        for job in jobs:
            for weather in weathers:
                ratios = rows.setdefault((job, engine), {})[weather] = []
                for number in range(options.runs):
                    faults = forecast(hosts, weather, calm[job], random.Random(options.seed + number))
                    seconds = _timed(hosts, engine, job, [*faults, (STUCK * calm[job], hosts.heal)])
                    ratios.append(seconds / calm[job])
                    print(f"{job}, {engine}, {weather}: {ratios[-1]:.2f}", file=sys.stderr, flush=True)

    with DaskHosts() as hosts:  # plain Dask goes first, while there is no plugin
        calm = {job: min(_timed(hosts, "dask", job, []) for _ in range(2)) for job in jobs}
        for engine in filter(options.engine.__contains__, ("dask", "dask_ccam")):
            measure(hosts, engine, options.weather)
    if "spark" in options.engine:
        with SparkHosts() as executors:
            measure(executors, "spark", [each for each in options.weather if each in SparkHosts.WEATHERS])
    print(*table(rows, options.weather), sep="\n")
    print("\nPlain Dask's calm times:", ", ".join(f"{job} {seconds:.1f} s" for job, seconds in calm.items()))
