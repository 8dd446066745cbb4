"""`dask ccam`. Every `dask` command imports this package, so commands import what they need when run."""

import click


@click.group()
def ccam() -> None:
    """Linear algebra that does not wait for stragglers."""
