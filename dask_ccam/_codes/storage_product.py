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
    OperandSummary,
    RowSketch,
    as_real,
    check,
    summarize,
    times_power_of_two,
)
from dask_ccam._kernels import panel_product
from dask_ccam._kernels.foreign import is_sparse

# Longer inner products are summed by halves, so that rounding stays what the guard assumes.
_LONGEST_RUN = 2**14


@dataclass(frozen=True)
class Partial:
    """One block times x. A coded block of floats adds what the guard needs."""

    index: int
    values: np.ndarray
    sketch: RowSketch | None = None
    summary: OperandSummary | None = None


def multiply_block(block: Block, x: np.ndarray, dtype: np.dtype) -> Partial:
    """The block's share of the product with the matrix `x`, whose result has that type."""
    working = working_dtype(dtype, len(x))
    x = x.astype(dtype, copy=False).astype(working, copy=False)
    with np.errstate(all="ignore"):
        if block.column_exponents is None:
            return Partial(block.index, _product(block.values, x))
        columns = block.column_exponents
        scaled_x = times_power_of_two(x, columns[:, None]) if columns.any() else x
        return Partial(block.index, _product(block.values, scaled_x), block.sketch, summarize(x, scaled_x))


def _product(values: np.ndarray, x: np.ndarray) -> np.ndarray:
    if len(x) > _LONGEST_RUN and x.dtype.kind in "fc" and not is_sparse(values):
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
    sketch, basis = coded.sketch, [partial.index for partial in partials]
    assert sketch is not None and coded.summary is not None
    try:
        weights = code.weights(basis)[missing]
    except np.linalg.LinAlgError:
        raise InaccurateDecode("these blocks do not determine the product") from None

    height, dtype = len(coded.values), coded.values.dtype
    terms = np.empty((code.k, *coded.values.shape), dtype)
    for term, partial in zip(terms, partials):
        values = partial.values
        if (j := code.piece_of(partial.index)) is not None:
            values = times_power_of_two(values, -sketch.exponents[spans[j], None])
        term[: len(values)], term[len(values) :] = values, 0
    flat = as_real(terms.reshape(code.k, -1))
    unmixed = (weights @ flat).astype(flat.dtype, copy=False).view(dtype).reshape(-1, *terms.shape[1:])

    rms = np.zeros(code.k * height)
    rms[: len(sketch.rms)] = sketch.rms
    # The blocks round independently, so their errors add in squares.
    mixed_rms = np.sqrt(weights**2 @ (np.abs(code.generator[basis]) @ rms.reshape(code.k, height)) ** 2)
    pieces = {}
    for j, decoded, sizes in zip(missing, unmixed, mixed_rms):
        span = spans[j]
        decoded = decoded[: span.stop - span.start]
        decoded[sketch.rms[span] == 0] = 0
        check(decoded, span, sizes[: len(decoded)], sketch, coded.summary)
        pieces[j] = times_power_of_two(decoded, sketch.exponents[span, None])
        if not np.isfinite(pieces[j]).all():
            raise InaccurateDecode("a decoded value overflows")
    return pieces
