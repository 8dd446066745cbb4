"""`dask ccam`. Every `dask` command imports this package, so commands import what they need when run."""

import click

from dask_ccam._cli.demo import demo
from dask_ccam._cli.report import report
from dask_ccam._cli.simulate import simulate


@click.group()
def ccam() -> None:
    """Linear algebra that does not wait for stragglers."""


ccam.add_command(demo)
ccam.add_command(report)
ccam.add_command(simulate)
