#!/usr/bin/env python3
"""Speed and memory with no straggler, each beside its peer. Exits 1 if a target is missed.

python benchmarks/gamma.py                 every row
python benchmarks/gamma.py floats grid     some of them
"""

from __future__ import annotations

import argparse
import os
import sys
from functools import partial

import gamma_kernels
import scale_cluster
import scale_zarr
from gamma_table import HEADER
from threadpoolctl import threadpool_info, threadpool_limits

ROWS = {
    "floats": gamma_kernels.floats,
    "ints": gamma_kernels.ints,
    "coding": gamma_kernels.coding,
    "first-task": gamma_kernels.first_task,
    "gpu": gamma_kernels.gpu,
    "gram": scale_cluster.gram,
    "grid": scale_cluster.grid,
    "grid-persisted": partial(scale_cluster.grid, persist=True),
    "tiny": scale_cluster.tiny,
    "zarr": scale_zarr.without_parity,
    "zarr-parity": scale_zarr.with_parity,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--repeats", type=int, default=3, help="runs behind each median (default: 3)")
    options = parser.parse_args()
    if unknown := [row for row in options.rows if row not in ROWS]:
        parser.error(f"no row is called {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    blas = ", ".join(
        f"{lib['internal_api']} {lib['version']} {lib.get('architecture', '')}" for lib in threadpool_info()
    )
    print(f"{os.cpu_count()} cores; {blas}; OPENBLAS_CORETYPE={os.environ.get('OPENBLAS_CORETYPE', '')}")
    print(HEADER)
    missed = False
    with threadpool_limits(1):
        for row in options.rows or ROWS:
            for line in ROWS[row](options.repeats):
                print(line, flush=True)
                missed |= not (line.met or line.excused)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
