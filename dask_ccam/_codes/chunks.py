"""What encoding needs to know about the arrays of NumPy, CuPy and the sparse libraries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_ccam._kernels.foreign import is_sparse

Chunks = Sequence[Sequence[Any]]  # [row or column of the group][inner chunk]


def cast(chunk: Any, dtype: np.dtype, working: np.dtype) -> Any:
    """The values that a product in `dtype` would see, held in `working`."""
    if chunk.dtype == dtype == working:
        return chunk
    if is_sparse(chunk):
        chunk = chunk.copy()  # SciPy merges duplicate entries in place
    return chunk.astype(dtype, copy=False).astype(working, copy=False)


def transpose(chunk: Any) -> Any:
    return chunk.T if chunk.ndim == 2 else np.swapaxes(chunk, -1, -2)


def transposed(chunks: Chunks) -> list[list[Any]]:
    """A group's right side in the form of a left side."""
    return [[transpose(chunk) for chunk in line] for line in chunks]


def oriented(lefts: Sequence[Any], rights: Sequence[Any], flips: tuple[bool, bool]) -> tuple[list, list]:
    """The chunks as they are multiplied. `flips` says which sides are still to be transposed."""
    return (
        [transpose(chunk) if flips[0] else chunk for chunk in lefts],
        [transpose(chunk) if flips[1] else chunk for chunk in rights],
    )
