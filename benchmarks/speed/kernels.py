"""The rows that time one kernel on one thread."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.harness.timing import side_by_side
from benchmarks.speed.table import Line
from dask_ccam._kernels import combine, integers, panel_product, warm


def _random(shape: tuple[int, int], dtype: str, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    values = rng.random(shape)
    return (values + 1j * rng.random(shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def floats(repeats: int) -> Iterator[Line]:
    for dtype in ("float32", "float64", "complex64", "complex128"):
        for order in "CF":
            a, b = (np.asarray(_random((2000, 2000), dtype, seed), order=order) for seed in (0, 1))
            ours, theirs = partial(panel_product, [a], [b], dtype), partial(np.matmul, a, b)
            np.testing.assert_allclose(ours()[::50], a[::50] @ b, rtol=1e-4)
            ours_s, theirs_s = side_by_side(ours, theirs, repeats=repeats)
            yield Line(f"{dtype}, 2000 x 2000, {order} order", ours_s, "np.matmul", theirs_s, 1 / 0.95)


def _exact(work: str, a: np.ndarray, b: np.ndarray, dtype: str, speedup: int, repeats: int) -> Line:
    ours = partial(panel_product, [a], [b], dtype)
    start = time.perf_counter()
    expected = np.matmul(a, b, dtype=dtype)  # once: it takes seconds
    theirs_s = time.perf_counter() - start
    np.testing.assert_array_equal(ours(), expected)
    (ours_s,) = side_by_side(ours, repeats=repeats)
    return Line(f"{work}, 1500 x 1500", ours_s, "np.matmul", theirs_s, 1 / speedup)


def ints(repeats: int) -> Iterator[Line]:
    rng = np.random.default_rng(0)
    shape = (2, 1500, 1500)
    yield _exact("int8 into int32", *rng.integers(-128, 128, shape, "int8"), "int32", 10, repeats)
    for dtype in ("int32", "int64"):
        integers._add_product.load(integers.wrapping_signature(np.dtype(dtype)))
        yield _exact(f"{dtype} up to 1000", *rng.integers(-1000, 1001, shape, dtype), dtype, 10, repeats)
    yield _exact("int32, full range", *rng.integers(-(2**31), 2**31, shape, "int32"), "int32", 10, repeats)
    yield _exact("int64, full range", *rng.integers(-(2**63), 2**63, shape), "int64", 3, repeats)
    yield _exact("bool, 1% true", *(rng.random(shape) < 0.01), "bool", 3, repeats)


def coding(repeats: int) -> Iterator[Line]:
    shape = (2000, 2000)
    blocks = [_random(shape, "float64", seed) for seed in range(8)]
    copies = [block.copy() for block in blocks]  # the peer pays for no allocation
    weights = np.linspace(-1, 1, 8)
    scales = list(2.0 ** np.random.default_rng(0).integers(-9, 9, (8, 2000)))

    def copy() -> None:
        for target, block in zip(copies, blocks):
            np.copyto(target, block)

    encode = partial(combine, blocks, weights, shape, "float64", scales)
    decode = partial(combine, blocks, weights, shape, "float64", scales, scales, scales[0], scales[1])
    warm()
    encode_s, decode_s, copy_s = side_by_side(encode, decode, copy, repeats=3 * repeats)
    yield Line("encode 8 blocks of 32 MB", encode_s, "memory copy", copy_s, 1)
    yield Line("decode 8 blocks of 32 MB", decode_s, "memory copy", copy_s, 1)


_FIRST_CALLS = """
import time
import numpy as np

blocks = list(np.random.default_rng(0).random((8, 2000, 2000)))
scales = np.ones((8, 2000))
start = time.perf_counter()
from dask_ccam._kernels import combine, panel_product

def coded_task():
    left = combine(blocks, range(1, 9), (2000, 2000), float, scales)
    right = combine(blocks, range(1, 9), (2000, 2000), float, None, scales)
    panel_product([left], [right], float)

coded_task()
first = time.perf_counter() - start
from dask_ccam._kernels import warm
warm()
start = time.perf_counter()
coded_task()
print(first - (time.perf_counter() - start))
"""


def first_task(repeats: int) -> Iterator[Line]:
    """How much longer two encodes and a product take in a new process than in a warm one."""
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"NUMBA_CACHE_DIR": cache, "OPENBLAS_NUM_THREADS": "1"}
        for state in ("empty", "filled"):
            delay = float(subprocess.check_output([sys.executable, "-c", _FIRST_CALLS], env=env))
            yield Line(f"delay of a first coded task, {state} cache", delay, "one second", 1, 1)


def gpu(repeats: int) -> Iterator[Line]:
    if not _has_gpu():
        print("gpu: skipped, because it needs CuPy and a GPU")
        return
    import cupy

    shape = (4000, 4000)
    blocks = [cupy.asarray(_random(shape, "float32", seed)) for seed in range(8)]
    lefts, rights, weights = blocks[:4], blocks[4:], np.linspace(-1, 1, 8).tolist()
    jobs = {
        "GPU product, 4000 x 4000": (
            partial(panel_product, lefts[:1], rights[:1], "float32"),
            partial(cupy.matmul, lefts[0], rights[0]),
        ),
        "GPU panel of 4, 4000 x 4000": (
            partial(panel_product, lefts, rights, "float32"),
            lambda: sum(a @ b for a, b in zip(lefts, rights)),
        ),
        "GPU encode 8 blocks of 64 MB": (
            partial(combine, blocks, weights, shape, "float32"),
            lambda: sum(weight * block for weight, block in zip(weights, blocks)),
        ),
    }
    for work, (ours, theirs) in jobs.items():
        cupy.testing.assert_allclose(ours(), theirs(), rtol=1e-4, atol=1e-4)
        finished = [lambda job=job: (job(), cupy.cuda.Device().synchronize()) for job in (ours, theirs)]
        ours_s, theirs_s = side_by_side(*finished, repeats=repeats)
        yield Line(work, ours_s, "CuPy", theirs_s, None)


def _has_gpu() -> bool:
    return importlib.util.find_spec("cupy") is not None and importlib.import_module("cupy").is_available()
