"""Turn a stripe into n blocks, and any k of them back into the very same stripe.

A coded block of floats is a linear mix of the pieces, so that a worker can multiply it. Unmixing
rounds. Each coded block therefore also holds an exact parity of the pieces' residues, the few bits a
value that undo the rounding. Repairs so never add up errors, however many there are.
"""

from __future__ import annotations

import copy
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_ccam._codes import storage_ring as ring
from dask_ccam._codes.errors import InaccurateDecode
from dask_ccam._codes.storage_code import StripeCode, parity_dtype
from dask_ccam._codes.storage_sketch import (
    SHORTEST_WEIGHED,
    RowSketch,
    as_real,
    choose_exponents,
    scaled,
    sketch_rows,
)
from dask_ccam._events import checkpoint
from dask_ccam._kernels.foreign import is_sparse
from dask_ccam._kernels.pieces import bands
from dask_ccam._kernels.residue import pack_residue, unpack_residue

_STRIP_SIZE = 2**12  # elements of each block that are mixed together, in the cache


@dataclass(frozen=True)
class Block:
    """What one worker holds of a stripe. Only coded blocks of floats have more arrays than `values`."""

    index: int
    values: np.ndarray
    sketch: RowSketch | None = None
    column_exponents: np.ndarray | None = None
    residue: np.ndarray | None = None
    checksums: tuple[int, ...] = ()
    weighs: bool = False  # like all of its stripe; see `storage_sketch`

    def __sizeof__(self) -> int:
        parts = self.values, self.sketch, self.column_exponents, self.residue
        return sum(map(_nbytes, (part for part in parts if part is not None)))

    def detached(self) -> Block:
        """A copy that is aligned for BLAS, and keeps neither a stripe nor a network buffer alive."""
        return copy.deepcopy(self)


def _nbytes(part: Any) -> int:
    return part.data.nbytes + part.indices.nbytes + part.indptr.nbytes if is_sparse(part) else part.nbytes


def piece_rows(code: StripeCode, rows: int) -> list[slice]:
    height = code.piece_rows or code.piece_height(rows)
    return [slice(min(rows, j * height), min(rows, (j + 1) * height)) for j in range(code.k)]


def encode_stripe(stripe: np.ndarray, code: StripeCode, indices: Sequence[int]) -> list[Block]:
    """Those blocks of the stripe. Plain ones are views of it. A sparse one (CSR) can only be copied."""
    if is_sparse(stripe):
        if code.k > 1:
            raise TypeError("the array has sparse chunks, but its meta says that they are dense")
        return [Block(i, stripe) for i in indices]
    stripe = np.ascontiguousarray(stripe)
    pieces = [stripe[rows] for rows in piece_rows(code, len(stripe))]
    coded = [i for i in indices if code.piece_of(i) is None]
    blocks, weighs = {}, False
    if code.is_exact:
        height, dtype = code.piece_height(len(stripe)), parity_dtype(code.dtype)
        blocks = {i: Block(i, ring.parity(pieces, i, code.n, height, dtype)) for i in coded}
    elif 1 < code.k < code.n or coded:
        mixes, weighs = _encode_floats(stripe, code, coded)
        blocks = dict(zip(coded, mixes))
    blocks |= {i: Block(i, pieces[j], weighs=weighs) for i in indices if (j := code.piece_of(i)) is not None}
    return [blocks[i] for i in indices]


def restore_stripe(blocks: Sequence[Block], code: StripeCode, rows: int) -> np.ndarray:
    """The stripe, bit for bit, from k of its stored blocks."""
    basis = code.basis(block.index for block in blocks)
    if basis is None:
        raise ValueError(f"a stripe needs {code.k} different blocks")
    by_index = {block.index: block for block in blocks}
    chosen = [by_index[i] for i in basis]
    if is_sparse(chosen[0].values):
        return chosen[0].values.copy()
    pieces = {j: block.values for block in chosen if (j := code.piece_of(block.index)) is not None}
    if len(pieces) < code.k and code.is_exact:
        parities = {block.index: block.values for block in chosen[len(pieces) :]}
        pieces |= ring.recover(pieces, parities, code.k, code.n)
    elif len(pieces) < code.k:
        pieces |= _restore_floats(chosen, pieces, code, rows)
    cropped = [pieces[j][: span.stop - span.start] for j, span in enumerate(piece_rows(code, rows))]
    return np.concatenate(cropped, dtype=code.dtype, casting="unsafe")


