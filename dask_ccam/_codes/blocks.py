"""What the tasks of a coded group run: chunks in, coded blocks out, and back.

This is where chunks are cast and stacks are taken apart, so that the arithmetic sees only matrices.
A plain product is a bare array, and anything else is a `Parity`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_ccam._codes import floating, integers
from dask_ccam._codes.chunks import Chunks, cast, oriented
from dask_ccam._codes.errors import InaccurateDecode
from dask_ccam._codes.scheme import Scheme
from dask_ccam._kernels import add_blocks, panel_product
from dask_ccam._kernels.foreign import in_type, matrix_at
from dask_ccam._kernels.masked import is_masked


@dataclass(frozen=True)
class Parity:
    """A coded block with all that the guard needs, for each matrix of a stack."""

    stack: tuple[int, ...]
    matrices: list[Any]
    masked: bool = False  # a chunk had a mask that its array did not declare, so nothing was encoded

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + sum(matrix.nbytes for matrix in self.matrices)


def _operands(scheme: Scheme, lefts: Sequence[Any], rights: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    lefts = [cast(chunk, scheme.dtype, scheme.working) for chunk in lefts]
    rights = [cast(chunk, scheme.dtype, scheme.working) for chunk in rights]
    return oriented(lefts, rights, scheme.transposed)


def _stack(lefts: Sequence[Any], rights: Sequence[Any]) -> tuple[int, ...]:
    return np.broadcast_shapes(lefts[0].shape[:-2], rights[0].shape[:-2])


def _matrices(scheme: Scheme, lefts: Sequence[Any], rights: Sequence[Any]) -> Iterator[tuple[Chunks, Chunks]]:
    """Both sides for each matrix of the stack, from flat lists in which the inner chunk varies fastest."""
    lefts, rights = _operands(scheme, lefts, rights)
    run = len(lefts) // len(scheme.heights)

    def side(chunks: Sequence[Any], index: tuple[int, ...]) -> Chunks:
        return [[matrix_at(x, index) for x in chunks[i : i + run]] for i in range(0, len(chunks), run)]

    for index in np.ndindex(_stack(lefts, rights)):
        yield side(lefts, index), side(rights, index)


def plain_product(scheme: Scheme, lefts: Sequence[Any], rights: Sequence[Any]) -> Any:
    """One row's chunks times one column's, in the working type."""
    if scheme.dtype == scheme.working:  # the kernel casts with less copying
        return panel_product(*oriented(lefts, rights, scheme.transposed), scheme.dtype)
    return panel_product(*_operands(scheme, lefts, rights), scheme.working)


def choose_scales(scheme: Scheme, lefts: Sequence[Any], rights: Sequence[Any]) -> list[floating.Scales]:
    """Scales for a floating-point parity that is computed in parts, judged by these inner chunks."""
    if any(map(is_masked, (*lefts, *rights))):
        return []
    with np.errstate(all="ignore"):
        surveys = (floating.survey(*sides, scheme.working) for sides in _matrices(scheme, lefts, rights))
        return [(rows.scales, columns.scales) for rows, columns in surveys]


def parity(
    scheme: Scheme,
    block: int,
    lefts: Sequence[Any],
    rights: Sequence[Any],
    scales: Sequence[floating.Scales] | None = None,
) -> Parity:
    """Encode and multiply a run of inner chunks of the whole group."""
    if any(map(is_masked, (*lefts, *rights))):
        return Parity((), [], masked=True)
    matrices: list[Any] = []
    with np.errstate(all="ignore"):  # overflow here is not the user's, and the guard deals with it
        for i, sides in enumerate(_matrices(scheme, lefts, rights)):
            if scheme.exact:
                matrices.append(integers.parity(scheme.exact_code, block - scheme.k, *sides, scheme.working))
            else:
                given = scales[i] if scales else None
                matrices.append(floating.parity(scheme.code, block, *sides, scheme.working, given))
    return Parity(_stack(lefts, rights), matrices)


def add(scheme: Scheme, parts: Sequence[Any]) -> Any:
    """The sum of one block's parts along the inner axis."""
    if not isinstance(parts[0], Parity):
        return add_blocks(parts, scheme.working)
    if any(part.masked for part in parts):
        return Parity((), [], masked=True)
    add_matrices = integers.add if scheme.exact else floating.add
    with np.errstate(all="ignore"):
        return Parity(parts[0].stack, [add_matrices(same) for same in zip(*(p.matrices for p in parts))])


def decode(scheme: Scheme, target: int, arrived: Sequence[int], blocks: Sequence[Any]) -> Any:
    """Plain product `target` from the blocks that `Scheme.choose` picked. May raise `InaccurateDecode`."""
    if scheme.plain(arrived[0]) == target:
        return in_type(blocks[0], scheme.dtype)
    if any(isinstance(block, Parity) and block.masked for block in blocks):
        raise InaccurateDecode("the group has masked chunks")
    stack = next(block.stack for block in blocks if isinstance(block, Parity))
    shape = scheme.shape_of(target)
    decoded = []
    with np.errstate(all="ignore"):
        for i, index in enumerate(np.ndindex(stack)):
            matrices = [b.matrices[i] if isinstance(b, Parity) else matrix_at(b, index) for b in blocks]
            if scheme.exact:
                decoded.append(integers.decode(scheme.exact_code, target, shape, arrived, matrices))
            else:
                decoded.append(floating.decode(scheme.code, target, shape, arrived, matrices))
    if not decoded:
        return np.empty((*stack, *shape), scheme.dtype)
    return in_type(np.stack(decoded).reshape(*stack, *shape) if stack else decoded[0], scheme.dtype)
