"""The one description of a product that `matmul`, the rewrite and `explain` share."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

Chunks = tuple[tuple[int, ...], ...]
Block = tuple[int, ...]

# Stands in for a chunk length that Dask does not know, in estimates of size and work only.
_GUESSED_LENGTH = 1000


def chunk_kind(type_name: str) -> str:
    """The family of a chunk type: "numpy", "cupy", "sparse", "masked", or else its own dotted name."""
    if type_name in ("numpy.ndarray", "cupy.ndarray"):
        return type_name.partition(".")[0]
    if type_name.startswith(("scipy.sparse.", "sparse.")):
        return "sparse"
    return "masked" if type_name.startswith("numpy.ma.") else type_name


@dataclass(frozen=True)
class Operand:
    """A grid of chunks under the keys `(name, *index)`."""

    name: str
    chunks: Chunks
    dtype: np.dtype
    kind: str = "numpy"

    @property
    def ndim(self) -> int:
        return len(self.chunks)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(sum, self.chunks))

    @property
    def has_unknown_chunks(self) -> bool:
        return any(map(math.isnan, self.shape))

    def renamed(self, names: Mapping[str, str]) -> Operand:
        return replace(self, name=names.get(self.name, self.name))

    def __dask_tokenize__(self) -> Any:
        return self.name, self.chunks, str(self.dtype), self.kind


@dataclass(frozen=True)
class Product:
    """`left @ right` over aligned chunks. Both have two axes or more; leading ones broadcast."""

    left: Operand
    right: Operand
    dtype: np.dtype
    # A 2-D operand can be read as its transpose, so that no task has to produce that.
    transposed_left: bool = False
    transposed_right: bool = False
    symmetric: bool = False  # one operand is the other's transpose

    def __dask_tokenize__(self) -> Any:
        operands = self.left.__dask_tokenize__(), self.right.__dask_tokenize__()
        return operands, str(self.dtype), self.transposed_left, self.transposed_right, self.symmetric

    @cached_property
    def chunks(self) -> Chunks:
        """Of the result."""
        ndim = max(self.left.ndim, self.right.ndim)
        left, right = (((1,),) * (ndim - x.ndim) + x.chunks[:-2] for x in (self.left, self.right))
        stack = (b if a == (1,) else a for a, b in zip(left, right))
        rows = self.left.chunks[-1 if self.transposed_left else -2]
        columns = self.right.chunks[-2 if self.transposed_right else -1]
        return (*stack, rows, columns)

    @cached_property
    def grid(self) -> tuple[int, ...]:
        return tuple(map(len, self.chunks))

    @cached_property
    def lengths(self) -> Chunks:
        """`chunks`, with a guess for each unknown length."""
        return tuple(map(known_lengths, self.chunks))

    @cached_property
    def depths(self) -> tuple[int, ...]:
        """The lengths of the inner chunks."""
        return known_lengths(self.left.chunks[-2 if self.transposed_left else -1])

    @cached_property
    def inner(self) -> tuple[int, ...]:
        """The inner chunks that contribute. An empty axis keeps one, whose product is all zeros."""
        return tuple(index for index, depth in enumerate(self.depths) if depth) or (0,)

    @property
    def flops(self) -> float:
        return 2.0 * math.prod(map(sum, self.lengths)) * sum(self.depths)

    @property
    def partial_dtype(self) -> np.dtype:
        """Of sums that are not yet whole. Rounding each to float16 would make chunking matter."""
        return np.dtype(np.float32) if self.dtype == np.float16 else self.dtype

    @property
    def block_bytes(self) -> int:
        return math.prod(map(max, self.lengths)) * self.partial_dtype.itemsize

    @property
    def chunk_bytes(self) -> tuple[int, int]:
        """The largest left and right chunks, as if dense."""
        left, right = (
            math.prod(max(known_lengths(axis)) for axis in x.chunks) * x.dtype.itemsize
            for x in (self.left, self.right)
        )
        return left, right

    def block_shape(self, block: Block) -> tuple[int, ...]:
        return tuple(axis[index] for axis, index in zip(self.lengths, block))

    def left_key(self, block: Block, inner: int) -> tuple:
        index = (inner, block[-2]) if self.transposed_left else (block[-2], inner)
        return (self.left.name, *_stack_index(self.left, block), *index)

    def right_key(self, block: Block, inner: int) -> tuple:
        index = (block[-1], inner) if self.transposed_right else (inner, block[-1])
        return (self.right.name, *_stack_index(self.right, block), *index)


def known_lengths(lengths: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(_GUESSED_LENGTH if math.isnan(length) else int(length) for length in lengths)


def _stack_index(operand: Operand, block: Block) -> Block:
    if operand.ndim == 2:
        return ()
    stack = block[-operand.ndim : -2]
    return tuple(index if len(axis) > 1 else 0 for index, axis in zip(stack, operand.chunks))
