"""Plain Dask, rescue alone, replication, parity and `auto`, in five kinds of weather.

    python -m benchmarks strategies --json results.json          everything
    python -m benchmarks strategies -b heavy -w freeze -s rescue parity auto

The job is a product of 3 x 2 blocks on eight paced workers, five of which hold an input chunk. At the start
the blocks are sized to take a worker 0.3 s (light) or 1 s (heavy).

    slow     a worker that holds a chunk is ten times slower throughout
    flaky    every 0.3 s, each worker is ten times slower with a chance of 20%
    freeze   a worker that is multiplying stops for good, 70% of the way through its block
    link     a worker that holds a chunk sends 1 MB/s

In each row `auto` has three jobs to learn from, and then the strategies take turns.
The n-th run of every strategy meets the same faults. Every answer is checked against NumPy.
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

import dask.array as da

import dask_ccam
from benchmarks.harness.link import LinkedCluster
from benchmarks.harness.options import count, parser_for
from benchmarks.strategies import job as jobs
from benchmarks.strategies.job import BLOCKS, WEATHERS, WORKERS, Blocks, Multiply, Run, run_job
from benchmarks.strategies.machine import fit, load_kernels, measure_machine

PARITIES = 2
STRATEGIES: dict[str, Multiply] = {
    "dask": da.matmul,
    "rescue": partial(dask_ccam.matmul, redundancy=0),
    "replication": partial(dask_ccam.matmul, code="replication", redundancy=1),
    "parity": partial(dask_ccam.matmul, redundancy=PARITIES),
    "auto": partial(dask_ccam.matmul, redundancy="auto"),
}
FIXED = ("rescue", "replication", "parity")
LEARNING_JOBS = 3
TOLERANCE = 1.1
# In calm times. Plain Dask's first stuck run ends its cell, because waiting for the rest tells nothing new.
DASK_CUT_OFF, CUT_OFF = 4, 6


def prepare(cluster: LinkedCluster, blocks: Blocks) -> Blocks:
    """Have the workers load their kernels, and size the blocks to them."""
    cluster.client.run(load_kernels)
    for seed in range(4):
        run_job(cluster, blocks, STRATEGIES["parity"], "unpaced", seed, 0, 60)
    return fit(cluster, blocks)


def summarise(runs: list[Run]) -> dict:
    seconds = [run.seconds for run in runs]
    return {
        "mean": statistics.mean(seconds),
        "median": statistics.median(seconds),
        "worst": max(seconds),
        "cpu_seconds": statistics.mean(run.cpu_seconds for run in runs),
        "stuck": sum(run.stuck for run in runs),
        "runs": [asdict(run) for run in runs],
    }


def measure_row(
    cluster: LinkedCluster, blocks: Blocks, weather: str, machine: dict, args: argparse.Namespace
) -> dict:
    def run(name: str, number: int) -> Run:
        limit = machine["calm_seconds"] * (DASK_CUT_OFF if name == "dask" else CUT_OFF)
        seed = 1000 * args.seed + number
        return run_job(cluster, blocks, STRATEGIES[name], weather, seed, machine["onset"], limit)

    runs: dict[str, list[Run]] = {name: [] for name in STRATEGIES if name in args.strategies}
    if "auto" in runs:
        for number in range(LEARNING_JOBS):
            run("auto", args.runs + number)
    for number in range(args.runs):
        for name, done in runs.items():
            if not (name == "dask" and done and done[-1].stuck):
                done.append(run(name, number))
    return {name: summarise(done) for name, done in runs.items()}


def judge(cells: dict) -> dict | None:
    fixed = [name for name in FIXED if name in cells]
    if not fixed or "auto" not in cells:
        return None
    best = min(fixed, key=lambda name: cells[name]["median"])
    ratio = cells["auto"]["median"] / cells[best]["median"]
    return {"best": best, "ratio": ratio, "holds": ratio <= TOLERANCE}


def show(row: dict) -> None:
    title = f"{row['weather']}, {row['blocks']}"
    print(f"\n{title:16}  mean  median   worst  CPU s  decoded  rescued  parities")
    for name, cell in row["cells"].items():
        runs = cell["runs"]
        if name == "dask" and cell["stuck"]:
            print(f"  {name:12} stuck: run {len(runs)} was cut off after {cell['worst']:.1f} s")
            continue
        times = "".join(f"{cell[figure]:8.2f}" for figure in ("mean", "median", "worst"))
        counts = "".join(f"{sum(run[total] for run in runs):9}" for total in ("decoded", "rescued"))
        parities = " ".join(str(run["parities"]) for run in runs if run["parities"] is not None)
        stuck = f"  {cell['stuck']} stuck and cut off" if cell["stuck"] else ""
        print(f"  {name:12}{times}{cell['cpu_seconds']:7.2f}{counts}  {parities}{stuck}")
    if verdict := row["auto"]:
        word = "within" if verdict["holds"] else "NOT within"
        print(f"  auto takes {verdict['ratio']:.2f} times as long as {verdict['best']}: {word} 10%")


def show_machine(blocks: Blocks, machine: dict) -> None:
    block = machine["block_seconds"] * (1 + machine["jitter"])
    moving = machine["chunk_bytes"] / machine["bandwidth"]
    print(
        f"  {blocks.side} x {blocks.inner} x {blocks.side} {blocks.dtype} takes {block:.2f} s, "
        f"moving one chunk {moving:.2f} s, a calm job {machine['calm_seconds']:.2f} s",
        flush=True,
    )


def parse_arguments() -> argparse.Namespace:
    parser = parser_for(__doc__)
    parser.add_argument("-b", "--blocks", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("-w", "--weather", nargs="+", choices=WEATHERS, default=WEATHERS)
    parser.add_argument("-s", "--strategies", nargs="+", choices=STRATEGIES, default=list(STRATEGIES))
    parser.add_argument("--runs", type=count, default=5, help="for each cell")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", type=Path, help="a file for the results, rewritten after each row")
    args = parser.parse_args()
    if args.seed < 0:
        parser.error("--seed must not be negative")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"{args.json.parent} is not a directory")
    return args


def main() -> None:
    args, start = parse_arguments(), time.monotonic()
    setup = {
        "workers": WORKERS, "grid": [jobs.ROWS, jobs.COLUMNS], "parities": PARITIES,
        "slowdown": jobs.SLOWDOWN, "flaky_chance": jobs.FLAKY_CHANCE, "flaky_spell": jobs.FLAKY_SPELL,
        "link_rate": jobs.LINK_RATE,
    }  # fmt: skip
    rows = []
    with LinkedCluster(WORKERS) as cluster:
        cluster.thaw()
        dask_ccam.install(cluster.client)
        fitted = {name: prepare(cluster, BLOCKS[name]) for name in args.blocks}
        # In this order, because `auto` remembers the weather.
        for weather in sorted(set(args.weather), key=WEATHERS.index):
            for name, blocks in fitted.items():
                # For each row, because a shared host's speed drifts over minutes.
                machine = measure_machine(cluster, blocks)
                cells = measure_row(cluster, blocks, weather, machine, args)
                row = {"weather": weather, "blocks": name, "machine": machine, "cells": cells}
                rows.append(row | {"auto": judge(cells)})
                show(rows[-1])
                show_machine(blocks, machine)
                if args.json:
                    args.json.write_text(json.dumps({"setup": setup, "rows": rows}, indent=1))
    if verdicts := [row["auto"]["holds"] for row in rows if row["auto"]]:
        print(f"\nauto is within 10% of the best fixed choice in {sum(verdicts)} of {len(verdicts)} rows")
    print(f"The benchmark took {time.monotonic() - start:.0f} s")
