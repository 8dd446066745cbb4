"""Whole jobs on sixteen hosts, in the faults that real clusters have.

    python -m benchmarks fleet                                   every job in every weather
    python -m benchmarks fleet sweep -w hang broken --runs 1     some of them
    python -m benchmarks fleet sweep --engine spark dask_ccam    beside another rival

The tasks wait for a device and not for the CPU, so sixteen workers fit on two cores. The jobs carry no
marker, and every setting of dask_ccam has its default. Each figure is a median, as a multiple of plain Dask's
calm time. The table goes to standard output as Markdown, and each run to standard error. Linux only.
"""


def main() -> None:
    from benchmarks.fleet import command  # the workers import this package too

    command.run(__doc__)
