"""The command line and the table, which `storm` and `jobs` share."""

from __future__ import annotations

import importlib.util
import statistics
import sys
from collections.abc import Iterable, Mapping
from functools import partial

from benchmarks.harness.options import count, factor, one_of, parser_for
from benchmarks.storm.measure import ENGINES, Cell, Method, measure
from benchmarks.storm.weather import WEATHERS
from benchmarks.storm.workload import Workload

note = partial(print, file=sys.stderr, flush=True)


def _line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def table(rows: Mapping[str, Mapping[str, Cell]]) -> str:
    """Markdown, from each workload's title and its cell in each weather."""
    weathers = list(next(iter(rows.values())))
    lines = [_line(["Work", "Plain Dask, all well", *map(WEATHERS.get, weathers)])]
    lines.append("|---" * (len(weathers) + 2) + "|")
    for title, cells in rows.items():
        calm = statistics.median(cell.calm_seconds for cell in cells.values())
        lines.append(_line([title, f"{calm:.1f} s", *(cells[weather] for weather in weathers)]))
    return "\n".join(lines)


def _parse(workloads: Mapping[str, Workload], doc: str | None) -> tuple[list[str], Method]:
    parser = parser_for(doc)
    add = parser.add_argument
    add("names", nargs="*", type=one_of(workloads), metavar="WORKLOAD", help=", ".join(workloads))
    add("-w", "--weather", dest="weathers", nargs="+", choices=WEATHERS, default=list(WEATHERS))
    add("--engine", choices=ENGINES, default="dask_ccam")
    add("--runs", type=count, default=5, help="for each fault; calm gets three times as many")
    add("--quick", action="store_true", help="warm up, and run plain Dask and calm weather, less often")
    add("--seed", type=int, default=0)
    add("--workers", type=count, default=8)
    add("--scale", type=factor, default=1.0, help="of the data's lengths; the targets are for 1")
    options = vars(parser.parse_args())
    names, method = options.pop("names"), Method(**options)
    if method.seed < 0:
        parser.error("--seed must not be negative")
    able = [name for name, workload in workloads.items() if workload.spark or method.engine != "spark"]
    if not able or set(names) - set(able):
        parser.error(f"Spark can run {' and '.join(able) or 'none'} of these workloads")
    if method.engine == "spark" and not importlib.util.find_spec("pyspark"):
        parser.error("--engine spark needs Java and pyspark: pip install pyspark")
    return names or able, method


def run(workloads: Mapping[str, Workload], doc: str | None) -> int:
    names, method = _parse(workloads, doc)
    rows: dict[str, dict[str, Cell]] = {}
    misses = []
    for name in names:
        workload = workloads[name]
        for weather, cell in measure(workload, method):
            rows.setdefault(workload.title, {})[weather] = cell
            runs = " ".join(f"{ratio:.2f}" for ratio in cell.ratios)
            note(f"{name:8}{weather:7}{cell} of {cell.calm_seconds:.2f} s; runs {runs}")
            if method.engine == "dask_ccam" and not cell.meets(target := workload.target(weather)):
                misses.append(f"{name}/{weather} {cell}, worst {max(cell.ratios):.2f}, target {target}")
    print(f"Time of {ENGINES[method.engine]}, as a multiple of plain Dask's time with no fault:\n")
    print(table(rows), flush=True)
    for miss in misses:
        note(f"missed: {miss}")
    return int(bool(misses))
