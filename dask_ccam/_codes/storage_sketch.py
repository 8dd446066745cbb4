"""The accuracy guard of a resident array, which has no original to compare with.

Rows and columns are scaled by powers of two before rows are mixed. A sketch keeps those scales and five
numbers for each row. With a like summary of x, they give an estimate from above of the error in each
decoded entry, and a bound from below on the entry of |A| |x| that the error is held against.

Both are loose where a few entries make up most of a row, as in a kernel matrix. If those have one sign,
A |x| is as good as |A| |x|, so the blocks of such a stripe also *weigh* x: they multiply its magnitudes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_ccam._codes.errors import InaccurateDecode
from dask_ccam._kernels.pieces import bands

LIMIT = 1000  # the error allowed, in units of eps |A| |x|
LONGEST_RUN = 2**14  # longer inner products are summed by halves, so that rounding stays what is assumed
_ROUNDING = 4  # the error assumed of an inner product, in units of eps ||a|| ||x||
SHORTEST_WEIGHED = 64  # in a shorter row the norms are tight enough
_ALIKE = 3  # a column reaches the peak of some row if it is within so many bits of it
_MOST_LOWERING = 6  # bits, each of which the residue of every entry of the row has to hold
_PEAKED = 6  # a row's size over its floor; beyond it, the floor is too low for an x of mixed signs
_EMPTY = -8000  # the exponent of nothing but zeros: far below any float's, and twice it fits int16


@dataclass(frozen=True)
class RowSketch:
    """What the guard keeps of each row of a stripe."""

    exponents: np.ndarray
    rms: np.ndarray  # of each scaled row; inf if it has an entry that is not finite
    quartiles: np.ndarray  # rows x 3, of the scaled magnitudes
    minority: np.ndarray  # the rms of the entries with the lesser sign, from above; of all, if complex

    @property
    def nbytes(self) -> int:
        return self.exponents.nbytes + self.rms.nbytes + self.quartiles.nbytes + self.minority.nbytes

    @property
    def needs_weighing(self) -> bool:
        """Judged for a Gaussian x, of whose entries the smallest three quarters add up to 0.39 sigma each."""
        floors = np.diff(self.quartiles.astype(np.float32), axis=1, prepend=0) @ (0.39, 0.16, 0.04)
        return bool(((_PEAKED * floors < self.rms) & (_PEAKED * self.minority < self.rms)).any())


class Bounds(NamedTuple):
    """What weighing adds, for each decoded entry."""

    errors: np.ndarray  # in units of eps
    floors: np.ndarray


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
    for strip in strips:
        exponents[strip] = _entry_exponents(stripe[strip])
    peaks = exponents.max(axis=1)
    columns = _column_exponents(exponents, np.where(peaks == _EMPTY, 0, peaks))
    # A row's mean exponent, unlike its largest, does not follow a few outsized columns.
    is_even = 4 * np.count_nonzero(columns >= -_ALIKE) >= min(stripe.shape)
    if not is_even:
        means = np.concatenate([_mean_exponents(exponents[strip]) for strip in strips])
        columns = _column_exponents(exponents, means)
    used = columns > _EMPTY // 2
    columns = np.where(used, columns - columns.max(), 0).astype(np.int16)
    rows = np.concatenate([(exponents[strip] - columns).max(axis=1) for strip in strips])
    if is_even and stripe.shape[1] >= SHORTEST_WEIGHED:
        rows += _lowering(exponents, peaks, rows)
    rows[rows < -1100] = 0  # rows of zeros: a column exponent cannot lift `_EMPTY` this far
    columns[~used] = _EMPTY
    return rows, columns


def _mean_exponents(exponents: np.ndarray) -> np.ndarray:
    present = exponents != _EMPTY
    return (exponents * present).sum(axis=1) // np.maximum(1, np.count_nonzero(present, axis=1))


def _column_exponents(exponents: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The largest in each column, once the rows are scaled by these."""
    rows, strips = rows.astype(np.int16), bands(*exponents.shape)
    return functools.reduce(np.maximum, ((exponents[each] - rows[each, None]).max(axis=0) for each in strips))


