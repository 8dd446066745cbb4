"""The loops that numba compiles. numba is slow to import, so only `jit.py` imports this module."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types, uintp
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
    zero = cast(0)
    height, width = out.shape
    for row in range(height):
        for first in range(0, width, _STRIP):
            start, end = uintp(first), uintp(min(first + _STRIP, width))
            for column in range(start, end):
                out[row, column] = zero
            for index in range(len(blocks)):
                scale = row_scales[index, row] if row_scales.size else cast(1)
                if row >= blocks[index, 1] or scale == zero:
                    continue
                source = _pointer(blocks[index, 0] + row * blocks[index, 3], like)
                stop, step, weight = min(end, uintp(blocks[index, 2])), blocks[index, 4], weights[index]
                if step == 1 and not column_scales.size:
                    for column in range(start, stop):
                        out[row, column] += cast(source[column]) * scale * weight
                elif step == 1:
                    for column in range(start, stop):
                        across = column_scales[index, column]
                        term = cast(source[column]) * scale * across * weight
                        out[row, column] += term if across != zero else zero
                else:
                    for column in range(start, stop):
                        across = column_scales[index, column] if column_scales.size else cast(1)
                        term = cast(source[np.intp(column) * step]) * scale * across * weight
                        out[row, column] += term if across != zero else zero
            if out_column_scale.size:
                for column in range(start, end):
                    out[row, column] *= out_column_scale[column]
            if out_row_scale.size:
                scale = out_row_scale[row]
                for column in range(start, end):
                    out[row, column] *= scale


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
