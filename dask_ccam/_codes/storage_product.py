"""Multiply one block of a stripe, and decode the stripe's product from k such results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dask_ccam._codes import storage_ring as ring
from dask_ccam._codes.errors import InaccurateDecode
from dask_ccam._codes.families import working_dtype
from dask_ccam._codes.storage import Block, piece_rows
from dask_ccam._codes.storage_code import StripeCode
from dask_ccam._codes.storage_sketch import (
    LONGEST_RUN,
    Bounds,
    OperandSummary,
    RowSketch,
    as_real,
    check,
    summarize,
    times_power_of_two,
    weighed_bounds,
)
from dask_ccam._kernels import panel_product
from dask_ccam._kernels.foreign import is_sparse
from dask_ccam._kernels.pieces import CACHED_BAND, bands

_MOST_WEIGHED = 4  # columns of x; with more, a row of the result is seldom small throughout


@dataclass(frozen=True)
class Partial:
    """One block times x. A coded block of floats adds what the guard needs."""

    index: int
    values: np.ndarray
    sketch: RowSketch | None = None
    summary: OperandSummary | None = None
    weighed: np.ndarray | None = None  # the block times |x|


def multiply_block(block: Block, x: np.ndarray, dtype: np.dtype) -> Partial:
    """The block's share of the product with the matrix `x`, whose result has that type."""
    working = working_dtype(dtype, len(x))
    x = x.astype(dtype, copy=False).astype(working, copy=False)
    with np.errstate(all="ignore"):
        columns = block.column_exponents
        scaled_x = times_power_of_two(x, columns[:, None]) if columns is not None and columns.any() else x
        summary = None if columns is None else summarize(x, scaled_x)
        if not block.weighs or x.shape[1] > _MOST_WEIGHED or not len(block.values):
            return Partial(block.index, _product(block.values, scaled_x), block.sketch, summary)
        operands = scaled_x, np.abs(scaled_x)
        parts = [
            [_product(block.values[rows], each) for each in operands]
            for rows in bands(*block.values.shape, entries=CACHED_BAND)
        ]
        values, weighed = map(np.concatenate, zip(*parts))  # each band was read from memory once
        return Partial(block.index, values, block.sketch, summary, weighed)


def _product(values: np.ndarray, x: np.ndarray) -> np.ndarray:
    if len(x) > LONGEST_RUN and x.dtype.kind in "fc" and not is_sparse(values):
        half = len(x) // 2
        return _product(values[:, :half], x[:half]) + _product(values[:, half:], x[half:])
    if x.dtype.kind == "c" and values.dtype.kind == "f" and np.isfinite(x).all():
        # This spares a complex copy of the block, but would lose the NaN of Inf times an imaginary 0.
        parts = _product(values, as_real(x))
        if np.isfinite(parts).all():
            return np.ascontiguousarray(parts).view(x.dtype)
    return panel_product([values], [x], x.dtype)


def decode_product(partials: Sequence[Partial], code: StripeCode, out: np.ndarray) -> None:
    """Write the stripe's product to `out`, from the k results of a `StripeCode.basis`, in its order."""
    spans = piece_rows(code, len(out))
    pieces = {j: partial.values for partial in partials if (j := code.piece_of(partial.index)) is not None}
    with np.errstate(all="ignore"):
        if len(pieces) < code.k and code.is_exact:
            parities = {partial.index: partial.values for partial in partials[len(pieces) :]}
            pieces |= ring.recover(pieces, parities, code.k, code.n)
        elif len(pieces) < code.k:
            pieces |= _unmix(partials, [j for j in range(code.k) if j not in pieces], code, spans)
        for j, span in enumerate(spans):
            out[span] = pieces[j][: span.stop - span.start]


def _unmix(
    partials: Sequence[Partial], missing: list[int], code: StripeCode, spans: list[slice]
) -> dict[int, np.ndarray]:
    coded = partials[-1]
    assert coded.sketch is not None and coded.summary is not None
    sketch, basis = coded.sketch, [partial.index for partial in partials]
    try:
        weights = code.weights(basis)[missing]
    except np.linalg.LinAlgError:
        raise InaccurateDecode("these blocks do not determine the product") from None

    height = len(coded.values)

    def all_pieces(products: Sequence[np.ndarray]) -> np.ndarray:
        """Scaled, and padded to one height."""
        terms = np.empty((code.k, *products[-1].shape), products[-1].dtype)
        pieces = np.empty_like(terms)
        for term, index, values in zip(terms, basis, products):
            if (j := code.piece_of(index)) is not None:
                values = times_power_of_two(values, -sketch.exponents[spans[j], None])
            term[: len(values)], term[len(values) :] = values, 0
            if j is not None:
                pieces[j] = term
        flat = as_real(terms.reshape(code.k, -1))
        unmixed = (weights @ flat).astype(flat.dtype, copy=False)
        pieces[missing] = unmixed.view(terms.dtype).reshape(-1, *terms.shape[1:])
        return pieces

    def by_piece(numbers: np.ndarray) -> np.ndarray:
        return np.pad(numbers.astype(np.float64), (0, code.k * height - len(numbers))).reshape(code.k, height)

    def spread(sizes: np.ndarray) -> np.ndarray:
        """The blocks round independently, so their errors add in squares."""
        peak = sizes.max(axis=0)
        relative = (sizes / np.where(peak > 0, peak, 1)).reshape(code.k, -1)  # so that no square underflows
        mixed = np.sqrt(weights**2 @ (np.abs(code.generator[basis]) @ relative) ** 2)
        return mixed.reshape(-1, *peak.shape) * peak

    unmixed, mixed_rms = all_pieces([each.values for each in partials]), spread(by_piece(sketch.rms))
    bounds: Sequence[Bounds | None] = [None] * len(missing)
    if len(weighed := [each.weighed for each in partials if each.weighed is not None]) == code.k:
        minority = by_piece(sketch.minority)
        bounds = weighed_bounds(all_pieces(weighed), minority, mixed_rms, missing, spread, coded.summary)
    pieces = {}
    for j, sizes, tighter in zip(missing, mixed_rms, bounds):
        span = spans[j]
        rows = slice(span.stop - span.start)
        decoded = unmixed[j, rows]
        decoded[sketch.rms[span] == 0] = 0
        tighter = tighter and Bounds(tighter.errors[rows], tighter.floors[rows])
        check(decoded, span, sizes[rows], sketch, coded.summary, tighter)
        pieces[j] = times_power_of_two(decoded, sketch.exponents[span, None])
        if not np.isfinite(pieces[j]).all():
            raise InaccurateDecode("a decoded value overflows")
    return pieces
