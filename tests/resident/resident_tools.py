"""What the tests of resident data share."""

import asyncio
import contextlib
import re

import dask.array as da
import numpy as np
from cluster_tools import totals, until


def sample(rng, shape, dtype):
    """Normal floats, or integers over their full range."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    imaginary = 1j * rng.standard_normal(shape) if dtype.kind == "c" else 0
    return (rng.standard_normal(shape) + imaginary).astype(dtype)


def assert_guarantee(result, a, x):
    """Integers are NumPy's; floats are within 1,000 eps of |a| |x| in every row and column."""
    with np.errstate(all="ignore"):
        plain = a @ x
        assert (result.dtype, result.shape) == (plain.dtype, plain.shape)
        if plain.dtype.kind in "biu":
            return np.testing.assert_array_equal(result, plain)
        finite = np.isfinite(plain)
        if plain.dtype.kind == "f" and not (np.isfinite(a).all() and np.isfinite(x).all()):
            np.testing.assert_array_equal(result[~finite], plain[~finite])
        np.testing.assert_array_equal(np.isfinite(result), finite)
        wide = np.clongdouble if plain.dtype.kind == "c" else np.longdouble
        a, x = a.astype(wide), x.astype(wide)
        # The last rounding, to float16 or to a subnormal, is NumPy's too.
        last = np.finfo(plain.dtype).smallest_subnormal * np.longdouble(len(x)) * (abs(a) @ abs(x) > 0)
        last = last + (np.spacing(abs(plain)) if plain.dtype == np.float16 else 0)
        errors = np.where(finite, np.maximum(0, abs(result - a @ x) - last), 0).reshape(len(a), -1)
        sizes = np.where(finite, abs(a) @ abs(x), 0).reshape(len(a), -1)
    allowed = 1000 * np.finfo(np.promote_types(plain.dtype, np.float32)).eps
    for axis in (0, 1):
        assert ((errors**2).sum(axis) <= allowed**2 * (sizes**2).sum(axis)).all()


def blocks_on(worker):
    return [key for key in worker.data if key[0].startswith("ccam-block")]


def parity_on(worker):
    return [key for key in worker.data if key[0].startswith("ccam-parity")]


def row_of(scheduler):
    (row,) = totals(scheduler)["residents"]
    return row


@contextlib.asynccontextmanager
async def blocked(*workers):
    """Let no task on these workers get anywhere."""
    for worker in workers:
        worker.process.cpu.change(0.0)
    try:
        yield
    finally:
        for worker in workers:
            worker.process.cpu.change(1.0)


async def repaired(scheduler, n, spare):
    await until(
        lambda: [row_of(scheduler)[name] for name in ("n", "spare", "state")] == [n, spare, "healthy"]
    )


async def kill(scheduler, *workers):
    """Take workers away with no chance to hand over their data."""
    await asyncio.gather(*(worker.close(executor_wait=False) for worker in workers))
    await until(lambda: not any(worker.address in scheduler.workers for worker in workers))


async def scattered(client, a, rows):
    """A Dask array that the cluster cannot recompute."""
    parts = [a[top : top + rows] for top in range(0, len(a), rows)]
    futures = await client.scatter(parts, hash=False)
    return da.concatenate([da.from_delayed(f, part.shape, a.dtype) for f, part in zip(futures, parts)])


async def assert_fails(future, kind, pattern):
    """Raising the error would tie this test's frame to the client, and keep its futures alive."""
    error = await future.exception()
    assert isinstance(error, kind)
    assert re.search(pattern, str(error))
