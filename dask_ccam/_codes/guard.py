"""The accuracy guard for floating-point decodes.

The promise is that in each row and each column, a decoded block C = A B has an error whose norm is at
most `BOUND` eps times the norm of that line of |A| |B|. While encoding, the inputs are at hand, so a
parity sketches every block of its group from both sides: A (B v) for a few random probes v, and
|A| (|B| 1). After decoding, C v - A (B v) estimates each row's error without touching an input.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from dask_ccam._codes.errors import InaccurateDecode
from dask_ccam._kernels.foreign import beside, to_host
from dask_ccam._kernels.sweep import BUNDLE, sweep

BOUND = 1000
# What the estimate may be. Its square is the true one's times chi-squared(7) / 7, so a line that just
# misses the bound passes about once in 800 times, and one that misses it tenfold once in 6e9.
LIMIT = 300
_SEED = 0x6775617264
_MAX_CACHED_LENGTH = 2**14


def probes(length: int, dtype: np.dtype) -> np.ndarray:
    """One bundle: a vector of ones, then random vectors whose entries have a mean square of 1."""
    return (_draw if length <= _MAX_CACHED_LENGTH else _draw.__wrapped__)(length, dtype)


@lru_cache(maxsize=16)
def _draw(length: int, dtype: np.dtype) -> np.ndarray:
    drawn = np.random.default_rng([_SEED, length]).standard_normal((BUNDLE - 1, length))
    drawn /= np.sqrt(np.mean(drawn**2, axis=0))  # an error in a single entry is then measured exactly
    return np.vstack([np.ones(length), drawn]).astype(dtype)[None]


def sketch(
    lefts: Sequence[Sequence[Any]], rights: Sequence[Sequence[Any]], dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """Sketch the rows and columns of the blocks `sum_l lefts[r][l] @ rights[c][l]`.

    They are indexed [r, c, vector, row] and [c, r, vector, column], and padded with zeros. Sketches of
    different parts of the inner axis add up.
    """
    height, width = max(row[0].shape[0] for row in lefts), max(column[0].shape[1] for column in rights)
    rows = np.zeros((len(lefts), len(rights), BUNDLE, height), dtype)
    columns = np.zeros((len(rights), len(lefts), BUNDLE, width), dtype)
    for left_chunks, right_chunks in zip(zip(*lefts), zip(*rights)):
        inner = left_chunks[0].shape[1]
        probed_rights = np.concatenate(
            [sweep(b, _nothing(inner, dtype), probes(b.shape[1], dtype))[1] for b in right_chunks]
        )
        probed_lefts = np.empty((len(lefts), BUNDLE, inner), dtype)
        for r, a in enumerate(left_chunks):
            probed_lefts[r : r + 1], of_rows = sweep(a, probes(a.shape[0], dtype), probed_rights)
            rows[r, ..., : a.shape[0]] += of_rows
        for c, b in enumerate(right_chunks):
            columns[c, ..., : b.shape[1]] += sweep(b, probed_lefts, _nothing(b.shape[1], dtype))[0]
    return rows, columns


def _nothing(length: int, dtype: np.dtype) -> np.ndarray:
    return np.empty((0, BUNDLE, length), dtype)


def certify(block: Any, rows: np.ndarray, columns: np.ndarray) -> None:
    """Make the lines of `block` that must be zero so, in place, and raise unless it keeps the promise.

    `rows` and `columns` are this block's sketches.
    """
    height, width = block.shape
    if not height or not width:
        return
    rows, columns = rows[:, :height], columns[:, :width]
    if not (np.isfinite(rows).all() and np.isfinite(columns).all()):
        raise InaccurateDecode("the block's inputs are not finite, or their product is near overflow")
    for lines, expected in ((block, rows), (block.T, columns)):
        if len(empty := np.flatnonzero(expected[0] == 0)):
            lines[beside(empty, block)] = 0
    of_columns, of_rows = sweep(block, probes(height, rows.dtype), probes(width, rows.dtype))
    _check_lines("row", block, of_rows[0], rows)
    _check_lines("column", block.T, of_columns[0], columns)


def _check_lines(kind: str, lines: Any, found: np.ndarray, expected: np.ndarray) -> None:
    info = np.finfo(expected.dtype)
    sums = expected[0].real  # of the lines of |A| |B|
    if ((sums > 0) & (sums < info.tiny / info.eps)).any():
        raise InaccurateDecode(f"a {kind} is too close to underflow for its error to be measured")
    sums = np.where(sums == 0, 1, sums)
    # Everything is divided by the sums first, so that no square overflows.
    errors = np.sqrt(np.mean((abs(found[1:] - expected[1:]) / sums / info.eps) ** 2, axis=0))

    # A line of |A| |B| has a norm of at least its sum over the root of its length, which is tight when
    # its entries are alike. Where a few dominate, the norm of the block's own line is the better floor.
    doubtful = np.flatnonzero(~(errors * np.sqrt(lines.shape[1]) <= LIMIT))
    if len(doubtful):
        relative = abs(lines[beside(doubtful, lines)]) / beside(sums[doubtful, None], lines)
        norms = np.maximum(np.sqrt(to_host((relative**2).sum(axis=1))), lines.shape[1] ** -0.5)
        worst = np.max(errors[doubtful] / np.minimum(norms, 1))
        if not worst <= LIMIT:
            raise InaccurateDecode(f"a decoded {kind} has an estimated error of {worst:.3g} eps")
