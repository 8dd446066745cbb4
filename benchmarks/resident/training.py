"""Logistic regression by gradient descent, with plain Dask and with coded map-reduce.

It prints the time of a step on a calm cluster and with one worker ten times slower, and exits 1 unless
coded training is then at least 3 times as fast as plain Dask.
"""

import time
from contextlib import nullcontext

import dask
import dask.array as da
import numpy as np
from distributed import futures_of
from scipy.special import expit

import dask_ccam
from benchmarks.harness.local import local_cluster
from dask_ccam.testing import slow

TARGET = 3


def gradient(x, y, w):
    return x.T @ (expit(x @ w) - y)


def scatter_data(client, rows, features):
    """One partition on each worker."""
    rng = np.random.default_rng(0)
    truth, homes = rng.standard_normal(features), sorted(client.nthreads())
    xs, ys = [], []
    for home in homes:
        x = rng.random((rows // len(homes), features)) - 0.5
        y = (rng.random(len(x)) < expit(x @ truth)).astype(float)
        for parts, part in ((xs, x), (ys, y)):
            future = client.scatter(part, workers=[home], hash=False)
            parts.append(da.from_delayed(future, part.shape, float))
    return xs, ys


def plain_gradient(xs, ys, w):
    parts = (futures_of(x) + futures_of(y) for x, y in zip(xs, ys))
    return dask.delayed(sum)([dask.delayed(gradient)(*part, w) for part in parts])


def train(lazy_gradient, shape, steps):
    w, start = np.zeros(shape[1]), time.perf_counter()
    for _ in range(steps):
        w = w - 40 / shape[0] * lazy_gradient(w).compute()
    return w, (time.perf_counter() - start) / steps


def run(workers: int, rows: int, features: int, steps: int) -> bool:
    with local_cluster(workers) as c:
        xs, ys = scatter_data(c, rows, features)
        x, y = da.concatenate(xs), da.concatenate(ys)
        victim, seconds, models = max(c.nthreads()), {}, []

        def measure(engine, lazy_gradient):
            train(lazy_gradient, x.shape, 2)
            for weather in ("calm", "slow"):
                with slow(c, victim, 10) if weather == "slow" else nullcontext():
                    w, seconds[engine, weather] = train(lazy_gradient, x.shape, steps)
                models.append(w)
                print(f"{engine:6}{weather:5}{seconds[engine, weather]:7.3f} s a step", flush=True)

        measure("plain", lambda w: plain_gradient(xs, ys, w))
        parts = dask_ccam.replicate(x, y, redundancy=1)
        measure("coded", lambda w: dask_ccam.map_reduce(gradient, parts, args=(w,)))
    for w in models:
        np.testing.assert_allclose(w, models[0], rtol=1e-9)
    speed_up = seconds["plain", "slow"] / seconds["coded", "slow"]
    print(f"with a slow worker, coded training is {speed_up:.1f} times as fast (target {TARGET})")
    return speed_up < TARGET
