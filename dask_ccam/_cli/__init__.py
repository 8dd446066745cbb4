"""`dask ccam`. Every `dask` command imports this package, so commands import what they need when run."""

import click

from dask_ccam._cli.demo import demo
from dask_ccam._cli.report import report
from dask_ccam._cli.simulate import simulate


@click.group(commands=[demo, report, simulate])
def ccam() -> None:
    """Linear algebra that does not wait for stragglers."""
