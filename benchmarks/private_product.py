"""The CPU time of `private_matmul` on the workers and on the client, in plain products.

    python -m benchmarks private_product --size 3000 --workers 9

The plain product runs on one thread, between the private ones. The client's time includes the scheduler's,
as they share a process. The first call, which compiles the client's kernels, is not counted.
"""

import statistics
import time

import numpy as np
from threadpoolctl import threadpool_limits

import dask_ccam
from benchmarks.harness.local import local_cluster
from benchmarks.harness.options import count, parser_for

TARGETS = {"workers": 16, "client": 2}  # at the default options
TOLERANCES = {"float64": 1e-13, "float32": 1e-5}


def measure(client, a, b, **options):
    with threadpool_limits(1):
        start = time.thread_time()
        expected = a @ b
        plain = time.thread_time() - start

    def clocks():
        return np.array([sum(client.run(time.process_time).values()), time.process_time()])

    before = clocks()
    product = dask_ccam.private_matmul(a, b, **options)
    workers, own = clocks() - before
    norms = np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0))
    error = (np.abs(product - expected) / norms).max()
    return {"plain": plain, "workers": workers / plain, "client": own / plain, "error": error}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--size", type=count, default=3000)
    parser.add_argument("--workers", type=count, default=9)
    parser.add_argument("--dtype", choices=TOLERANCES, default="float64")
    parser.add_argument("--colluding", type=count, default=1)
    parser.add_argument("--redundancy", type=int, default=1)
    parser.add_argument("--repeats", type=count, default=3)
    args = parser.parse_args()

    a, b = np.random.default_rng(0).standard_normal((2, args.size, args.size), dtype=args.dtype)
    options = {"colluding": args.colluding, "redundancy": args.redundancy}
    with local_cluster(args.workers) as client:
        runs = [measure(client, a, b, **options) for _ in range(args.repeats + 1)][1:]

    print(f"plain product: {statistics.median(run['plain'] for run in runs):.2f} s")
    met = True
    for name, target in TARGETS.items():
        ratios = [run[name] for run in runs]
        met &= statistics.median(ratios) < target
        print(
            f"{name}: {statistics.median(ratios):.2f} plain products "
            f"({min(ratios):.2f} to {max(ratios):.2f}; the target at the defaults is under {target})"
        )
    error = max(run["error"] for run in runs)
    print(f"largest difference from NumPy, over the norms: {error:.1e}")
    judged = vars(args) == vars(parser.parse_args(["--repeats", str(args.repeats)]))
    return int(error > TOLERANCES[args.dtype] or (judged and not met))
