"""The loops that numba compiles. numba is slow to import, so only `jit.py` imports this module."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import intp, njit, types, uint8, uintp
from numba.extending import intrinsic

_STRIP = 2048  # elements of an output row that stay in the L1 cache while every block is added to them
_TILE_WIDTH = 512  # columns; four rows of them stay in the L1 cache while they are used again and again

# Sums may be reordered, so that they vectorise, but NaN and infinity keep their meaning.
_reordering = njit(fastmath={"reassoc", "contract"}, nogil=True, error_model="numpy")


def _type_pointer(typing_context: Any, address: Any, like: Any) -> Any:
    """`address` as a pointer to elements of the array `like`'s type."""
    pointer = types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer))

    return pointer(address, like), generate


_pointer: Any = intrinsic(_type_pointer)


def mix(
    out: np.ndarray,
    like: np.ndarray,
    blocks: np.ndarray,
    weights: np.ndarray,
    row_scales: np.ndarray,
    column_scales: np.ndarray,
    out_row_scale: np.ndarray,
    out_column_scale: np.ndarray,
) -> None:
    """See `mixing.combine`. Scales that are absent are empty.

    Each row of `blocks` holds an address, a height, a width, a row stride in bytes and a column stride
    in elements. As a tuple of arrays they would be compiled anew for every count and layout.
    Indices are unsigned, since the test for a negative one keeps a loop from being vectorised.
    """
    cast = out.dtype.type
    zero, one = cast(0), cast(1)
    height, width = out.shape
    scale_columns = column_scales.size > 0

    def line(index: int, row: int) -> tuple[Any, Any, Any, int]:
        source = _pointer(blocks[index, 0] + row * blocks[index, 3], like)
        return source, row_scales[index, row] if row_scales.size else one, weights[index], index

    def term(line: tuple[Any, Any, Any, int], offset: Any, column: Any) -> Any:
        source, scale, weight, index = line
        across = column_scales[index, column] if scale_columns else one
        value = cast(cast(source[offset]) * scale * across * weight)
        return value if (scale != zero) & (across != zero) else zero

    for row in range(height):
        for first in range(0, width, _STRIP):
            last = min(first + _STRIP, width)
            start, end = uintp(first), uintp(last)
            for j in range(start, end):
                out[row, j] = zero
            index = 0
            while index < len(blocks):
                # Reading four blocks at once hides the memory's latency.
                whole = 0
                for i in range(index, min(index + 4, len(blocks))):
                    whole += (row < blocks[i, 1]) & (last <= blocks[i, 2]) & (blocks[i, 4] == 1)
                a = line(index, row)
                if whole == 4:
                    b, c, d = line(index + 1, row), line(index + 2, row), line(index + 3, row)
                    for j in range(start, end):
                        out[row, j] = (
                            out[row, j] + term(a, j, j) + term(b, j, j) + term(c, j, j) + term(d, j, j)
                        )
                elif row < blocks[index, 1]:
                    stop, step = min(end, uintp(blocks[index, 2])), blocks[index, 4]
                    if step == 1:
                        for j in range(start, stop):
                            out[row, j] += term(a, j, j)
                    else:
                        for j in range(start, stop):
                            out[row, j] += term(a, intp(j) * step, j)
                index += 4 if whole == 4 else 1
            if out_column_scale.size:
                for j in range(start, end):
                    out[row, j] *= out_column_scale[j]
            if out_row_scale.size:
                scale = out_row_scale[row]
                for j in range(start, end):
                    out[row, j] *= scale


