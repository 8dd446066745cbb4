"""`dask ccam simulate`."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import click

STRATEGIES = ("uncoded", "replication", "speculation", "old-speculation", "rescue", "fixed", "adaptive")
MAX_WORKERS = 5000
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class ByteSize(click.ParamType):
    """A number of bytes, with or without a unit."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        from dask.utils import parse_bytes

        try:
            if any(map(str.isdigit, str(value))) and 0 < (size := float(parse_bytes(value))) < math.inf:
                return size
        except (ValueError, OverflowError):
            pass
        self.fail(f"{value!r} is not a positive size such as 50MB", param, ctx)


def _check_plot(ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
    """Before the simulation, which may take a while."""
    if path is None:
        return None
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise click.BadParameter(f"the name must end in one of {', '.join(PLOT_SUFFIXES)}")
    if not path.parent.is_dir():
        raise click.BadParameter(f"{path.parent} is not a directory")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise click.ClickException("--plot needs matplotlib: pip install 'dask-ccam[plot]'") from None
    return path


@click.command(context_settings={"show_default": True})
@click.option("--workers", type=click.IntRange(1, MAX_WORKERS), default=50, help="With one thread each.")
@click.option("--probability", default=0.1, help="That a worker straggles.")
@click.option("--stragglers", type=int, help="Exactly so many instead, starting with those that hold inputs.")
@click.option(
    "--fault", type=click.Choice(["slow", "freeze", "link"]), default="slow", help="What they suffer."
)
@click.option("--slowdown", default=10.0, help="Of a slow worker or link.")
@click.option("--onset", default=0.0, help="Seconds into a job at which the faults begin.")
@click.option("--spell", type=float, help="Draw the stragglers every so many seconds, not once a job.")
@click.option(
    "--grid",
    type=(int, int),
    metavar="ROWS COLUMNS",
    help="Of output blocks.  [default: for 80% of the workers]",
)
@click.option("--block-seconds", default=2.0, help="To multiply one block.")
@click.option("--jitter", default=0.05, help="Mean of an exponential added to that, as a share of it.")
@click.option("--chunk-size", "chunk_bytes", type=ByteSize(), default="50MB", help="Of each input chunk.")
@click.option("--block-size", "block_bytes", type=ByteSize(), default="50MB", help="Of each output block.")
@click.option("--bandwidth", type=ByteSize(), default="1.25GB", help="Of each worker, a second.")
@click.option("--latency", default=0.0, help="Seconds of scheduling for each task.")
@click.option("--load-seconds", default=0.2, help="To make an input chunk again.")
@click.option("--scattered", is_flag=True, help="The input chunks cannot be made again.")
@click.option(
    "--strategy",
    "names",
    type=click.Choice(STRATEGIES),
    multiple=True,
    help="May be repeated.  [default: all]",
)
@click.option(
    "--redundancy", type=click.IntRange(0, 64), default=2, help="Parities in each group, for fixed."
)
@click.option("--rescue/--no-rescue", default=True, help="Whether fixed and adaptive rescue too.")
@click.option(
    "--jobs", type=click.IntRange(min=1), help="For each strategy.  [default: by the cluster's size]"
)
@click.option("--seed", default=0)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, not a table.")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=_check_plot,
    help="Also draw the results, to a .png, .svg or .pdf file.",
)
def simulate(
    names: tuple[str, ...],
    redundancy: int,
    rescue: bool,
    scattered: bool,
    jobs: int | None,
    seed: int,
    as_json: bool,
    plot: Path | None,
    **options: Any,
) -> None:
    """Compare strategies against stragglers on a simulated cluster."""
    from dask_ccam._simulation import display, study
    from dask_ccam._simulation.scenario import Scenario, default_grid
    from dask_ccam._simulation.strategies import standard_strategies

    options["grid"] = options["grid"] or default_grid(options["workers"])
    if scattered:
        options["load_seconds"] = None
    try:
        scenario = Scenario(**options)
    except ValueError as error:
        field, _, complaint = str(error).partition(" ")
        flag = next(param.opts[0] for param in simulate.params if param.name == field)
        raise click.UsageError(f"{flag} {complaint}") from None
    if jobs and jobs > (most := study.max_jobs(scenario, redundancy)):
        raise click.UsageError(f"--jobs must be at most {most:,} for a job of this size, not {jobs:,}")
    strategies = standard_strategies(redundancy, rescue)
    chosen = {name: strategies[name] for name in names or STRATEGIES}
    result = study.simulate(scenario, chosen, jobs or study.default_jobs(scenario, redundancy), seed)
    click.echo(json.dumps(result.to_dict(), indent=2) if as_json else display.table(result))
    if plot:
        try:
            display.plot(result).savefig(plot)
        except OSError as error:
            raise click.FileError(str(plot), error.strerror) from None
