"""Cut work up, so that it stays in the cache and a cancelled task soon gives its thread back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from dask_ccam._events import checkpoint

Pair = tuple[np.ndarray, np.ndarray]

# BLAS itself goes through the inner axis in steps that divide this, so cutting there costs nothing.
_BLAS_STEP = 768
_MULTIPLICATIONS_PER_PIECE = 2**30
# Entries handled at a time. A worker's malloc takes a temporary of over 128 kB from the kernel each time.
_BAND = 2**13
CACHED_BAND = 2**16  # where there are no temporaries


def blas_depth(rows: int, columns: int) -> int:
    """How much of the inner axis one BLAS call should cover."""
    return _BLAS_STEP * max(1, _MULTIPLICATIONS_PER_PIECE // (rows * columns * _BLAS_STEP))


def pieces(pairs: Sequence[Pair], depth: int) -> Iterator[Pair]:
    """Views of at most `depth` inner elements, whose products add up to the same."""
    for left, right in pairs:
        for start in range(0, left.shape[1], depth):
            checkpoint()
            yield left[:, start : start + depth], right[start : start + depth]


def bands(rows: int, columns: int, *, entries: int = _BAND) -> list[slice]:
    height = max(1, entries // columns)
    return [slice(top, min(top + height, rows)) for top in range(0, rows, height)]
