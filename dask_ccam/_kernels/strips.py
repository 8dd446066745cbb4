"""A heavy float product in strips of rows, some of which other workers may deliver while it runs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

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
    """Whether `StripProduct` takes these chunks, and they are worth it."""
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


class StripProduct:
    """The sum of the pairs' products. It is in `out` once no step is left."""

    def __init__(self, pairs: Sequence[Pair], dtype: np.dtype) -> None:
        self.out = np.empty((len(pairs[0][0]), pairs[0][1].shape[1]), dtype)
        self._steps = list(pieces(pairs, blas_depth(*self.out.shape)))
        self._done = [0] * STRIPS

    def left(self) -> list[float]:
        """The share of each strip that is yet to be begun."""
        return [1 - count / len(self._steps) for count in self._done]

    def fill(self, strips: range, values: np.ndarray) -> None:
        self.out[rows_of(strips, len(self.out))] = values
        self._done[strips.start : strips.stop] = [len(self._steps)] * len(strips)

    def step(self, promised: Collection[int]) -> bool:
        """Take some strips further, and the promised ones last. False if all were finished."""
        if not (run := next_run(self._done, len(self._steps), promised)):
            return False
        step, rows = self._done[run.start], rows_of(run, len(self.out))
        self._done[run.start : run.stop] = [step + 1] * len(run)
        left, right = self._steps[step]
        blas.gemm(self.out[rows], left[rows], right, accumulate=step > 0)
        return True
