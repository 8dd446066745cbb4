"""The accuracy guard of a resident array, which has no original to compare with.

Rows and columns are scaled by powers of two before rows are mixed. A sketch keeps those scales and four
numbers for each row. With a like summary of x, they give an estimate from above of the error in each
decoded entry, and a bound from below on the entry of |A| |x| that the error is held against.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dask_ccam._codes.errors import InaccurateDecode
from dask_ccam._kernels.pieces import bands

LIMIT = 1000  # the error allowed, in units of eps |A| |x|
_ROUNDING = 4  # the error assumed of an inner product, in units of eps ||a|| ||x||
_EMPTY = -8000  # the exponent of nothing but zeros: far below any float's, and twice it fits int16


@dataclass(frozen=True)
class RowSketch:
    """What the guard keeps of each row of a stripe."""

    exponents: np.ndarray
    rms: np.ndarray  # of each scaled row; inf if it has an entry that is not finite
    quartiles: np.ndarray  # rows x 3, of the scaled magnitudes

    @property
    def nbytes(self) -> int:
        return self.exponents.nbytes + self.rms.nbytes + self.quartiles.nbytes


@dataclass(frozen=True)
class OperandSummary:
    """What the guard keeps of each column of the scaled x."""

    inner: int
    norms: np.ndarray
    smallest_sums: np.ndarray  # 3 x columns: of as many entries as a row has at or above each quartile
    nonzero: np.ndarray  # before scaling, which may underflow


def as_real(matrix: np.ndarray) -> np.ndarray:
    """A complex matrix as a real one of twice the width."""
    matrix = np.ascontiguousarray(matrix)
    return matrix.view(matrix.real.dtype)


def times_power_of_two(matrix: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    exponents = exponents.astype(np.int32, copy=False)
    with np.errstate(over="ignore", under="ignore"):
        if matrix.dtype.kind != "c":
            return np.ldexp(matrix, exponents)
        parts = as_real(matrix).reshape(*matrix.shape, 2)
        return np.ldexp(parts, exponents[..., None]).view(matrix.dtype)[..., 0]


def scaled(rows: np.ndarray, row_exponents: np.ndarray, column_exponents: np.ndarray) -> np.ndarray:
    """The rows as they are mixed: real and imaginary parts below 1, and 0 where they are not finite."""
    finite = as_real(rows)
    if not (is_finite := np.isfinite(finite)).all():
        finite = np.where(is_finite, finite, 0)
    return times_power_of_two(finite.view(rows.dtype), -(row_exponents[:, None] + column_exponents))


def choose_exponents(stripe: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Row and column exponents. They are the same on every machine, and no column's is positive."""
    strips = bands(*stripe.shape)
    exponents = np.empty(stripe.shape, np.int16)
    columns = np.full(stripe.shape[1], 2 * _EMPTY, np.int16)
    for strip in strips:
        found = exponents[strip] = _entry_exponents(stripe[strip])
        present = found != _EMPTY
        # A row's mean exponent, unlike its largest, does not follow one outsized column.
        means = (found * present).sum(axis=1) // np.maximum(1, np.count_nonzero(present, axis=1))
        np.maximum(columns, (found - means.astype(np.int16)[:, None]).max(axis=0), out=columns)
    used = columns > _EMPTY // 2
    columns = np.where(used, columns - columns.max(), 0).astype(np.int16)
    rows = np.concatenate([(exponents[strip] - columns).max(axis=1) for strip in strips])
    rows[rows < -1100] = 0  # rows of zeros: a column exponent cannot lift `_EMPTY` this far
    columns[~used] = _EMPTY
    return rows, columns


def _entry_exponents(rows: np.ndarray) -> np.ndarray:
    parts = as_real(rows)
    with np.errstate(invalid="ignore"):
        exponents = np.frexp(parts)[1].astype(np.int16)
    exponents[(parts == 0) | ~np.isfinite(parts)] = _EMPTY
    return np.maximum(exponents[:, ::2], exponents[:, 1::2]) if rows.dtype.kind == "c" else exponents


