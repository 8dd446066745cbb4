"""A heavy float product in strips of rows, some of which other workers may deliver while it runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from dask_ccam import _events
from dask_ccam._kernels import blas
from dask_ccam._kernels.floats import is_symmetric
from dask_ccam._kernels.pieces import Pair, blas_depth, pieces

STRIPS = 8
# BLAS loses nothing on halves of this size, but up to a fifth on single strips.
_LONGEST_RUN = STRIPS // 2
_MIN_ROWS = 512
_MIN_MULTIPLICATIONS = 2**30


def rows_of(strips: range, height: int) -> slice:
    return slice(strips.start * height // STRIPS, strips.stop * height // STRIPS)


def has_strips(pairs: Sequence[tuple[Any, Any]], dtype: np.dtype) -> bool:
    """Whether `strip_product` takes these chunks, and they are worth it."""
    chunks = [chunk for pair in pairs for chunk in pair]
    if not (dtype.char in blas.PREFIXES and dtype.isnative and chunks):
        return False
    if not all(type(chunk) is np.ndarray and chunk.ndim == 2 for chunk in chunks):
        return False
    rows, columns = len(pairs[0][0]), pairs[0][1].shape[1]
    return (
        all(left.shape == (rows, len(right)) and right.shape[1] == columns for left, right in pairs)
        and _MIN_ROWS <= rows <= blas.MAX_EXTENT
        and 1 < columns <= blas.MAX_EXTENT
        and rows * columns * sum(len(right) for _, right in pairs) >= _MIN_MULTIPLICATIONS
        and not is_symmetric(pairs)
    )


def next_run(done: Sequence[int], steps: int, promised: Collection[int]) -> range:
    """The strips to take one step further, given how many each has `done`. Empty when all are finished."""
    unfinished = [strip for strip, count in enumerate(done) if count < steps]
    own = [strip for strip in unfinished if strip not in promised]
    if not own:  # their helpers may deliver at any moment, or never
        return range(unfinished[0], unfinished[0] + 1) if unfinished else range(0)
    start = stop = own[0]
    while stop in own and done[stop] == done[start] and stop - start < _LONGEST_RUN:
        stop += 1
    return range(start, stop)


def strip_product(
    pairs: Sequence[Pair], dtype: np.dtype, unwrap: Callable[[Any], tuple[range, np.ndarray] | None]
) -> np.ndarray:
    """The sum of the pairs' products. It never waits for help.

    `unwrap` gives the strips that a gift covers and their rows, or None to turn it down.
    """
    watch = _events.watch.get() or _events.Watch(cancelled=lambda: False)
    out = np.empty((len(pairs[0][0]), pairs[0][1].shape[1]), dtype)
    steps = list(pieces(pairs, blas_depth(*out.shape)))
    done = [0] * STRIPS
    while True:
        _events.checkpoint()
        while watch.gifts:
            if gift := unwrap(watch.gifts.popleft()):
                strips, values = gift
                out[rows_of(strips, len(out))] = values
                done[strips.start : strips.stop] = [len(steps)] * len(strips)
        if not (run := next_run(done, len(steps), watch.promised)):
            return out
        step, rows = done[run.start], rows_of(run, len(out))
        done[run.start : run.stop] = [step + 1] * len(run)
        watch.left = [1 - count / len(steps) for count in done]
        left, right = steps[step]
        blas.gemm(out[rows], left[rows], right, accumulate=step > 0)
