"""What the rewrite adds to building and optimizing graphs that hold no product."""

import contextlib
import gc
import statistics
import time

import dask
import dask.array as da

import dask_ccam


def elementwise():
    """Many arrays and few tasks, which is the worst case for a hook that sees every array."""
    x = da.ones((100, 100), chunks=50)
    for step in range(100):
        x = x * 2 + step
    return x


def sums_and_slices():
    """Layers that are named like the end of a product, so that each needs a second look."""
    x = da.ones((400, 400), chunks=100)
    for _ in range(15):
        x = x[::-1] - x.sum(axis=0)
    return x


def many_chunks():
    x = da.ones((6000, 6000), chunks=100)
    return (x + x.T).mean(axis=0)


def seconds(build, context=contextlib.nullcontext, rewrite=lambda x: x):
    gc.collect()
    start = time.perf_counter()
    with context():
        dask.optimize(rewrite(build()))
    return time.perf_counter() - start


def run(rounds: int) -> None:
    print(f"{'graph':<18}{'plain Dask':>12}{'enable()':>10}{'optimize()':>12}")
    for build in (elementwise, sums_and_slices, many_chunks):
        times = [
            (seconds(build), seconds(build, dask_ccam.enable), seconds(build, rewrite=dask_ccam.optimize))
            for _ in range(rounds)
        ]
        plain = statistics.median(each[0] for each in times)
        enabled, optimized = (statistics.median(each[i] / each[0] for each in times) - 1 for i in (1, 2))
        print(f"{build.__name__:<18}{plain * 1000:>9.0f} ms{enabled:>+10.1%}{optimized:>+12.1%}")