def add_wrapping_product(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """`out += left @ right` in unsigned integers, four inner elements for each pass over a row."""
    height, width = out.shape
    depth = left.shape[1]
    whole = depth - depth % 4
    for first in range(0, width, _TILE_WIDTH):
        start, stop = uintp(first), uintp(min(first + _TILE_WIDTH, width))
        for i in range(height):
            for k in range(0, whole, 4):
                a, b, c, d = left[i, k], left[i, k + 1], left[i, k + 2], left[i, k + 3]
                for j in range(start, stop):
                    out[i, j] += (
                        a * right[k, j] + b * right[k + 1, j] + c * right[k + 2, j] + d * right[k + 3, j]
                    )
            for k in range(whole, depth):
                a = left[i, k]
                for j in range(start, stop):
                    out[i, j] += a * right[k, j]


def add_multiple(total: np.ndarray, row: np.ndarray, weight: int) -> None:
    """Add `weight` times `row` to the start of `total`, in GF(256). Fixed counts of bits vectorise."""
    if weight == 1:
        for i in range(len(row)):
            total[i] ^= row[i]
    elif weight < 16:
        for i in range(len(row)):
            product = uint8(0)
            for bit in range(3, -1, -1):
                product = uint8(uint8(product << 1) ^ (0x1D if product > 127 else 0))
                product = uint8(product ^ (row[i] & uint8(-(weight >> bit & 1))))
            total[i] ^= product
    else:
        for i in range(len(row)):
            product = uint8(0)
            for bit in range(7, -1, -1):
                product = uint8(uint8(product << 1) ^ (0x1D if product > 127 else 0))
                product = uint8(product ^ (row[i] & uint8(-(weight >> bit & 1))))
            total[i] ^= product


@_reordering
def _from_left(x: Any, i: Any, start: Any, stop: Any, vectors: Any, v: Any, out: Any, absolute: Any) -> None:
    """Add rows i to i + 3, weighed by vectors v and v + 1."""
    p0, p1, p2, p3 = vectors[v, i], vectors[v, i + 1], vectors[v, i + 2], vectors[v, i + 3]
    q0, q1, q2, q3 = vectors[v + 1, i], vectors[v + 1, i + 1], vectors[v + 1, i + 2], vectors[v + 1, i + 3]
    for j in range(start, stop):
        a, b, c, d = x[i, j], x[i + 1, j], x[i + 2, j], x[i + 3, j]
        out[v + 1, j] += q0 * a + q1 * b + q2 * c + q3 * d
        if absolute:
            a, b, c, d = abs(a), abs(b), abs(c), abs(d)
        out[v, j] += p0 * a + p1 * b + p2 * c + p3 * d


@_reordering
def _from_right(x: Any, i: Any, start: Any, stop: Any, vectors: Any, v: Any, out: Any, absolute: Any) -> None:
    """Add the dot products of rows i to i + 3 with vectors v and v + 1."""
    p0 = p1 = p2 = p3 = q0 = q1 = q2 = q3 = x.dtype.type(0)
    for j in range(start, stop):
        a, b, c, d = x[i, j], x[i + 1, j], x[i + 2, j], x[i + 3, j]
        p, q = vectors[v, j], vectors[v + 1, j]
        q0, q1, q2, q3 = q0 + q * a, q1 + q * b, q2 + q * c, q3 + q * d
        if absolute:
            a, b, c, d = abs(a), abs(b), abs(c), abs(d)
        p0, p1, p2, p3 = p0 + p * a, p1 + p * b, p2 + p * c, p3 + p * d
    for row, (p, q) in enumerate(((p0, q0), (p1, q1), (p2, q2), (p3, q3))):
        out[v, i + row] += p
        out[v + 1, i + row] += q


def sweep_rows(
    x: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    from_left: np.ndarray,
    from_right: np.ndarray,
    bundle: int,
) -> None:
    """Sweep the rows of `x`, whose count is a multiple of four. Each row of the others is one vector."""
    height, width = x.shape
    for i in range(0, height, 4):
        for first in range(0, width, _TILE_WIDTH):
            start, stop = uintp(first), uintp(min(first + _TILE_WIDTH, width))
            for v in range(0, len(right), 2):
                _from_right(x, i, start, stop, right, v, from_right, v % bundle == 0)
            for v in range(0, len(left), 2):
                _from_left(x, i, start, stop, left, v, from_left, v % bundle == 0)
