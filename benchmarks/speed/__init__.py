"""Speed and memory with no straggler, each beside its peer.

    python -m benchmarks speed                 every row
    python -m benchmarks speed floats grid     some of them

Exits 1 if a target is missed.
"""

from __future__ import annotations

import os
from functools import partial

from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks.harness.options import count, one_of, parser_for
from benchmarks.speed import cluster, kernels, stores
from benchmarks.speed.table import HEADER

ROWS = {
    "floats": kernels.floats,
    "ints": kernels.ints,
    "coding": kernels.coding,
    "first-task": kernels.first_task,
    "gpu": kernels.gpu,
    "gram": cluster.gram,
    "grid": cluster.grid,
    "grid-persisted": partial(cluster.grid, persist=True),
    "tiny": cluster.tiny,
    "zarr": stores.without_parity,
    "zarr-parity": stores.with_parity,
}


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("rows", nargs="*", type=one_of(ROWS), metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--repeats", type=count, default=3, help="runs behind each median (default: 3)")
    options = parser.parse_args()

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