def sketch_rows(stripe: np.ndarray, scaled_stripe: np.ndarray, exponents: np.ndarray) -> RowSketch:
    rms, quartiles = np.empty(len(stripe), np.float16), np.empty((len(stripe), 3), np.float16)
    for strip in bands(*stripe.shape):
        sizes = np.abs(scaled_stripe[strip]).astype(np.float32)
        squares = np.einsum("ij,ij->i", sizes, sizes) / stripe.shape[1]
        rms[strip] = np.where(np.isfinite(stripe[strip]).all(axis=1), np.sqrt(squares), np.inf)
        sizes.sort(axis=1)
        found = sizes[:, _quartile_ranks(stripe.shape[1])]
        quartiles[strip] = np.where(found < np.finfo(np.float16).tiny, 0, found)
    return RowSketch(exponents, rms, quartiles)


def _quartile_ranks(count: int) -> np.ndarray:
    return np.arange(1, 4) * count // 4


def summarize(x: np.ndarray, scaled_x: np.ndarray) -> OperandSummary:
    with np.errstate(all="ignore"):
        sizes = np.abs(scaled_x.T, order="C").astype(np.float64, copy=False)
        sizes.sort(axis=1)
        sums = np.stack([sizes[:, : len(x) - rank].sum(axis=1) for rank in _quartile_ranks(len(x))])
        peaks = sizes[:, -1].copy()
        sizes /= np.where(peaks > 0, peaks, 1)[:, None]
        norms = peaks * np.sqrt(np.einsum("ij,ij->i", sizes, sizes))
    nonzero = peaks != 0
    return OperandSummary(len(x), norms, sums, nonzero if nonzero.all() else np.asarray(x.any(axis=0)))


def check(
    decoded: np.ndarray, rows: slice, mixed_rms: np.ndarray, sketch: RowSketch, x: OperandSummary
) -> None:
    """Raise unless `decoded`, the scaled product of those rows of the stripe, keeps the guarantee.

    `mixed_rms` is the size of all that was added up to decode each row.
    """
    if not (np.isfinite(x.norms).all() and np.isfinite(x.smallest_sums).all()):
        raise InaccurateDecode("the other operand is too large to mix, or not finite")
    live, columns = sketch.rms[rows] != 0, x.nonzero
    if not np.isfinite(mixed_rms[live]).all():
        raise InaccurateDecode("a row with NaN or Inf cannot be unmixed")
    if not (live.any() and columns.any()):
        return
    limits = np.finfo(decoded.dtype)
    # A result that underflows has an absolute error, which the scale of a tiny row magnifies.
    underflow = np.ldexp(float(limits.tiny) * x.inner, max(0, -int(sketch.exponents.min())))
    norms = x.norms[columns] + underflow
    # Both sides are divided by the column's norm. The errors are in units of eps.
    errors = _ROUNDING * np.sqrt(x.inner) * mixed_rms[live]
    steps = np.diff(sketch.quartiles[rows][live].astype(np.float64), axis=1, prepend=0)
    sums = x.smallest_sums[:, columns] / norms
    if (errors <= LIMIT * (steps @ sums.min(axis=1))).all():
        return
    seen = np.abs(decoded[np.ix_(live, columns)]) / norms - float(limits.eps) * errors[:, None]
    floors = np.maximum(steps @ sums, seen)
    exponents = sketch.exponents[rows][live].astype(np.int32)
    row_scales, column_scales = np.ldexp(1.0, exponents - exponents.max()), norms / norms.max()
    by_row = errors * np.linalg.norm(column_scales) <= LIMIT * np.linalg.norm(floors * column_scales, axis=1)
    by_column = np.linalg.norm(errors * row_scales) <= LIMIT * np.linalg.norm(floors.T * row_scales, axis=1)
    if not (by_row.all() and by_column.all()):
        raise InaccurateDecode("a decoded row or column may be small beside those it was mixed with")
