"""Parities of floating-point blocks, and decoding from them.

A parity mixes row i of every left block, and so the rounding errors of the largest would drown the
others. Rows of A and columns of B are therefore first scaled, by powers of two, to an equal share of
|A| |B|. Lines that hold NaN or infinity are left out, which keeps the other blocks decodable.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_ccam._codes import guard
from dask_ccam._codes.chunks import Chunks, transposed
from dask_ccam._codes.code import Code, khatri_rao
from dask_ccam._codes.errors import InaccurateDecode
from dask_ccam._kernels import add_blocks, combine, panel_product
from dask_ccam._kernels.foreign import beside, to_host

Scales = tuple[np.ndarray, np.ndarray]  # [r, row] and [c, column]


@dataclass(frozen=True)
class Side:
    """What a parity knows about the group's rows, or about its columns."""

    sketches: np.ndarray
    scales: np.ndarray  # [block, line]
    dropped: np.ndarray  # [block, line]

    def __add__(self, other: Side) -> Side:
        return Side(self.sketches + other.sketches, self.scales, self.dropped | other.dropped)

    @property
    def nbytes(self) -> int:
        return self.sketches.nbytes + self.scales.nbytes + self.dropped.nbytes

    def factors(self, block: int) -> np.ndarray | None:
        """What that block's lines are multiplied by, or None for nothing."""
        factors = np.where(self.dropped[block], 0, self.scales[block])
        return None if (factors == 1).all() else factors


@dataclass(frozen=True)
class FloatParity:
    """A coded matrix, with what the guard needs to check a decode from it."""

    value: Any
    rows: Side
    columns: Side

    @property
    def nbytes(self) -> int:
        return self.value.nbytes + self.rows.nbytes + self.columns.nbytes


def survey(lefts: Chunks, rights: Chunks, dtype: np.dtype, scales: Scales | None = None) -> tuple[Side, Side]:
    """Sketch a group's rows and columns, find those that are not finite and, unless given, choose scales."""
    sketches = guard.sketch(lefts, rights, dtype)
    dropped = [np.zeros((len(side), side.shape[-1]), bool) for side in sketches]
    if not all(np.isfinite(side[:, :, 0]).all() for side in sketches):
        lefts = _drop_non_finite(lefts, dropped[0])
        rights = transposed(_drop_non_finite(transposed(rights), dropped[1]))
        sketches = guard.sketch(lefts, rights, dtype)
    scales = scales or (_balance(sketches[0]), _balance(sketches[1]))
    return Side(sketches[0], scales[0], dropped[0]), Side(sketches[1], scales[1], dropped[1])


def _drop_non_finite(chunks: Chunks, dropped: np.ndarray) -> Chunks:
    """The chunks with their non-finite rows zeroed, which are also noted in `dropped`."""
    if len(chunks) == 1:
        return chunks  # it may be sparse, and its rows are in every block, so nothing could be saved
    cleaned = []
    for line, flags in zip(chunks, dropped):
        finite = np.all([to_host(np.isfinite(chunk).all(axis=1)) for chunk in line], axis=0)
        flags[: len(finite)] = ~finite
        cleaned.append(line if finite.all() else [np.where(beside(finite[:, None], x), x, 0) for x in line])
    return cleaned


def _balance(sketches: np.ndarray) -> np.ndarray:
    """Powers of two that bring every line's sum over |A| |B| near that of a middling line."""
    sums = sketches[:, :, 0].real.sum(axis=1)
    usable = np.isfinite(sums) & (sums > 0)
    exponents = np.zeros(sums.shape, np.int32)
    if len(sums) > 1 and usable.any():
        logs = np.log2(sums[usable])
        middling = logs[np.argmin(abs(logs - (logs.min() + logs.max()) / 2))]
        largest = np.finfo(sums.dtype).maxexp - 3
        exponents[usable] = np.clip(np.rint(middling - logs), -largest, largest)
    return np.ldexp(np.ones_like(sums), exponents)


def parity(
    code: Code, block: int, lefts: Chunks, rights: Chunks, dtype: np.dtype, scales: Scales | None = None
) -> FloatParity:
    """Coded block `block` over these inner chunks. Parts that will be added must share their `scales`."""
    rows, columns = survey(lefts, rights, dtype, scales)
    left = _encode(lefts, code.left[block], rows, dtype)
    right = [chunk.T for chunk in _encode(transposed(rights), code.right[block], columns, dtype)]
    return FloatParity(panel_product(left, right, dtype), rows, columns)


def _encode(chunks: Chunks, weights: np.ndarray, side: Side, dtype: np.dtype) -> Sequence[Any]:
    if len(chunks) == 1:
        return chunks[0]
    factors = [side.factors(block) for block in range(len(chunks))]
    height = side.scales.shape[1]
    return [combine(mixed, weights, (height, mixed[0].shape[1]), dtype, factors) for mixed in zip(*chunks)]


def add(parts: Sequence[FloatParity]) -> FloatParity:
    first, *rest = parts
    return FloatParity(
        add_blocks([part.value for part in parts], first.value.dtype),
        sum((part.rows for part in rest), first.rows),
        sum((part.columns for part in rest), first.columns),
    )


def decode(
    code: Code, target: int, shape: tuple[int, int], arrived: Sequence[int], blocks: Sequence[Any]
) -> Any:
    """Plain product `target` from these blocks, which are parities or bare plain products."""
    witness = next(block for block in blocks if isinstance(block, FloatParity))
    rows, columns, dtype = witness.rows, witness.columns, witness.value.dtype
    r, c = divmod(target, len(columns.scales))
    if rows.dropped[r].any() or columns.dropped[c].any():
        raise InaccurateDecode("the block's inputs hold NaN or infinity")

    values, row_factors, column_factors = [], [], []
    for index, block in zip(arrived, blocks):
        is_parity = isinstance(block, FloatParity)
        values.append(block.value if is_parity else block)
        row_factors.append(None if is_parity else rows.factors(index // len(columns.scales)))
        column_factors.append(None if is_parity else columns.factors(index % len(columns.scales)))
    undo = [None if scales is None else 1 / scales for scales in (rows.factors(r), columns.factors(c))]
    weights = _weights(code, target, arrived, dtype)
    decoded = combine(values, weights, shape, dtype, row_factors, column_factors, *undo)
    guard.certify(decoded, rows.sketches[r, c], columns.sketches[c, r])
    return decoded


def _weights(code: Code, target: int, arrived: Sequence[int], dtype: np.dtype) -> np.ndarray:
    weights = code.weights(arrived)
    if weights is None:
        raise InaccurateDecode(f"blocks {sorted(arrived)} do not determine block {target}")
    if np.finfo(dtype).eps >= np.finfo(np.float64).eps:
        return weights[target]
    # LAPACK has no long doubles, so a step of iterative refinement supplies the last digits.
    generator = khatri_rao(code.left.astype(np.longdouble), code.right)[list(arrived)]
    return weights[target] + (np.eye(code.k)[target] - weights[target] @ generator) @ weights