def _lowering(exponents: np.ndarray, peaks: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """By how much more to scale each row down, so that one with many entries drowns none that has few."""
    if not (live := peaks != _EMPTY).any():
        return np.zeros_like(rows)
    strips, one = bands(*exponents.shape), np.int16(2**14)
    sums = np.concatenate([(one >> (peaks[each, None] - exponents[each])).sum(axis=1) for each in strips])
    sizes = np.frexp(sums)[1] + peaks - rows
    return np.clip(sizes - sizes[live].min() - 1, 0, _MOST_LOWERING).astype(np.int16)


def _entry_exponents(rows: np.ndarray) -> np.ndarray:
    parts = as_real(rows)
    with np.errstate(invalid="ignore"):
        exponents = np.frexp(parts)[1].astype(np.int16)
    exponents[(parts == 0) | ~np.isfinite(parts)] = _EMPTY
    return np.maximum(exponents[:, ::2], exponents[:, 1::2]) if rows.dtype.kind == "c" else exponents


def sketch_rows(stripe: np.ndarray, scaled_stripe: np.ndarray, exponents: np.ndarray) -> RowSketch:
    (rms, minority), quartiles = (
        np.empty((2, len(stripe)), np.float16),
        np.empty((len(stripe), 3), np.float16),
    )

    def root_mean_square(rows: np.ndarray) -> np.ndarray:
        return np.sqrt(np.einsum("ij,ij->i", rows, rows) / stripe.shape[1])

    for strip in bands(*stripe.shape):
        is_real = stripe.dtype.kind != "c"
        entries = (scaled_stripe[strip] if is_real else np.abs(scaled_stripe[strip])).astype(np.float32)
        sizes = np.abs(entries)
        rms[strip] = np.where(np.isfinite(stripe[strip]).all(axis=1), root_mean_square(sizes), np.inf)
        negative = np.signbit(scaled_stripe[strip]) if is_real else None
        if negative is None:
            minority[strip] = rms[strip]
        elif not negative.any():
            minority[strip] = 0
        else:
            lesser = np.minimum(root_mean_square(sizes - entries), root_mean_square(sizes + entries)) / 2
            mixed = negative.any(axis=1) & (scaled_stripe[strip] > 0).any(axis=1)
            minority[strip] = lesser + mixed * np.finfo(np.float16).smallest_subnormal
        sizes.sort(axis=1)
        found = sizes[:, _quartile_ranks(stripe.shape[1])]
        quartiles[strip] = np.where(found < np.finfo(np.float16).tiny, 0, found)
    return RowSketch(exponents, rms.copy(), quartiles, minority.copy())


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


def weighed_bounds(
    weighed: np.ndarray,
    minority: np.ndarray,
    mixed_rms: np.ndarray,
    missing: list[int],
    spread: Callable[[np.ndarray], np.ndarray],
    x: OperandSummary,
) -> list[Bounds]:
    """For each missing piece. `weighed` is every piece times |x|, by piece, row and column.

    `spread` takes the sizes of all pieces to the size of what is added up to decode each missing one.
    """
    sizes, norms = np.abs(weighed).astype(np.float64), np.sqrt(x.inner) * x.norms
    doubt = LIMIT * float(np.finfo(weighed.dtype).eps) * mixed_rms[..., None] * norms  # it was decoded too
    ceilings = sizes + 2 * minority[..., None] * norms + doubt.max(axis=0)
    # Every term that follows a large one rounds at the size of that.
    rounding = max(_ROUNDING, np.sqrt(min(x.inner, LONGEST_RUN)) / 4)
    return [*map(Bounds, rounding * spread(ceilings), sizes[missing] - doubt)]


def check(
    decoded: np.ndarray,
    rows: slice,
    mixed_rms: np.ndarray,
    sketch: RowSketch,
    x: OperandSummary,
    weighed: Bounds | None,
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
    entries, errors = np.ix_(live, columns), errors[:, None]
    floors = np.maximum(steps @ sums, np.abs(decoded[entries]) / norms - float(limits.eps) * errors)
    if weighed:
        errors = np.fmin(errors, (weighed.errors[entries] + errors * underflow) / norms)
        floors = np.fmax(floors, np.where(np.isfinite(weighed.floors), weighed.floors, 0)[entries] / norms)
    exponents = sketch.exponents[rows][live].astype(np.int32)
    row_scales, column_scales = np.ldexp(1.0, exponents - exponents.max()), norms / norms.max()
    by_row, by_column = (
        np.linalg.norm(errors * scales, axis=axis) <= LIMIT * np.linalg.norm(floors * scales, axis=axis)
        for axis, scales in ((1, column_scales), (0, row_scales[:, None]))
    )
    if not (by_row.all() and by_column.all()):
        raise InaccurateDecode("a decoded row or column may be small beside those it was mixed with")
