"""`dask ccam demo`."""

from __future__ import annotations

import click


@click.command()
@click.option(
    "--fault",
    type=click.Choice(["freeze", "slow"]),
    default="freeze",
    show_default=True,
    help="Stop a worker process, or make it ten times slower.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(1, 120),
    default=10,
    show_default=True,
    help="How long the fault lasts, unless the job ends first.",
)
@click.option(
    "--size",
    type=click.IntRange(100, 10_000),
    default=3000,
    show_default=True,
    help="Rows and columns of the product.",
)
@click.option(
    "--dashboard-address", default="127.0.0.1:8787", show_default=True, help="Where the dashboard listens."
)
@click.option("--keep", is_flag=True, help="Then keep the cluster busy and faulty until Ctrl-C, to watch it.")
def demo(fault: str, seconds: float, size: int, dashboard_address: str, keep: bool) -> None:
    """Race plain Dask against dask_ccam on a local cluster with a straggler."""
    from dask_ccam._cli.demo.comparison import run

    run(fault, seconds, size, dashboard_address, keep)