def _encode_floats(stripe: np.ndarray, code: StripeCode, indices: list[int]) -> tuple[list[Block], bool]:
    """These coded blocks, if any, and whether the stripe's blocks are to weigh."""
    row_exponents, column_exponents = choose_exponents(stripe)
    spans, height = piece_rows(code, len(stripe)), code.piece_height(len(stripe))
    stack = np.zeros((code.k * height, stripe.shape[1]), parity_dtype(code.dtype))
    for rows in bands(*stripe.shape):
        checkpoint()
        stack[rows] = scaled(
            stripe[rows].astype(stack.dtype, copy=False), row_exponents[rows], column_exponents
        )
    sketch = sketch_rows(stripe, stack[: len(stripe)], row_exponents)
    weighs = stripe.shape[1] >= SHORTEST_WEIGHED and sketch.needs_weighing
    if not indices:
        return [], weighs
    residues = [_residue(stripe[span], stack[span], code) for span in spans]
    checksums = tuple(_checksum(stripe[span]) for span in spans)
    mixes = _mix(code.generator[indices], np.split(stack, code.k), stack.dtype)
    slices = ring.slice_count(code.k, code.n)
    length = -(-max(map(len, residues)) // slices) * slices
    parities = (ring.parity(residues, i, code.n, length, np.dtype(np.uint64)) for i in indices)
    return [
        Block(i, mix, sketch, column_exponents, parity, checksums, weighs)
        for i, mix, parity in zip(indices, mixes, parities)
    ], weighs


def _restore_floats(
    basis: list[Block], known: dict[int, np.ndarray], code: StripeCode, rows: int
) -> dict[int, np.ndarray]:
    coded = basis[-1]
    assert coded.sketch is not None and coded.column_exponents is not None
    row_exponents, column_exponents = coded.sketch.exponents, coded.column_exponents
    spans, dtype = piece_rows(code, rows), parity_dtype(code.dtype)
    terms = []
    residues: dict[int, np.ndarray] = {}
    parities: dict[int, np.ndarray] = {}
    for block in basis:
        checkpoint()
        if (j := code.piece_of(block.index)) is None:
            assert block.residue is not None
            terms.append(block.values)
            (residues if block.index < code.k else parities)[block.index] = block.residue
        else:
            terms.append(scaled(block.values.astype(dtype), row_exponents[spans[j]], column_exponents))
            residues[j] = _residue(block.values, terms[-1], code)
    if parities:
        residues |= ring.recover(residues, parities, code.k, code.n)

    missing = [j for j in range(code.k) if j not in known]
    weights = code.weights([block.index for block in basis])[missing]
    # With no bit that decoding gets right, the residues hold everything.
    weights *= 2.0**code.fraction_bits if code.fraction_bits else 0
    real = np.finfo(code.dtype).dtype
    columns = np.repeat(column_exponents.astype(np.int32), 2 if code.dtype.kind == "c" else 1)
    restored = {}
    for j, quanta in zip(missing, _mix(weights, terms, np.promote_types(dtype, np.float64))):
        exponents = row_exponents[spans[j], None] + columns - code.fraction_bits
        piece = unpack_residue(residues[j], as_real(quanta)[: len(exponents)], exponents, real)
        if _checksum(piece) != coded.checksums[j]:
            raise InaccurateDecode("a rebuilt block differs from the one that was encoded")
        restored[j] = piece.view(code.dtype)
    return restored


def _checksum(piece: np.ndarray) -> int:
    return zlib.crc32(piece.data)


def _residue(piece: np.ndarray, scaled_piece: np.ndarray, code: StripeCode) -> np.ndarray:
    checkpoint()
    return pack_residue(as_real(piece), as_real(scaled_piece), 2.0**code.fraction_bits)


def _mix(weights: np.ndarray, terms: Sequence[np.ndarray], dtype: np.dtype) -> list[np.ndarray]:
    """`weights @ terms`, summed in float64 and rounded once. Short terms are padded with zeros."""
    flats = [as_real(term).reshape(-1) for term in terms]
    mixes = [np.empty(max(term.shape for term in terms), dtype) for _ in weights]
    outputs = [as_real(mix).reshape(-1) for mix in mixes]
    for start in range(0, outputs[0].size, _STRIP_SIZE):
        stop = min(outputs[0].size, start + _STRIP_SIZE)
        strip = np.zeros((len(flats), stop - start))
        for row, flat in zip(strip, flats):
            row[: len(flat[start:stop])] = flat[start:stop]
        for output, row in zip(outputs, weights @ strip):
            output[start:stop] = row
    return mixes
