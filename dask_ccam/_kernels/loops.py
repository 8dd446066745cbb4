"""The loops that numba compiles. numba is slow to import, so only `jit.py` imports this module."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import intp, types, uintp
from numba.extending import intrinsic

_STRIP = 2048  # elements of an output row that stay in the L1 cache while every block is added to them
_TILE_WIDTH = 512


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
