"""Products under whole-worker faults: the table in the README.

    python -m benchmarks storm                          every workload in every weather
    python -m benchmarks storm wave -w calm freeze      some of them
    python -m benchmarks storm wave --engine dask       plain Dask in the same weather

Each figure is a median, as a multiple of plain Dask's time on a calm cluster. Measured runs alternate with
calm runs of plain Dask, because speed drifts over minutes. `--engine dask -w calm` shows the noise that is
left: it would print 1.00 if there were none.

The table goes to standard output as Markdown, and each run to standard error. Exits 1 if a median of
dask_ccam's is over its target, or a run is over 1.5 times the target, fails or gives a wrong answer.
"""

from benchmarks.storm import command
from benchmarks.storm.products import WORKLOADS


def main() -> int:
    return command.run(WORKLOADS, __doc__)
