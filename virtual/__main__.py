"""`python -m virtual`."""

from __future__ import annotations

import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import click

from benchmarks.fleet.jobs import JOBS
from benchmarks.fleet.weather import WEATHERS
from virtual import fleet, soak


@click.group()
def main() -> None:
    """Run dask_ccam on a cluster in virtual time."""


def _without_trace(seed: int) -> soak.Outcome:
    outcome = soak.run(seed)
    return outcome._replace(
        trace=[line for line in outcome.trace if "FAULT" in line and "is over" not in line]
    )


@main.command("soak")
@click.option("--seeds", default=10_000, show_default=True, help="How many.")
@click.option("--first", default=0, show_default=True)
@click.option(
    "--every", default=1, show_default=True, help=f"{len(soak.jobs.JOBS)} keeps to one kind of job."
)
@click.option("--processes", default=os.cpu_count(), show_default=True)
def soak_command(seeds: int, first: int, every: int, processes: int) -> None:
    """Random jobs under random faults. It names each seed that fails."""
    start, failed, seconds, faults = time.monotonic(), 0, 0.0, Counter[str]()
    with ProcessPoolExecutor(processes) as pool:
        for outcome in pool.map(_without_trace, range(first, first + seeds * every, every), chunksize=10):
            seconds += outcome.seconds
            faults.update(line.split()[2] for line in outcome.trace)
            if outcome.failure:
                failed += 1
                click.echo(f"seed {outcome.seed} ({outcome.job}): {outcome.failure.splitlines()[-1][:200]}")
    click.echo(f"faults: {', '.join(f'{count} {kind}' for kind, count in faults.most_common())}")
    click.echo(
        f"{failed} of {seeds} failed; {seconds:.0f} virtual seconds in {time.monotonic() - start:.0f} s"
    )
    sys.exit(bool(failed))


@main.command()
@click.argument("seed", type=int)
def replay(seed: int) -> None:
    """Print the trace of one seed of the soak, and how it failed."""
    outcome = soak.run(seed)
    click.echo("\n".join([*outcome.trace, outcome.failure, f"{outcome.job}, trace {outcome.digest}"]))
    sys.exit(bool(outcome.failure))


@main.command("fleet")
@click.argument("jobs", nargs=-1, type=click.Choice(list(JOBS)))
@click.option("-w", "--weather", "weathers", multiple=True, type=click.Choice(list(WEATHERS)))
@click.option("--workers", default=16, show_default=True)
@click.option("--runs", default=1, show_default=True)
def fleet_command(jobs: tuple[str, ...], weathers: tuple[str, ...], workers: int, runs: int) -> None:
    """Time whole jobs under protect(), as multiples of plain Dask's calm time."""
    for job in jobs or JOBS:
        calm = fleet.seconds(job, workers, protected=False)
        click.echo(f"{job}: plain Dask takes {calm:.1f} s when calm")
        for weather in weathers or WEATHERS:
            ratios = (fleet.seconds(job, workers, True, weather, calm, seed) / calm for seed in range(runs))
            words = (f"{ratio:.2f}".replace("inf", "stuck").replace("nan", "failed") for ratio in ratios)
            click.echo(f"  {weather:7} {' '.join(words)}")


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":  # the order of sets of keys depends on it
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    main()
